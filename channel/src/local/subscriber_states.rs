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
    pub accounts: HashMap<SubscriberId, SubscriberState>,
    pub closures: HashMap<SubscriberId, Fates>,
    pub metadata: HashMap<String, String>,
}

/// The offsets that some subscriber still needs.
#[derive(Debug, Clone, Default)]
pub(super) struct RetainedOffsets {
    /// All from here on; `None` without subscribers.
    unread: Option<Offset>,
    /// And these, which are in flight or parked. Sorted.
    exceptions: Vec<Offset>,
    /// The subscriber that needs the most.
    holder: Option<SubscriberId>,
}

impl SubscriberStates {
    /// A local subscriber owns the one partition for good.
    pub fn subscribe(&mut self, who: SubscriberSpec, start: Offset) -> mpsc::Receiver<Ownership> {
        let new = || SubscriberState { rules: who.rules, ..SubscriberState::starting_at(start) };
        let account = self.accounts.entry(who.id).or_insert_with(new);
        let (sender, ownership) = mpsc::channel(2);
        let _ = sender.try_send(Ownership::Gained(0, account.resume(PARKED_LIMIT)));
        let _ = sender.try_send(Ownership::Complete);
        ownership
    }

    pub fn resumes(&self, id: &SubscriberId) -> Vec<(Partition, ResumeState)> {
        self.accounts.get(id).map(|own| (0, own.resume(PARKED_LIMIT))).into_iter().collect()
    }

    /// Returns the offset of a closure that it has forgotten in turn.
    pub fn record_fates(&mut self, closure: Fate) -> Option<Offset> {
        let (id, _) = self.accounts.get_key_value(&closure.burial.subscriber)?;
        self.closures.entry(id.clone()).or_default().insert(closure)
    }

    pub fn fate(&self, id: &SubscriberId, offset: Offset, stored_at: Timestamp) -> FateLookup {
        self.closures.get(id).map_or(FateLookup::Nothing, |own| own.fate(offset, stored_at))
    }

    pub fn checkpoint(&mut self, checkpoint: Checkpoint) {
        if let Some(account) = self.accounts.get_mut(&checkpoint.subscriber) {
            account.advance(checkpoint);
        }
    }

    pub fn park(&mut self, id: &SubscriberId, offset: Offset, parked: Parked) {
        if let Some(account) = self.accounts.get_mut(id) {
            account.parked.insert(offset, parked);
        }
    }

    pub fn set_rules(&mut self, id: &SubscriberId, rules: String) {
        if let Some(account) = self.accounts.get_mut(id) {
            account.rules = Some(rules);
        }
    }

    pub fn set_metadata(&mut self, key: &str, text: Option<String>) {
        match text {
            Some(text) => self.metadata.insert(key.to_owned(), text),
            None => self.metadata.remove(key),
        };
    }

    pub fn hold(&self) -> RetainedOffsets {
        let accounts = || self.accounts.values();
        let mut exceptions: Vec<_> = accounts().flat_map(SubscriberState::exceptions).collect();
        exceptions.sort_unstable();
        exceptions.dedup();
        let horizon = self.horizon();
        let needs = |account: &SubscriberState| {
            horizon - account.progress.next + account.exceptions().count() as u64
        };
        let holder = self.accounts.iter().max_by_key(|(id, account)| (needs(account), *id));
        let unread = accounts().map(|account| account.progress.next).min();
        RetainedOffsets { unread, exceptions, holder: holder.map(|(id, _)| id.clone()) }
    }

    /// The first offset that no subscriber has heard of.
    pub fn horizon(&self) -> Offset {
        let beyond = |account: &SubscriberState| {
            let parked = account.parked.last_key_value().map_or(0, |(offset, _)| offset + 1);
            parked.max(account.progress.next)
        };
        self.accounts.values().map(beyond).max().unwrap_or(0)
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
            holder: self.holder.clone().filter(|_| !self.is_settled(0..end)),
        }
    }
}
