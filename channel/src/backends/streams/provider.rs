use std::fmt::Debug;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use leat_platform::Lease;
use parking_lot::Mutex;

use super::identities::Identities;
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

#[derive(Debug)]
pub(crate) struct StreamProvider<B> {
    pub backend: Arc<B>,
    identities: Arc<Identities>,
    /// How long settled events are kept.
    retention: Duration,
}

impl<B: Backend> StreamProvider<B> {
    pub fn new(identities: Arc<Identities>, retention: Duration) -> Self {
        Self { backend: Arc::default(), identities, retention }
    }
}

#[async_trait]
impl<B: Backend> Provider for StreamProvider<B> {
    type Spec = B::Spec;

    async fn open(&self, name: &ChannelName, spec: &B::Spec) -> Result<Arc<dyn Log>, LogError> {
        let settings = Settings {
            streams: self.backend.streams(spec)?,
            layout: B::layout(spec).clone(),
            replica: self.identities.replica().await?,
            origin: self.identities.origin_of(name),
            rotations: self.identities.rotations_of(name),
            retention: self.retention,
        };
        Ok(Arc::new(StreamLog::open(settings).await))
    }

    /// The streams stay. They may be deleted afterwards without that being reported as a loss.
    async fn destroy(&self, name: &ChannelName) -> Result<(), LogError> {
        self.identities.rotations_of(name).remove().await?;
        self.identities.origin_of(name).remove().await
    }

    fn lease(&self, name: &str, spec: &B::Spec) -> Option<Box<dyn Lease>> {
        let (backend, identities) = (self.backend.clone(), self.identities.clone());
        let provider = Self { backend, identities, retention: self.retention };
        Some(Box::new(GroupLease::new(name, provider, spec.clone())))
    }
}
