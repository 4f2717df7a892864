//! A store that gives no more than Kubernetes does. It checks nothing and fills in no defaults, its
//! core kinds have no generation, it makes one write at a time, and several replicas share it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use leat_cluster::{Cache, Cluster, LocalState, Update, Write, WriteError, Writer};
use leat_platform::{Database, LocalLease};
use leat_resources::{Key, Object};
use leat_sources::Spool;
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct MinimalStore {
    state: Arc<Mutex<State>>,
    lease: Arc<LocalLease>,
}

#[derive(Default)]
struct State {
    objects: BTreeMap<Key, Arc<Object>>,
    /// The uids of the resources that have Leat's finalizer.
    finalized: HashSet<String>,
    /// The deleted resources that a finalizer holds.
    terminating: HashMap<String, Arc<Object>>,
    version: u64,
    caches: Vec<Cache>,
    /// The number of the replica that made each write.
    writers: Vec<usize>,
}

struct Replica {
    store: MinimalStore,
    number: usize,
    cache: Cache,
}

impl MinimalStore {
    /// Connects a new replica. They are numbered from zero.
    pub fn cluster(&self) -> Cluster {
        let (mut state, cache) = (self.state.lock(), Cache::default());
        let deleted = state.terminating.values().cloned().map(Update::Deleted);
        cache.update(deleted.chain(state.objects.values().cloned().map(Update::Stored)).collect());
        let number = state.caches.len();
        state.caches.push(cache.clone());
        let replica = Arc::new(Replica { store: self.clone(), number, cache: cache.clone() });
        Cluster {
            cache,
            writer: replica.clone(),
            lease: self.lease.candidate(),
            local: replica,
            host: None,
        }
    }

    pub fn put(&self, object: Object) {
        self.state.lock().put(object);
    }

    pub fn delete(&self, key: &Key) {
        self.state.lock().delete(key, true);
    }

    pub fn writers(&self) -> Vec<usize> {
        self.state.lock().writers.clone()
    }
}

impl State {
    fn put(&mut self, mut object: Object) {
        let previous = self.objects.get(&object.key());
        let metadata = &mut object.metadata;
        metadata.uid =
            previous.map_or(format!("uid-{}", self.version), |old| old.metadata.uid.clone());
        let generation = previous.and_then(|old| {
            Some(old.metadata.generation? + u64::from(old.content != object.content))
        });
        metadata.generation = generation.or(object.kind.is_reconciled().then_some(1));
        if let Some(previous) = previous.filter(|_| !object.kind.is_transient) {
            object.status = previous.status.clone();
        }
        self.store(object);
    }

    fn store(&mut self, mut object: Object) {
        if let Some(previous) = self.objects.get(&object.key()) {
            object.metadata.resource_version.clone_from(&previous.metadata.resource_version);
            if **previous == object {
                return;
            }
        }
        self.version += 1;
        object.metadata.resource_version = self.version.to_string();
        let object = Arc::new(object);
        self.objects.insert(object.key(), object.clone());
        self.caches.iter().for_each(|cache| cache.update(vec![Update::Stored(object.clone())]));
    }

    fn delete(&mut self, key: &Key, cascades: bool) {
        let Some(object) = self.objects.remove(key) else { return };
        self.version += 1;
        if self.finalized.contains(&object.metadata.uid) {
            self.terminating.insert(object.metadata.uid.clone(), object.clone());
        }
        self.caches.iter().for_each(|cache| cache.update(vec![Update::Deleted(object.clone())]));
        for mut child in self.children(&object) {
            if cascades {
                self.delete(&child.key(), true);
            } else {
                child.metadata.owner_references.clear();
                self.store(child);
            }
        }
    }

    fn children(&self, owner: &Object) -> Vec<Object> {
        let children = self.objects.values().filter(|child| child.is_owned_by(owner));
        children.map(|child| Object::clone(child)).collect()
    }

    fn drain(&mut self, mut object: Object) {
        object.metadata.deletion_timestamp.get_or_insert_with(Timestamp::now);
        let children = self.children(&object);
        self.store(object);
        children.into_iter().for_each(|child| self.drain(child));
    }

    fn make(&mut self, write: Write) -> Result<(), WriteError> {
        let (key, uid) = (write.subject().key(), write.subject().metadata.uid.clone());

        let current = self.objects.get(&key).filter(|current| current.metadata.uid == uid);
        let Some(mut current) = current.map(|current| Object::clone(current)) else {
            return Ok(());
        };
        let present = |key: &Key| self.objects.get(key).map(|object| Object::clone(object));
        match write {
            Write::ApplyChild { .. } | Write::CreateChild { .. } if current.is_draining() => {}
            Write::ApplyChild { child, .. } => match present(&child.key()) {
                Some(other) if !other.is_owned_by(&current) => {
                    return Err(WriteError::NotOwned(child.key()));
                }
                _ => self.put(child),
            },
            Write::CreateChild { child, .. } => match present(&child.key()) {
                Some(_) => return Err(WriteError::Refused("it exists".into())),
                None => self.put(child),
            },
            Write::DrainChild { child, .. } => {
                if let Some(child) = present(&child).filter(|child| child.is_owned_by(&current)) {
                    self.drain(child);
                }
            }
            Write::Pod { pod, .. } => self.put(pod),
            Write::Spec { spec, .. } => {
                current.content.insert("spec".into(), spec);
                self.put(current);
            }
            Write::Metadata { labels, annotations, .. } => {
                current.metadata.patch(labels, annotations);
                self.store(current);
            }
            Write::Status { status, .. } => self.store(Object { status, ..current }),
            Write::Delete(_) => self.delete(&key, true),
            Write::DeleteDrained(_) if current.is_draining() => self.delete(&key, false),
            Write::DeleteDrained(_) => return Err(WriteError::Conflict(key)),
            Write::AddFinalizer(_) => drop(self.finalized.insert(uid)),
            Write::Event { .. } | Write::Bind { .. } => {}
        }
        Ok(())
    }
}

#[async_trait]
impl Writer for Replica {
    async fn write(&self, writes: Vec<Write>) -> Result<(), WriteError> {
        for write in writes {
            // Other tasks get to see the state between two writes.
            tokio::task::yield_now().await;
            let mut state = self.store.state.lock();
            state.writers.push(self.number);
            state.make(write)?;
        }
        Ok(())
    }
}

#[async_trait]
impl LocalState for Replica {
    async fn forget(&self, deleted: &Arc<Object>) -> Result<(), WriteError> {
        let mut state = self.store.state.lock();
        state.terminating.remove(&deleted.metadata.uid);
        self.cache.update(vec![Update::Forgotten(deleted.metadata.uid.clone())]);
        Ok(())
    }

    fn spool(&self, _: &Arc<Object>) -> Arc<dyn Spool> {
        panic!("this store has no spools, so its tests cannot have a source")
    }

    async fn with_database(&self, _: Box<dyn for<'a> FnOnce(&'a mut Database) + Send>) {
        panic!("this store has no database")
    }
}

/// Reads a resource of the default namespace, without checking it.
pub fn object(yaml: &str) -> Object {
    let mut object: Object = serde_json::from_value(serde_saphyr::from_str(yaml).unwrap()).unwrap();
    object.metadata.namespace = "default".into();
    object
}
