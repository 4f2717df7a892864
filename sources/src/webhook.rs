//! Makes events of other services' webhooks.

use std::collections::BTreeMap;

use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use cloudevents::{EventBuilder, EventBuilderV10};
use jiff::Timestamp;
use leat_broker::ingress::{Problem, Wrapper};
use leat_event::Event;
use serde_json::Value;
use uuid::Uuid;

use crate::signature::Verifier;

pub const EVENT_TYPE: &str = "dev.leat.webhook";

#[derive(Debug)]
pub struct Webhook {
    pub source: String,
    pub attributes: Vec<(&'static str, AttributeSource)>,
    pub extensions: BTreeMap<String, String>,
    pub verification: Verification,
}

#[derive(Debug)]
pub enum Verification {
    /// Any request is accepted.
    Unsigned,
    Signed(Verifier),
    /// Requests cannot be checked or stored yet, so the sender is told to try again.
    NotReady,
}

/// Where an attribute's value comes from. The first of `header`, `pointer` and `value` that yields
/// a value is used.
#[derive(Debug, Default)]
pub struct AttributeSource {
    pub header: Option<String>,
    /// A JSON pointer into the body.
    pub pointer: Option<String>,
    pub value: Option<String>,
    /// This is put in front of a value that comes from a header or the body.
    pub prefix: String,
}

impl Wrapper for Webhook {
    fn wrap(&self, headers: &HeaderMap, body: Bytes) -> Result<Event, Problem> {
        match &self.verification {
            Verification::Unsigned => {}
            Verification::Signed(verifier) => verifier
                .verify(headers, &body, Timestamp::now())
                .map_err(|why| Problem::new(StatusCode::UNAUTHORIZED, why))?,
            Verification::NotReady => {
                let why = "the WebhookSource is not ready; see its status";
                return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, why));
            }
        }
        let needs_json = self.attributes.iter().any(|(_, pick)| pick.pointer.is_some());
        let json =
            needs_json.then(|| serde_json::from_slice(&body).ok()).flatten().unwrap_or_default();
        let mut builder = EventBuilderV10::new()
            .id(Uuid::new_v4())
            .source(&self.source)
            .ty(EVENT_TYPE)
            .time(Timestamp::now().to_string());
        for (name, pick) in &self.attributes {
            builder = match (*name, pick.find(headers, &json)) {
                ("id" | "type", None) => return Err(pick.missing(name)),
                (_, None) => builder,
                ("id", Some(value)) => builder.id(value),
                ("type", Some(value)) => builder.ty(value),
                ("subject", Some(value)) => builder.subject(value),
                (extension, Some(value)) => builder.extension(extension, value),
            };
        }
        let content_type = String::from_utf8_lossy(
            headers.get(CONTENT_TYPE).map_or(&[], |value| value.as_bytes()),
        );
        Ok(Event::build(builder, &content_type, body.into())?.with_overrides(&self.extensions))
    }
}

impl AttributeSource {
    fn find(&self, headers: &HeaderMap, json: &Value) -> Option<String> {
        let in_header = self.header.as_ref().and_then(|name| {
            Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()).into_owned())
        });
        let in_body = self.pointer.as_ref().and_then(|pointer| match json.pointer(pointer)? {
            Value::String(text) => Some(text.clone()),
            // Only 64-bit integers are used. A larger number has been rounded, and could be
            // mistaken for another event's.
            Value::Number(number) if !number.is_f64() => Some(number.to_string()),
            _ => None,
        });
        let found = in_header.into_iter().chain(in_body).find(|text| !text.is_empty());
        found.map(|text| format!("{}{text}", self.prefix)).or(self.value.clone())
    }

    fn missing(&self, attribute: &str) -> Problem {
        let header = self.header.iter().map(|name| format!("the header {name}"));
        let pointer = self
            .pointer
            .iter()
            .map(|pointer| format!("a string or a whole number at {pointer} in a JSON body"));
        let places = header.chain(pointer).collect::<Vec<_>>().join(" or ");
        Problem::new(
            StatusCode::BAD_REQUEST,
            format!("the event's {attribute} is missing; send {places}"),
        )
    }
}
