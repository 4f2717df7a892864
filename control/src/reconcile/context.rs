//! One reconciliation's view of the cluster, which remembers what was read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use leat_resources::{ConditionState, Key, Kind, Object};
use parking_lot::Mutex;

use super::Cluster;
use crate::plan::Lookup;

/// Records which resources each reconciliation has read. A key without a name stands for the list
/// of a whole kind, in one namespace or in all.
#[derive(Debug, Default)]
pub(super) struct Dependencies {
    readers: HashMap<Key, HashSet<Arc<Key>>>,
    reads: HashMap<Arc<Key>, Vec<Key>>,
}

impl Dependencies {
    pub fn readers_of(&self, changed: &Key) -> impl Iterator<Item = &Arc<Key>> {
        let lists = [&changed.namespace, ""].map(|namespace| Key::new(changed.kind, namespace, ""));
        lists
            .into_iter()
            .chain([changed.clone()])
            .filter_map(|key| self.readers.get(&key))
            .flatten()
    }

    fn add(&mut self, reader: &Arc<Key>, read: Key) {
        if self.readers.entry(read.clone()).or_default().insert(reader.clone()) {
            self.reads.entry(reader.clone()).or_default().push(read);
        }
    }

    fn clear(&mut self, reader: &Key) {
        for read in self.reads.remove(reader).unwrap_or_default() {
            if let Some(readers) = self.readers.get_mut(&read)
                && readers.remove(reader)
                && readers.is_empty()
            {
                self.readers.remove(&read);
            }
        }
    }
}

pub(super) struct ReconcileContext {
    pub cluster: Arc<dyn Cluster>,
    key: Arc<Key>,
    dependencies: Arc<Mutex<Dependencies>>,
    wants_retry: AtomicBool,
}

impl ReconcileContext {
    pub fn new(
        key: Arc<Key>,
        cluster: Arc<dyn Cluster>,
        dependencies: Arc<Mutex<Dependencies>>,
    ) -> Self {
        dependencies.lock().clear(&key);
        Self { cluster, key, dependencies, wants_retry: AtomicBool::new(false) }
    }

    /// Asks to be reconciled again after a delay, for a problem that can go away without any
    /// resource changing.
    pub fn retry(&self) {
        self.wants_retry.store(true, Ordering::Relaxed);
    }

    /// Turns the result of an action into a condition, and asks for a retry if the action failed.
    pub fn condition_or_retry<T>(
        &self,
        result: &Result<T, impl ToString>,
        reason: &str,
    ) -> ConditionState {
        if result.is_err() {
            self.retry();
        }
        ConditionState::of(result, reason)
    }

    /// Returns another resource's Ready condition. It is Unknown until that resource's status
    /// reflects its latest spec.
    pub fn readiness(&self, key: &Key, missing: &str) -> ConditionState {
        let Some(object) = self.get(key) else {
            return ConditionState::failed(missing, format!("{key} does not exist; create it"));
        };
        match object
            .status
            .ready()
            .filter(|_| object.status.observed_generation == object.metadata.generation)
        {
            _ if key.kind.group.is_empty() => ConditionState::TRUE,
            Some(ready) if ready.is_true() => ConditionState::TRUE,
            Some(ready) => ConditionState {
                message: format!("{key} is not ready: {}", ready.message),
                ..ready.clone()
            },
            None => ConditionState::unknown("NotReconciled", format!("{key} is being reconciled")),
        }
    }

    pub fn forget_reads(&self) {
        self.dependencies.lock().clear(&self.key);
    }

    pub fn wants_retry(&self) -> bool {
        self.wants_retry.load(Ordering::Relaxed)
    }
}

impl Lookup for ReconcileContext {
    /// Records the dependency before reading, so that a change between the two steps is not missed.
    fn get(&self, key: &Key) -> Option<Arc<Object>> {
        self.dependencies.lock().add(&self.key, key.clone());
        self.cluster.get(key)
    }

    fn list(&self, kind: &'static Kind, namespace: Option<&str>) -> Vec<Arc<Object>> {
        self.dependencies.lock().add(&self.key, Key::new(kind, namespace.unwrap_or_default(), ""));
        self.cluster.list(kind, namespace)
    }
}
