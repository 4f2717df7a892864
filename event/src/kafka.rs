//! The CloudEvents Kafka binding: binary and structured modes.
//!
//! The binding knows only text, so what it would lose goes into headers that other readers ignore:
//!
//! ```text
//! leat_ttl        the TTL that guards against loops, once it is below its maximum
//! leat_hops       the channels that it has passed since the last Broker, if any
//! leat_lineage    in hexadecimal, the delivery within Leat that it comes from, if any
//! leat_as_<name>  "boolean", "integer", or "header " and the bytes as they stood in HTTP
//! ```

use std::borrow::Cow;

use bytes::Bytes;

use crate::draft::TTL;
use crate::field::{Field, Form};
use crate::http::{Format, STRUCTURED, is_context, is_envelope, nests_an_event};
use crate::limits::MAX_FIELDS;
use crate::{Draft, Event, InvalidEvent, Lineage, json, percent};

pub const CONTENT_TYPE: &str = "content-type";
/// The extension that becomes the record's key.
pub const PARTITION_KEY: &str = "partitionkey";
pub const MAX_TOPIC_LEN: usize = 249;

const ATTRIBUTE: &str = "ce_";
const TTL_HEADER: &str = "leat_ttl";
const HOPS: &str = "leat_hops";
const LINEAGE: &str = "leat_lineage";
const FORM: &str = "leat_as_";

/// A record's header. A null value is an empty one.
pub type Header<'a> = (&'a str, &'a [u8]);

pub fn is_topic_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

/// Hands each of the record's headers to `add`, and returns its value.
pub fn encode(event: &Event, format: Format, mut add: impl FnMut(&str, &[u8])) -> Option<Bytes> {
    let binary = format == Format::Binary && !nests_an_event(event);
    let mut name = String::with_capacity(32);
    let mut add = |prefix: &str, rest: &str, value: &[u8]| {
        name.clear();
        name.extend([prefix, rest]);
        add(&name, value);
    };
    for field in event.fields() {
        if field.form == Form::Context {
            add("", field.name(), field.bytes);
            continue;
        }
        let text = field.value().into_text();
        match field.name() {
            _ if !binary => {}
            "datacontenttype" => add("", CONTENT_TYPE, text.as_bytes()),
            name => add(ATTRIBUTE, name, text.as_bytes()),
        }
        if binary && let Some(form) = lost_form(field, &text) {
            add(FORM, field.name(), &form);
        }
    }
    if event.ttl != u8::MAX {
        add("", TTL_HEADER, event.ttl.to_string().as_bytes());
    }
    if event.hops > 0 {
        add("", HOPS, event.hops.to_string().as_bytes());
    }
    if let Some(lineage) = event.lineage {
        add("", LINEAGE, format!("{:x}", lineage.to_number()).as_bytes());
    }
    if !binary {
        add("", CONTENT_TYPE, STRUCTURED.as_bytes());
        return Some(json::encode(event).into());
    }
    if event.implied_json {
        add("", CONTENT_TYPE, b"application/json");
    }
    event.data.clone()
}

fn lost_form(field: Field<'_>, text: &str) -> Option<Cow<'static, [u8]>> {
    match field.form {
        Form::Boolean => Some(b"boolean".into()),
        Form::Integer => Some(b"integer".into()),
        Form::Header if percent::encode(text.as_bytes(), field.is_verbatim()) != field.bytes => {
            Some([b"header ", field.bytes].concat().into())
        }
        _ => None,
    }
}

/// Decodes a record. It is stored already, so the limits on what a sender may post do not apply.
pub fn decode(headers: &[Header<'_>], value: Option<&[u8]>) -> Result<Event, InvalidEvent> {
    let text = |wanted| str::from_utf8(headers.iter().find(|(name, _)| *name == wanted)?.1).ok();
    let hops = text(HOPS).and_then(|text| text.parse().ok());
    let lineage =
        text(LINEAGE).and_then(|text| Lineage::from_number(u128::from_str_radix(text, 16).ok()?));
    Ok(decode_content(headers, value)?.with_hops(hops.unwrap_or(0)).with_lineage(lineage))
}

/// Whether a record says that it is a CloudEvent, even if it is malformed.
pub fn claims_event(headers: &[Header<'_>]) -> bool {
    headers.iter().any(|(name, value)| {
        matches!(*name, "ce_specversion" | "ce-specversion")
            || (name.eq_ignore_ascii_case(CONTENT_TYPE) && is_envelope(value))
    })
}

fn decode_content(headers: &[Header<'_>], value: Option<&[u8]>) -> Result<Event, InvalidEvent> {
    let mut draft = Draft::stored();
    for &(name, bytes) in headers {
        if name == TTL_HEADER {
            draft.attribute(TTL, Form::Text, bytes)?;
        } else if is_context(name) {
            draft.context(name, bytes)?;
        }
    }
    let content_type = headers.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(CONTENT_TYPE));
    if let Some((_, content_type)) = content_type.filter(|(_, bytes)| is_envelope(bytes)) {
        return match json::essence(&String::from_utf8_lossy(content_type)).as_str() {
            STRUCTURED => json::decode_onto(draft, value.unwrap_or_default()),
            _ => Err(InvalidEvent::new(format!(
                "the only event format for a message is {STRUCTURED}"
            ))),
        };
    }
    let forms = headers.iter().filter_map(|&(name, note)| Some((name.strip_prefix(FORM)?, note)));
    let forms: Vec<_> = forms.take(MAX_FIELDS).collect();
    // Spring writes the prefix of the HTTP binding in some versions, and writes values as JSON.
    let version = |prefix: &str| {
        headers.iter().find(|(name, _)| name.strip_prefix(prefix) == Some("specversion"))
    };
    let prefix =
        if version(ATTRIBUTE).is_none() && version("ce-").is_some() { "ce-" } else { ATTRIBUTE };
    let quotes_all = version(prefix).is_some_and(|(_, text)| text.starts_with(b"\""));
    for header @ &(name, text) in headers {
        let name = match name.strip_prefix(prefix) {
            Some("datacontenttype") if content_type.is_some() => continue,
            Some(name) => name,
            None if content_type.is_some_and(|last| std::ptr::eq(last, header)) => {
                "datacontenttype"
            }
            None => continue,
        };
        let is_quoted = text.starts_with(b"\"")
            && (quotes_all || matches!(name, "source" | "dataschema" | "time"));
        let unquoted = is_quoted.then(|| serde_json::from_slice::<String>(text).ok()).flatten();
        let text = unquoted.as_ref().map_or(text, String::as_bytes);
        let kept = kept_form(&forms, name, text);
        let (form, bytes) = kept.unwrap_or((Form::Text, text));
        // Names are lowercased as in HTTP, where the case of a header's name is lost anyway.
        let lowered =
            name.contains(|c: char| c.is_ascii_uppercase()).then(|| name.to_ascii_lowercase());
        draft.attribute(lowered.as_deref().unwrap_or(name), form, bytes)?;
    }
    if let Some(value) = value {
        draft.data(Bytes::copy_from_slice(value));
    }
    draft.finish()
}

/// Reads an attribute's `leat_as_` header. A program in between may have changed the attribute and
/// copied that header, so it counts only while the two agree.
fn kept_form<'a>(forms: &[Header<'a>], name: &str, text: &'a [u8]) -> Option<(Form, &'a [u8])> {
    let (_, note) = forms.iter().find(|(attribute, _)| *attribute == name)?;
    let (form, bytes) = match *note {
        b"boolean" => (Form::Boolean, text),
        b"integer" => (Form::Integer, text),
        note => (Form::Header, note.strip_prefix(b"header ")?),
    };
    let field = Field { form, name: name.as_bytes(), bytes };
    (field.value().into_text().as_bytes() == text).then_some((form, bytes))
}
