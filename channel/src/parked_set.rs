//! One subscriber's parked deliveries, in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Failure, Offset, Parked, ParkedFrom, ParkedSummary, Stage};

/// It can be read as a map by offset.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct ParkedSet {
    by_offset: BTreeMap<Offset, Parked>,
    by_due: BTreeSet<(Timestamp, Offset)>,
    given_up: u64,
    delayed: u64,
}

impl ParkedSet {
    /// Returns the entry that it replaces.
    pub fn insert(&mut self, offset: Offset, parked: Parked) -> Option<Parked> {
        let earlier = self.remove(offset);
        self.given_up += u64::from(parked.is_given_up());
        self.delayed += u64::from(parked.is_delayed());
        self.by_due.insert((parked.due, offset));
        self.by_offset.insert(offset, parked);
        earlier
    }

    pub fn remove(&mut self, offset: Offset) -> Option<Parked> {
        let parked = self.by_offset.remove(&offset)?;
        self.given_up -= u64::from(parked.is_given_up());
        self.delayed -= u64::from(parked.is_delayed());
        self.by_due.remove(&(parked.due, offset));
        Some(parked)
    }

    pub fn summary(&self) -> ParkedSummary {
        let ends = self.by_offset.first_key_value().zip(self.by_offset.last_key_value());
        ParkedSummary {
            count: self.by_offset.len() as u64,
            given_up: self.given_up,
            delayed: self.delayed,
            offsets: ends.map(|((first, _), (last, _))| *first..*last + 1).unwrap_or_default(),
            next_due: self.by_due.first().map(|(due, _)| *due),
        }
    }

    pub fn page(&self, from: ParkedFrom, max: usize) -> Vec<(Offset, Parked)> {
        let entry = |offset: &Offset| Some((*offset, self.by_offset.get(offset)?.clone()));
        match from {
            ParkedFrom::Offset(from) => {
                self.by_offset.range(from..).take(max).filter_map(|(at, _)| entry(at)).collect()
            }
            ParkedFrom::Due(due, from) => {
                self.by_due.range((due, from)..).take(max).filter_map(|(_, at)| entry(at)).collect()
            }
        }
    }
}

impl Deref for ParkedSet {
    type Target = BTreeMap<Offset, Parked>;

    fn deref(&self) -> &Self::Target {
        &self.by_offset
    }
}

impl FromIterator<(Offset, Parked)> for ParkedSet {
    fn from_iter<I: IntoIterator<Item = (Offset, Parked)>>(entries: I) -> Self {
        let mut set = Self::default();
        entries.into_iter().for_each(|(offset, parked)| drop(set.insert(offset, parked)));
        set
    }
}

/// The stored form of an entry: its offset, stage and attempts, when it was parked and when it is due
/// in microseconds, and its failure unless that is the previous entry's.
type Stored = (Offset, u32, u32, i64, i64, Option<Arc<Failure>>);

impl Serialize for ParkedSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut previous = None;
        serializer.collect_seq(self.iter().map(|(offset, parked)| -> Stored {
            let is_new = previous.replace(&parked.failure) != Some(&parked.failure);
            let [parked_at, due] = [parked.parked_at, parked.due].map(Timestamp::as_microsecond);
            let failure = is_new.then(|| parked.failure.clone());
            (*offset, parked.stage.to_number(), parked.attempts, parked_at, due, failure)
        }))
    }
}

impl<'de> Deserialize<'de> for ParkedSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut previous = None;
        let entry = |(offset, stage, attempts, parked_at, due, failure): Stored| {
            previous = failure.or(previous.take());
            let [parked_at, due] =
                [parked_at, due].map(|time| Timestamp::from_microsecond(time).ok());
            let (stage, failure) = (Stage::from_number(stage), previous.clone()?);
            Some((offset, Parked { stage, attempts, failure, parked_at: parked_at?, due: due? }))
        };
        let all: Option<Self> = Vec::deserialize(deserializer)?.into_iter().map(entry).collect();
        all.ok_or_else(|| de::Error::custom("a parked delivery is malformed"))
    }
}
