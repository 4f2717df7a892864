//! The CloudEvents JSON format. `data` is never parsed into values, so its bytes stay as sent.

use std::fmt;
use std::marker::PhantomData;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::draft::is_core;
use crate::error::excerpt;
use crate::limits::{EXTENDED, MAX_FIELDS};
use crate::{Draft, Event, InvalidEvent, MAX_ATTRIBUTES, Value};

/// The most events in one batch.
pub const MAX_BATCH_EVENTS: usize = 10_000;
/// The members that may stand beside an event's attributes: the data, and what describes it.
const DATA_MEMBERS: usize = 4;
/// Text data is written as base64 if its escaped form would be this much longer than that.
const MAX_ESCAPE_BYTES: usize = 64 * 1024;
/// Room for `MAX_ESCAPE_BYTES`, and for the largest attributes with each byte escaped to six.
const ENVELOPE_BYTES: usize = 1024 * 1024;

/// The most that [`encode`] writes for an event with `data_len` bytes of data.
pub fn max_len(data_len: usize) -> usize {
    base64_len(data_len) + ENVELOPE_BYTES
}

fn base64_len(len: usize) -> usize {
    len.div_ceil(3) * 4
}

pub fn decode(json: &[u8]) -> Result<Event, InvalidEvent> {
    decode_onto(Draft::received(), json)
}

/// Decodes an event that a channel holds, whatever the size of its attributes.
pub fn decode_stored(json: &[u8]) -> Result<Event, InvalidEvent> {
    decode_onto(Draft::stored(), json)
}

/// Decodes a batch; one bad event refuses them all.
pub fn decode_batch(json: &[u8]) -> Result<Vec<Event>, InvalidEvent> {
    decode_batch_onto(|| Ok(Draft::received()), json)
}

pub(crate) fn decode_batch_onto(
    start: impl Fn() -> Result<Draft, InvalidEvent>,
    json: &[u8],
) -> Result<Vec<Event>, InvalidEvent> {
    let Batch(items) = parse(json, "a JSON batch of events")?;
    let decode_item = |(index, item): (usize, &RawValue)| {
        decode_onto(start()?, item.get().as_bytes())
            .map_err(|error| InvalidEvent { index: Some(index), ..error })
    };
    items.into_iter().enumerate().map(decode_item).collect()
}

pub(crate) fn decode_onto(mut draft: Draft, json: &[u8]) -> Result<Event, InvalidEvent> {
    let Members(members) = parse(json, "a JSON event")?;
    let member = |wanted: &str| members.iter().find(|(name, _)| name == wanted).map(|m| m.1.get());
    // Version 0.3 marks base64 data with an attribute instead of `data_base64`.
    let legacy_base64 = member("specversion") == Some("\"0.3\"")
        && member("datacontentencoding").is_some_and(|e| e.eq_ignore_ascii_case("\"base64\""));
    let mut data: Option<(&str, &str)> = None;
    for (name, raw) in &members {
        match (name.as_str(), raw.get()) {
            ("datacontentencoding", _) if legacy_base64 => {}
            ("data", "null") if member("data_base64").is_some_and(|raw| raw != "null") => {}
            (name, "null") if name != "data" => {}
            (name @ ("data" | "data_base64"), raw) => {
                if data.replace((name, raw)).is_some() {
                    return Err(InvalidEvent::attribute(name, "repeats the data; send it once"));
                }
            }
            (name, raw) => {
                let mut lowered = name.to_ascii_lowercase();
                // Debezium sends both `iodebeziumtxid` and `iodebeziumtxId`, with different values.
                if lowered != name
                    && !is_core(&lowered)
                    && member(&lowered).is_some_and(|raw| raw != "null")
                {
                    lowered.push('2');
                }
                draft.value(&lowered, attribute_value(name, raw)?)?;
            }
        }
    }
    match data {
        Some(("data", raw)) if !legacy_base64 => set_plain_data(&mut draft, raw)?,
        Some((name, raw)) => {
            let decoded = BASE64_STANDARD.decode(string(name, raw)?);
            draft.data(decoded.map_err(|error| {
                InvalidEvent::attribute(name, format!("is not valid base64: {error}"))
            })?);
        }
        None => {}
    }
    draft.finish()
}

fn set_plain_data(draft: &mut Draft, raw: &str) -> Result<(), InvalidEvent> {
    let content_type = draft.get("datacontenttype").map(|field| field.value().into_text());
    match content_type.map(|media_type| is_json(&media_type)) {
        Some(false) if raw == "null" => return Ok(()),
        Some(false) if raw.starts_with('"') => {
            draft.data(string("data", raw)?);
            return Ok(());
        }
        Some(_) => {}
        None => draft.imply_json(),
    }
    draft.data(raw.to_owned());
    Ok(())
}

fn attribute_value(name: &str, raw: &str) -> Result<Value<'static>, InvalidEvent> {
    match raw {
        "true" | "false" => Ok(Value::Boolean(raw == "true")),
        _ if raw.starts_with('"') => Ok(Value::String(string(name, raw)?.into())),
        _ if raw.starts_with(['{', '[']) => {
            let expected = "must be a string, a boolean or a number";
            Err(InvalidEvent::attribute(name, format!("{expected}, not {}", excerpt(raw))))
        }
        _ if let Ok(number) = raw.parse() => Ok(Value::Integer(number)),
        _ if is_core(&name.to_ascii_lowercase()) => {
            Err(InvalidEvent::attribute(name, "must be a string"))
        }
        // CloudEvents has only 32-bit integers, and JavaScript's SDK sends any number. Its digits
        // are kept as text.
        _ => Ok(Value::String(raw.to_owned().into())),
    }
}

fn string(name: &str, raw: &str) -> Result<String, InvalidEvent> {
    serde_json::from_str(raw)
        .map_err(|error| InvalidEvent::attribute(name, format!("is not a valid string: {error}")))
}

fn parse<'a, T: Deserialize<'a>>(json: &'a [u8], what: &str) -> Result<T, InvalidEvent> {
    serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)).map_err(|e| {
        let cause: String = e.to_string().chars().take(200).collect();
        InvalidEvent::new(format!("the body is not {what}: {cause}"))
    })
}

pub fn encode(event: &Event) -> Vec<u8> {
    encode_with(event, |_| true)
}

/// Joins JSON values into an array, such as encoded events into a batch.
pub fn array_of(items: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut array =
        Vec::with_capacity(items.iter().map(|item| item.as_ref().len() + 1).sum::<usize>() + 2);
    array.push(b'[');
    for (index, item) in items.iter().enumerate() {
        array.extend((index > 0).then_some(b','));
        array.extend_from_slice(item.as_ref());
    }
    array.push(b']');
    array
}

/// Encodes an event without a line break, and such that decoding gives the same bytes of data.
pub fn encode_line(event: &Event) -> Vec<u8> {
    encode_with(event, |json| json.trim() == json && !json.contains(['\n', '\r']))
}

/// JSON data is written as it is if `is_fit` accepts it, and otherwise as base64.
fn encode_with(event: &Event, is_fit: impl Fn(&str) -> bool) -> Vec<u8> {
    let mut out = Vec::with_capacity(event.stored_len() + 64);
    let mut member = |name: &str, json: &[u8]| {
        out.push(if out.is_empty() { b'{' } else { b',' });
        // Names are letters and digits, so they need no escaping.
        for part in [b"\"", name.as_bytes(), b"\":", json] {
            out.extend_from_slice(part);
        }
    };
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    for (name, value) in event.attributes() {
        match value {
            Value::String(text) => member(name, quoted(&text).as_bytes()),
            typed => member(name, typed.into_text().as_bytes()),
        }
    }
    if event.is_extended() {
        member(EXTENDED, b"true");
    }
    if let Some(data) = event.data() {
        let media_type = event.content_type().unwrap_or_default();
        let is_legacy = event.text("specversion").as_deref() == Some("0.3");
        let encoding = event.text("datacontentencoding").filter(|_| is_legacy);
        let claims_base64 =
            encoding.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("base64"));
        let text = str::from_utf8(data).ok().filter(|_| !claims_base64);
        let is_value = |text: &str| {
            is_json(&media_type) && is_fit(text) && serde_json::from_str::<&RawValue>(text).is_ok()
        };
        let is_short = |json: &String| json.len() <= base64_len(data.len()) + MAX_ESCAPE_BYTES;
        if text.is_some_and(is_value) {
            member("data", data);
        } else if let Some(json) =
            text.filter(|_| is_text(&media_type)).map(quoted).filter(is_short)
        {
            member("data", json.as_bytes());
        } else {
            // Only data that is written as a JSON value implies its type, so base64 has to state
            // it.
            if event.implied_json {
                member("datacontenttype", b"\"application/json\"");
            }
            let marks_base64 = is_legacy && encoding.is_none();
            if marks_base64 {
                member("datacontentencoding", b"\"base64\"");
            }
            let name = if marks_base64 || claims_base64 { "data" } else { "data_base64" };
            member(name, quoted(&BASE64_STANDARD.encode(data)).as_bytes());
        }
    }
    out.push(b'}');
    out
}

/// The media type without its parameters, in lower case.
pub fn essence(media_type: &str) -> String {
    media_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

/// Whether data of this media type is a JSON value.
pub(crate) fn is_json(media_type: &str) -> bool {
    let essence = essence(media_type);
    essence.ends_with("/json") || essence.ends_with("+json")
}

fn is_text(media_type: &str) -> bool {
    let essence = essence(media_type);
    !is_json(&essence) && (essence.starts_with("text/") || essence.ends_with("xml"))
}

/// An object's members in order, repeats included.
struct Members<'a>(Vec<(String, &'a RawValue)>);

struct Batch<'a>(Vec<&'a RawValue>);

/// Collects a [`Members`] or a [`Batch`], and gives up as soon as it is too long.
struct Bounded<T>(PhantomData<T>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Bounded::<Self>(PhantomData))
    }
}

impl<'de> Visitor<'de> for Bounded<Members<'de>> {
    type Value = Members<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object (an array needs application/cloudevents-batch+json)")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some(member) = map.next_entry()? {
            if members.len() > MAX_FIELDS + DATA_MEMBERS {
                return Err(de::Error::custom(format!("more than {MAX_ATTRIBUTES} attributes")));
            }
            members.push(member);
        }
        Ok(Members(members))
    }
}

impl<'de> Deserialize<'de> for Batch<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Bounded::<Self>(PhantomData))
    }
}

impl<'de> Visitor<'de> for Bounded<Batch<'de>> {
    type Value = Batch<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array (a single event needs application/cloudevents+json)")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = seq.next_element()? {
            if items.len() == MAX_BATCH_EVENTS {
                return Err(de::Error::custom(format!("more than {MAX_BATCH_EVENTS} events")));
            }
            items.push(item);
        }
        Ok(Batch(items))
    }
}
