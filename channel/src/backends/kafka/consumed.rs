//! Converts a Kafka record to an event.

use std::sync::Arc;

use jiff::Timestamp;
use leat_event::kafka::{CONTENT_TYPE, Header, claims_event};
use leat_event::{Draft, Event, InvalidEvent};

use crate::{Offset, Record, UNDECODABLE};

/// Converts a record to an event. A record that it refuses is dead-lettered.
pub type Decoder = Arc<dyn Fn(&Consumed<'_>) -> Result<Event, InvalidEvent> + Send + Sync>;

/// A record as Kafka has it.
#[derive(Debug, Clone, Copy)]
pub struct Consumed<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: Offset,
    pub time: Timestamp,
    pub key: Option<&'a [u8]>,
    pub headers: &'a [Header<'a>],
    pub value: Option<&'a [u8]>,
}

impl Consumed<'_> {
    /// The CloudEvent that the record holds.
    pub fn event(&self) -> Result<Event, InvalidEvent> {
        leat_event::kafka::decode(self.headers, self.value)
    }

    /// Works like [`event`](Self::event), but also takes an event in the JSON format that no header
    /// announces, as Debezium and Dapr write them.
    pub fn detect_event(&self) -> Result<Event, InvalidEvent> {
        self.event().or_else(|error| {
            let value = self.value.filter(|_| !claims_event(self.headers));
            value.and_then(|json| leat_event::json::decode_stored(json).ok()).ok_or(error)
        })
    }

    /// Adds Knative's extensions for the record's partition and offset.
    pub fn locate(&self, event: Event) -> Event {
        event
            .with_extension("knativekafkapartition", &self.partition.to_string())
            .with_extension("knativekafkaoffset", &self.offset.to_string())
    }

    /// Starts the event in which Knative wraps a record that is not a CloudEvent.
    pub fn wrap(&self, source: &str, kind: &str) -> Result<Draft, InvalidEvent> {
        let Self { partition, offset, .. } = self;
        let mut draft =
            Draft::new(&format!("partition:{partition}/offset:{offset}"), source, kind)?;
        draft.text("subject", &format!("partition:{partition}#{offset}"))?;
        draft.text("time", &self.time.to_string())?;
        if let Some(value) = self.value {
            draft.data(value.to_vec());
        }
        Ok(draft)
    }

    /// Adds the record's headers to a draft from [`wrap`](Self::wrap), and finishes it. If several
    /// headers map to one attribute name, the last wins. Headers that exceed the event's limits are
    /// left out.
    pub fn with_headers(&self, mut draft: Draft) -> Result<Event, InvalidEvent> {
        for (name, value) in self.headers.iter().rev() {
            let text = String::from_utf8_lossy(value);
            let _ = if name.eq_ignore_ascii_case(CONTENT_TYPE) {
                draft.text("datacontenttype", &text.to_lowercase())
            } else {
                let kept = name.chars().filter(char::is_ascii_alphanumeric);
                let name: String = "kafkaheader".chars().chain(kept).collect();
                draft.text(&name.to_ascii_lowercase(), &text)
            };
        }
        draft.finish()
    }

    /// Decodes the record, or wraps it and marks it as defective. The result is never `None`, since
    /// Leat itself sets all of the wrapper's required attributes.
    #[cfg_attr(not(feature = "kafka"), expect(dead_code))]
    pub(super) fn record(&self, decoder: &Decoder) -> Option<Record> {
        let (event, defect) = match decoder(self) {
            Ok(event) => (event, None),
            Err(error) => {
                let defect = format!("the record is not a CloudEvent: {error}");
                (self.undecodable().ok()?, Some(defect.into()))
            }
        };
        Some(Record { offset: self.offset, stored_at: self.time, event, defect })
    }

    /// Wraps the record's raw value in an event, under a content type that no receiver will try to
    /// parse.
    fn undecodable(&self) -> Result<Event, InvalidEvent> {
        let mut draft = self.wrap(&format!("/topics/{}", self.topic), UNDECODABLE)?;
        draft.text("datacontenttype", "application/octet-stream")?;
        let claimed =
            self.headers.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(CONTENT_TYPE));
        for (name, bytes) in [("key", self.key), ("kafkaheadercontenttype", claimed.map(|h| h.1))] {
            let _ = bytes.map(|bytes| draft.text(name, &String::from_utf8_lossy(bytes)));
        }
        self.with_headers(draft)
    }
}
