//! What the API's readers see: the synced state, and the changes that led to it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use leat_resources::{Key, Object};

const HISTORY_CHANGES: usize = 4096;
const HISTORY_BYTES: usize = 16 * 1024 * 1024;

#[derive(Debug)]
pub struct Change {
    pub revision: u64,
    pub key: Key,
    pub before: Option<Arc<Object>>,
    pub after: Option<Arc<Object>>,
}

/// The requested changes are no longer kept, so the caller has to list again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Expired;

impl Change {
    /// The resource before and after, if nothing but its status has changed.
    pub fn status_only(&self) -> Option<(&Object, &Object)> {
        let (before, after) = self.before.as_deref().zip(self.after.as_deref())?;
        let mut metadata = before.metadata.clone();
        metadata.resource_version.clone_from(&after.metadata.resource_version);
        (metadata == after.metadata).then_some((before, after))
    }
}

#[derive(Debug, Default)]
pub(super) struct View {
    pub objects: BTreeMap<Key, Arc<Object>>,
    pub revision: u64,
    /// Consecutive changes up to `revision`, each with its size.
    history: VecDeque<(Arc<Change>, usize)>,
    history_bytes: usize,
    skips_history: bool,
}

impl View {
    pub fn apply(&mut self, change: Change, size: usize) {
        match &change.after {
            Some(object) => self.objects.insert(change.key.clone(), object.clone()),
            None => self.objects.remove(&change.key),
        };
        self.revision = change.revision;
        if self.skips_history {
            return;
        }
        self.history.push_back((Arc::new(change), size));
        self.history_bytes += size;
        while self.history.len() > HISTORY_CHANGES || self.history_bytes > HISTORY_BYTES {
            self.history_bytes -= self.history.pop_front().map_or(0, |(_, size)| size);
        }
    }

    pub fn keep_history(&mut self, keeps: bool) {
        self.skips_history = !keeps;
        (self.history, self.history_bytes) = Default::default();
    }

    pub fn changes_after(&self, revision: u64) -> Result<Vec<Arc<Change>>, Expired> {
        let missed = self.revision.checked_sub(revision).ok_or(Expired)?;
        let first = self.history.len().checked_sub(missed as usize).ok_or(Expired)?;
        Ok(self.history.range(first..).map(|(change, _)| change.clone()).collect())
    }
}
