//! Assembles and validates an event. Every decoder ends here, so all encodings share one set of
//! rules.

use bytes::Bytes;

use crate::error::excerpt;
use crate::field::{Field, Fields, Form};
use crate::limits::{self, EXTENDED, MAX_FIELDS};
use crate::time::{is_rfc3339, to_rfc3339};
use crate::{Event, InvalidEvent, Value, percent};

const REQUIRED: [&str; 4] = ["specversion", "id", "source", "type"];
const OPTIONAL: [&str; 4] = ["subject", "time", "dataschema", "datacontenttype"];
pub(crate) const TTL: &str = "knativebrokerttl";

/// An event under construction.
#[derive(Debug)]
pub struct Draft {
    fields: Vec<u8>,
    /// The [`core_bit`] of each attribute so far.
    core_bits: u8,
    count: usize,
    bytes: usize,
    data: Option<Bytes>,
    implied_json: bool,
    ttl: u8,
    limit: Limit,
}

/// When the limits on attributes apply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Limit {
    /// An attribute that does not fit is refused, and the draft can go on without it.
    EachAttribute,
    /// A received event is measured once it is whole, since any attribute may extend the limits.
    Whole { is_extended: bool },
    /// An event that is already stored is not refused for its size.
    Waived,
}

impl Default for Draft {
    fn default() -> Self {
        let (fields, limit) = (Vec::with_capacity(256), Limit::EachAttribute);
        Self {
            fields,
            core_bits: 0,
            count: 0,
            bytes: 0,
            data: None,
            implied_json: false,
            ttl: u8::MAX,
            limit,
        }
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
        self.check_required()?;
        self.finish_checked()
    }

    pub(crate) fn check_required(&self) -> Result<(), InvalidEvent> {
        let missing = REQUIRED.into_iter().find(|name| self.core_bits & core_bit(name) == 0);
        missing.map_or(Ok(()), |name| Err(InvalidEvent::attribute(name, "is required but missing")))
    }

    /// Finishes a draft that has passed [`check_required`](Self::check_required).
    pub(crate) fn finish_checked(self) -> Result<Event, InvalidEvent> {
        // The exact measure never exceeds the running totals, so it is taken only if those are over
        // a limit.
        if let Limit::Whole { is_extended } = self.limit
            && limits::exceeded(self.count, self.bytes).is_some()
        {
            limits::check(Fields(&self.fields), is_extended)?;
        }
        let Self { fields, data, implied_json, ttl, .. } = self;
        Ok(Event { fields: fields.into(), data, implied_json, ttl, hops: 0, lineage: None })
    }

    pub(crate) fn received() -> Self {
        Self { limit: Limit::Whole { is_extended: false }, ..Self::default() }
    }

    pub(crate) fn stored() -> Self {
        Self { limit: Limit::Waived, ..Self::default() }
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
        if name == EXTENDED {
            if let Limit::Whole { is_extended } = &mut self.limit {
                *is_extended = true;
            }
            return Ok(());
        }
        let core_bit = core_bit(name);
        if core_bit == 0 {
            check_extension_name(name)?;
        } else if is_plainly_valid(name, bytes) {
            // This is the usual case, and it spares decoding the value.
        } else if bytes.is_empty() && OPTIONAL.contains(&name) {
            return Ok(());
        } else if let Err(cause) = check_core(name, &field.value().into_text()) {
            let time = (name == "time").then(|| to_rfc3339(&field.value().into_text())).flatten();
            return self.text(name, &time.ok_or_else(|| refuse(cause))?);
        }
        if self.core_bits & core_bit != 0 || (core_bit == 0 && self.get(name).is_some()) {
            return Err(refuse("is given more than once; send one value".into()));
        }
        self.push(field).inspect(|()| self.core_bits |= core_bit)
    }

    fn push(&mut self, field: Field<'_>) -> Result<(), InvalidEvent> {
        let (count, bytes) = (self.count + 1, self.bytes + field.name.len() + field.bytes.len());
        let exceeded = if field.name.len() > usize::from(u8::MAX) {
            Some(format!("{} characters in a name", u8::MAX))
        } else if self.limit == Limit::EachAttribute || count > MAX_FIELDS {
            limits::exceeded(count, bytes)
        } else {
            None
        };
        if let Some(limit) = exceeded {
            return Err(limits::refusal(field.name(), &limit));
        }
        (self.count, self.bytes) = (count, bytes);
        field.write(&mut self.fields);
        Ok(())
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

pub(crate) fn is_core(name: &str) -> bool {
    core_bit(name) != 0
}

/// Returns a different bit for each attribute of the specification, and zero for an extension.
fn core_bit(name: &str) -> u8 {
    REQUIRED.iter().chain(&OPTIONAL).position(|core| *core == name).map_or(0, |index| 1 << index)
}

fn is_plainly_valid(name: &str, bytes: &[u8]) -> bool {
    match name {
        "specversion" => bytes == b"1.0",
        "time" => false,
        _ => !bytes.is_empty() && percent::is_plain(bytes),
    }
}

fn check_core(name: &str, text: &str) -> Result<(), String> {
    let expected = match name {
        _ if text.trim().is_empty() && name != "subject" => return Err("must not be empty".into()),
        "specversion" if !matches!(text, "1.0" | "0.3") => "\"1.0\" or \"0.3\"",
        "time" if !is_rfc3339(text) => "an RFC 3339 time such as 2026-01-31T12:00:00Z",
        // The specification wants an absolute dataschema, but Azure sends "#".
        "source" | "dataschema" if text.contains(char::is_control) => "a URI reference",
        "datacontenttype" if text.contains(|c: char| c.is_control() && c != '\t') => "a media type",
        _ => return Ok(()),
    };
    Err(format!("must be {expected}, not {:?}", excerpt(text)))
}

fn parse_ttl(text: &str) -> Result<u8, String> {
    match text.parse::<i64>() {
        Ok(..=0) => Err("is used up, so the event has gone round a loop".into()),
        Ok(ttl) => Ok(u8::try_from(ttl).unwrap_or(u8::MAX)),
        Err(_) => Err(format!("must be an integer, not {:?}", excerpt(text))),
    }
}
