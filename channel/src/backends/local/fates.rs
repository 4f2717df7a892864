//! What became of one subscriber's latest dead letters, in memory, for tracing.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::{Failure, Fate, FateLookup, Offset};

pub(super) const KEPT: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct Fates {
    kept: BTreeMap<Offset, Fate>,
}

impl Fates {
    /// Records a fate, and drops the one with the lowest offset if there are too many.
    pub fn insert(&mut self, fate: Fate) {
        let offset = fate.failed_delivery.position.offset;
        self.kept.insert(offset, fate);
        if self.kept.len() > KEPT {
            self.kept.pop_first();
        }
    }

    /// Drops the sinks' responses. The fates stay, since their number tells whether earlier ones were evicted.
    pub fn blank(&mut self, offsets: &BTreeSet<Offset>) {
        for (_, fate) in self.kept.iter_mut().filter(|(offset, _)| offsets.contains(offset)) {
            fate.failed_delivery.failure = Failure::plain("", "").into();
        }
    }

    /// Looks up a fate. The lowest offsets are evicted first, so none is missing from the first
    /// kept offset on.
    pub fn fate(&self, offset: Offset, stored_at: Timestamp) -> FateLookup {
        let is_too_early = self.kept.first_key_value().is_some_and(|(first, _)| offset < *first);
        match self.kept.get(&offset).filter(|known| known.failed_delivery.stored_at == stored_at) {
            Some(fate) => FateLookup::Found(fate.clone()),
            None if is_too_early && self.kept.len() == KEPT => FateLookup::Forgotten,
            None => FateLookup::NeverFailed,
        }
    }
}
