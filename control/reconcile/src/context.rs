//! One reconciliation's view of the resources and the data plane, which remembers what was read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use leat_cluster::Cache;
use leat_cluster::{Host, Interest};
use leat_plan::{Addresses, Resolver};
use leat_resources::{Admitted, ConditionState, Key, Kind, Lookup};
use parking_lot::Mutex;

/// Says whether the data plane has changed in a way that a resource's last pass did not see.
type Probe = Box<dyn Fn() -> bool + Send>;

/// Records which resources each reconciliation has read. A key without a name stands for the list
/// of a whole kind, in one namespace or in all.
#[derive(Default)]
pub(super) struct Dependencies {
    readers: HashMap<Key, HashSet<Arc<Key>>>,
    reads: HashMap<Arc<Key>, Vec<Key>>,
    probes: HashMap<Arc<Key>, Vec<Probe>>,
    /// These keep in the cache what a cluster's cache holds only on request.
    interests: HashMap<Arc<Key>, Vec<Arc<Interest>>>,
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

    /// Runs the probes, and returns the resources that have to be reconciled again.
    pub fn stale(&self) -> impl Iterator<Item = Arc<Key>> {
        let stale = self.probes.iter().filter(|(_, probes)| probes.iter().any(|probe| probe()));
        stale.map(|(key, _)| key.clone())
    }

    fn add(&mut self, reader: &Arc<Key>, read: Key) {
        if self.readers.entry(read.clone()).or_default().insert(reader.clone()) {
            self.reads.entry(reader.clone()).or_default().push(read);
        }
    }

    fn clear(&mut self, reader: &Key) {
        self.probes.remove(reader);
        self.interests.remove(reader);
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

pub(super) struct Context {
    /// Reading the cache directly records no dependency.
    pub cache: Cache,
    pub addresses: Arc<Addresses>,
    pub host: Option<Arc<dyn Host>>,
    key: Arc<Key>,
    dependencies: Arc<Mutex<Dependencies>>,
    wants_retry: AtomicBool,
    is_premature: AtomicBool,
}

impl Context {
    pub fn new(
        key: Arc<Key>,
        cache: Cache,
        addresses: Arc<Addresses>,
        host: Option<Arc<dyn Host>>,
        dependencies: Arc<Mutex<Dependencies>>,
    ) -> Self {
        dependencies.lock().clear(&key);
        let (wants_retry, is_premature) = Default::default();
        Self { cache, addresses, host, key, dependencies, wants_retry, is_premature }
    }

    pub fn resolver(&self) -> Resolver<'_> {
        Resolver { lookup: self, addresses: &self.addresses }
    }

    /// Asks to be reconciled again once `is_stale` is true. It is called about once a second, so it
    /// must be quick.
    pub fn recheck_when(&self, is_stale: impl Fn() -> bool + Send + 'static) {
        let mut dependencies = self.dependencies.lock();
        dependencies.probes.entry(self.key.clone()).or_default().push(Box::new(is_stale));
    }

    /// Reads a value from the data plane, and asks to be reconciled again once it has changed.
    pub fn observe<T: Clone + PartialEq + Send + 'static>(
        &self,
        read: impl Fn() -> T + Send + 'static,
    ) -> T {
        let value = read();
        let seen = value.clone();
        self.recheck_when(move || read() != seen);
        value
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
            _ if !key.kind.is_reconciled() => ConditionState::TRUE,
            Some(ready) if ready.is_true() => ConditionState::TRUE,
            Some(ready) => ConditionState {
                message: format!("{key} is not ready: {}", ready.message),
                ..ready.clone()
            },
            None => ConditionState::unknown("NotReconciled", format!("{key} is being reconciled")),
        }
    }

    /// Whether something was looked up that has yet to be fetched. The resource is reconciled again once it has been.
    pub fn is_premature(&self) -> bool {
        self.is_premature.load(Ordering::Relaxed)
    }

    pub fn forget_reads(&self) {
        self.dependencies.lock().clear(&self.key);
    }

    pub fn wants_retry(&self) -> bool {
        self.wants_retry.load(Ordering::Relaxed)
    }
}

impl Lookup for Context {
    /// Records the dependency before reading, so that a change between the two steps is not missed.
    fn get(&self, key: &Key) -> Option<Admitted> {
        self.dependencies.lock().add(&self.key, key.clone());
        if let Some(interest) = self.host.as_ref().and_then(|host| host.follow(key)) {
            self.is_premature
                .fetch_or(!interest.is_known.load(Ordering::Acquire), Ordering::Relaxed);
            self.dependencies.lock().interests.entry(self.key.clone()).or_default().push(interest);
        }
        self.cache.get(key)
    }

    fn list(&self, kind: &'static Kind, namespace: Option<&str>) -> Vec<Admitted> {
        self.dependencies.lock().add(&self.key, Key::new(kind, namespace.unwrap_or_default(), ""));
        self.cache.list(kind, namespace)
    }
}
