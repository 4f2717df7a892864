//! The subscribers of a local log, and how far each has come.

use std::collections::HashMap;
use std::ops::Range;

use jiff::Timestamp;
use tokio::sync::mpsc;

use super::fates::Fates;
use crate::subscriber_state::SubscriberState;
use crate::{
    AppendError, Checkpoint, Fate, FateLookup, Offset, Ownership, Parked, Partition, ResumeState,
    SubscriberId, SubscriberSpec,
};

const PARKED_LIMIT: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct SubscriberStates {
    pub states: HashMap<SubscriberId, SubscriberState>,
    pub fates: HashMap<SubscriberId, Fates>,
    pub metadata: HashMap<String, String>,
}

/// The offsets that some subscriber still needs.
#[derive(Debug, Clone, Default)]
pub(super) struct RetainedOffsets {
    /// Every offset from this one on is needed. It is `None` without subscribers.
    unread: Option<Offset>,
    /// The offsets that are in flight or parked, sorted.
    exceptions: Vec<Offset>,
    /// The subscriber that needs the most events.
    holder: Option<SubscriberId>,
}

impl SubscriberStates {
    /// Adds the subscriber if it is new. A local subscriber owns the only partition permanently.
    pub fn subscribe(
        &mut self,
        subscriber: SubscriberSpec,
        start: Offset,
    ) -> mpsc::Receiver<Ownership> {
        let new = || SubscriberState {
            filter_history: subscriber.filter_history,
            ..SubscriberState::starting_at(start)
        };
        let state = self.states.entry(subscriber.id).or_insert_with(new);
        let (sender, ownership) = mpsc::channel(2);
        let _ = sender.try_send(Ownership::Gained(Partition::FIRST, state.resume(PARKED_LIMIT)));
        let _ = sender.try_send(Ownership::Complete);
        ownership
    }

    pub fn resume_states(&self, id: &SubscriberId) -> Vec<(Partition, ResumeState)> {
        self.states
            .get(id)
            .map(|state| (Partition::FIRST, state.resume(PARKED_LIMIT)))
            .into_iter()
            .collect()
    }

    /// Records a fate. Returns the offset of the fate that was evicted to make room, if any.
    pub fn record_fate(&mut self, fate: Fate) -> Option<Offset> {
        let (id, _) = self.states.get_key_value(&fate.failed_delivery.subscriber)?;
        self.fates.entry(id.clone()).or_default().insert(fate)
    }

    pub fn fate(&self, id: &SubscriberId, offset: Offset, stored_at: Timestamp) -> FateLookup {
        self.fates.get(id).map_or(FateLookup::NeverFailed, |fates| fates.fate(offset, stored_at))
    }

    pub fn checkpoint(&mut self, checkpoint: Checkpoint) {
        if let Some(state) = self.states.get_mut(&checkpoint.subscriber) {
            state.advance(checkpoint);
        }
    }

    pub fn park(&mut self, id: &SubscriberId, offset: Offset, parked: Parked) {
        if let Some(state) = self.states.get_mut(id) {
            state.parked.insert(offset, parked);
        }
    }

    pub fn set_filter_history(&mut self, id: &SubscriberId, filter_history: String) {
        if let Some(state) = self.states.get_mut(id) {
            state.filter_history = Some(filter_history);
        }
    }

    pub fn set_metadata(&mut self, key: &str, text: Option<String>) {
        match text {
            Some(text) => self.metadata.insert(key.to_owned(), text),
            None => self.metadata.remove(key),
        };
    }

    pub fn retained(&self) -> RetainedOffsets {
        let states = || self.states.values();
        let mut exceptions: Vec<_> = states().flat_map(SubscriberState::exceptions).collect();
        exceptions.sort_unstable();
        exceptions.dedup();
        let first_unseen = self.first_unseen();
        let needs = |state: &SubscriberState| {
            first_unseen - state.progress.next + state.exceptions().count() as u64
        };
        let holder = self.states.iter().max_by_key(|(id, state)| (needs(state), *id));
        let unread = states().map(|state| state.progress.next).min();
        RetainedOffsets { unread, exceptions, holder: holder.map(|(id, _)| id.clone()) }
    }

    /// The first offset beyond all that any subscriber has read or parked.
    pub fn first_unseen(&self) -> Offset {
        let beyond = |state: &SubscriberState| {
            let parked =
                state.parked.last_key_value().map_or(Offset::ZERO, |(offset, _)| *offset + 1);
            parked.max(state.progress.next)
        };
        self.states.values().map(beyond).max().unwrap_or(Offset::ZERO)
    }
}

impl RetainedOffsets {
    /// Whether every subscriber has read all that is below `offset`.
    pub fn is_read(&self, offset: Offset) -> bool {
        self.unread.is_none_or(|unread| unread >= offset)
    }

    pub fn is_settled(&self, offsets: Range<Offset>) -> bool {
        let first = self.exceptions.partition_point(|&offset| offset < offsets.start);
        self.is_read(offsets.end)
            && self.exceptions.get(first).is_none_or(|&offset| offset >= offsets.end)
    }

    pub fn refusal(&self, limit: &'static str, end: Offset) -> AppendError {
        AppendError::Full {
            limit,
            holder: self.holder.clone().filter(|_| !self.is_settled(Offset::ZERO..end)),
        }
    }
}
