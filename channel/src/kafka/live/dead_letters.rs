//! The dead-letter queue: a compacted topic of one partition. This is a stored format.
//!
//! A key is `<subscriber> <topic> <partition> <offset>`, and its value a stored [`DeadLetter`]. The
//! last record of a key counts.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use tokio::sync::{Mutex, OnceCell};

use super::history::History;
use super::topics::Topics;
use super::writer::Writer;
use crate::kafka::{Consumed, Shape};
use crate::{AppendError, DeadLetter, LogError, Offset};

/// Beyond this many, a letter that was buried twice may be listed twice until it is compacted.
const MAX_INDEXED: usize = 1_000_000;

pub(super) struct DeadLetters {
    topics: Arc<Topics>,
    exists: OnceCell<()>,
    hasher: RandomState,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    /// The last offset of each key, by its hash.
    last: HashMap<u64, Offset>,
    next: Offset,
}

impl DeadLetters {
    pub fn new(topics: Arc<Topics>) -> Self {
        Self {
            topics,
            exists: OnceCell::new(),
            hasher: RandomState::new(),
            index: Mutex::default(),
        }
    }

    pub async fn bury(&self, mut letter: DeadLetter, writer: &Writer) -> Result<(), AppendError> {
        self.exists.get_or_try_init(|| self.create()).await?;
        let (subscriber, position) = (&letter.burial.subscriber, letter.burial.position);
        let (topic, number) = self.topics.locate(position.partition);
        let key = format!("{subscriber} {topic} {number} {}", position.offset);
        let mut stored = writer.put(self.topic(), &key, &letter.to_stored()).await;
        if let Err(AppendError::TooLarge { size, .. }) = stored {
            // Another program's record can be of any size, and must not block its partition.
            tracing::error!(
                letter = key,
                size,
                "a dead letter is too large, so its data stays only in its topic"
            );
            (letter.event, letter.burial.lacks_data) = (letter.event.without_data(), true);
            stored = writer.put(self.topic(), &key, &letter.to_stored()).await;
        }
        if let Err(AppendError::Unavailable(_)) = stored {
            // It may have been deleted.
            self.create().await?;
        }
        stored
    }

    pub async fn list(
        &self,
        after: Option<Offset>,
        max: usize,
        history: &History,
    ) -> Result<Vec<(Offset, DeadLetter)>, LogError> {
        if self.topics.find(self.topic()).await?.partitions.is_none() {
            return Ok(Vec::new());
        }
        let (first, end) = self.topics.bounds(self.topic(), 0).await?;
        let mut index = self.index.lock().await;
        while index.next.max(first) < end {
            let hasher = self.hasher.clone();
            let read = move |read: &Consumed<'_>| Some((hasher.hash_one(read.key), read.offset));
            let (keys, next) = history.scan(self.topic(), index.next.max(first)..end, read).await?;
            for (key, offset) in keys {
                if index.last.len() < MAX_INDEXED || index.last.contains_key(&key) {
                    index.last.insert(key, offset);
                }
            }
            index.next = next;
        }
        let (mut letters, mut from) = (Vec::new(), after.map_or(0, |after| after + 1).max(first));
        while from < end && letters.len() < max {
            let hasher = self.hasher.clone();
            let read = move |read: &Consumed<'_>| {
                Some((
                    hasher.hash_one(read.key),
                    read.offset,
                    DeadLetter::from_stored(read.value?)?,
                ))
            };
            let (found, next) = history.scan(self.topic(), from..end, read).await?;
            let counts =
                |key: &u64, offset: &Offset| index.last.get(key).is_none_or(|last| last <= offset);
            let found = found.into_iter().filter(|(key, offset, _)| counts(key, offset));
            letters.extend(found.map(|(_, offset, letter)| (offset, letter)));
            from = next;
        }
        letters.truncate(max);
        Ok(letters)
    }

    async fn create(&self) -> Result<(), LogError> {
        let found = self.topics.find(self.topic()).await?;
        if found.partitions.is_some() {
            return Ok(());
        }
        let shape = Shape {
            partitions: 1,
            replication: self.topics.spec.shape.as_ref().and_then(|shape| shape.replication),
            config: [("cleanup.policy".to_owned(), "compact".to_owned())].into(),
        };
        self.topics.create(self.topic(), &shape, found.brokers).await
    }

    fn topic(&self) -> &str {
        &self.topics.spec.dead_letter_topic
    }
}
