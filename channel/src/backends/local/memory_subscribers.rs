//! The subscribers of an in-memory log.

use std::collections::HashMap;
use std::sync::Arc;

use super::fates::Fates;
use super::retained::{NO_PARKED_LIMIT, PARKED_BYTES};
use super::thinning::States;
use crate::subscriber_state::SubscriberState;
use crate::{Checkpoint, Failure, Fate, Offset, Parked, ResumeState, SubscriberId};

#[derive(Debug, Default)]
pub(super) struct Subscribers {
    pub states: HashMap<SubscriberId, SubscriberState>,
    pub fates: HashMap<SubscriberId, Fates>,
    /// What the parked deliveries take.
    pub bytes: u64,
    /// Each distinct failure is kept once, with the number of parked deliveries that have it.
    failures: HashMap<Arc<Failure>, usize>,
}

impl Subscribers {
    pub fn resume(&self, id: &SubscriberId) -> Option<ResumeState> {
        Some(self.states.get(id)?.resume(NO_PARKED_LIMIT))
    }

    pub fn all(&self) -> States {
        self.states.iter().map(|(id, state)| (id.clone(), state.resume(NO_PARKED_LIMIT))).collect()
    }

    pub fn needs(&self, offset: Offset) -> bool {
        self.states.values().any(|SubscriberState { progress, parked, .. }| {
            offset >= progress.next
                || parked.contains_key(&offset)
                || progress.in_flight.contains(&offset)
        })
    }

    pub fn remove(&mut self, id: &SubscriberId) {
        self.fates.remove(id);
        let state = self.states.remove(id).unwrap_or_default();
        state.parked.values().for_each(|parked| self.forget(parked));
    }

    pub fn checkpoint(&mut self, checkpoint: Checkpoint) {
        let Some(state) = self.states.get_mut(&checkpoint.subscriber) else { return };
        state.progress = checkpoint.progress;
        let released = checkpoint.released.into_iter().filter_map(|at| state.parked.remove(at));
        Vec::from_iter(released).iter().for_each(|parked| self.forget(parked));
    }

    pub fn park(&mut self, id: &SubscriberId, offset: Offset, mut parked: Parked) {
        let Some(state) = self.states.get_mut(id) else { return };
        match self.failures.get_key_value(&parked.failure) {
            Some((known, _)) => parked.failure = known.clone(),
            None => self.bytes += parked.failure.size(),
        }
        *self.failures.entry(parked.failure.clone()).or_default() += 1;
        self.bytes += PARKED_BYTES;
        if let Some(earlier) = state.parked.insert(offset, parked) {
            self.forget(&earlier);
        }
    }

    pub fn record_fate(&mut self, fate: Fate) {
        if let Some((id, _)) = self.states.get_key_value(&fate.failed_delivery.subscriber) {
            self.fates.entry(id.clone()).or_default().insert(fate);
        }
    }

    fn forget(&mut self, Parked { failure, .. }: &Parked) {
        self.bytes -= PARKED_BYTES;
        match self.failures.get_mut(failure) {
            Some(uses @ 2..) => *uses -= 1,
            _ => self.bytes -= self.failures.remove(failure).map_or(0, |_| failure.size()),
        }
    }
}
