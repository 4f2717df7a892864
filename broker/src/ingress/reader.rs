//! Turns a request into events, within bounds on its size, its time and the memory of all requests.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::TRANSFER_ENCODING;
use axum::http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use leat_event::http::INLINE_DECODE_BYTES;
use leat_event::{Event, http, json};
use leat_platform::{Stopped, gzip, unblock};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::Problem;

const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const BUFFERED_BYTES: usize = 512 * 1024 * 1024;

/// Turns a request that is not a CloudEvent into one, or refuses it.
pub trait Wrapper: std::fmt::Debug + Send + Sync {
    fn wrap(&self, headers: &HeaderMap, body: Bytes) -> Result<Content, Problem>;

    /// The status with which the sender is told that its event is stored.
    fn success(&self) -> StatusCode;
}

/// What a request turns out to hold.
#[derive(Debug)]
pub enum Content {
    Events(Vec<Event>),
    /// The sender is only testing the address, and wants this text back.
    Challenge(String),
}

#[derive(Debug)]
pub struct EventReader {
    max_body_bytes: usize,
    memory: Arc<Semaphore>,
}

/// The body's share of the memory, to be held until its events are stored.
type Memory = Option<OwnedSemaphorePermit>;

impl EventReader {
    pub fn new(max_body_bytes: usize) -> Self {
        Self {
            max_body_bytes,
            memory: Semaphore::new(BUFFERED_BYTES.max(json::max_len(max_body_bytes))).into(),
        }
    }

    pub async fn read(
        &self,
        request: Request,
        wrapper: Option<Arc<dyn Wrapper>>,
    ) -> Result<(Content, Memory), Problem> {
        let (head, mut body) = request.into_parts();
        let is_compressed = is_gzip(&head.headers)?;
        // The limit is on an event's data, so that one that was accepted in binary mode is accepted
        // in structured mode too.
        let room = match wrapper.is_none() && http::is_structured(&head.headers) {
            true => json::max_len(self.max_body_bytes),
            false => self.max_body_bytes,
        };
        let collected =
            timeout(BODY_TIMEOUT, self.collect(&mut body, room)).await.map_err(|_| {
                let detail = format!("the body did not arrive within {BODY_TIMEOUT:?}");
                Problem::new(StatusCode::REQUEST_TIMEOUT, detail)
            })?;
        let (mut body, mut memory) = collected?;
        if is_compressed {
            (body, memory) = Box::pin(self.inflate(body, room)).await?;
        }
        let is_small = body.len() <= INLINE_DECODE_BYTES;
        let decode = move || match wrapper {
            Some(wrapper) => wrapper.wrap(&head.headers, body.into()),
            None => Ok(Content::Events(http::decode(&head.headers, body.into())?)),
        };
        let content = if is_small { decode() } else { unblock(decode).await.map_err(stopping)? }?;
        if let Content::Events(events) = &content {
            for data in events.iter().filter_map(Event::data) {
                self.check_size(data.len() as u64, self.max_body_bytes)?;
            }
        }
        Ok((content, memory))
    }

    async fn collect(&self, body: &mut Body, room: usize) -> Result<(Vec<u8>, Memory), Problem> {
        let announced = body.size_hint().lower();
        self.check_size(announced, room)?;
        let mut bytes = Vec::with_capacity((announced as usize).min(INLINE_DECODE_BYTES));
        let mut memory: Memory = None;
        while let Some(frame) = body.frame().await {
            let broken =
                |e| Problem::new(StatusCode::BAD_REQUEST, format!("the body broke off: {e}"));
            let data = frame.map_err(broken)?.into_data().unwrap_or_default();
            self.check_size((bytes.len() + data.len()) as u64, room)?;
            let share = self.reserve(data.len())?;
            match &mut memory {
                Some(held) => held.merge(share),
                None => memory = Some(share),
            }
            bytes.extend_from_slice(&data);
        }
        bytes.shrink_to_fit();
        Ok((bytes, memory))
    }

    /// Decompresses a gzip body. The size limit applies to the decompressed bytes too.
    async fn inflate(
        &self,
        compressed: Vec<u8>,
        room: usize,
    ) -> Result<(Vec<u8>, Memory), Problem> {
        let body = gzip::inflate(compressed, room).await.map_err(|cause| {
            Problem::new(
                StatusCode::BAD_REQUEST,
                format!("the body is not the gzip that it claims: {cause}"),
            )
        })?;
        self.check_size(body.len() as u64, room)?;
        let memory = self.reserve(body.len())?;
        Ok((body, Some(memory)))
    }

    fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Problem> {
        self.memory.clone().try_acquire_many_owned(bytes as u32).map_err(|_| {
            Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "too many large requests are under way; try again later",
            )
        })
    }

    fn check_size(&self, size: u64, room: usize) -> Result<(), Problem> {
        let limit = self.max_body_bytes;
        if size > room as u64 {
            let detail = format!("the body passes the limit of {limit} bytes; see --max-body-size");
            return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail));
        }
        Ok(())
    }
}

fn is_gzip(headers: &HeaderMap) -> Result<bool, Problem> {
    // hyper decodes only the `chunked` transfer coding.
    if let Some(coding) = headers
        .get_all(TRANSFER_ENCODING)
        .iter()
        .find(|coding| !coding.as_bytes().eq_ignore_ascii_case(b"chunked"))
    {
        let detail =
            format!("Transfer-Encoding {coding:?} is not supported; put gzip in Content-Encoding");
        return Err(Problem::new(StatusCode::NOT_IMPLEMENTED, detail));
    }
    gzip::is_used(headers)
        .map_err(|error| Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, error.to_string()))
}

fn stopping(_: Stopped) -> Problem {
    Problem::new(StatusCode::SERVICE_UNAVAILABLE, "Leat is stopping")
}
