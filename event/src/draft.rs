//! Assembles and validates an event. Every decoder ends here, so all encodings share one set of
//! rules.

use bytes::Bytes;

use crate::error::excerpt;
use crate::field::{Field, Fields, Form};
use crate::{Event, InvalidEvent, Value};

/// The most attributes and trace headers in one event.
pub const MAX_ATTRIBUTES: usize = 256;
/// The most bytes in the names and values of one event's attributes and trace headers.
pub const MAX_ATTRIBUTE_BYTES: usize = 60 * 1024;

const REQUIRED: [&str; 4] = ["specversion", "id", "source", "type"];
const OPTIONAL: [&str; 4] = ["subject", "time", "dataschema", "datacontenttype"];
pub(crate) const TTL: &str = "knativebrokerttl";

/// An event under construction.
#[derive(Debug)]
pub struct Draft {
    fields: Vec<u8>,
    count: usize,
    bytes: usize,
    data: Option<Bytes>,
    implied_json: bool,
    ttl: u8,
}

impl Default for Draft {
    fn default() -> Self {
        let fields = Vec::with_capacity(256);
        Self { fields, count: 0, bytes: 0, data: None, implied_json: false, ttl: u8::MAX }
    }
}

impl Draft {
    /// Starts a version 1.0 event.
    pub fn new(id: &str, source: &str, kind: &str) -> Result<Self, InvalidEvent> {
        let mut draft = Self::default();
        for (name, text) in REQUIRED.into_iter().zip(["1.0", id, source, kind]) {
            draft.text(name, text)?;
        }
        Ok(draft)
    }

    pub fn text(&mut self, name: &str, text: &str) -> Result<(), InvalidEvent> {
        self.attribute(name, Form::Text, text.as_bytes())
    }

    pub fn value(&mut self, name: &str, value: Value<'_>) -> Result<(), InvalidEvent> {
        let form = match value {
            Value::String(_) => Form::Text,
            _ if is_core(name) => return Err(InvalidEvent::attribute(name, "must be a string")),
            Value::Boolean(_) => Form::Boolean,
            Value::Integer(_) => Form::Integer,
        };
        self.attribute(name, form, value.into_text().as_bytes())
    }

    pub fn data(&mut self, data: impl Into<Bytes>) {
        self.data = Some(data.into());
    }

    pub fn finish(self) -> Result<Event, InvalidEvent> {
        if let Some(name) = REQUIRED.into_iter().find(|name| self.get(name).is_none()) {
            return Err(InvalidEvent::attribute(name, "is required but missing"));
        }
        let Self { fields, data, implied_json, ttl, .. } = self;
        Ok(Event { fields: fields.into(), data, implied_json, ttl })
    }

    pub(crate) fn imply_json(&mut self) {
        self.implied_json = true;
    }

    pub(crate) fn get(&self, name: &str) -> Option<Field<'_>> {
        Fields(&self.fields).find(|field| field.is_attribute(name))
    }

    pub(crate) fn context(&mut self, name: &str, bytes: &[u8]) -> Result<(), InvalidEvent> {
        self.push(Field { form: Form::Context, name: name.as_bytes(), bytes })
    }

    pub(crate) fn attribute(
        &mut self,
        name: &str,
        form: Form,
        bytes: &[u8],
    ) -> Result<(), InvalidEvent> {
        let field = Field { form, name: name.as_bytes(), bytes };
        let refuse = |cause: String| InvalidEvent::attribute(name, cause);
        if name == TTL {
            self.ttl = parse_ttl(&field.value().into_text()).map_err(refuse)?;
            return Ok(());
        }
        if !is_core(name) {
            check_extension_name(name)?;
        } else if bytes.is_empty() && OPTIONAL.contains(&name) {
            return Ok(());
        } else {
            check_core(name, &field.value().into_text()).map_err(refuse)?;
        }
        if self.get(name).is_some() {
            return Err(refuse("is given more than once; send one value".into()));
        }
        self.push(field)
    }

    fn push(&mut self, field: Field<'_>) -> Result<(), InvalidEvent> {
        self.count += 1;
        self.bytes += field.name.len() + field.bytes.len();
        let limit = if self.count > MAX_ATTRIBUTES {
            format!("{MAX_ATTRIBUTES} attributes")
        } else if self.bytes > MAX_ATTRIBUTE_BYTES {
            format!("{MAX_ATTRIBUTE_BYTES} bytes of attributes")
        } else if field.name.len() > usize::from(u8::MAX) {
            format!("{} characters in a name", u8::MAX)
        } else {
            field.write(&mut self.fields);
            return Ok(());
        };
        let cause = format!("passes the limit of {limit}; move such content into the data");
        Err(InvalidEvent::attribute(field.name(), cause))
    }
}

/// Checks that `name` may name an extension attribute.
pub fn check_extension_name(name: &str) -> Result<(), InvalidEvent> {
    let well_formed = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit());
    if name.is_empty() || !well_formed {
        Err(InvalidEvent::attribute(name, "has an invalid name; use only a-z and 0-9"))
    } else if name == "data" || is_core(name) {
        Err(InvalidEvent::attribute(name, "is reserved and cannot name an extension"))
    } else {
        Ok(())
    }
}

fn is_core(name: &str) -> bool {
    REQUIRED.contains(&name) || OPTIONAL.contains(&name)
}

fn check_core(name: &str, text: &str) -> Result<(), String> {
    let expected = match name {
        _ if text.trim().is_empty() && name != "subject" => return Err("must not be empty".into()),
        "specversion" if !matches!(text, "1.0" | "0.3") => "\"1.0\" or \"0.3\"",
        "time" if !is_rfc3339(text) => "an RFC 3339 time such as 2026-01-31T12:00:00Z",
        "dataschema" if !has_scheme(text) => "an absolute URI",
        "source" if text.contains(char::is_control) => "a URI reference",
        "datacontenttype" if text.contains(|c: char| c.is_control() && c != '\t') => "a media type",
        _ => return Ok(()),
    };
    Err(format!("must be {expected}, not {:?}", excerpt(text)))
}

/// jiff checks the values, but it also reads ISO 8601 forms that RFC 3339 leaves out.
fn is_rfc3339(text: &str) -> bool {
    let shaped =
        matches!(
            text.as_bytes(),
            [_, _, _, _, b'-', _, _, b'-', _, _, b'T' | b't', _, _, b':', _, _, b':', _, _, ..]
        ) && matches!(text.as_bytes(), [.., b'Z' | b'z'] | [.., b'+' | b'-', _, _, b':', _, _]);
    // RFC 3339 allows any number of decimals, and jiff nine.
    let whole_seconds = match text.split_once('.') {
        Some((start, rest)) if rest.starts_with(|c: char| c.is_ascii_digit()) => {
            &[start, rest.trim_start_matches(|c: char| c.is_ascii_digit())].concat()
        }
        _ => text,
    };
    shaped && jiff::fmt::temporal::Pieces::parse(whole_seconds).is_ok()
}

fn has_scheme(uri: &str) -> bool {
    uri.split_once(':').is_some_and(|(scheme, _)| {
        scheme.starts_with(|c: char| c.is_ascii_alphabetic())
            && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    })
}

fn parse_ttl(text: &str) -> Result<u8, String> {
    match text.parse::<i64>() {
        Ok(..=0) => Err("is used up, so the event has gone round a loop".into()),
        Ok(ttl) => Ok(u8::try_from(ttl).unwrap_or(u8::MAX)),
        Err(_) => Err(format!("must be an integer, not {:?}", excerpt(text))),
    }
}
