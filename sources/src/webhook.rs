//! Makes events of other services' webhooks.

use std::collections::BTreeMap;

use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use jiff::Timestamp;
use leat_broker::ingress::{Problem, Wrapper};
use leat_event::{Draft, Event};
use serde_json::Value;
use uuid::Uuid;

use crate::outbox::extend;
use crate::signature::Verifier;

pub const EVENT_TYPE: &str = "dev.leat.webhook";

#[derive(Debug)]
pub struct Webhook {
    pub source: String,
    pub attributes: Vec<(&'static str, AttributeSource)>,
    pub extensions: BTreeMap<String, String>,
    /// An error says why requests cannot be checked yet.
    pub verifier: Result<Option<Verifier>, String>,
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
        let not_ready = |_| {
            Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the WebhookSource is not ready; see its status",
            )
        };
        if let Some(verifier) = self.verifier.as_ref().map_err(not_ready)? {
            verifier
                .verify(headers, &body, Timestamp::now())
                .map_err(|why| Problem::new(StatusCode::UNAUTHORIZED, why))?;
        }
        let needs_json = self.attributes.iter().any(|(_, pick)| pick.pointer.is_some());
        let json =
            needs_json.then(|| serde_json::from_slice(&body).ok()).flatten().unwrap_or_default();
        let mut values =
            BTreeMap::from([("id", Uuid::new_v4().to_string()), ("type", EVENT_TYPE.to_owned())]);
        for (name, pick) in &self.attributes {
            match pick.find(headers, &json) {
                Some(value) => drop(values.insert(name, value)),
                None if matches!(*name, "id" | "type") => return Err(pick.missing(name)),
                None => {}
            }
        }
        let mut draft = Draft::default();
        let content_type = headers
            .get(CONTENT_TYPE)
            .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
        let fixed = [
            ("specversion", "1.0".into()),
            ("source", self.source.clone()),
            ("time", Timestamp::now().to_string()),
        ];
        for (name, value) in fixed
            .into_iter()
            .chain(values)
            .chain(content_type.map(|value| ("datacontenttype", value)))
        {
            draft.text(name, &value)?;
        }
        if !body.is_empty() {
            draft.data(body);
        }
        Ok(extend(draft.finish()?, &self.extensions))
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
