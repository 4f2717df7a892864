//! Ordering by key. Of a dispatcher's unsettled events with the same `partitionkey`, only the first
//! is tried, and the others queue behind it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use leat_channel::Offset;
use leat_event::Event;
use leat_event::kafka::PARTITION_KEY;

use crate::delivery::Job;

/// A queue for each key, identified by the key's hash. If two keys collide, their events merely
/// wait for each other.
#[derive(Default)]
pub(crate) struct KeyQueues {
    firsts: HashMap<Offset, u64>,
    followers: HashMap<u64, VecDeque<Job>>,
}

pub(crate) fn key_of(event: &Event) -> Option<u64> {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    event.text(PARTITION_KEY).map(|key| HASHER.hash_one(key))
}

impl KeyQueues {
    /// Returns the queue in which the event has to wait, or `None` if it has no key or is the first
    /// with its key. Events must come in the order of their offsets.
    pub fn join(&mut self, key: Option<u64>, offset: Offset) -> Option<&mut VecDeque<Job>> {
        match self.followers.entry(key?) {
            Entry::Occupied(key_queue) => Some(key_queue.into_mut()),
            Entry::Vacant(key_queue) => {
                self.firsts.insert(offset, *key_queue.key());
                key_queue.insert(VecDeque::new());
                None
            }
        }
    }

    /// Returns the next job with the same key as the settled event, which now becomes the first.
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
