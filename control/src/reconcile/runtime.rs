//! The reconcilers' handle on the data plane.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use axum::http::HeaderValue;
use futures_util::future::try_join_all;
use leat_broker::{Backlog, Channel, ChannelOptions, DataPlane};
use leat_channel::{Limits, Log, LogError, MemoryLog, SledLog, SubscriberId};
use leat_dispatcher::{DEFAULT_CONCURRENCY, HttpClient, Policy, Route, Target, Unresolved};
use leat_platform::files::Disk;
use leat_resources::fields::Backend;
use leat_resources::kinds::{BROKER, SUBSCRIPTION, TRIGGER};
use leat_resources::{Key, Object};
use uuid::Uuid;

use super::Cluster;
use crate::plan::{
    Address, Addresses, Lookup, Resolved, Resolver, channel_of, entry_of, path_of, subscriber_id,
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
        for (endpoint, id) in self.subscribers_within(doomed, lookup) {
            let Some(channel) = self.channel(&endpoint) else { continue };
            backlogs
                .push(channel.backlog(&id).await.unwrap_or(Backlog { events: 0, partial: true }));
        }
        backlogs.into_iter().sum()
    }

    /// The subscribers that are among these resources or on a channel that is, with their channels.
    pub(super) fn subscribers_within(
        &self,
        objects: &[Arc<Object>],
        lookup: &dyn Lookup,
    ) -> HashSet<(Key, SubscriberId)> {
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
        found
    }

    pub(super) fn resolver<'a>(&'a self, lookup: &'a dyn Lookup) -> Resolver<'a> {
        Resolver { lookup, addresses: &self.settings.addresses }
    }

    pub(super) fn channel(&self, endpoint: &Key) -> Option<Arc<Channel>> {
        self.plane.channel(&path_of(endpoint))
    }

    /// Opens the channel of `owner`, unless it is open. While that fails, producers are told why.
    pub(super) async fn open_channel(
        &self,
        owner: &Object,
        backend: Result<Backend, String>,
        cluster: &dyn Cluster,
    ) -> Result<Arc<Channel>, String> {
        let endpoint = owner.key();
        let channel = match (self.channel(&endpoint), backend) {
            (Some(open), _) => Ok(open),
            (None, Ok(backend)) => self
                .start_channel(&endpoint, backend, cluster)
                .await
                .map_err(|error| error.to_string()),
            (None, Err(why)) => Err(why),
        };
        let channel =
            channel.inspect_err(|why| self.plane.add_broken(&path_of(&endpoint), why.clone()))?;
        channel.admit_producers(entry_of(owner).is_some() && !owner.is_retiring());
        Ok(channel)
    }

    /// Its subscribers get their places before the first event can enter. Otherwise what waits for a
    /// new step of a flow would pass through before that step's Subscription is reconciled.
    async fn start_channel(
        &self,
        endpoint: &Key,
        backend: Backend,
        cluster: &dyn Cluster,
    ) -> Result<Arc<Channel>, LogError> {
        let declared = || -> HashSet<SubscriberId> {
            let all = [&TRIGGER, &SUBSCRIPTION]
                .map(|kind| cluster.list(kind, Some(&endpoint.namespace)))
                .concat();
            let own =
                all.iter().filter(|object| channel_of(object, cluster).as_ref() == Some(endpoint));
            own.map(|object| subscriber_id(object)).collect()
        };
        let (log, expected) = (self.open_log(endpoint, backend).await?, declared());
        try_join_all(expected.iter().map(|id| log.subscribe(id))).await?;
        let options = ChannelOptions {
            label: endpoint.to_string(),
            stamps_arrival: endpoint.kind == &BROKER,
            volatile: backend == Backend::Memory,
        };
        let channel = self.plane.add_channel(&path_of(endpoint), log, options);
        // One that was deleted meanwhile may have found no channel to leave.
        for id in expected.difference(&declared()) {
            channel.unsubscribe(id).await?;
        }
        Ok(channel)
    }

    /// Deletes a channel's events, also if it has not been opened since the start.
    pub(super) async fn destroy_channel(&self, endpoint: &Key) -> Result<(), LogError> {
        let was_open = self.channel(endpoint).is_some();
        self.plane.remove(&path_of(endpoint)).await?;
        if was_open || !self.has_folder(endpoint).await {
            return Ok(());
        }
        let error = match self.open_log(endpoint, Backend::Sled).await {
            Ok(log) => return log.destroy().await,
            Err(error) => error,
        };
        // It may hold dead letters, and must not block the name.
        let aside = self.settings.data_dir.join(format!("channels/unreadable-{}", Uuid::new_v4()));
        tracing::warn!(
            resource = %endpoint,
            %error,
            to = %aside.display(),
            "moving its folder aside"
        );
        tokio::fs::rename(self.folder_of(endpoint), aside).await.map_err(|_| error)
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
