use std::collections::BTreeMap;

use crate::{Checkpoint, Offset, Parked, Progress, ResumeState};

/// All that a log keeps for one subscriber in one partition.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct SubscriberState {
    pub progress: Progress,
    pub parked: BTreeMap<Offset, Parked>,
    pub filter_history: Option<String>,
}

impl SubscriberState {
    pub fn starting_at(next: Offset) -> Self {
        Self { progress: Progress { next, in_flight: Vec::new() }, ..Self::default() }
    }

    pub fn resume(&self, parked_limit: usize) -> ResumeState {
        ResumeState {
            progress: self.progress.clone(),
            parked: self.parked.clone().into_iter().collect(),
            parked_limit,
            filter_history: self.filter_history.clone(),
        }
    }

    /// Applies a checkpoint, and returns whether that changed anything.
    pub fn advance(&mut self, checkpoint: Checkpoint) -> bool {
        let mut changed = self.progress != checkpoint.progress;
        self.progress = checkpoint.progress;
        for offset in checkpoint.released {
            changed |= self.parked.remove(&offset).is_some();
        }
        changed
    }

    /// The offsets that are in flight or parked.
    pub fn exceptions(&self) -> impl Iterator<Item = Offset> {
        self.progress.in_flight.iter().chain(self.parked.keys()).copied()
    }
}
