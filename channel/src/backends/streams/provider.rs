use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use leat_platform::files::replace_private;
use leat_platform::{Lease, unblock};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use uuid::Uuid;

use super::log::StreamLog;
use super::upkeep::Settings;
use super::{Layout, Streams};
use crate::backends::group_lease::GroupLease;
use crate::{ChannelName, Log, LogError, Provider};

/// What a backend with streams adds to the common log.
pub trait Backend: Debug + Default + Send + Sync + 'static {
    type Spec: Debug + Clone + PartialEq + Send + Sync;

    fn layout(spec: &Self::Spec) -> &Layout;

    fn streams(&self, spec: &Self::Spec) -> Result<Arc<dyn Streams>, LogError>;
}

/// Lets the channels that have the same settings share one client, for as long as any is open.
#[derive(Debug)]
pub struct Shared<Key, Client>(Mutex<Vec<(Key, Weak<Client>)>>);

impl<Key, Client> Default for Shared<Key, Client> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Key: Clone + PartialEq, Client> Shared<Key, Client> {
    pub fn get_or(&self, key: &Key, new: impl FnOnce(Key) -> Client) -> Arc<Client> {
        let mut all = self.0.lock();
        all.retain(|(_, client)| client.strong_count() > 0);
        let mut same = all.iter().filter(|(other, _)| other == key);
        same.find_map(|(_, client)| client.upgrade()).unwrap_or_else(|| {
            let client = Arc::new(new(key.clone()));
            all.push((key.clone(), Arc::downgrade(&client)));
            client
        })
    }
}

/// Names a data folder to the other replicas, so that a process that restarts on it takes over from
/// its own last run without waiting for a timeout.
#[derive(Debug)]
pub(crate) struct ReplicaId {
    path: PathBuf,
    id: OnceCell<Uuid>,
}

impl ReplicaId {
    pub fn new(data_dir: &std::path::Path) -> Arc<Self> {
        Arc::new(Self { path: data_dir.join("replica-id"), id: OnceCell::new() })
    }

    /// An id that cannot be stored still serves for this run.
    async fn get(&self) -> Result<Uuid, LogError> {
        let path = self.path.clone();
        let read = move || {
            let stored = std::fs::read_to_string(&path).ok().and_then(|id| id.trim().parse().ok());
            stored.unwrap_or_else(|| {
                let new = Uuid::new_v4();
                let _ = replace_private(&path, new.to_string().as_bytes());
                new
            })
        };
        Ok(*self.id.get_or_try_init(|| unblock(read)).await?)
    }
}

#[derive(Debug)]
pub(crate) struct StreamProvider<B> {
    pub backend: Arc<B>,
    replica: Arc<ReplicaId>,
    /// How long settled events are kept, on a server that lets Leat trim.
    retention: Duration,
}

impl<B: Backend> StreamProvider<B> {
    pub fn new(replica: Arc<ReplicaId>, retention: Duration) -> Self {
        Self { backend: Arc::default(), replica, retention }
    }
}

#[async_trait]
impl<B: Backend> Provider for StreamProvider<B> {
    type Spec = B::Spec;

    async fn open(&self, _: &ChannelName, spec: &B::Spec) -> Result<Arc<dyn Log>, LogError> {
        let settings = Settings {
            streams: self.backend.streams(spec)?,
            layout: B::layout(spec).clone(),
            replica: self.replica.get().await?,
            retention: self.retention,
        };
        Ok(Arc::new(StreamLog::open(settings).await))
    }

    fn lease(&self, name: &str, spec: &B::Spec) -> Option<Box<dyn Lease>> {
        let (backend, replica) = (self.backend.clone(), self.replica.clone());
        let provider = Self { backend, replica, retention: self.retention };
        Some(Box::new(GroupLease::new(name, provider, spec.clone())))
    }
}
