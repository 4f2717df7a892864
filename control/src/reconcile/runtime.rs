//! The reconcilers' handle on the data plane.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use axum::http::HeaderValue;
use leat_broker::DataPlane;
use leat_broker::inspect::{Backlog, Effort};
use leat_channel::{Limits, SubscriberId};
use leat_dispatcher::{
    Controls, DEFAULT_CONCURRENCY, HttpClient, Order, Policy, Route, Target, Unresolved,
};
use leat_resources::fields::Backend;
use leat_resources::{Key, Object};
use leat_serving::Serving;
use leat_sources::Outbox;
use parking_lot::Mutex;

use super::kafka_logs::KafkaLog;
use crate::plan::serving::Planner;
use crate::plan::{
    Address, Addresses, Lookup, Resolved, Resolver, channel_of, path_of, subscriber_id,
};

/// What the server's flags say.
#[derive(Debug, Clone)]
pub struct Settings {
    pub data_dir: PathBuf,
    pub addresses: Addresses,
    /// The `source` of an ApiServerSource's events.
    pub api_url: String,
    /// The name under which replicas share their PingSources.
    pub installation: Option<String>,
    pub default_backend: Backend,
    pub sled_limits: Limits,
    pub memory_limits: Limits,
    pub max_body_bytes: usize,
}

#[derive(Debug)]
pub struct Runtime {
    pub(crate) plane: DataPlane,
    pub(crate) serving: Serving,
    pub(crate) settings: Settings,
    pub(super) kafka: Mutex<HashMap<Key, KafkaLog>>,
    pub(super) outboxes: Mutex<HashMap<Key, Arc<Outbox>>>,
    http: HttpClient,
}

impl Runtime {
    pub fn new(plane: DataPlane, serving: Serving, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            plane,
            serving,
            kafka: Mutex::default(),
            outboxes: Mutex::default(),
            http: HttpClient::new(settings.max_body_bytes),
            settings,
        })
    }

    /// How many undelivered events would go if these resources were deleted.
    pub async fn undelivered(&self, to_delete: &[Arc<Object>], lookup: &dyn Lookup) -> Backlog {
        let mut backlogs = Vec::new();
        for (endpoint, id) in self.subscribers_within(to_delete, lookup) {
            // Leat never deletes a Kafka topic, so a backlog there is lost only if its subscriber,
            // and so its consumer group, is deleted.
            let is_lost = !self.kafka.lock().contains_key(&endpoint)
                || to_delete.iter().any(|object| subscriber_id(object) == id);
            let Some(channel) = self.channel(&endpoint).filter(|_| is_lost) else { continue };
            let unknown = Backlog { is_estimate: true, ..Backlog::default() };
            backlogs.push(channel.backlog(&id, Effort::Thorough).await.unwrap_or(unknown));
        }
        for outbox in to_delete.iter().filter_map(|object| self.outbox(&object.key())) {
            backlogs.push(Backlog { events: outbox.state().waiting(), ..Backlog::default() });
        }
        backlogs.into_iter().sum()
    }

    /// Returns the subscribers among these resources, and those on any channel among them, each
    /// with its channel.
    pub(super) fn subscribers_within(
        &self,
        objects: &[Arc<Object>],
        lookup: &dyn Lookup,
    ) -> HashSet<(Key, SubscriberId)> {
        let mut found = HashSet::new();
        for object in objects {
            let ids = self
                .channel(&object.key())
                .map(|channel| channel.subscribers())
                .unwrap_or_default();
            found.extend(ids.into_iter().map(|id| (object.key(), id)));
            found
                .extend(channel_of(object, lookup).map(|channel| (channel, subscriber_id(object))));
        }
        found
    }

    pub(crate) fn resolver<'a>(&'a self, lookup: &'a dyn Lookup) -> Resolver<'a> {
        Resolver { lookup, addresses: &self.settings.addresses }
    }

    pub(super) fn plan<T>(&self, lookup: &dyn Lookup, plan: impl FnOnce(Planner<'_>) -> T) -> T {
        plan(Planner {
            resolver: self.resolver(lookup),
            inside_path: &|name| self.serving.inside_path(name),
        })
    }

    pub(super) fn workload_changed(&self, owner: &Object) -> bool {
        self.serving
            .workload(&owner.key().to_string())
            .is_some_and(|workload| workload.has_report_changed())
    }

    /// Returns the outbox of a PingSource or an ApiServerSource.
    pub(crate) fn outbox(&self, source: &Key) -> Option<Arc<Outbox>> {
        self.outboxes.lock().get(source).cloned()
    }

    /// Returns a route with the default settings, for the caller to adjust.
    pub(super) fn route(&self, subscriber: &Resolved, namespace: &str) -> Route {
        Route {
            subscriber: self.target(subscriber),
            reply: None,
            dead_letter_sink: None,
            policy: Policy::default(),
            concurrency: DEFAULT_CONCURRENCY,
            order: Order::Unordered,
            controls: Controls::default(),
            namespace: namespace.parse().unwrap_or(HeaderValue::from_static("")),
        }
    }

    pub(super) fn target(&self, resolved: &Resolved) -> Arc<dyn Target> {
        match resolved {
            Ok(Address::Internal { endpoint, url }) => self.plane.target(&path_of(endpoint), url),
            Ok(Address::External { url, ca_certs }) => self.http.target(url, ca_certs.as_deref()),
            Ok(Address::Served { name, url }) => self.serving.target(name, url),
            Err(why) => Arc::new(Unresolved(why.clone())),
        }
    }
}
