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
    /// Returns the offset of the one that had to make room.
    pub fn insert(&mut self, closure: Fate) -> Option<Offset> {
        let offset = closure.burial.position.offset;
        // A letter may outlive its channel, whose successor uses the same offsets.
        if self.kept.get(&offset).is_none_or(|own| own.burial.stored_at <= closure.burial.stored_at)
        {
            self.kept.insert(offset, closure);
        }
        (self.kept.len() > KEPT).then(|| Some(self.kept.pop_first()?.0))?
    }

    /// The lowest offsets go first, so all from the first one that is kept are there.
    pub fn fate(&self, offset: Offset, stored_at: Timestamp) -> FateLookup {
        let is_too_early = self.kept.first_key_value().is_some_and(|(first, _)| offset < *first);
        match self.kept.get(&offset).filter(|own| own.burial.stored_at == stored_at) {
            Some(closure) => FateLookup::Closed(closure.clone()),
            None if is_too_early && self.kept.len() == KEPT => FateLookup::Forgotten,
            None => FateLookup::Nothing,
        }
    }
}
