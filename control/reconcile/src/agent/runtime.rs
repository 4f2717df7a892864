//! The agent's handle on the data plane.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::HeaderValue;
use leat_broker::{Channel, DataPlane};
use leat_channel::{ChannelSpec, Log, Providers, StorageSettings};
use leat_cluster::{Cache, Cluster, Host, LocalState};
use leat_dispatcher::{
    AddressRule, ConnectOptions, Controls, DEFAULT_CONCURRENCY, HttpClient, Order, Policy, Route,
    Target, TokenIssuer, Unresolved,
};
use leat_plan::serving::Planner;
use leat_plan::{Address, Addresses, Resolved, Resolver, SinkAccess, identity_of, path_of};
use leat_platform::tls::Identity;
use leat_resources::{Backend, Key};
use leat_serving::Serving;
use leat_sources::Outbox;
use parking_lot::Mutex;

use super::jobs::JobRequests;

/// What the server's flags say.
#[derive(Debug, Clone)]
pub struct Settings {
    pub addresses: Addresses,
    /// The `source` of an ApiServerSource's events.
    pub api_url: String,
    /// The name under which replicas share their PingSources.
    pub installation: Option<String>,
    pub default_backend: &'static Backend,
    pub storage: StorageSettings,
    pub external_addresses: AddressRule,
    /// The certificates of the main listener, if that has TLS.
    pub certificates: Option<Arc<Identity>>,
}

pub struct Runtime {
    pub cache: Cache,
    pub plane: DataPlane,
    pub serving: Serving,
    pub providers: Arc<Providers>,
    pub settings: Settings,
    pub local: Arc<dyn LocalState>,
    pub host: Option<Arc<dyn Host>>,
    pub(super) shared_logs: Mutex<HashMap<Key, SharedLog>>,
    pub(super) outboxes: Mutex<HashMap<Key, Arc<Outbox>>>,
    pub(super) job_requests: Arc<JobRequests>,
    http: HttpClient,
}

/// A log on a shared backend. It is kept while its server is unavailable, so that it goes on trying
/// to connect.
#[derive(Clone)]
pub(super) struct SharedLog {
    pub backend: &'static Backend,
    pub spec: ChannelSpec,
    pub log: Arc<dyn Log>,
}

impl Runtime {
    pub fn new(
        cluster: &Cluster,
        plane: DataPlane,
        serving: Serving,
        settings: Settings,
    ) -> Arc<Self> {
        Arc::new(Self {
            cache: cluster.cache.clone(),
            plane,
            serving,
            providers: Arc::new(Providers::new(&settings.storage)),
            local: cluster.local.clone(),
            host: cluster.host.clone(),
            shared_logs: Mutex::default(),
            outboxes: Mutex::default(),
            job_requests: Arc::default(),
            http: HttpClient::new(
                settings.storage.max_event_bytes,
                settings.external_addresses.clone(),
            ),
            settings,
        })
    }

    pub fn channel(&self, endpoint: &Key) -> Option<Arc<Channel>> {
        self.plane.channel(&path_of(endpoint))
    }

    pub fn resolver(&self) -> Resolver<'_> {
        Resolver { lookup: &self.cache, addresses: &self.settings.addresses }
    }

    /// Plans what runs for a Revision, a Deployment or a Job.
    pub(super) fn plan<T>(&self, resolver: Resolver<'_>, plan: impl FnOnce(Planner<'_>) -> T) -> T {
        plan(Planner {
            resolver,
            inside_path: &|name| self.serving.inside_path(name),
            trusted_path: &|namespace, path| self.serving.trusted_path(namespace, path),
        })
    }

    /// Returns the outbox of a PingSource or an ApiServerSource.
    pub fn outbox(&self, source: &Key) -> Option<Arc<Outbox>> {
        self.outboxes.lock().get(source).cloned()
    }

    /// Returns a route with the default settings, for the caller to adjust.
    pub(super) fn route(&self, subscriber: Arc<dyn Target>, sender: &Key) -> Route {
        Route {
            subscriber,
            identity: identity_of(sender).into(),
            has_no_path: false,
            reply: None,
            dead_letter_sink: None,
            policy: Policy::default(),
            concurrency: DEFAULT_CONCURRENCY,
            order: Order::Unordered,
            controls: Controls::default(),
            namespace: namespace_header(sender),
        }
    }

    /// `sender` is the identity in whose name events go there.
    pub(super) fn target(&self, resolved: &Resolved, sender: &str) -> Arc<dyn Target> {
        self.target_with(resolved, sender, &SinkAccess::default())
    }

    pub(super) fn target_with(
        &self,
        resolved: &Resolved,
        sender: &str,
        access: &SinkAccess,
    ) -> Arc<dyn Target> {
        let mut options: ConnectOptions = access.connect.clone();
        let target = match resolved {
            Ok(Address::Internal { endpoint, url }) => {
                return self.plane.target(&path_of(endpoint), url);
            }
            Err(why) => return Arc::new(Unresolved(why.to_string())),
            Ok(Address::Served { name, url }) => self.serving.target(name, url),
            Ok(Address::External { url, ca_certs, .. }) => {
                options.ca_certs = options
                    .ca_certs
                    .into_iter()
                    .chain(ca_certs.clone())
                    .reduce(|all, more| all + "\n" + &more);
                self.http.target(url, &options)
            }
        };
        if let Some(client) = &access.oauth {
            return self.http.with_oauth(target, client, &options);
        }
        match (&self.host, resolved) {
            (Some(host), Ok(Address::External { audience: Some(audience), .. })) => {
                let issuer = AccountTokens {
                    host: host.clone(),
                    identity: sender.into(),
                    audience: audience.clone(),
                };
                self.http.with_token(target, format!("{sender} {audience}"), issuer)
            }
            _ => target,
        }
    }
}

pub(super) fn namespace_header(sender: &Key) -> HeaderValue {
    sender.namespace.parse().unwrap_or(HeaderValue::from_static(""))
}

#[derive(Debug)]
struct AccountTokens {
    host: Arc<dyn Host>,
    identity: String,
    audience: String,
}

#[async_trait]
impl TokenIssuer for AccountTokens {
    async fn issue(&self) -> Result<(String, Duration), String> {
        self.host.token(&self.identity, &self.audience).await
    }
}
