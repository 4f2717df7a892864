use std::collections::{BTreeMap, BTreeSet};

use leat_cluster::Spools;
use leat_resources::{Backend, Key};

use super::entry::Entry;
use super::notices::Notices;
use super::view::Change;

/// The state as the transactions so far have left it.
#[derive(Debug)]
pub(super) struct Working {
    pub entries: BTreeMap<Key, Entry>,
    /// The keys of all resources that have an owner, and possibly more, so that finding children
    /// need not visit every resource.
    pub owned: BTreeSet<Key>,
    pub revision: u64,
    pub default_backend: &'static Backend,
    /// The steps that are not yet saved, each with the entry that it replaced.
    pub steps: Vec<(Change, Option<Entry>)>,
    /// The uids of deleted resources that are now cleaned up after.
    pub forgotten: Vec<String>,
    pub notices: Notices,
    pub spools: Spools,
}

impl Working {
    pub fn undo_to(&mut self, steps: usize) {
        for (change, replaced) in self.steps.drain(steps..).rev() {
            match replaced {
                Some(entry) => self.entries.insert(change.key, entry),
                None => self.entries.remove(&change.key),
            };
            self.revision = change.revision - 1;
        }
    }
}
