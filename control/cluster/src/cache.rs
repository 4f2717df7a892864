//! A replica's copy of the resources. A store fills it from its watches, and everything else only
//! reads it.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use leat_resources::{Admitted, Key, Kind, Lookup, Object, Refusal, parent_of};
use parking_lot::RwLock;
use tokio::sync::watch;

use crate::{Change, Expired, Extent};

/// A change holds only a key, so this many take at most about 1.5 MiB.
const KEPT_CHANGES: usize = 4096;

/// Clones share the cache.
///
/// It admits each resource as it arrives, and [`Lookup`] gives only those that pass. After an
/// invalid edit it goes on giving the last valid version.
#[derive(Clone, Default)]
pub struct Cache {
    state: Arc<RwLock<State>>,
    /// Counts this cache's changes. The number means nothing to the store or to another replica.
    sequence: watch::Sender<u64>,
}

/// What a store has seen happen.
#[derive(Debug, Clone)]
pub enum Update {
    /// The resource was created or changed.
    Stored(Arc<Object>),
    /// The same, from a store that has admitted the resource itself.
    Judged(Result<Admitted, Refusal>),
    /// Nothing has changed, but those who have read the resource should read it again.
    Touched(Key),
    Deleted(Arc<Object>),
    /// This replica has cleaned up after the deleted resource with this uid.
    Forgotten(String),
}

#[derive(Default)]
struct State {
    admitted: BTreeMap<Key, Admitted>,
    refused: BTreeMap<Key, Refusal>,
    /// The deleted resources whose clean-up is pending, and their keys by uid.
    deleted: BTreeMap<Key, Vec<Arc<Object>>>,
    deleted_keys: HashMap<String, Key>,
    /// The names of the admitted Triggers and Subscriptions, each after its [`sibling_key`].
    subscribers: BTreeSet<(Key, String)>,
    /// The keys of the admitted resources, by the uid of each owner.
    children: HashMap<String, BTreeSet<Key>>,
    draining: BTreeSet<Key>,
    /// The latest changes, the last of which has the number `sequence`.
    changes: VecDeque<Change>,
    sequence: u64,
}

impl Cache {
    /// Applies the updates, which readers see all at once. Only one caller may do this at a time.
    pub fn update(&self, updates: Vec<Update>) {
        // Admission runs first, so that it holds up no reader.
        let admit = |update: &Update| match update {
            Update::Stored(object) => Some(match self.get(&object.key()) {
                Some(earlier) => earlier.read_newer(object),
                None => Admitted::read(object),
            }),
            Update::Judged(admission) => Some(admission.clone()),
            _ => None,
        };
        let admissions: Vec<_> = updates.iter().map(admit).collect();
        let mut state = self.state.write();
        for (update, admission) in updates.into_iter().zip(admissions) {
            match (update, admission) {
                (Update::Deleted(object), _) => state.delete(object),
                (Update::Forgotten(uid), _) => state.forget(&uid),
                (Update::Touched(key), _) => {
                    state.announce(Change { key, extent: Extent::Readiness })
                }
                (Update::Stored(_) | Update::Judged(_), admission) => {
                    admission.into_iter().for_each(|new| state.store(new))
                }
            }
        }
        let latest = state.sequence;
        drop(state);
        self.sequence.send_if_modified(|sequence| std::mem::replace(sequence, latest) != latest);
    }

    /// Says why the stored version of a resource is not admitted, if it is not.
    pub fn refusal(&self, key: &Key) -> Option<Refusal> {
        self.state.read().refused.get(key).cloned()
    }

    pub fn refusals(&self) -> Vec<Refusal> {
        self.state.read().refused.values().cloned().collect()
    }

    /// Returns the deleted resources that this replica has yet to clean up after. A new resource
    /// may already have the same name.
    pub fn deleted(&self, kind: &'static Kind, key: Option<&Key>) -> Vec<Arc<Object>> {
        let deleted = &self.state.read().deleted;
        match key {
            Some(key) => deleted.get(key).cloned().unwrap_or_default(),
            None => kind.range(deleted, None).flatten().cloned().collect(),
        }
    }

    /// Returns the resources of that kind whose parent has the name and namespace of `parent`, in the
    /// order of their keys. A Channel and the channel that backs it have one name.
    pub fn subscribers(&self, kind: &'static Kind, parent: &Key) -> Vec<Admitted> {
        let (state, wanted) = (self.state.read(), sibling_key(kind, parent));
        let from = state.subscribers.range((wanted.clone(), String::new())..);
        from.take_while(|(key, _)| *key == wanted)
            .filter_map(|(_, name)| state.admitted.get(&Key::new(kind, &parent.namespace, name)))
            .cloned()
            .collect()
    }

    /// Returns the resources that name `owner` in an owner reference, in the order of their keys.
    pub fn children(&self, owner: &Object) -> Vec<Admitted> {
        let state = self.state.read();
        state.all_of(state.children.get(&owner.metadata.uid).into_iter().flatten())
    }

    pub fn draining(&self) -> Vec<Admitted> {
        let state = self.state.read();
        state.all_of(&state.draining)
    }

    /// The number of the latest change.
    pub fn sequence(&self) -> u64 {
        *self.sequence.borrow()
    }

    /// Waits until there are changes after the one with that number, and returns them in order.
    pub async fn changes_after(&self, sequence: u64) -> Result<Vec<Change>, Expired> {
        let _ = self.sequence.subscribe().wait_for(|&latest| latest > sequence).await;
        let state = self.state.read();
        let missed = usize::try_from(state.sequence - sequence).map_err(|_| Expired)?;
        let first = state.changes.len().checked_sub(missed).ok_or(Expired)?;
        Ok(state.changes.range(first..).cloned().collect())
    }

    /// Frees the changes so far. A watcher that is behind then has to read everything again.
    pub fn forget_changes(&self) {
        self.state.write().changes = VecDeque::new();
    }
}

impl Lookup for Cache {
    fn get(&self, key: &Key) -> Option<Admitted> {
        self.state.read().admitted.get(key).cloned()
    }

    fn list(&self, kind: &'static Kind, namespace: Option<&str>) -> Vec<Admitted> {
        kind.range(&self.state.read().admitted, namespace).cloned().collect()
    }
}

impl State {
    fn all_of<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) -> Vec<Admitted> {
        keys.into_iter().filter_map(|key| self.admitted.get(key)).cloned().collect()
    }

    /// The latest version of a resource, whether it is valid or not.
    fn latest(&self, key: &Key) -> Option<Arc<Object>> {
        let refused = self.refused.get(key).map(|refusal| &refusal.object);
        refused.or_else(|| self.admitted.get(key).map(Admitted::object)).cloned()
    }

    fn store(&mut self, admission: Result<Admitted, Refusal>) {
        let after =
            admission.as_ref().map_or_else(|refusal| &refusal.object, Admitted::object).clone();
        let key = after.key();
        let before = self.latest(&key);
        // A watch that had to start again shows no deletion, only another uid.
        if let Some(replaced) = before.clone().filter(|old| old.metadata.uid != after.metadata.uid)
        {
            self.delete(replaced);
        }
        match admission {
            Ok(admitted) => {
                self.refused.remove(&key);
                self.set(&key, Some(admitted));
            }
            Err(refusal) => drop(self.refused.insert(key.clone(), refusal)),
        }
        let extent = before.map_or(Extent::Declaration, |before| Extent::between(&before, &after));
        self.announce(Change { key, extent });
    }

    fn delete(&mut self, object: Arc<Object>) {
        let (key, uid) = (object.key(), object.metadata.uid.clone());
        if self.latest(&key).is_some_and(|present| present.metadata.uid == uid) {
            self.refused.remove(&key);
            self.set(&key, None);
        }
        if key.kind.is_reconciled() {
            self.forget(&uid);
            self.deleted.entry(key.clone()).or_default().push(object);
            self.deleted_keys.insert(uid, key.clone());
        }
        self.announce(Change { key, extent: Extent::Declaration });
    }

    fn forget(&mut self, uid: &str) {
        if let Some(Entry::Occupied(mut all)) =
            self.deleted_keys.remove(uid).map(|key| self.deleted.entry(key))
        {
            all.get_mut().retain(|object| object.metadata.uid != uid);
            if all.get().is_empty() {
                all.remove();
            }
        }
    }

    /// Replaces an admitted resource, and keeps the indexes in step.
    fn set(&mut self, key: &Key, new: Option<Admitted>) {
        let old = self.admitted.remove(key);
        for owner in old.iter().flat_map(|old| &old.metadata.owner_references) {
            if let Some(keys) = self.children.get_mut(&owner.uid)
                && keys.remove(key)
                && keys.is_empty()
            {
                self.children.remove(&owner.uid);
            }
        }
        self.draining.remove(key);
        let parents =
            [&old, &new].map(|object| object.as_ref().and_then(|object| parent_of(object)));
        if let [before, after] = parents
            && before != after
        {
            let entry = |parent: &Key| (sibling_key(key.kind, parent), key.name.clone());
            if let Some(parent) = &before {
                self.subscribers.remove(&entry(parent));
            }
            self.subscribers.extend(after.as_ref().map(entry));
            for key in before.into_iter().chain(after) {
                self.announce(Change { key, extent: Extent::Subscribers });
            }
        }
        let Some(new) = new else { return };
        for owner in &new.metadata.owner_references {
            self.children.entry(owner.uid.clone()).or_default().insert(key.clone());
        }
        self.draining.extend(new.is_draining().then(|| key.clone()));
        self.admitted.insert(key.clone(), new);
    }

    fn announce(&mut self, change: Change) {
        if self.changes.len() == KEPT_CHANGES {
            self.changes.pop_front();
        }
        self.changes.push_back(change);
        self.sequence += 1;
    }
}

/// What the subscribers of one kind and one parent have in common.
fn sibling_key(kind: &'static Kind, parent: &Key) -> Key {
    Key { kind, ..parent.clone() }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a cache at change {}", self.sequence())
    }
}
