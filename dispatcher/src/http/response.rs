//! Reads a sink's answer, within bounds.

use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::response::Parts;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use leat_channel::Failure;
use leat_event::Event;
use leat_platform::{gzip, unblock};
use tokio::time::timeout;

use crate::{ReplyMemory, Request, Retryability};

/// A body that is not a reply is read only so that its connection can be reused, which is worth at
/// most this many bytes and this much time.
const SKIM_BYTES: usize = 64 * 1024;
const SKIM_TIME: Duration = Duration::from_millis(250);
/// A reply of unknown length borrows the largest size, so the usual ones must get by without.
const UNCOUNTED_REPLY_BYTES: usize = 64 * 1024;

/// Returns the start of the body, and whether its end was reached.
pub(super) async fn skim(mut body: Incoming) -> (Vec<u8>, bool) {
    let mut excerpt = Vec::new();
    if body.is_end_stream() {
        return (excerpt, true);
    }
    let read = async {
        let mut seen = 0;
        while seen <= SKIM_BYTES {
            let Some(frame) = body.frame().await else { return true };
            let Ok(frame) = frame else { break };
            let data = frame.into_data().unwrap_or_default();
            seen += data.len();
            excerpt.extend(data.iter().take(Failure::RESPONSE_BYTES - excerpt.len()));
        }
        false
    };
    let complete = timeout(SKIM_TIME, read).await.unwrap_or(false);
    (excerpt, complete)
}

pub(super) async fn replies(
    headers: &HeaderMap,
    mut incoming: Incoming,
    limit: usize,
    memory: Option<&ReplyMemory<'_>>,
) -> Result<Vec<Event>, Failure> {
    let plain = |message: String| Failure::plain("", message);
    let too_large =
        || plain(format!("the reply passes the limit of {limit} bytes; see --max-body-size"));
    let is_compressed = gzip::is_used(headers);
    let announced = incoming.size_hint().exact().filter(|_| matches!(is_compressed, Ok(false)));
    let most = announced.map_or(limit, |len| len.min(limit as u64) as usize);
    let borrow = async || {
        if let Some(memory) = memory {
            memory.borrow(leat_event::http::most_decoded_len(headers, most)).await;
        }
    };
    if announced.is_some_and(|len| len > UNCOUNTED_REPLY_BYTES as u64) {
        borrow().await;
    }
    // The body is copied, so that the stored event does not pin the connection's buffer.
    let mut body = Vec::with_capacity(announced.map_or(0, |_| most));
    while let Some(frame) = incoming.frame().await {
        let frame = frame.map_err(|error| plain(format!("the reply broke off: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        if body.len() + data.len() > limit {
            return Err(too_large());
        }
        body.extend_from_slice(&data);
        if body.len() > UNCOUNTED_REPLY_BYTES {
            borrow().await;
        }
    }
    body.shrink_to_fit();
    if !body.is_empty() && is_compressed.map_err(|error| plain(format!("the reply's {error}")))? {
        borrow().await;
        let inflated = gzip::inflate(body, limit).await;
        body = inflated
            .map_err(|error| plain(format!("the reply is not the gzip that it claims: {error}")))?;
    }
    if body.len() > limit {
        return Err(too_large());
    }
    // Some frameworks copy the request's content type to a response that has no body.
    if leat_event::http::is_enveloped(headers) && body.trim_ascii().is_empty() {
        return Ok(Vec::new());
    }
    let replies = if body.len() <= leat_event::http::INLINE_DECODE_BYTES {
        leat_event::http::decode(headers, body.into())
    } else {
        let headers = headers.clone();
        let decode = move || leat_event::http::decode(&headers, body.into());
        unblock(decode).await.map_err(|error| plain(error.to_string()))?
    };
    let replies = replies
        .map_err(|error| Failure::quoting("the reply is not a valid event", &error.to_string()))?;
    memory.inspect(|memory| memory.shrink_to(replies.iter().map(Event::memory_len).sum()));
    Ok(replies)
}

/// Whether an event in a 202 only repeats the request's attributes, as some frameworks do with
/// every header. Where replies do not return to their own channel, one with data may be meant.
pub(super) fn is_echo(reply: &Event, request: &Request<'_>) -> bool {
    ["source", "id", "type"].iter().all(|name| reply.text(name) == request.event.text(name))
        && (request.replies_return || reply.data().is_none())
}

/// Knative's table of the statuses that are worth another try.
pub fn is_retryable(status: StatusCode) -> bool {
    matches!(status.as_u16(), 404 | 408 | 409 | 429 | 500..)
}

pub(super) fn retryability(head: &Parts) -> Retryability {
    match head.status {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            Retryability::Retry(retry_after(&head.headers))
        }
        status if is_retryable(status) => Retryability::Retry(None),
        _ => Retryability::Permanent,
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok(),
    }
}
