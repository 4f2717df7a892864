//! The types of the events that a channel has stored, from which EventTypes are made.

use std::collections::HashMap;
use std::hash::BuildHasher;

use leat_event::Event;

/// Some producers put an id into each event's source, so the number has to be bounded.
pub const MOST_TYPES: usize = 100;
const MAX_BYTES: usize = 2048;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EventType {
    pub kind: String,
    pub source: String,
    pub schema: String,
}

#[derive(Debug, Default)]
pub(crate) struct SeenTypes(HashMap<u64, EventType>);

impl SeenTypes {
    /// It keeps one more than the limit, which shows that the limit was passed.
    pub fn note(&mut self, event: &Event) {
        let [kind, source] = ["type", "source"].map(|name| event.text(name).unwrap_or_default());
        let hash = self.0.hasher().hash_one((&kind, &source));
        if self.0.len() <= MOST_TYPES && !self.0.contains_key(&hash) {
            let schema = event.text("dataschema").unwrap_or_default();
            if kind.len() + source.len() + schema.len() <= MAX_BYTES {
                self.0.insert(
                    hash,
                    EventType { kind: kind.into(), source: source.into(), schema: schema.into() },
                );
            }
        }
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &EventType> {
        self.0.values()
    }
}
