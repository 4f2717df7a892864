//! Reads the protobuf in which Go's typed clients send Kubernetes' own kinds, by the table in `messages.txt`.

use std::collections::HashMap;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::encoding::{WireType, decode_key, decode_varint};
use serde_json::{Map, Value, json};

pub(super) const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";

/// The messages of the envelope, and those whose JSON is a scalar.
const OWN_MESSAGES: &str = "Envelope 1::TypeMeta 2:raw:bytes\nTypeMeta 1:apiVersion 2:kind\nQuantity 1:text\nIntOrString 1:isText:bool 2:number:int? 3:text\nOther";

/// Each field's name and type, by its number.
type Fields = HashMap<u32, (&'static str, &'static str)>;

static MESSAGES: LazyLock<HashMap<&str, Fields>> = LazyLock::new(|| {
    let field = |text: &'static str| {
        let mut parts = text.split(':');
        Some((parts.next()?.parse().ok()?, (parts.next()?, parts.next().unwrap_or("string"))))
    };
    let lines = include_str!("messages.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .chain(OWN_MESSAGES.lines());
    let messages = lines
        .map(str::split_whitespace)
        .filter_map(|mut words| Some((words.next()?, words.filter_map(field).collect())));
    messages.collect()
});

enum Wire<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

pub(super) fn decode(bytes: &[u8]) -> Result<Value, String> {
    let invalid = || "is not valid protobuf of Kubernetes".to_owned();
    let mut document = bytes
        .strip_prefix(b"k8s\0")
        .and_then(|bytes| message("Envelope", bytes))
        .ok_or_else(invalid)?;
    let raw = document.remove("raw").and_then(|raw| BASE64_STANDARD.decode(raw.as_str()?).ok());
    let kind = document.get("kind").and_then(Value::as_str).unwrap_or_default();
    if !MESSAGES.contains_key(kind) {
        return Err(format!("is a {kind:?} in protobuf; send it as JSON"));
    }
    let content = message(kind, &raw.unwrap_or_default()).ok_or_else(invalid)?;
    document.extend(content);
    Ok(document.into())
}

/// Splits a message into its fields, each with its number.
fn split(mut bytes: &[u8]) -> Option<Vec<(u32, Wire<'_>)>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let ((number, wire), varint) =
            (decode_key(&mut bytes).ok()?, decode_varint(&mut bytes).ok()?);
        fields.push((
            number,
            match wire {
                WireType::Varint => Wire::Number(varint),
                WireType::LengthDelimited => {
                    Wire::Bytes(bytes.split_off(..usize::try_from(varint).ok()?)?)
                }
                _ => return None,
            },
        ));
    }
    Some(fields)
}

/// No message of the table holds itself, so the depth is bounded.
fn message(name: &str, bytes: &[u8]) -> Option<Map<String, Value>> {
    let (known, mut fields) = (MESSAGES.get(name)?, Map::new());
    for (number, wire) in split(bytes)? {
        let Some((name, kind)) = known.get(&number) else { continue };
        if let Some(item) = kind.strip_prefix('[') {
            fields.entry(*name).or_insert(json!([])).as_array_mut()?.push(value(item, &wire)?);
        } else if let (Some(item), Wire::Bytes(entry)) = (kind.strip_prefix('{'), &wire) {
            let entry = split(entry)?;
            let part = |wanted| {
                entry
                    .iter()
                    .find(|(number, _)| *number == wanted)
                    .map_or(&Wire::Bytes(&[]), |(_, wire)| wire)
            };
            fields.entry(*name).or_insert(json!({}))[value("string", part(1))?.as_str()?] =
                value(item, part(2))?;
        } else {
            // Go writes the fields that are not set too, as zero.
            match value(kind.trim_end_matches('?'), &wire)? {
                Value::Object(inner) if name.is_empty() => fields.extend(inner),
                zero if !kind.ends_with('?')
                    && [json!(""), json!(0), json!(false)].contains(&zero) => {}
                given => drop(fields.insert((*name).to_owned(), given)),
            }
        }
    }
    Some(fields)
}

fn value(kind: &str, wire: &Wire<'_>) -> Option<Value> {
    Some(match (kind, wire) {
        ("int", Wire::Number(number)) => (*number as i64).into(),
        ("bool", Wire::Number(number)) => (*number != 0).into(),
        (_, Wire::Number(_)) => return None,
        ("string", Wire::Bytes(bytes)) => str::from_utf8(bytes).ok()?.into(),
        ("bytes", Wire::Bytes(bytes)) => BASE64_STANDARD.encode(bytes).into(),
        ("Quantity" | "IntOrString", Wire::Bytes(bytes)) => {
            let mut fields = message(kind, bytes)?;
            let is_text = kind == "Quantity" || fields.contains_key("isText");
            fields.remove(if is_text { "text" } else { "number" }).unwrap_or("".into())
        }
        (_, Wire::Bytes(bytes)) => message(kind, bytes)?.into(),
    })
}
