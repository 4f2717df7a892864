//! Makes events of other services' webhooks.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use cloudevents::{EventBuilder, EventBuilderV10};
use jiff::Timestamp;
use leat_broker::ingress::{Content, Problem, Wrapper};
use leat_event::json::essence;
use leat_event::{Event, to_text};
use leat_platform::LogThrottle;
use serde_json::Value;
use serde_json::value::RawValue;
use url::form_urlencoded;
use uuid::Uuid;

use crate::signature::{Scheme, Verifier};

pub const EVENT_TYPE: &str = "dev.leat.webhook";
const MAX_CHALLENGE_BYTES: usize = 1024;

static REFUSALS: LazyLock<LogThrottle> = LazyLock::new(LogThrottle::default);

#[derive(Debug)]
pub struct Webhook {
    pub source: String,
    pub attributes: Vec<(String, AttributeSource)>,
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

/// Where an attribute's value comes from. The first of `headers`, `pointers` and `value` that yields
/// a value is used.
#[derive(Debug, Default)]
pub struct AttributeSource {
    pub headers: Vec<String>,
    /// JSON pointers into the body.
    pub pointers: Vec<String>,
    pub value: Option<String>,
    /// This is put in front of a value that comes from a header or the body.
    pub prefix: String,
    /// Whether a request that has no value is refused.
    pub is_required: bool,
}

impl Wrapper for Webhook {
    fn wrap(&self, headers: &HeaderMap, body: Bytes) -> Result<Content, Problem> {
        match &self.verification {
            Verification::Unsigned => {}
            Verification::Signed(verifier) => verifier
                .verify(headers, &body, Timestamp::now())
                .inspect_err(|why| {
                    let (source, why) = (self.source.clone(), why.clone());
                    REFUSALS
                        .log(move |times| tracing::warn!(source, why, times, "refused a webhook"));
                })
                .map_err(|why| Problem::new(StatusCode::UNAUTHORIZED, why))?,
            Verification::NotReady => {
                let why = "the WebhookSource is not ready; see its status";
                return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, why));
            }
        }
        if let Some(challenge) = self.slack_challenge(&body) {
            return Ok(Content::Challenge(challenge));
        }
        let content_type = headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        let (mut content_type, mut body) = (to_text(content_type), Vec::from(body));
        let is_form = essence(&content_type) == "application/x-www-form-urlencoded";
        if let Some(json) = is_form.then(|| payload_of(&body)).flatten() {
            (content_type, body) = ("application/json".into(), json.into());
        }
        let needs_json = self.attributes.iter().any(|(_, pick)| !pick.pointers.is_empty());
        let fields = || is_form.then(|| form_urlencoded::parse(&body).collect());
        let json = needs_json.then(|| serde_json::from_slice(&body).ok().or_else(fields));
        let json: Value = json.flatten().unwrap_or_default();
        let mut builder = EventBuilderV10::new()
            .id(Uuid::new_v4())
            .source(&self.source)
            .ty(EVENT_TYPE)
            .time(Timestamp::now().to_string());
        for (name, pick) in &self.attributes {
            builder = match (name.as_str(), pick.find(headers, &json)) {
                (_, None) if pick.is_required => return Err(pick.missing(name)),
                (_, None) => builder,
                ("id", Some(value)) => builder.id(value),
                ("type", Some(value)) => builder.ty(value),
                ("subject", Some(value)) => builder.subject(value),
                (extension, Some(value)) => builder.extension(extension, value),
            };
        }
        let event = Event::build(builder, &content_type, body)?;
        Ok(Content::Events(vec![event.with_overrides(&self.extensions)]))
    }

    /// Slack shows its user an error for any answer to a command but 200.
    fn success(&self) -> StatusCode {
        if self.is_from_slack() { StatusCode::OK } else { StatusCode::ACCEPTED }
    }
}

impl Webhook {
    fn is_from_slack(&self) -> bool {
        matches!(&self.verification, Verification::Signed(verifier) if verifier.scheme == Scheme::Slack)
    }

    /// Slack sends no events to an address until that has echoed a challenge.
    fn slack_challenge(&self, body: &[u8]) -> Option<String> {
        let may_be_slack =
            self.is_from_slack() || matches!(self.verification, Verification::Unsigned);
        (may_be_slack && body.len() <= MAX_CHALLENGE_BYTES).then_some(())?;
        let json: Value = serde_json::from_slice(body).ok()?;
        (json["type"] == "url_verification").then_some(json["challenge"].as_str()?.to_owned())
    }
}

/// Returns the JSON of a form whose only field is `payload`, as GitHub and Slack send it.
fn payload_of(form: &[u8]) -> Option<String> {
    let mut fields = form_urlencoded::parse(form);
    let (_, json) =
        fields.next().filter(|(name, _)| name == "payload" && fields.next().is_none())?;
    serde_json::from_str::<&RawValue>(&json).is_ok().then(|| json.to_string())
}

impl AttributeSource {
    fn find(&self, headers: &HeaderMap, json: &Value) -> Option<String> {
        let in_header = (self.headers.iter())
            .filter_map(|name| Some(to_text(headers.get(name)?.as_bytes()).into_owned()));
        let in_body = self.pointers.iter().filter_map(|pointer| match json.pointer(pointer)? {
            Value::String(text) => Some(text.clone()),
            // Only 64-bit integers are used. A larger number has been rounded, and could be
            // mistaken for another event's.
            Value::Number(number) if !number.is_f64() => Some(number.to_string()),
            _ => None,
        });
        let found = in_header.chain(in_body).find(|text| !text.is_empty());
        found.map(|text| format!("{}{text}", self.prefix)).or(self.value.clone())
    }

    fn missing(&self, attribute: &str) -> Problem {
        let header = self.headers.iter().map(|name| format!("the header {name}"));
        let pointer = self
            .pointers
            .iter()
            .map(|pointer| format!("a string or a whole number at {pointer} in a JSON body"));
        let places = header.chain(pointer).collect::<Vec<_>>().join(" or ");
        Problem::new(
            StatusCode::BAD_REQUEST,
            format!("the event's {attribute} is missing; send {places}"),
        )
    }
}
