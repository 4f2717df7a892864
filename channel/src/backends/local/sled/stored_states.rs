//! One channel's subscribers in the state database; see `keys.rs`. Every call blocks.
//!
//! Thanks to the offset in the channel's head, a checkpoint writes only for subscribers that are busy.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;

use jiff::Timestamp;
use leat_platform::Transaction;
use serde::{Deserialize, Serialize};

use super::fate_index::FateIndex;
use super::keys::{self, FILTER_HISTORY, HEAD, LAST_NUMBER, METADATA, SUBSCRIBER};
use super::retry_index::RetryIndex;
use crate::backends::local::fates::KEPT;
use crate::backends::local::retained::{NO_PARKED_LIMIT, RetainedOffsets};
use crate::{
    Checkpoint, Fate, FateLookup, Offset, Parked, ParkedFrom, Progress, ResumeState, SubscriberId,
};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    number: u32,
    /// `None` means that it is at the offset in the head, with nothing in flight.
    progress: Option<Progress>,
    retries: RetryIndex,
    fates: FateIndex,
}

#[derive(Debug)]
struct Subscriber {
    row: Row,
    state: ResumeState,
}

/// After a failed commit, this no longer agrees with the database and has to be loaded again.
#[derive(Debug, Default)]
pub(super) struct StoredStates {
    prefix: Vec<u8>,
    head: Offset,
    /// Set when the log has events but no head, and cleared by the first checkpoint.
    is_lost: bool,
    subscribers: HashMap<SubscriberId, Subscriber>,
    /// The subscribers whose rows [`save`](Self::save) has to write.
    unsaved: HashSet<SubscriberId>,
    /// What the retries and the fates of all subscribers take.
    pub retry_bytes: u64,
    pub fate_bytes: u64,
}

impl StoredStates {
    /// The head is written before any event, so a log that has events but no head has lost its state.
    pub fn load(txn: &Transaction<'_>, prefix: &[u8], has_events: bool) -> io::Result<Self> {
        let head = txn.get(&[prefix, HEAD])?.map(|bytes| keys::offset_in(&bytes)).transpose()?;
        let (is_lost, head) = (head.is_none() && has_events, head.unwrap_or_default());
        let mut loaded = Self { prefix: prefix.into(), head, is_lost, ..Self::default() };
        txn.scan(&[prefix, SUBSCRIBER], |id, json| {
            let row: Row = serde_json::from_slice(json)?;
            let state = ResumeState {
                progress: row
                    .progress
                    .clone()
                    .unwrap_or(Progress { next: head, in_flight: Vec::new() }),
                parked: row.retries.summary(txn, row.number)?,
                parked_limit: NO_PARKED_LIMIT,
                filter_history: txn.get(&[prefix, FILTER_HISTORY, id])?.map(text),
            };
            loaded.retry_bytes += row.retries.bytes;
            loaded.fate_bytes += row.fates.bytes;
            loaded.subscribers.insert(text(id.into()).into(), Subscriber { row, state });
            Ok(())
        })?;
        Ok(loaded)
    }

    pub fn are_lost(&self) -> bool {
        self.is_lost
    }

    pub fn states(&self) -> impl Iterator<Item = (&SubscriberId, &ResumeState)> + Clone {
        self.subscribers.iter().map(|(id, subscriber)| (id, &subscriber.state))
    }

    pub fn retained(&self) -> RetainedOffsets {
        let retained = RetainedOffsets::of(self.states());
        if self.is_lost { retained.and_all() } else { retained }
    }

    /// Writes the head, unless its absence says that the state is lost.
    pub fn save_head(&self, txn: &mut Transaction<'_>) -> io::Result<()> {
        if !self.is_lost {
            txn.insert(&[&self.prefix, HEAD], &keys::of_offset(self.head))?;
        }
        Ok(())
    }

    /// Adds the subscriber if it is new, and returns its state.
    pub fn subscribe(
        &mut self,
        txn: &mut Transaction<'_>,
        id: &SubscriberId,
        progress: Progress,
        filter_history: Option<String>,
    ) -> io::Result<ResumeState> {
        if let Some(Subscriber { row, state }) = self.subscribers.get(id) {
            let mut state =
                ResumeState { parked: row.retries.summary(txn, row.number)?, ..state.clone() };
            for offset in std::mem::take(&mut state.progress.in_flight) {
                let is_parked = RetryIndex::has(txn, row.number, offset)?;
                state.progress.in_flight.extend((!is_parked).then_some(offset));
            }
            return Ok(state);
        }
        let last = txn.get(&[LAST_NUMBER])?.and_then(|bytes| bytes.first_chunk().copied());
        let number = last.map_or(0, u32::from_be_bytes).wrapping_add(1);
        txn.insert(&[LAST_NUMBER], &number.to_be_bytes())?;
        let row = Row { number, progress: Some(progress.clone()), ..Row::default() };
        let state = ResumeState {
            progress,
            parked: Default::default(),
            parked_limit: NO_PARKED_LIMIT,
            filter_history: None,
        };
        self.subscribers.insert(id.clone(), Subscriber { row, state: state.clone() });
        self.unsaved.insert(id.clone());
        self.save_head(txn)?;
        if let Some(filter_history) = &filter_history {
            self.set_filter_history(txn, id, filter_history.clone())?;
        }
        Ok(ResumeState { filter_history, ..state })
    }

    pub fn unsubscribe(&mut self, txn: &mut Transaction<'_>, id: &SubscriberId) -> io::Result<()> {
        let Some(Subscriber { row, .. }) = self.subscribers.remove(id) else { return Ok(()) };
        self.retry_bytes -= row.retries.bytes;
        self.fate_bytes -= row.fates.bytes;
        txn.remove(&[&self.prefix, SUBSCRIBER, id.as_bytes()])?;
        txn.remove(&[&self.prefix, FILTER_HISTORY, id.as_bytes()])?;
        txn.remove_all(&[&keys::of_subscriber(row.number)])
    }

    /// Removes the subscribers and the metadata.
    pub fn clear(&mut self, txn: &mut Transaction<'_>) -> io::Result<()> {
        let ids: Vec<_> = self.subscribers.keys().cloned().collect();
        ids.iter().try_for_each(|id| self.unsubscribe(txn, id))?;
        txn.remove_all(&[&self.prefix, METADATA])
    }

    pub fn set_filter_history(
        &mut self,
        txn: &mut Transaction<'_>,
        id: &SubscriberId,
        filter_history: String,
    ) -> io::Result<()> {
        if let Some(subscriber) = self.subscribers.get_mut(id) {
            txn.insert(&[&self.prefix, FILTER_HISTORY, id.as_bytes()], filter_history.as_bytes())?;
            subscriber.state.filter_history = Some(filter_history);
        }
        Ok(())
    }

    pub fn metadata(&self, txn: &Transaction<'_>, key: &str) -> io::Result<Option<String>> {
        Ok(txn.get(&[&self.prefix, METADATA, key.as_bytes()])?.map(text))
    }

    pub fn set_metadata(
        &self,
        txn: &mut Transaction<'_>,
        key: &str,
        text: Option<&str>,
    ) -> io::Result<()> {
        self.save_head(txn)?;
        let key = [&self.prefix, METADATA, key.as_bytes()];
        match text {
            Some(text) => txn.insert(&key, text.as_bytes()).map(drop),
            None => txn.remove(&key).map(drop),
        }
    }

    pub fn is_parked(
        &self,
        txn: &Transaction<'_>,
        id: &SubscriberId,
        offset: Offset,
    ) -> io::Result<bool> {
        self.subscribers
            .get(id)
            .map_or(Ok(false), |known| RetryIndex::has(txn, known.row.number, offset))
    }

    pub fn park(
        &mut self,
        txn: &mut Transaction<'_>,
        id: &SubscriberId,
        offset: Offset,
        parked: &Parked,
    ) -> io::Result<()> {
        self.change_row(id, |row| row.retries.insert(txn, row.number, offset, parked))
    }

    pub fn parked(
        &self,
        txn: &Transaction<'_>,
        id: &SubscriberId,
        from: ParkedFrom,
        max: usize,
    ) -> io::Result<Vec<(Offset, Parked)>> {
        self.subscribers
            .get(id)
            .map_or(Ok(Vec::new()), |known| RetryIndex::page(txn, known.row.number, from, max))
    }

    /// Records a fate. The fates of all subscribers take at most `room`.
    pub fn record_fate(
        &mut self,
        txn: &mut Transaction<'_>,
        fate: &Fate,
        room: u64,
    ) -> io::Result<()> {
        let all_bytes = self.fate_bytes;
        self.change_row(&fate.failed_delivery.subscriber, |row| {
            let room = room.saturating_sub(all_bytes - row.fates.bytes);
            row.fates.insert(txn, row.number, fate, room)
        })
    }

    /// Takes a subscriber's fates from an earlier format, which dropped the lowest offsets beyond
    /// [`KEPT`].
    pub fn import_fates(&mut self, txn: &mut Transaction<'_>, fates: &[Fate]) -> io::Result<()> {
        if let Some(Fate { failed_delivery: first, .. }) =
            fates.first().filter(|_| fates.len() >= KEPT)
        {
            self.change_row(&first.subscriber, |row| {
                row.fates.start_at(first.position.offset);
                Ok(())
            })?;
        }
        fates.iter().try_for_each(|fate| self.record_fate(txn, fate, u64::MAX))
    }

    pub fn fate(
        &self,
        txn: &Transaction<'_>,
        id: &SubscriberId,
        offset: Offset,
        stored_at: Timestamp,
    ) -> io::Result<FateLookup> {
        let Some(Subscriber { row, .. }) = self.subscribers.get(id) else {
            return Ok(FateLookup::NeverFailed);
        };
        row.fates.fate(txn, row.number, offset, stored_at)
    }

    /// The offsets for which some subscriber has a fate.
    pub fn fated(&self, txn: &Transaction<'_>) -> io::Result<BTreeSet<Offset>> {
        let mut offsets = BTreeSet::new();
        self.subscribers
            .values()
            .try_for_each(|known| FateIndex::list(txn, known.row.number, &mut offsets))?;
        Ok(offsets)
    }

    pub fn remove_fates(
        &mut self,
        txn: &mut Transaction<'_>,
        offsets: &BTreeSet<Offset>,
    ) -> io::Result<()> {
        let ids = Vec::from_iter(
            self.subscribers
                .iter()
                .filter(|(_, known)| known.row.fates.bytes > 0)
                .map(|(id, _)| id.clone()),
        );
        ids.iter().try_for_each(|id| {
            self.change_row(id, |row| row.fates.remove(txn, row.number, offsets))
        })
    }

    pub fn checkpoint(
        &mut self,
        txn: &mut Transaction<'_>,
        all: Vec<Checkpoint>,
    ) -> io::Result<()> {
        let Some(furthest) = all.iter().map(|checkpoint| checkpoint.progress.next).max() else {
            return Ok(());
        };
        (self.head, self.is_lost) = (furthest, false);
        self.save_head(txn)?;
        for Checkpoint { subscriber: id, progress, released } in all {
            for offset in released {
                self.change_row(&id, |row| row.retries.remove(txn, row.number, offset))?;
            }
            if let Some(subscriber) = self.subscribers.get_mut(&id) {
                subscriber.state.progress = progress;
            }
        }
        // Subscribers that the checkpoint leaves out must not move along with the head.
        for (id, Subscriber { row, state: ResumeState { progress, .. } }) in &mut self.subscribers {
            let own =
                (progress.next != furthest || !progress.in_flight.is_empty()).then_some(&*progress);
            if row.progress.as_ref() != own {
                row.progress = own.cloned();
                self.unsaved.insert(id.clone());
            }
        }
        Ok(())
    }

    /// Writes the rows that have changed. This must come before each commit.
    pub fn save(&mut self, txn: &mut Transaction<'_>) -> io::Result<()> {
        for id in std::mem::take(&mut self.unsaved) {
            if let Some(Subscriber { row, state }) = self.subscribers.get_mut(&id) {
                txn.insert(&[&self.prefix, SUBSCRIBER, id.as_bytes()], &serde_json::to_vec(row)?)?;
                state.parked = row.retries.summary(txn, row.number)?;
            }
        }
        Ok(())
    }

    fn change_row(
        &mut self,
        id: &SubscriberId,
        change: impl FnOnce(&mut Row) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(Subscriber { row, .. }) = self.subscribers.get_mut(id) else { return Ok(()) };
        let before = (row.retries.bytes, row.fates.bytes);
        let changed = change(row);
        self.retry_bytes = self.retry_bytes + row.retries.bytes - before.0;
        self.fate_bytes = self.fate_bytes + row.fates.bytes - before.1;
        self.unsaved.insert(id.clone());
        changed
    }
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8_lossy(&bytes).into_owned()
}
