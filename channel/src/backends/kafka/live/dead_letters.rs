//! The dead-letter queue: a compacted topic of one partition. This is a stored format.
//!
//! A key is `<owner> <subscriber> <topic> <partition> <offset>`, and its value a stored
//! [`DeadLetter`]. The last record of a key counts. A tombstone has a [`Fate`] as JSON in its header `leat-closure`.
//! A letter that is too large for one record has its data in records before it; see [`Parts`].
//! A later format is to give its number in a header `leat-version`.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use tokio::sync::{Mutex, MutexGuard};

use super::history::History;
use super::letter_parts::{PARTS, Parts};
use super::letter_topic::{LetterTopic, TOMBSTONE_LIFETIME};
use super::topics::{Found, OWN_TOPIC_RIGHTS, Topics};
use super::warnings::RETRYING;
use super::writer::Writer;
use crate::backends::kafka::Consumed;
use crate::record_cache::{PAGE_BYTES, weight};
use crate::{
    AppendError, DeadLetter, Fate, FateKind, FateLookup, LogError, Offset, Position, SubscriberId,
    Warning, WarningKind,
};

/// The most keys in the index. Beyond that, a letter that has left the queue may still be listed
/// until Kafka compacts it.
const MAX_INDEXED: usize = 2_000_000;
const WARNING_LIFETIME: Duration = Duration::from_secs(60);
/// Letters that were split can make a block much larger.
const MOST_PAGE_BYTES: u64 = 16 * 1024 * 1024;
const VERSION: &str = "leat-version";
const FATE_HEADER: &str = "leat-closure";

pub(super) struct DeadLetters {
    topics: Arc<Topics>,
    records: LetterTopic,
    hasher: RandomState,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    /// Maps the hash of each key to its last offset, and to whether that record is a letter or a
    /// tombstone.
    last: HashMap<u64, (Offset, bool)>,
    /// The parts of each letter that was split, by the same hash.
    parts: HashMap<u64, Parts>,
    counts: HashMap<SubscriberId, u64>,
    /// The offsets of the topic that have been indexed.
    offsets: Range<Offset>,
}

impl DeadLetters {
    pub fn new(topics: Arc<Topics>) -> Self {
        Self {
            records: LetterTopic::new(topics.clone()),
            topics,
            hasher: RandomState::new(),
            index: Mutex::default(),
        }
    }

    pub async fn dead_letter(
        &self,
        mut letter: DeadLetter,
        writer: &Writer,
    ) -> Result<(), AppendError> {
        let key = self.key(&letter.failed_delivery.subscriber, letter.failed_delivery.position);
        let whole = self.records.put(&key, Some(&letter.to_stored()), None, writer).await;
        let (Err(AppendError::TooLarge { .. }), Some(data)) = (&whole, letter.event.data()) else {
            return whole.map(drop);
        };
        // The letter is written last, so that it is not listed before all its data is stored.
        let parts = Parts::write(&key, data, &self.records, writer).await?.to_string();
        (letter.event, letter.failed_delivery.lacks_data) = (letter.event.without_data(), true);
        let header = Some((PARTS, &*parts));
        self.records.put(&key, Some(&letter.to_stored()), header, writer).await.map(drop)
    }

    pub async fn record_fates(
        &self,
        fates: Vec<(Option<u64>, Fate)>,
        writer: &Writer,
        history: &History,
    ) -> Result<(), LogError> {
        let key =
            |fate: &Fate| self.key(&fate.failed_delivery.subscriber, fate.failed_delivery.position);
        let mut part_keys = Vec::new();
        if fates.iter().any(|(number, _)| number.is_some()) {
            let index = self.caught_up(history).await?;
            for key in fates.iter().map(|(_, fate)| key(fate)) {
                let parts = index.parts.get(&self.hasher.hash_one(Some(key.as_bytes())));
                part_keys.extend(parts.into_iter().flat_map(|parts| parts.keys(&key)));
            }
        }
        let has_purge = fates.iter().any(|(_, fate)| fate.kind == FateKind::Purged);
        let write = async |(_, fate): (Option<u64>, Fate)| {
            let json = serde_json::json!(fate).to_string();
            self.records.put(&key(&fate), None, Some((FATE_HEADER, &json)), writer).await
        };
        let written = async {
            // The parts are deleted first, since only their letter records that they exist.
            try_join_all(part_keys.iter().map(|key| self.records.put(key, None, None, writer)))
                .await?;
            try_join_all(fates.into_iter().map(write)).await
        };
        let written = written.await;
        if has_purge {
            self.records.note_purge();
        }
        written.map(drop).map_err(|error| LogError::new(error.to_string()))
    }

    /// Lets Kafka compact what was purged.
    pub async fn trim(&self, writer: &Writer) -> Result<(), LogError> {
        self.records.roll_if_due(writer).await
    }

    pub async fn list(
        &self,
        after: Option<Offset>,
        max: usize,
        history: &History,
    ) -> Result<Vec<(Offset, DeadLetter)>, LogError> {
        let index = self.caught_up(history).await?;
        let Range { start, end } = index.offsets;
        let (mut letters, mut from) =
            (Vec::new(), after.map_or(Offset::ZERO, |after| after + 1).max(start));
        // A page ends with a block, so that the next page does not fetch that block again.
        let mut bytes = 0;
        while from < end && letters.len() < max && bytes < PAGE_BYTES && !index.counts.is_empty() {
            let (hasher, topics) = (self.hasher.clone(), self.topics.clone());
            let read = move |read: &Consumed<'_>| {
                subscriber_of(read, &topics)?;
                Some((
                    hasher.hash_one(read.key),
                    read.offset,
                    DeadLetter::from_stored(read.value?)?,
                    Parts::of(read),
                ))
            };
            let (found, next) = history.scan(self.topic(), from..end, read).await?;
            let counts = |key: &u64, offset: &Offset| {
                index.last.get(key).is_none_or(|(last, _)| last <= offset)
            };
            let found = found.into_iter().filter(|(key, offset, ..)| counts(key, offset));
            for (_, offset, mut letter, parts) in found.take(max - letters.len()) {
                let key =
                    self.key(&letter.failed_delivery.subscriber, letter.failed_delivery.position);
                if let Some(parts) = parts
                    && let Some(data) = parts.read(&key, self.topic(), start..end, history).await?
                {
                    (letter.event, letter.failed_delivery.lacks_data) =
                        (letter.event.with_data(data), false);
                }
                bytes += weight(&letter.event);
                letters.push((offset, letter));
                if bytes > MOST_PAGE_BYTES {
                    break;
                }
            }
            from = next;
        }
        Ok(letters)
    }

    pub async fn counts(&self, history: &History) -> Result<HashMap<SubscriberId, u64>, LogError> {
        let counts = self.caught_up(history).await.map(|index| index.counts.clone());
        let warning = |why: &LogError| {
            Warning::new(
                WarningKind::Degraded,
                format!("the dead letters cannot be counted: {why}"),
                RETRYING,
            )
        };
        match &counts {
            Ok(_) => self.topics.warnings.set("dead letters", None),
            Err(why) => {
                self.topics.warnings.set_for(WARNING_LIFETIME, "dead letters", warning(why))
            }
        }
        counts
    }

    pub async fn fate(
        &self,
        id: &SubscriberId,
        at: Position,
        stored_at: Timestamp,
        history: &History,
    ) -> Result<FateLookup, LogError> {
        let (index, key) = (self.caught_up(history).await?, self.key(id, at));
        let last = index.last.get(&self.hasher.hash_one(Some(key.as_bytes()))).copied();
        let is_full = index.last.len() >= MAX_INDEXED;
        drop(index);
        let Some((offset, _)) = last else {
            let is_old = stored_at < Timestamp::now() - TOMBSTONE_LIFETIME;
            return Ok(if is_old || is_full {
                FateLookup::Forgotten
            } else {
                FateLookup::NeverFailed
            });
        };
        let read = |read: &Consumed<'_>| {
            let (_, json) = read.headers.iter().find(|(name, _)| *name == FATE_HEADER)?;
            serde_json::from_slice::<Fate>(json).ok()
        };
        let (mut found, _) = history.scan(self.topic(), offset..offset + 1, read).await?;
        let fate = found.pop().filter(|fate| fate.failed_delivery.stored_at == stored_at);
        Ok(fate.map_or(FateLookup::Forgotten, FateLookup::Found))
    }

    async fn caught_up(&self, history: &History) -> Result<MutexGuard<'_, Index>, LogError> {
        let mut index = self.index.lock().await;
        let found = self.topics.find_own(self.topic()).await?;
        let (first, end) = match found {
            Found::Partitions(_) => self.topics.bounds(self.topic(), 0).await?,
            // Letters that were seen must not seem to have gone when a right is withdrawn.
            Found::Denied if !index.counts.is_empty() => {
                return Err(self.topics.denied(self.topic(), OWN_TOPIC_RIGHTS));
            }
            Found::Missing | Found::Denied => (Offset::ZERO, Offset::ZERO),
        };
        // The index is rebuilt if the topic was recreated, or if it is full, since compaction may
        // have made room.
        if end < index.offsets.end || index.last.len() >= MAX_INDEXED {
            *index = Index::default();
        }
        index.offsets = first..index.offsets.end.max(first);
        while index.offsets.end < end {
            let (hasher, topics) = (self.hasher.clone(), self.topics.clone());
            let read = move |read: &Consumed<'_>| {
                let (id, is_newer) = (
                    subscriber_of(read, &topics)?,
                    read.headers.iter().any(|(name, _)| *name == VERSION),
                );
                Some((!is_newer).then(|| {
                    (
                        hasher.hash_one(read.key),
                        SubscriberId::from(id),
                        (read.offset, read.value.is_some()),
                        Parts::of(read),
                    )
                }))
            };
            let (keys, next) = history.scan(self.topic(), index.offsets.end..end, read).await?;
            let too_new = || {
                LogError::new(format!("a newer Leat has written to {}; run that one", self.topic()))
            };
            let keys: Vec<_> = keys.into_iter().collect::<Option<_>>().ok_or_else(too_new)?;
            keys.into_iter().for_each(|(key, id, last, parts)| index.note(key, id, last, parts));
            index.offsets.end = next;
        }
        index.counts.retain(|_, count| *count > 0);
        Ok(index)
    }

    fn key(&self, id: &SubscriberId, at: Position) -> String {
        let (topic, number) = self.topics.locate(at.partition);
        format!("{} {id} {topic} {number} {}", self.topics.spec.owner, at.offset)
    }

    fn topic(&self) -> &str {
        &self.topics.spec.dead_letter_topic
    }
}

/// The subscriber in a record's key, or `None` if the record belongs to another owner.
fn subscriber_of<'a>(record: &Consumed<'a>, topics: &Topics) -> Option<&'a str> {
    let mut words = str::from_utf8(record.key?).ok()?.split(' ');
    words.next().filter(|owner| *owner == topics.spec.owner).and(words.next())
}

impl Index {
    fn note(
        &mut self,
        key: u64,
        id: SubscriberId,
        last @ (_, is_letter): (Offset, bool),
        parts: Option<Parts>,
    ) {
        match parts.filter(|_| self.parts.len() < MAX_INDEXED) {
            Some(parts) => self.parts.insert(key, parts),
            None => self.parts.remove(&key),
        };
        let has_room = self.last.len() < MAX_INDEXED || self.last.contains_key(&key);
        let earlier = has_room.then(|| self.last.insert(key, last)).flatten();
        let was_letter = earlier.is_some_and(|(_, was_letter)| was_letter);
        let count = self.counts.entry(id).or_default();
        *count = (*count + u64::from(is_letter)).saturating_sub(was_letter.into());
    }
}
