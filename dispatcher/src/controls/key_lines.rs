//! Of a lane's unsettled events with one `partitionkey`, the first is tried and the others follow it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};

use leat_channel::Offset;
use leat_event::Event;
use leat_event::kafka::PARTITION_KEY;

use crate::delivery::Job;

/// A key is known by its hash. Two that collide only wait for each other.
#[derive(Default)]
pub(crate) struct KeyLines {
    hasher: RandomState,
    firsts: HashMap<Offset, u64>,
    followers: HashMap<u64, VecDeque<Job>>,
}

impl KeyLines {
    pub fn key_of(&self, event: &Event) -> Option<u64> {
        event.text(PARTITION_KEY).map(|key| self.hasher.hash_one(key))
    }

    /// Where the event has to wait, unless it is first. Events must come in the order of their offsets.
    pub fn join(&mut self, key: Option<u64>, offset: Offset) -> Option<&mut VecDeque<Job>> {
        match self.followers.entry(key?) {
            Entry::Occupied(line) => Some(line.into_mut()),
            Entry::Vacant(line) => {
                self.firsts.insert(offset, *line.key());
                line.insert(VecDeque::new());
                None
            }
        }
    }

    /// Returns the one that is first in place of this settled one.
    pub fn advance(&mut self, settled: Offset) -> Option<Job> {
        let key = self.firsts.remove(&settled)?;
        let Some(next) = self.followers.get_mut(&key)?.pop_front() else {
            self.followers.remove(&key);
            return None;
        };
        self.firsts.insert(next.offset, key);
        Some(next)
    }

    pub fn into_followers(self) -> impl Iterator<Item = Job> {
        self.followers.into_values().flatten()
    }
}
