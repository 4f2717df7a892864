//! KafkaSource: the event for each record of someone else's topic.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use leat_event::kafka::{PARTITION_KEY, claims_event};
use leat_event::{Event, InvalidEvent, Value};
use leat_platform::LogThrottle;

use super::Consumed;

pub const EVENT_TYPE: &str = "dev.knative.kafka.event";
/// The extension that says why a record which claims to be a CloudEvent was not read as one.
const DECODE_ERROR: &str = "leatdecodeerror";

static MALFORMED: LazyLock<LogThrottle> = LazyLock::new(LogThrottle::default);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RecordDecoder {
    pub source: String,
    pub key_type: KeyType,
    /// Knative's `ceOverrides`.
    pub extensions: BTreeMap<String, String>,
    /// Whether a value in the JSON format counts as an event though no header says so.
    pub detects_events: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyType {
    String,
    Int,
    Float,
    Bytes,
}

impl RecordDecoder {
    /// Returns the prefix of an event's `source`, which is followed by `#` and the topic.
    pub fn source_of(namespace: &str, name: &str) -> String {
        format!("/apis/v1/namespaces/{namespace}/kafkasources/{name}")
    }

    /// A record that is a CloudEvent stays as it is. Any other record, including a malformed
    /// CloudEvent, becomes the data of a new event.
    pub(super) fn event(&self, record: &Consumed<'_>) -> Result<Event, InvalidEvent> {
        let decoded = if self.detects_events { record.detect_event() } else { record.event() };
        let event = decoded.or_else(|error| {
            let mut draft =
                record.wrap(&format!("{}#{}", self.source, record.topic), EVENT_TYPE)?;
            if claims_event(record.headers) {
                draft.text(DECODE_ERROR, &error.to_string())?;
                let (topic, partition, offset) = (record.topic.to_owned(), record.partition, record.offset.get());
                MALFORMED.log(move |times| {
                    tracing::warn!(topic, partition, offset, %error, times, "a malformed CloudEvent is sent as a plain record")
                });
            }
            if let Some(key) = record.key.filter(|key| !key.is_empty()) {
                let key = self.key_type.read(key);
                draft.value(PARTITION_KEY, key.clone())?;
                draft.value("key", key)?;
            }
            record.with_headers(draft)
        })?;
        Ok(record.locate(event).with_overrides(&self.extensions))
    }
}

impl KeyType {
    /// Decodes a record's key. A key whose length does not fit its type is read as text.
    fn read(self, key: &[u8]) -> Value<'_> {
        Value::String(match (self, key.try_into(), key.try_into()) {
            (Self::Int, Ok(four), _) => return Value::Integer(i32::from_be_bytes(four)),
            (Self::Float, Ok(four), _) => as_java_prints(f32::from_be_bytes(four)).into(),
            (Self::Float, _, Ok(eight)) => as_java_prints(f64::from_be_bytes(eight)).into(),
            (Self::Bytes, ..) => BASE64_STANDARD.encode(key).into(),
            _ => String::from_utf8_lossy(key),
        })
    }
}

/// Formats a number as Java does, because Knative's source is written in Java and filters match on
/// the text.
fn as_java_prints<F: Copy + Into<f64> + std::fmt::Debug + std::fmt::UpperExp>(number: F) -> String {
    let size = number.into().abs();
    if size == 0.0 || (1e-3..1e7).contains(&size) || !size.is_finite() {
        return format!("{number:?}").replace("inf", "Infinity");
    }
    let text = format!("{number:E}");
    if text.contains('.') { text } else { text.replace('E', ".0E") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_read_as_in_knative() {
        for (kind, key, text) in [
            (KeyType::Int, &(-2_i32).to_be_bytes()[..], "-2"),
            (KeyType::Int, b"12345", "12345"),
            (KeyType::Float, &0.1_f32.to_be_bytes(), "0.1"),
            (KeyType::Float, &3.0_f64.to_be_bytes(), "3.0"),
            (KeyType::Float, &1e7_f64.to_be_bytes(), "1.0E7"),
            (KeyType::Float, &(-1.25e-4_f32).to_be_bytes(), "-1.25E-4"),
            (KeyType::Float, &f64::NEG_INFINITY.to_be_bytes(), "-Infinity"),
            (KeyType::Bytes, &[0xff, 0], "/wA="),
            (KeyType::String, &[b'a', 0xff], "a\u{fffd}"),
        ] {
            assert_eq!(kind.read(key).into_text(), text);
        }
    }
}
