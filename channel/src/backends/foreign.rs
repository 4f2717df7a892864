//! Messages that other programs have written, and the queues and subjects from which sources read
//! them.

use std::collections::BTreeMap;

use async_trait::async_trait;
use bytes::Bytes;
use http::HeaderMap;
use jiff::Timestamp;
use leat_event::{Draft, Event, InvalidEvent};

use crate::LogError;

/// The extension that says why a message which claims to be a CloudEvent was not read as one.
const DECODE_ERROR: &str = "leatdecodeerror";

/// The most messages that a feed asks for before it acknowledges them.
pub const FEED_BATCH: u16 = 64;

/// A connection to a queue or a consumer. The server sends again whatever was not acknowledged when
/// the feed is dropped.
#[async_trait]
pub trait Feed: Send {
    /// Returns the next events in order. There may be none, after a few seconds.
    async fn next(&mut self) -> Result<Vec<Event>, LogError>;

    /// The stream that a NatsSource has found by its subject, if that is someone else's.
    fn found_stream(&self) -> Option<&str> {
        None
    }

    /// Tells the server that the events from the last call are still being worked on.
    async fn extend(&mut self) -> Result<(), LogError> {
        Ok(())
    }

    /// Acknowledges the events from the last call.
    async fn acknowledge(&mut self) -> Result<(), LogError>;

    /// Gives back the messages that were sent ahead, so that the next feed gets those first.
    async fn give_back(&mut self) {}
}

/// How a source makes events of its messages.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mapping {
    /// The `type` and the `source` of an event that wraps a plain message.
    pub kind: &'static str,
    pub source: String,
    /// Knative's `ceOverrides`.
    pub extensions: BTreeMap<String, String>,
}

/// What a plain message gives its event.
#[derive(Debug)]
pub struct Plain<'a> {
    pub id: &'a str,
    pub subject: &'a str,
    pub time: Option<Timestamp>,
    pub content_type: Option<&'a str>,
    pub body: &'a [u8],
}

impl Mapping {
    /// A message that is a CloudEvent stays as it is. Any other, including a malformed CloudEvent,
    /// becomes the data of a new event. `decoded` is `None` for one that does not claim to be an event.
    pub fn event(
        &self,
        decoded: Option<Result<Event, InvalidEvent>>,
        plain: &Plain<'_>,
    ) -> Result<Event, LogError> {
        let event = match decoded {
            Some(Ok(event)) => Ok(event),
            other => self.wrap(plain, other.and_then(Result::err)),
        };
        let refused = |error| LogError::new(format!("a message cannot become an event: {error}"));
        Ok(event.map_err(refused)?.with_overrides(&self.extensions))
    }

    /// An attribute whose value no event may have is left out, or replaced if it is the id.
    fn wrap(&self, plain: &Plain<'_>, error: Option<InvalidEvent>) -> Result<Event, InvalidEvent> {
        let new = |id: &str| Draft::new(id, &self.source, self.kind);
        let mut draft = match new(plain.id).and_then(Draft::finish) {
            Ok(_) => new(plain.id)?,
            Err(_) => new(&uuid::Uuid::new_v4().to_string())?,
        };
        // Under its own content type, a malformed event would be taken for the event again.
        let content_type = plain
            .content_type
            .filter(|text| !text.to_ascii_lowercase().starts_with("application/cloudevents"));
        for (name, text) in [
            ("subject", Some(plain.subject.to_owned())),
            ("time", plain.time.map(|time| time.to_string())),
            ("datacontenttype", content_type.map(str::to_owned)),
            (DECODE_ERROR, error.map(|error| error.to_string())),
        ] {
            let _ = text.filter(|text| !text.is_empty()).map(|text| draft.text(name, &text));
        }
        if !plain.body.is_empty() {
            draft.data(plain.body.to_vec());
        }
        draft.finish()
    }
}

/// Reads a CloudEvent in the NATS binding. Its headers are those of HTTP, and without any the
/// payload is the event in the JSON format.
pub fn decode(headers: &HeaderMap, payload: &[u8]) -> Result<Event, InvalidEvent> {
    if headers.contains_key("ce-specversion") && !leat_event::http::is_enveloped(headers) {
        let mut events = leat_event::http::decode(headers, Bytes::copy_from_slice(payload))?;
        if let Some(event) = events.pop() {
            return Ok(event);
        }
    }
    leat_event::json::decode_stored(payload)
}
