//! Turns a request into events, within bounds on its size, its time and the memory of all requests.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::TRANSFER_ENCODING;
use axum::http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use leat_event::http::INLINE_DECODE_BYTES;
use leat_event::{Event, http, json};
use leat_platform::memory::{BODIES, Reservation};
use leat_platform::{LogThrottle, Stopped, gzip, unblock};
use tokio::time::{Instant, timeout, timeout_at};

use super::Problem;

const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// A request above this size is large. Large ones leave some of the memory to the small ones.
pub(super) const LARGE_BYTES: usize = 64 * 1024;
/// A connection's own buffer grows to about this size while it reads a large body.
const READ_BUFFER_BYTES: usize = 512 * 1024;
/// A large body reserves its whole size at first, since bodies that each had a part of the memory
/// would all wait for the rest. After this time it keeps only what has arrived.
const ADVANCE_LIFETIME: Duration = Duration::from_secs(1);
const MEMORY_TIMEOUT: Duration = Duration::from_secs(5);
/// Decoding that may allocate more than this would hold up the async runtime.
const INLINE_DECODED_BYTES: usize = 4 * 1024 * 1024;
/// Only a batch of thousands of events takes more than this, in as many small blocks.
const HUGE_DECODED_BYTES: usize = 20 * 1024 * 1024;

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
}

impl EventReader {
    pub fn new(max_body_bytes: usize) -> Self {
        Self { max_body_bytes }
    }

    /// The reservation is to be held until the events are stored.
    pub async fn read(
        &self,
        request: Request,
        wrapper: Option<Arc<dyn Wrapper>>,
    ) -> Result<(Content, Reservation), Problem> {
        let (head, mut body) = request.into_parts();
        let is_compressed = is_gzip(&head.headers)?;
        // The limit is on an event's data, so that one that was accepted in binary mode is accepted
        // in structured mode too.
        let room = match wrapper.is_none() && http::is_structured(&head.headers) {
            true => json::max_len(self.max_body_bytes),
            false => self.max_body_bytes,
        };
        // All that a body will need is reserved at once; see `ADVANCE_LIFETIME`.
        let most_needed = |len: usize| match is_compressed {
            true => {
                len + http::most_decoded_len(&head.headers, room.min(len * gzip::MOST_EXPANSION))
            }
            false => http::most_decoded_len(&head.headers, len),
        };
        let collected = timeout(BODY_TIMEOUT, self.collect(&mut body, room, most_needed))
            .await
            .map_err(|_| {
                let detail = format!("the body did not arrive within {BODY_TIMEOUT:?}");
                Problem::new(StatusCode::REQUEST_TIMEOUT, detail)
            })?;
        let (mut body, mut memory) = collected?;
        let mut decoded_len = most_needed(body.len());
        reserve(&mut memory, decoded_len).await?;
        if is_compressed {
            body = Box::pin(self.inflate(body, room)).await?;
            decoded_len = http::most_decoded_len(&head.headers, body.len());
            memory.shrink_to(decoded_len);
        }
        let is_small = body.len() <= INLINE_DECODE_BYTES && decoded_len <= INLINE_DECODED_BYTES;
        // The reservation goes along, since decoding goes on if the producer disconnects.
        let decode = move || {
            if decoded_len > HUGE_DECODED_BYTES {
                leat_platform::heap::release();
            }
            let content = match wrapper {
                Some(wrapper) => wrapper.wrap(&head.headers, body.into())?,
                None => Content::Events(http::decode(&head.headers, body.into())?),
            };
            Ok::<_, Problem>((content, memory))
        };
        let (content, mut memory) =
            if is_small { decode() } else { unblock(decode).await.map_err(stopping)? }?;
        if let Content::Events(events) = &content {
            for data in events.iter().filter_map(Event::data) {
                self.check_size(data.len() as u64, self.max_body_bytes)?;
            }
            memory.shrink_to(events.iter().map(Event::memory_len).sum());
        }
        Ok((content, memory))
    }

    async fn collect(
        &self,
        body: &mut Body,
        room: usize,
        most_needed: impl Fn(usize) -> usize,
    ) -> Result<(Vec<u8>, Reservation), Problem> {
        self.check_size(body.size_hint().lower(), room)?;
        let announced = body.size_hint().lower() as usize;
        let (mut bytes, mut memory) =
            (Vec::with_capacity(announced.min(LARGE_BYTES)), BODIES.take(0));
        let with_buffer = |len: usize| len + len.min(READ_BUFFER_BYTES);
        let mut advance_ends = None;
        while !body.is_end_stream() {
            if advance_ends.is_none() && announced.max(bytes.len()) > LARGE_BYTES {
                reserve(
                    &mut memory,
                    with_buffer(most_needed(if announced > 0 { announced } else { room })),
                )
                .await?;
                bytes.reserve_exact(announced.saturating_sub(bytes.len()));
                advance_ends = Some(Instant::now() + ADVANCE_LIFETIME);
            }
            let frame = match advance_ends.filter(|end| *end > Instant::now()) {
                Some(end) => match Box::pin(timeout_at(end, body.frame())).await {
                    Ok(frame) => frame,
                    Err(_) => continue,
                },
                None => {
                    memory.shrink_to(with_buffer(bytes.len()));
                    body.frame().await
                }
            };
            let Some(frame) = frame else { break };
            let broken =
                |e| Problem::new(StatusCode::BAD_REQUEST, format!("the body broke off: {e}"));
            let data = frame.map_err(broken)?.into_data().unwrap_or_default();
            let len = bytes.len() + data.len();
            self.check_size(len as u64, room)?;
            reserve(&mut memory, if len > LARGE_BYTES { with_buffer(len) } else { len }).await?;
            bytes.extend_from_slice(&data);
        }
        bytes.shrink_to_fit();
        Ok((bytes, memory))
    }

    /// Decompresses a gzip body. The size limit applies to the decompressed bytes too.
    async fn inflate(&self, compressed: Vec<u8>, room: usize) -> Result<Vec<u8>, Problem> {
        let body = gzip::inflate(compressed, room).await.map_err(|cause| {
            Problem::new(
                StatusCode::BAD_REQUEST,
                format!("the body is not the gzip that it claims: {cause}"),
            )
        })?;
        self.check_size(body.len() as u64, room)?;
        Ok(body)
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

static REFUSALS: LazyLock<LogThrottle> = LazyLock::new(LogThrottle::default);

async fn reserve(memory: &mut Reservation, bytes: usize) -> Result<(), Problem> {
    let ceiling = if bytes > LARGE_BYTES { BODIES.limit() / 8 * 7 } else { BODIES.limit() };
    if memory.try_grow_to(bytes, ceiling) {
        return Ok(());
    }
    Box::pin(timeout(MEMORY_TIMEOUT, memory.grow_to(bytes, ceiling))).await.map_err(|_| {
        REFUSALS.log(|times| {
            tracing::warn!(times, "refusing requests, since others have used up --memory-budget")
        });
        let detail = "other requests have used up --memory-budget; try again later";
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    })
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
