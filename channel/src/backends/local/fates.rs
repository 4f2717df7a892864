//! What became of one subscriber's latest dead letters, for tracing.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::{Fate, FateLookup, Offset};

const KEPT: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct Fates {
    pub kept: BTreeMap<Offset, Fate>,
}

impl Fates {
    /// Records a fate. Returns the offset of the fate that was evicted to make room, if any.
    pub fn insert(&mut self, fate: Fate) -> Option<Offset> {
        let offset = fate.failed_delivery.position.offset;
        // A dead letter may outlive its channel, and a recreated channel reuses the offsets, so the
        // newer event wins.
        if self
            .kept
            .get(&offset)
            .is_none_or(|known| known.failed_delivery.stored_at <= fate.failed_delivery.stored_at)
        {
            self.kept.insert(offset, fate);
        }
        (self.kept.len() > KEPT).then(|| Some(self.kept.pop_first()?.0))?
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
