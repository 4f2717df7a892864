//! The reconcilers' handle on the data plane.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use axum::http::HeaderValue;
use leat_broker::{Backlog, Channel, ChannelOptions, DataPlane};
use leat_channel::{Limits, Log, LogError, MemoryLog, SledLog, SubscriberId};
use leat_dispatcher::{DEFAULT_CONCURRENCY, HttpClient, Policy, Route, Target, Unresolved};
use leat_platform::files::Disk;
use leat_resources::fields::Backend;
use leat_resources::kinds::BROKER;
use leat_resources::{Key, Object};

use crate::plan::{
    Address, Addresses, Lookup, Resolved, Resolver, entry_of, parent_of, path_of, subscriber_id,
};

/// What the server's flags say.
#[derive(Debug, Clone)]
pub struct Settings {
    pub data_dir: PathBuf,
    pub addresses: Addresses,
    /// The `source` of an ApiServerSource's events.
    pub api_url: String,
    pub default_backend: Backend,
    pub sled_limits: Limits,
    pub memory_limits: Limits,
    pub max_body_bytes: usize,
}

#[derive(Debug)]
pub struct Runtime {
    pub(super) plane: DataPlane,
    pub(super) settings: Settings,
    http: HttpClient,
}

impl Runtime {
    pub fn new(plane: DataPlane, settings: Settings) -> Arc<Self> {
        Arc::new(Self { plane, http: HttpClient::new(settings.max_body_bytes), settings })
    }

    /// How many undelivered events would go if these resources were deleted.
    pub async fn undelivered(&self, doomed: &[Arc<Object>], lookup: &dyn Lookup) -> Backlog {
        let mut backlogs = Vec::new();
        for (channel, id) in self.subscribers_within(doomed, lookup).into_iter().flatten() {
            let unknown = Backlog { events: 0, partial: true };
            backlogs.push(channel.backlog(&id).await.unwrap_or(unknown));
        }
        backlogs.into_iter().sum()
    }

    /// The subscribers that are among these resources or on a channel that is. `None` stands for
    /// those of a channel that is not open.
    pub(super) fn subscribers_within(
        &self,
        objects: &[Arc<Object>],
        lookup: &dyn Lookup,
    ) -> Vec<Option<(Arc<Channel>, SubscriberId)>> {
        let mut found = HashSet::new();
        for object in objects {
            let own = self
                .channel(&object.key())
                .map(|channel| channel.subscribers())
                .unwrap_or_default();
            found.extend(own.into_iter().map(|id| (object.key(), id)));
            found
                .extend(channel_of(object, lookup).map(|channel| (channel, subscriber_id(object))));
        }
        found.into_iter().map(|(channel, id)| Some((self.channel(&channel)?, id))).collect()
    }

    pub(super) fn resolver<'a>(&'a self, lookup: &'a dyn Lookup) -> Resolver<'a> {
        Resolver { lookup, addresses: &self.settings.addresses }
    }

    pub(super) fn channel(&self, endpoint: &Key) -> Option<Arc<Channel>> {
        self.plane.channel(&path_of(endpoint))
    }

    pub(super) async fn open_channel(
        &self,
        endpoint: &Key,
        backend: Backend,
    ) -> Result<Arc<Channel>, LogError> {
        if let Some(channel) = self.channel(endpoint) {
            return Ok(channel);
        }
        let options = ChannelOptions {
            label: endpoint.to_string(),
            stamps_arrival: endpoint.kind == &BROKER,
            volatile: backend == Backend::Memory,
        };
        Ok(self.plane.add_channel(
            &path_of(endpoint),
            self.open_log(endpoint, backend).await?,
            options,
        ))
    }

    /// Deletes a channel's events, also if it has not been opened since the start.
    pub(super) async fn destroy_channel(&self, endpoint: &Key) -> Result<(), LogError> {
        if self.channel(endpoint).is_some() {
            self.plane.remove(&path_of(endpoint)).await
        } else if self.has_folder(endpoint).await {
            self.open_log(endpoint, Backend::Sled).await?.destroy().await
        } else {
            Ok(())
        }
    }

    pub(super) async fn has_folder(&self, endpoint: &Key) -> bool {
        tokio::fs::try_exists(self.folder_of(endpoint)).await.unwrap_or(true)
    }

    /// A route with the usual settings, to be adjusted.
    pub(super) fn route(&self, subscriber: &Resolved, namespace: &str) -> Route {
        Route {
            subscriber: self.target(subscriber),
            reply: None,
            dead_letter_sink: None,
            policy: Policy::default(),
            concurrency: DEFAULT_CONCURRENCY,
            namespace: namespace.parse().unwrap_or(HeaderValue::from_static("")),
        }
    }

    pub(super) fn target(&self, resolved: &Resolved) -> Arc<dyn Target> {
        match resolved {
            Ok(Address::Internal { endpoint, url }) => self.plane.target(&path_of(endpoint), url),
            Ok(Address::External { url, ca_certs }) => self.http.target(url, ca_certs.as_deref()),
            Err(why) => Arc::new(Unresolved(why.clone())),
        }
    }

    async fn open_log(&self, endpoint: &Key, backend: Backend) -> Result<Arc<dyn Log>, LogError> {
        let Settings { sled_limits, memory_limits, .. } = self.settings;
        Ok(match backend {
            Backend::Memory => Arc::new(MemoryLog::new(memory_limits)),
            Backend::Sled => {
                Arc::new(SledLog::open(self.folder_of(endpoint), sled_limits, Disk).await?)
            }
        })
    }

    fn folder_of(&self, Key { kind, namespace, name }: &Key) -> PathBuf {
        self.settings.data_dir.join(format!("channels/{}/{namespace}/{name}", kind.plural))
    }
}

/// The endpoint that holds a Trigger's or a Subscription's events, if its parent exists.
pub(super) fn channel_of(subscriber: &Object, lookup: &dyn Lookup) -> Option<Key> {
    entry_of(&*lookup.get(&parent_of(subscriber)?)?)
}
