//! The JSON that several operations share. Users depend on its field names.

use leat_channel::{FailedDelivery, Failure};
use leat_dispatcher::{Attempt, AttemptOutcome};
use leat_event::Event;
use leat_filter::Mismatch;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

/// How much of an event's data is given to a reader who asks for that one event.
pub(crate) const READABLE_BYTES: usize = 256 * 1024;

/// Fields with an event added. The event stays raw JSON, so that the bytes of its data are
/// unchanged.
#[derive(Serialize)]
pub(crate) struct WithEvent {
    #[serde(flatten)]
    pub fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    event: Option<Box<RawValue>>,
}

pub(crate) fn with_event(fields: Value, event: Option<&Event>) -> WithEvent {
    let event =
        event.and_then(|event| serde_json::from_slice(&leat_event::json::encode_line(event)).ok());
    WithEvent { fields, event }
}

/// An event for people to read: its attributes, and up to `most` bytes of its data as it was sent. Data
/// that is not text is left out.
pub(crate) fn readable(event: &Event, most: usize) -> Value {
    let attributes =
        event.attributes().map(|(name, value)| (name.to_owned(), Value::from(value.into_text())));
    let data = event.data().map_or(&[][..], |data| data);
    let text = str::from_utf8(data).ok().map(|text| {
        text.char_indices()
            .take_while(|(at, _)| *at < most)
            .map(|(_, letter)| letter)
            .collect::<String>()
    });
    json!({"attributes": Map::from_iter(attributes), "text": text, "bytes": data.len(), "cut": data.len() > most})
}

pub(crate) fn identity(event: &Event) -> Value {
    json!({"id": event.id(), "source": event.text("source"), "type": event.text("type")})
}

pub(crate) fn failure(failure: &Failure, attempts: u32) -> Value {
    json!({
        "attempts": attempts,
        "destination": failure.destination,
        "status": failure.status,
        "error": failure.message,
        "response": String::from_utf8_lossy(&failure.decoded_response()),
    })
}

pub(crate) fn failed_delivery(failed: &FailedDelivery) -> Value {
    merged(
        failure(&failed.failure, failed.attempts),
        json!({"deadLetteredAt": failed.dead_lettered_at}),
    )
}

pub(crate) fn attempt(attempt: &Attempt) -> Value {
    let failed = attempt.failure.as_ref().filter(|_| attempt.outcome == AttemptOutcome::Failed);
    let failed = failed.map(|failed| failure(failed, attempt.number)).unwrap_or_default();
    json!({
        "at": attempt.at,
        "arrivedAt": attempt.stored_at,
        "attempt": attempt.number,
        "kind": attempt.kind,
        "outcome": attempt.outcome,
        "status": attempt.status,
        "milliseconds": attempt.microseconds as f64 / 1000.0,
        "error": failed["error"],
        "response": failed["response"],
    })
}

pub(crate) fn mismatch(Mismatch { clause, actual, error }: Mismatch) -> Value {
    let actual: Map<_, _> = actual.into_iter().map(|(name, value)| (name, value.into())).collect();
    json!({"clause": clause, "actual": actual, "error": error})
}

pub(crate) fn merged(mut fields: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (fields.as_object_mut(), more) {
        fields.extend(more);
    }
    fields
}
