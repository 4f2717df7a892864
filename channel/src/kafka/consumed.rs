//! From a record in Kafka to an event.

use std::sync::Arc;

use jiff::Timestamp;
use leat_event::kafka::{CONTENT_TYPE, Header};
use leat_event::{Draft, Event, InvalidEvent};

use crate::{Offset, Record};

const UNDECODABLE: &str = "dev.leat.kafka.undecodable";

/// Makes the event of a record. What it refuses is dead-lettered.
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

    /// Adds the extensions with which Knative tells where an event lay.
    pub fn locate(&self, event: Event) -> Event {
        event
            .with_extension("knativekafkapartition", &self.partition.to_string())
            .with_extension("knativekafkaoffset", &self.offset.to_string())
    }

    /// Begins Knative's event for a record that holds none.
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

    /// Finishes what [`wrap`](Self::wrap) began, with the record's headers. Of those that come to
    /// have one name the last counts, and those that an event has no room for are left out.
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

    /// `None` cannot happen, since the wrapper's required attributes are all Leat's own.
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

    /// The value as it is, under a content type that asks nobody to parse it.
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
