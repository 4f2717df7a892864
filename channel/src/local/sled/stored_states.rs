//! The ledger as sled holds it. Values are JSON.
//!
//! ```text
//! shared                          the offset of subscribers that have nothing pending
//! progress/<subscriber>           its progress, or null for "at the shared offset"
//! rules/<subscriber>              its rules, as given
//! parked/<subscriber><u64 BE>     a parked delivery
//! closed/<subscriber><u64 BE>     what became of a dead letter
//! metadata/<key>                  a text about the channel, as given
//! ```
//!
//! Thanks to the shared offset, a checkpoint writes only for subscribers that are busy.

use std::collections::{HashMap, HashSet};
use std::io;

use leat_platform::{Batch, Database};

use crate::local::subscriber_states::SubscriberStates;
use crate::{Checkpoint, Fate, Offset, Parked, Progress, SubscriberId};

const SHARED: &[u8] = b"shared";
const PROGRESS: &[u8] = b"progress/";
const RULES: &[u8] = b"rules/";
const PARKED: &[u8] = b"parked/";
const CLOSED: &[u8] = b"closed/";
const METADATA: &[u8] = b"metadata/";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Key {
    Shared,
    Progress(SubscriberId),
    Rules(SubscriberId),
    Parked(SubscriberId, Offset),
    Closed(SubscriberId, Offset),
    Metadata(String),
}

/// A ledger that knows which of its entries are yet to be saved.
#[derive(Debug, Default)]
pub(super) struct StoredStates {
    pub ledger: SubscriberStates,
    shared: Offset,
    /// From finding events but no state, until the first checkpoint.
    lost: bool,
    /// Each subscriber's `progress/` value, once the unsaved keys are saved.
    stored: HashMap<SubscriberId, Option<Progress>>,
    unsaved: HashSet<Key>,
}

impl StoredStates {
    /// sled opens a damaged file as an empty one. Since `shared` is written before any event, its
    /// absence tells that from a new log.
    pub fn load(database: &mut Database, has_events: bool) -> io::Result<Self> {
        let stored = database.get(SHARED)?.map(|json| serde_json::from_slice(&json)).transpose()?;
        let (shared, lost) = (stored.unwrap_or(0), stored.is_none() && has_events);
        let mut accounts = Self { shared, lost, ..Self::default() };
        accounts.unsaved.extend((!lost).then_some(Key::Shared));
        let id = |bytes: &[u8]| SubscriberId::from(String::from_utf8_lossy(bytes));
        database.scan(PROGRESS, |name, json| {
            let stored: Option<Progress> = serde_json::from_slice(json)?;
            accounts.ledger.accounts.entry(id(name)).or_default().progress =
                stored.clone().unwrap_or(Progress { next: shared, in_flight: Vec::new() });
            accounts.stored.insert(id(name), stored);
            Ok(())
        })?;
        database.scan(RULES, |name, rules| {
            accounts.ledger.set_rules(&id(name), String::from_utf8_lossy(rules).into());
            Ok(())
        })?;
        database.scan(PARKED, |key, json| {
            let (name, offset) = key.split_last_chunk().ok_or(io::ErrorKind::InvalidData)?;
            let parked = serde_json::from_slice(json)?;
            accounts.ledger.park(&id(name), u64::from_be_bytes(*offset), parked);
            Ok(())
        })?;
        database.scan(CLOSED, |_, json| {
            accounts.ledger.record_fates(serde_json::from_slice(json)?);
            Ok(())
        })?;
        database.scan(METADATA, |key, text| {
            accounts.ledger.set_metadata(&id(key), Some(String::from_utf8_lossy(text).into()));
            Ok(())
        })?;
        Ok(accounts)
    }

    pub fn are_lost(&self) -> bool {
        self.lost
    }

    /// Notes an account that the ledger may just have gained.
    pub fn note_subscriber(&mut self, id: &SubscriberId) {
        if let Some(account) = self.ledger.accounts.get(id)
            && !self.stored.contains_key(id)
        {
            self.stored.insert(id.clone(), Some(account.progress.clone()));
            self.unsaved.extend([Key::Progress(id.clone()), Key::Rules(id.clone())]);
        }
    }

    pub fn unsubscribe(&mut self, id: &SubscriberId) {
        if let Some(account) = self.ledger.accounts.remove(id) {
            self.stored.remove(id);
            self.unsaved.extend([Key::Progress(id.clone()), Key::Rules(id.clone())]);
            self.unsaved.extend(account.parked.into_keys().map(|at| Key::Parked(id.clone(), at)));
            let closed = self.ledger.closures.remove(id).unwrap_or_default().kept;
            self.unsaved.extend(closed.into_keys().map(|at| Key::Closed(id.clone(), at)));
        }
    }

    pub fn set_rules(&mut self, id: SubscriberId, rules: String) {
        self.ledger.set_rules(&id, rules);
        self.unsaved.insert(Key::Rules(id));
    }

    pub fn set_metadata(&mut self, key: String, text: Option<String>) {
        self.ledger.set_metadata(&key, text);
        self.unsaved.insert(Key::Metadata(key));
    }

    pub fn park(&mut self, id: SubscriberId, offset: Offset, parked: Parked) {
        self.ledger.park(&id, offset, parked);
        self.unsaved.insert(Key::Parked(id, offset));
    }

    pub fn record_fates(&mut self, closure: Fate) {
        let (id, offset) = (closure.burial.subscriber.clone(), closure.burial.position.offset);
        let changed = self.ledger.record_fates(closure).into_iter().chain([offset]);
        self.unsaved.extend(changed.map(|at| Key::Closed(id.clone(), at)));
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
            self.ledger.checkpoint(checkpoint);
        }
        // Subscribers that the checkpoint leaves out must not move along with the shared offset.
        for (id, account) in &self.ledger.accounts {
            let progress = &account.progress;
            let own = (progress.next != self.shared || !progress.in_flight.is_empty())
                .then_some(progress);
            if let Some(stored) = self.stored.get_mut(id).filter(|stored| stored.as_ref() != own) {
                *stored = own.cloned();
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
        let account = |id: &SubscriberId| self.ledger.accounts.get(id);
        Ok(match key {
            Key::Shared => (SHARED.to_vec(), Some(serde_json::to_vec(&self.shared)?)),
            Key::Progress(id) => (
                [PROGRESS, id.as_bytes()].concat(),
                self.stored.get(id).map(serde_json::to_vec).transpose()?,
            ),
            Key::Rules(id) => (
                [RULES, id.as_bytes()].concat(),
                account(id).and_then(|account| account.rules.clone()).map(String::into_bytes),
            ),
            Key::Metadata(key) => (
                [METADATA, key.as_bytes()].concat(),
                self.ledger.metadata.get(key).cloned().map(String::into_bytes),
            ),
            Key::Closed(id, offset) => {
                let closure = self.ledger.closures.get(id).and_then(|own| own.kept.get(offset));
                let key = [CLOSED, id.as_bytes(), &offset.to_be_bytes()].concat();
                (key, closure.map(serde_json::to_vec).transpose()?)
            }
            Key::Parked(id, offset) => {
                let parked = account(id).and_then(|account| account.parked.get(offset));
                let key = [PARKED, id.as_bytes(), &offset.to_be_bytes()].concat();
                (key, parked.map(serde_json::to_vec).transpose()?)
            }
        })
    }
}
