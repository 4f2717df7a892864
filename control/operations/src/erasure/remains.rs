//! What an erasure cannot remove.

use jiff::Timestamp;
use leat_channel::{Record, Retention};
use leat_resources::Key;
use serde::Serialize;
use serde_json::{Value, json};

use crate::names::short_name;

#[derive(Debug, Default, Serialize)]
pub(super) struct Remains(Vec<Value>);

/// Matches in a log that cannot erase them.
#[derive(Debug, Default)]
pub(super) struct Kept {
    pub count: u64,
    pub newest: Option<Timestamp>,
}

impl Remains {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes something that has no known end.
    pub fn add(&mut self, key: Option<&Key>, what: impl Into<String>) {
        self.push(key, what.into(), None);
    }

    pub fn add_kept(
        &mut self,
        key: &Key,
        Kept { count, newest }: Kept,
        what: &str,
        Retention { place, time, condition, .. }: Retention,
    ) {
        let Some(newest) = newest else { return };
        let until = time.and_then(|time| newest.checked_add(time).ok());
        let end = until.map_or("with no known end".into(), |until| format!("until {until:.0}"));
        self.push(Some(key), format!("{count} {what} in {place}, {end}; {condition}"), until);
    }

    /// A later pass may meet the same obstacle again.
    fn push(&mut self, key: Option<&Key>, what: String, until: Option<Timestamp>) {
        let (namespace, channel) = key.map(|key| (&key.namespace, short_name(key))).unzip();
        let part =
            json!({"namespace": namespace, "channel": channel, "what": what, "until": until});
        if !self.0.contains(&part) {
            self.0.push(part);
        }
    }
}

impl Kept {
    pub fn add(&mut self, record: &Record) {
        (self.count, self.newest) = (self.count + 1, self.newest.max(Some(record.stored_at)));
    }
}
