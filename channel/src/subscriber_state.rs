use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::parked_set::ParkedSet;
use crate::{Offset, Progress, ResumeState};

/// All that a log keeps for one subscriber in one partition. The serialised form is part of a
/// stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SubscriberState {
    pub progress: Progress,
    pub parked: ParkedSet,
    pub filter_history: Option<String>,
}

impl SubscriberState {
    pub fn starting_at(next: Offset) -> Self {
        Self { progress: Progress { next, in_flight: Vec::new() }, ..Self::default() }
    }

    pub fn resume(&self, parked_limit: usize) -> ResumeState {
        let mut progress = self.progress.clone();
        progress.in_flight.retain(|offset| !self.parked.contains_key(offset));
        ResumeState {
            progress,
            parked: self.parked.summary(),
            parked_limit,
            filter_history: self.filter_history.clone(),
        }
    }

    /// Applies a checkpoint, and returns whether that changed anything.
    pub fn advance(&mut self, checkpoint: crate::Checkpoint) -> bool {
        let mut changed = self.progress != checkpoint.progress;
        self.progress = checkpoint.progress;
        for offset in checkpoint.released {
            changed |= self.parked.remove(offset).is_some();
        }
        changed
    }

    /// How many of those `offsets` are unread, in flight or parked.
    pub fn unsettled(&self, offsets: Range<Offset>) -> u64 {
        let next = self.progress.next;
        let mut behind: BTreeSet<_> = self.exceptions().collect();
        behind.retain(|offset| offsets.contains(offset) && *offset < next);
        offsets.end.saturating_distance_from(next.max(offsets.start)) + behind.len() as u64
    }

    /// The offsets that are in flight or parked.
    pub fn exceptions(&self) -> impl Iterator<Item = Offset> {
        self.progress.in_flight.iter().chain(self.parked.keys()).copied()
    }
}
