//! The CloudEvents HTTP binding: binary, structured and batch modes.

use std::borrow::Cow;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::event::MEMORY_OVERHEAD;
use crate::field::{Field, Form};
use crate::limits::EXTENDED;
use crate::{Draft, Event, InvalidEvent, json, percent};

pub const STRUCTURED: &str = "application/cloudevents+json";
pub const BATCH: &str = "application/cloudevents-batch+json";
/// Decoding a larger body could hold up the async runtime for over a millisecond.
pub const INLINE_DECODE_BYTES: usize = 256 * 1024;

/// A batch copies its trace headers into every event, so their size multiplies.
const MAX_BATCH_CONTEXT_BYTES: usize = 8 * 1024;
const SHORTEST_JSON_EVENT: usize =
    r#"{"specversion":"1.0","id":"1","source":"/","type":"t"}"#.len();
/// An event that exceeds either of these limits is sent in structured mode. With the headers that a
/// delivery adds, more would not fit what Leat's own listener accepts.
const MAX_BINARY_HEADERS: usize = 276;
const MAX_BINARY_HEADER_BYTES: usize = 208 * 1024;

/// How one event is written into a message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Binary,
    Structured,
}

/// The type of an event that only wraps a body which is not a CloudEvent.
pub const BARE: &str = "dev.leat.bare";

/// Has a body that claims no event decode as the data of one with the type [`BARE`].
pub fn mark_bare(headers: &mut HeaderMap, id: &str) {
    if !claims_event(headers) {
        let attributes =
            [("ce-specversion", "1.0"), ("ce-id", id), ("ce-source", "/leat"), ("ce-type", BARE)];
        for (name, value) in attributes {
            headers.extend(value.parse().ok().map(|value| (HeaderName::from_static(name), value)));
        }
    }
}

/// Whether a response claims to carry events, even if they are malformed.
pub fn claims_event(headers: &HeaderMap) -> bool {
    is_enveloped(headers)
        || headers.contains_key("ce-specversion")
        || (headers.contains_key("ce-id") && headers.contains_key("ce-type"))
}

/// Whether the body is to hold whole events, in structured or batch mode.
pub fn is_enveloped(headers: &HeaderMap) -> bool {
    envelope_type(headers).is_some()
}

/// Whether the body is one event in the JSON format.
pub fn is_structured(headers: &HeaderMap) -> bool {
    envelope_type(headers).as_deref() == Some(STRUCTURED)
}

/// Reads the events of a request or response: one, or any number in batch mode.
pub fn decode(headers: &HeaderMap, body: Bytes) -> Result<Vec<Event>, InvalidEvent> {
    match envelope_type(headers).as_deref() {
        None => Ok(vec![decode_binary(headers, body)?]),
        Some(STRUCTURED) => Ok(vec![json::decode_onto(with_context(headers)?, &body)?]),
        Some(BATCH) => {
            let size = context_len(headers);
            if size > MAX_BATCH_CONTEXT_BYTES {
                return Err(InvalidEvent::new(format!(
                    "the trace headers of a batch may take {MAX_BATCH_CONTEXT_BYTES} bytes, \
                     not {size}; shorten them or post the events singly"
                )));
            }
            json::decode_batch_onto(|| with_context(headers), &body)
        }
        Some(other) => Err(InvalidEvent::new(format!(
            "the event format {other:?} is not supported; use {STRUCTURED}, {BATCH} or binary mode"
        ))),
    }
}

/// The most memory that a body of that length takes while it is [decoded](decode).
pub fn most_decoded_len(headers: &HeaderMap, body_len: usize) -> usize {
    match envelope_type(headers).as_deref() {
        None => body_len,
        Some(BATCH) => {
            let events = (body_len / SHORTEST_JSON_EVENT).min(json::MAX_BATCH_EVENTS);
            let context = context_len(headers).min(MAX_BATCH_CONTEXT_BYTES);
            3 * body_len + events * (2 * context + MEMORY_OVERHEAD)
        }
        Some(_) => 3 * body_len,
    }
}

fn context_len(headers: &HeaderMap) -> usize {
    let context = headers.iter().filter(|(name, _)| is_context(name.as_str()));
    context.map(|(name, value)| name.as_str().len() + value.len()).sum()
}

fn envelope_type(headers: &HeaderMap) -> Option<String> {
    let content_type = headers.get(CONTENT_TYPE)?.as_bytes();
    is_envelope(content_type).then(|| json::essence(&String::from_utf8_lossy(content_type)))
}

pub(crate) fn is_envelope(content_type: &[u8]) -> bool {
    const PREFIX: &[u8] = b"application/cloudevents";
    content_type.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

fn decode_binary(headers: &HeaderMap, body: Bytes) -> Result<Event, InvalidEvent> {
    let mut draft = with_context(headers)?;
    for (name, value) in headers {
        let attribute = match name.as_str().strip_prefix("ce-") {
            Some("datacontenttype") if headers.contains_key(CONTENT_TYPE) => continue,
            Some(attribute) => attribute,
            None if name == CONTENT_TYPE => "datacontenttype",
            None => continue,
        };
        draft.attribute(attribute, Form::Header, value.as_bytes())?;
    }
    if !body.is_empty() {
        draft.data(body);
    }
    if let Err(mut error) = draft.check_required() {
        let name = error.attribute.as_deref().unwrap_or_default();
        error.cause +=
            &format!("; set the ce-{name} header, or post a whole event as {STRUCTURED}");
        return Err(error);
    }
    draft.finish_checked()
}

fn with_context(headers: &HeaderMap) -> Result<Draft, InvalidEvent> {
    let mut draft = Draft::received();
    for (name, value) in headers.iter().filter(|(name, _)| is_context(name.as_str())) {
        draft.context(name.as_str(), value.as_bytes())?;
    }
    Ok(draft)
}

/// The headers that Knative passes from producer to subscriber.
pub(crate) fn is_context(name: &str) -> bool {
    matches!(name, "traceparent" | "tracestate" | "baggage" | "b3" | "x-request-id")
        || name.starts_with("x-b3-")
        || name.starts_with("knative-")
}

/// Whether the data's content type is itself a CloudEvents format. In binary mode, a receiver would
/// mistake such data for the event.
pub(crate) fn nests_an_event(event: &Event) -> bool {
    event.fields().any(|field| field.is_attribute("datacontenttype") && is_envelope(field.bytes))
}

/// Adds the event's headers to `headers` and returns the body.
pub fn encode(event: &Event, format: Format, headers: &mut HeaderMap) -> Bytes {
    let binary = format == Format::Binary && !nests_an_event(event) && fits_headers(event);
    for field in event.fields().filter(|field| binary || field.form == Form::Context) {
        if let Some((name, value)) = header_name(field).zip(header_value(event, field)) {
            headers.append(name, value);
        }
    }
    if !binary {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(STRUCTURED));
        return json::encode(event).into();
    }
    if event.implied_json {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    if event.is_extended() {
        headers.extend(
            HeaderName::try_from(format!("ce-{EXTENDED}"))
                .ok()
                .map(|name| (name, HeaderValue::from_static("true"))),
        );
    }
    event.data.clone().unwrap_or_default()
}

fn fits_headers(event: &Event) -> bool {
    let size = |field: Field<'_>| {
        field.name.len() + header_value(event, field).map_or(0, |value| value.len())
    };
    event.has_few_attributes()
        || (event.fields().count() <= MAX_BINARY_HEADERS
            && event.fields().map(size).sum::<usize>() <= MAX_BINARY_HEADER_BYTES)
}

fn header_name(field: Field<'_>) -> Option<HeaderName> {
    // The usual names are constants, which spares an allocation for each.
    Some(match field.name {
        name if field.form == Form::Context => HeaderName::from_bytes(name).ok()?,
        b"datacontenttype" => CONTENT_TYPE,
        b"specversion" => const { HeaderName::from_static("ce-specversion") },
        b"id" => const { HeaderName::from_static("ce-id") },
        b"source" => const { HeaderName::from_static("ce-source") },
        b"type" => const { HeaderName::from_static("ce-type") },
        b"time" => const { HeaderName::from_static("ce-time") },
        b"subject" => const { HeaderName::from_static("ce-subject") },
        b"knativearrivaltime" => const { HeaderName::from_static("ce-knativearrivaltime") },
        name => HeaderName::from_bytes(&[b"ce-", name].concat()).ok()?,
    })
}

fn header_value(event: &Event, field: Field<'_>) -> Option<HeaderValue> {
    let bytes = match field.form {
        Form::Text if !percent::is_plain(field.bytes) => match percent::to_text(field.bytes) {
            Cow::Borrowed(text) => percent::encode(text.as_bytes(), field.is_verbatim()),
            Cow::Owned(text) => {
                percent::encode(text.as_bytes(), field.is_verbatim()).to_vec().into()
            }
        },
        _ => Cow::Borrowed(field.bytes),
    };
    let bytes = match bytes {
        Cow::Borrowed(bytes) => event.fields.slice_ref(bytes),
        Cow::Owned(bytes) => bytes.into(),
    };
    HeaderValue::from_maybe_shared(bytes).ok()
}
