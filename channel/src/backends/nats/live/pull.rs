//! Pulls messages from a consumer.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{Message, Subject, Subscriber};
use futures_util::{FutureExt, StreamExt};
use http::{HeaderMap, HeaderName, HeaderValue};
use jiff::Timestamp;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::server::Server;
use crate::LogError;

/// How long the server holds a request for which it has no messages.
pub(super) const WAIT: Duration = Duration::from_secs(2);
/// After this much more time, the server is taken to have lost the request.
const GRACE: Duration = Duration::from_secs(3);

pub(super) struct Puller {
    pub server: Arc<Server>,
    /// Names the stream in messages.
    pub what: String,
    next: Subject,
    inbox: Subject,
    messages: Subscriber,
    /// How many messages the current request may still bring, how many bytes, and until when.
    open: Option<(usize, usize, Instant)>,
}

impl Puller {
    pub async fn new(server: Arc<Server>, stream: &str, consumer: &str) -> Result<Self, LogError> {
        let client = server.client().await?;
        let inbox = Subject::from(client.new_inbox());
        let messages = client
            .subscribe(inbox.clone())
            .await
            .map_err(|error| LogError::new(error.to_string()))?;
        let next = format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}").into();
        Ok(Self { server, what: format!("the stream {stream}"), next, inbox, messages, open: None })
    }

    pub fn has_request(&self) -> bool {
        self.open.is_some()
    }

    /// Asks for up to `count` messages. Without `waits`, it asks only for those that are there.
    pub async fn request(&mut self, count: usize, waits: bool) -> Result<(), LogError> {
        let client = self.server.client().await?;
        // The limit also counts subjects, and must let the largest message through.
        let bytes = client.max_payload() + 64 * 1024;
        let body = match waits {
            true => json!({"batch": count, "max_bytes": bytes, "expires": WAIT.as_nanos() as u64}),
            false => json!({"batch": count, "max_bytes": bytes, "no_wait": true}),
        };
        let sent = client
            .publish_with_reply(self.next.clone(), self.inbox.clone(), body.to_string().into())
            .await;
        self.open = Some((count, bytes, Instant::now() + WAIT + GRACE));
        sent.map_err(|error| LogError::new(error.to_string()))
    }

    /// Waits for the current request's next message or its end, and adds the messages that have come.
    pub async fn receive(&mut self, into: &mut Vec<Message>) -> Result<(), LogError> {
        let Some((_, _, deadline)) = self.open else { return Ok(()) };
        let silent = || {
            LogError::new(self.server.explained(&format!("NATS sends nothing for {}", self.what)))
        };
        let mut next = Some(
            timeout_at(deadline, self.messages.next()).await.ok().flatten().ok_or_else(silent)?,
        );
        while let Some(message) =
            next.take().or_else(|| self.messages.next().now_or_never().flatten())
        {
            let description = message.description.as_deref().unwrap_or("no consumer answers");
            match message.status.map(|status| status.as_u16()) {
                None | Some(200) => {
                    // The server sends no status when a request has got exactly what it asked for.
                    self.open = self.open.and_then(|(count, bytes, deadline)| {
                        let (count, bytes) = (count - 1, bytes.saturating_sub(message.length));
                        (count > 0 && bytes > 0).then_some((count, bytes, deadline))
                    });
                    into.push(message);
                }
                Some(100) => {}
                Some(404 | 408) => self.open = None,
                Some(409)
                    if description.contains("Exceeds MaxBytes")
                        || description.contains("Batch Completed") =>
                {
                    self.open = None
                }
                Some(_) => {
                    return Err(LogError::new(format!(
                        "NATS has stopped sending for {}: {description}",
                        self.what
                    )));
                }
            }
        }
        Ok(())
    }
}

/// Where a message stands, as its reply subject says.
pub(super) struct Place {
    pub in_stream: u64,
    pub in_consumer: u64,
    pub time: Timestamp,
}

impl Place {
    /// The subject is `$JS.ACK.<stream>.<consumer>.<deliveries>.<in stream>.<in consumer>.<time>.<pending>`.
    /// Its longer form has a domain and an account before the stream.
    pub fn of(message: &Message) -> Option<Self> {
        let tokens = message.reply.as_ref()?.strip_prefix("$JS.ACK.")?.split('.');
        let before = if tokens.clone().count() == 7 { 3 } else { 5 };
        let mut numbers = tokens.skip(before).map(|token| token.parse::<u64>().ok());
        let (in_stream, in_consumer, nanos) =
            (numbers.next()??, numbers.next()??, numbers.next()??);
        Some(Self { in_stream, in_consumer, time: Timestamp::from_nanosecond(nanos.into()).ok()? })
    }
}

/// The message's headers, less those that HTTP cannot carry and those of NATS itself.
pub(super) fn headers_of(message: &Message) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for (name, values) in message.headers.iter().flat_map(|headers| headers.iter()) {
        let name: &str = name.as_ref();
        if !name.starts_with("Nats-")
            && let Ok(name) = HeaderName::try_from(name)
            && let Some(Ok(value)) =
                values.last().map(|value| HeaderValue::from_bytes(value.as_str().as_bytes()))
        {
            let _ = headers.try_insert(name, value);
        }
    }
    headers
}
