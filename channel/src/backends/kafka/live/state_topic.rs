//! A compacted topic of one partition, for state that does not fit in commit metadata. This is a
//! stored format.
//!
//! ```text
//! <owner> rules <group> <topic> <partition>    a subscriber's long filter history
//! <owner> retries <group> <topic> <partition>  its parked deliveries, when they are many
//! <owner> metadata <key>                       a text about the channel as a whole
//! <owner> expired                              what retention has taken from backlogs
//! ```
//!
//! The last record of a key counts. The topic is created when it is first written to.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::history::History;
use super::topics::Topics;
use super::writer::Writer;
use crate::backends::kafka::{Consumed, topic_name};
use crate::{LogError, Offset, Partition};

/// Asking Kafka for a topic that it will not create can take seconds, so a refusal is remembered.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(10);
/// Kafka compacts only closed segments, and every start reads the whole topic.
const SEGMENT_BYTES: usize = 16 * 1024 * 1024;
const MAX_KEYS: usize = 100_000;

pub(super) struct StateTopic {
    pub name: String,
    topics: Arc<Topics>,
    writer: Arc<Writer>,
    history: Arc<History>,
    existence: Mutex<Existence>,
    index: Mutex<Index>,
}

enum Existence {
    Unknown,
    Exists,
    Refused(Instant, LogError),
}

#[derive(Default)]
struct Index {
    /// The offset of each key's value.
    values: HashMap<Vec<u8>, Offset>,
    /// Every record below this offset has been indexed.
    end: Offset,
}

impl StateTopic {
    pub fn new(topics: Arc<Topics>, writer: Arc<Writer>, history: Arc<History>) -> Self {
        let name = topic_name(&format!("{}.leat-state", topics.locate(Partition::FIRST).0));
        let (existence, index) = (Mutex::new(Existence::Unknown), Mutex::default());
        Self { name, topics, writer, history, existence, index }
    }

    /// Sets the value of a key, or removes the key if `value` is `None`.
    pub async fn put(&self, key: &str, value: Option<&str>) -> Result<(), LogError> {
        // This also fails at once if the topic is out of reach, where a write would wait.
        if !self.topics.is_usable(&self.name).await? && value.is_none() {
            return Ok(());
        }
        self.create().await?;
        let (key, value) = (self.full_key(key), value.map(str::as_bytes));
        let Err(error) = self.writer.put(&self.name, &key, value, None).await else {
            return Ok(());
        };
        // The topic may have been deleted.
        *self.existence.lock().await = Existence::Unknown;
        Err(LogError::new(format!("cannot write to {}: {error}", self.name)))
    }

    /// Returns the value of each key. All are `None` if the topic is missing or Leat may not access
    /// it.
    pub async fn get(&self, keys: &[String]) -> Result<Vec<Option<String>>, LogError> {
        let mut values = vec![None; keys.len()];
        if keys.is_empty() || !self.topics.is_usable(&self.name).await? {
            return Ok(values);
        }
        let mut index = self.index.lock().await;
        self.catch_up(&mut index).await?;
        for (key, value) in keys.iter().zip(&mut values) {
            let Some(&offset) = index.values.get(self.full_key(key).as_bytes()) else { continue };
            let text = |record: &Consumed<'_>| Some(String::from_utf8_lossy(record.value?).into());
            let (mut found, _) = self.history.scan(&self.name, offset..offset + 1, text).await?;
            let replaced = || LogError::new(format!("{} changed while it was read", self.name));
            *value = Some(found.pop().ok_or_else(replaced)?);
        }
        Ok(values)
    }

    async fn catch_up(&self, index: &mut Index) -> Result<(), LogError> {
        let (first, end) = self.topics.bounds(&self.name, 0).await?;
        if end < index.end {
            // The topic was recreated.
            *index = Index::default();
        }
        index.end = index.end.max(first);
        while index.end < end {
            let owner = self.full_key("");
            let entry = move |record: &Consumed<'_>| {
                let key = record.key.filter(|key| key.starts_with(owner.as_bytes()))?;
                Some((key.to_vec(), record.value.map(|_| record.offset)))
            };
            let (entries, next) = self.history.scan(&self.name, index.end..end, entry).await?;
            for (key, offset) in entries {
                match offset {
                    Some(offset) => index.values.insert(key, offset),
                    None => index.values.remove(&key),
                };
            }
            if index.values.len() > MAX_KEYS {
                *index = Index::default();
                return Err(LogError::new(format!(
                    "{} has over {MAX_KEYS} keys; remove those of deleted groups",
                    self.name
                )));
            }
            index.end = next;
        }
        Ok(())
    }

    async fn create(&self) -> Result<(), LogError> {
        let mut existence = self.existence.lock().await;
        match &*existence {
            Existence::Exists => return Ok(()),
            Existence::Refused(at, why) if at.elapsed() < REFUSAL_LIFETIME => {
                return Err(why.clone());
            }
            Existence::Refused(..) | Existence::Unknown => {}
        }
        let settings = [("segment.bytes", SEGMENT_BYTES.to_string())];
        let created = self.topics.ensure_compacted(&self.name, &settings).await;
        *existence = match &created {
            Ok(()) => Existence::Exists,
            Err(why) => Existence::Refused(Instant::now(), why.clone()),
        };
        created
    }

    fn full_key(&self, key: &str) -> String {
        format!("{} {key}", self.topics.spec.owner)
    }
}
