//! Stores the subscribers' states in sled. Values are JSON.
//!
//! ```text
//! shared                          the offset of subscribers that have nothing pending
//! progress/<subscriber>           its progress, or null for "at the shared offset"
//! rules/<subscriber>              its filter history, as given
//! parked/<subscriber><u64 BE>     a parked delivery
//! closed/<subscriber><u64 BE>     what became of a dead letter
//! metadata/<key>                  a text about the channel, as given
//! ```
//!
//! Thanks to the shared offset, a checkpoint writes only for subscribers that are busy.

use std::collections::{HashMap, HashSet};
use std::io;

use leat_platform::{Batch, Database};

use crate::backends::local::subscriber_states::SubscriberStates;
use crate::{Checkpoint, Fate, Offset, Parked, Progress, SubscriberId};

const SHARED: &[u8] = b"shared";
const PROGRESS: &[u8] = b"progress/";
const FILTER_HISTORY: &[u8] = b"rules/";
const PARKED: &[u8] = b"parked/";
const FATES: &[u8] = b"closed/";
const METADATA: &[u8] = b"metadata/";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Key {
    Shared,
    Progress(SubscriberId),
    FilterHistory(SubscriberId),
    Parked(SubscriberId, Offset),
    Fate(SubscriberId, Offset),
    Metadata(String),
}

/// The subscribers' states, with a record of which entries are yet to be saved.
#[derive(Debug, Default)]
pub(super) struct StoredStates {
    pub subscribers: SubscriberStates,
    shared: Offset,
    /// Set when the log has events but no stored state, and cleared by the first checkpoint.
    lost: bool,
    /// Each subscriber's `progress/` value, once the unsaved keys are saved.
    stored: HashMap<SubscriberId, Option<Progress>>,
    unsaved: HashSet<Key>,
}

impl StoredStates {
    /// Reads the states. sled opens a damaged file as an empty one. `shared` is written before any
    /// event, so a log that has events but lacks that key has lost its state.
    pub fn load(database: &mut Database, has_events: bool) -> io::Result<Self> {
        let stored = database.get(SHARED)?.map(|json| serde_json::from_slice(&json)).transpose()?;
        let (shared, lost) = (stored.unwrap_or(Offset::ZERO), stored.is_none() && has_events);
        let mut loaded = Self { shared, lost, ..Self::default() };
        loaded.unsaved.extend((!lost).then_some(Key::Shared));
        let id = |bytes: &[u8]| SubscriberId::from(String::from_utf8_lossy(bytes));
        database.scan(PROGRESS, |name, json| {
            let stored: Option<Progress> = serde_json::from_slice(json)?;
            loaded.subscribers.states.entry(id(name)).or_default().progress =
                stored.clone().unwrap_or(Progress { next: shared, in_flight: Vec::new() });
            loaded.stored.insert(id(name), stored);
            Ok(())
        })?;
        database.scan(FILTER_HISTORY, |name, filter_history| {
            loaded
                .subscribers
                .set_filter_history(&id(name), String::from_utf8_lossy(filter_history).into());
            Ok(())
        })?;
        database.scan(PARKED, |key, json| {
            let (name, offset) = key.split_last_chunk().ok_or(io::ErrorKind::InvalidData)?;
            let parked = serde_json::from_slice(json)?;
            loaded.subscribers.park(&id(name), Offset::new(u64::from_be_bytes(*offset)), parked);
            Ok(())
        })?;
        database.scan(FATES, |_, json| {
            loaded.subscribers.record_fate(serde_json::from_slice(json)?);
            Ok(())
        })?;
        database.scan(METADATA, |key, text| {
            loaded.subscribers.set_metadata(&id(key), Some(String::from_utf8_lossy(text).into()));
            Ok(())
        })?;
        Ok(loaded)
    }

    pub fn are_lost(&self) -> bool {
        self.lost
    }

    /// Marks a subscriber for saving if it has just been added.
    pub fn note_subscriber(&mut self, id: &SubscriberId) {
        if let Some(state) = self.subscribers.states.get(id)
            && !self.stored.contains_key(id)
        {
            self.stored.insert(id.clone(), Some(state.progress.clone()));
            self.unsaved.extend([Key::Progress(id.clone()), Key::FilterHistory(id.clone())]);
        }
    }

    pub fn unsubscribe(&mut self, id: &SubscriberId) {
        if let Some(state) = self.subscribers.states.remove(id) {
            self.stored.remove(id);
            self.unsaved.extend([Key::Progress(id.clone()), Key::FilterHistory(id.clone())]);
            self.unsaved.extend(state.parked.into_keys().map(|at| Key::Parked(id.clone(), at)));
            let fates = self.subscribers.fates.remove(id).unwrap_or_default().kept;
            self.unsaved.extend(fates.into_keys().map(|at| Key::Fate(id.clone(), at)));
        }
    }

    pub fn set_filter_history(&mut self, id: SubscriberId, filter_history: String) {
        self.subscribers.set_filter_history(&id, filter_history);
        self.unsaved.insert(Key::FilterHistory(id));
    }

    pub fn set_metadata(&mut self, key: String, text: Option<String>) {
        self.subscribers.set_metadata(&key, text);
        self.unsaved.insert(Key::Metadata(key));
    }

    pub fn park(&mut self, id: SubscriberId, offset: Offset, parked: Parked) {
        self.subscribers.park(&id, offset, parked);
        self.unsaved.insert(Key::Parked(id, offset));
    }

    pub fn record_fate(&mut self, fate: Fate) {
        let (id, offset) =
            (fate.failed_delivery.subscriber.clone(), fate.failed_delivery.position.offset);
        let changed = self.subscribers.record_fate(fate).into_iter().chain([offset]);
        self.unsaved.extend(changed.map(|at| Key::Fate(id.clone(), at)));
    }

    pub fn checkpoint(&mut self, all: Vec<Checkpoint>) {
        if let Some(furthest) = all.iter().map(|checkpoint| checkpoint.progress.next).max()
            && (furthest != self.shared || self.lost)
        {
            self.lost = false;
            self.shared = furthest;
            self.unsaved.insert(Key::Shared);
        }
        for checkpoint in all {
            let key = |&offset: &Offset| Key::Parked(checkpoint.subscriber.clone(), offset);
            self.unsaved.extend(checkpoint.released.iter().map(key));
            self.subscribers.checkpoint(checkpoint);
        }
        // Subscribers that the checkpoint leaves out must not move along with the shared offset.
        for (id, state) in &self.subscribers.states {
            let progress = &state.progress;
            let individual = (progress.next != self.shared || !progress.in_flight.is_empty())
                .then_some(progress);
            if let Some(stored) =
                self.stored.get_mut(id).filter(|stored| stored.as_ref() != individual)
            {
                *stored = individual.cloned();
                self.unsaved.insert(Key::Progress(id.clone()));
            }
        }
    }

    pub fn is_saved(&self) -> bool {
        self.unsaved.is_empty()
    }

    /// Commits what is unsaved along with `batch`. After a failure, the next call tries it again.
    pub fn save(&mut self, database: &mut Database, mut batch: Batch) -> io::Result<()> {
        for key in &self.unsaved {
            match self.entry(key)? {
                (key, Some(value)) => batch.insert(key, value),
                (key, None) => batch.remove(key),
            }
        }
        database.commit(batch)?;
        self.unsaved.clear();
        Ok(())
    }

    fn entry(&self, key: &Key) -> serde_json::Result<(Vec<u8>, Option<Vec<u8>>)> {
        let state_of = |id: &SubscriberId| self.subscribers.states.get(id);
        Ok(match key {
            Key::Shared => (SHARED.to_vec(), Some(serde_json::to_vec(&self.shared)?)),
            Key::Progress(id) => (
                [PROGRESS, id.as_bytes()].concat(),
                self.stored.get(id).map(serde_json::to_vec).transpose()?,
            ),
            Key::FilterHistory(id) => (
                [FILTER_HISTORY, id.as_bytes()].concat(),
                state_of(id).and_then(|state| state.filter_history.clone()).map(String::into_bytes),
            ),
            Key::Metadata(key) => (
                [METADATA, key.as_bytes()].concat(),
                self.subscribers.metadata.get(key).cloned().map(String::into_bytes),
            ),
            Key::Fate(id, offset) => {
                let fate = self.subscribers.fates.get(id).and_then(|fates| fates.kept.get(offset));
                let key = [FATES, id.as_bytes(), &offset.get().to_be_bytes()].concat();
                (key, fate.map(serde_json::to_vec).transpose()?)
            }
            Key::Parked(id, offset) => {
                let parked = state_of(id).and_then(|state| state.parked.get(offset));
                let key = [PARKED, id.as_bytes(), &offset.get().to_be_bytes()].concat();
                (key, parked.map(serde_json::to_vec).transpose()?)
            }
        })
    }
}
