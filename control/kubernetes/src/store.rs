//! Starts the parts that follow a cluster, and offers them to the agent and the controller.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use futures_util::stream::BoxStream;
use leat_cluster::{
    Bookmark, Cache, Cluster, Host, Interest, LocalState, Sighting, SpoolKeeper, Write, WriteError,
    Writer, stored_spool,
};
use leat_plan::{InCluster, default_keys};
use leat_platform::tls::Identity;
use leat_platform::{Database, vital};
use leat_resources::kinds::{
    BROKER, DEPLOYMENT, EVENT_POLICY, JOB, RABBITMQ_BROKER_CONFIG, SECRET, TRIGGER,
};
use leat_resources::{Admitted, Backend, Key, Lookup, Object, Served};
use leat_sources::Spool;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::admission::Admission;
use crate::api::Api;
use crate::disk::SERVER;
use crate::followers::Followers;
use crate::front_proxy::FrontProxy;
use crate::leader::{self, LeaderLease};
use crate::members::Members;
use crate::mirror::Mirror;
use crate::reflector::{Health, Reflector};
use crate::tracking::Scope;
use crate::writer::ApiWriter;
use crate::{accounts, finalizers, recorder, source_watch};

/// A replica that has a complete copy on disk waits no longer than this for the API server at its start.
const START_PATIENCE: Duration = Duration::from_secs(10);
const FETCH_PATIENCE: Duration = Duration::from_secs(5);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const REPORTS_BETWEEN_REMINDERS: u32 = 60;

#[derive(Debug, Clone)]
pub struct Options {
    pub cluster: InCluster,
    /// With none, all namespaces are served.
    pub namespaces: Vec<String>,
    pub default_backend: &'static Backend,
    /// Where the copy of the resources is kept.
    pub folder: PathBuf,
    /// This lasts as long as the data folder, so that a replica which starts again goes on with its Leases.
    pub id: String,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot read {}: {cause}; delete that folder, and it is made anew from the cluster", .folder.display())]
    Disk { folder: PathBuf, cause: String },
    #[error("{} is a copy of the cluster at {known}, and not of {url}; choose another --data-dir, or delete that folder if the cluster has only moved", .folder.display())]
    OtherCluster { folder: PathBuf, known: String, url: String },
    #[error(
        "the replica {0} is running, and several replicas cannot share events on sled or in memory; run one, or give all --default-channel kafka, nats or rabbitmq"
    )]
    SeveralReplicas(String),
}

/// One replica's connection to a cluster.
pub struct Store {
    api: Api,
    options: Options,
    identity: String,
    mirror: Mirror,
    followers: Arc<Followers>,
    members: Arc<Members>,
    writer: Arc<ApiWriter>,
    watches: Vec<(Scope, watch::Sender<Health>)>,
    is_leader: watch::Sender<bool>,
    /// Knative's ConfigMaps are followed whether or not a plan has asked for them.
    defaults: Mutex<Vec<Arc<Interest>>>,
    tasks: Mutex<JoinSet<()>>,
}

impl Store {
    /// Returns once the cache is complete: from the API server or, if that is away, from the disk.
    pub async fn start(api: Api, options: Options) -> Result<Arc<Self>, StartError> {
        let disk_error = |cause: String| StartError::Disk { folder: options.folder.clone(), cause };
        let admission = Admission {
            cluster: options.cluster.clone(),
            default_backend: options.default_backend,
            cache: Cache::default(),
        };
        let mirror = Mirror::open(options.folder.clone(), admission, options.namespaces.clone())
            .await
            .map_err(|cause| disk_error(cause.to_string()))?;
        // In another cluster every resource would seem deleted, and its events would go with it.
        let url = api.url.clone();
        let known = mirror.save(move |state| {
            state.disk.get::<String>(SERVER).or_else(|| {
                state.disk.set(SERVER.into(), &url);
                None
            })
        });
        if let Some(known) = known.await.ok().flatten().filter(|known| *known != api.url) {
            return Err(StartError::OtherCluster { folder: options.folder, known, url: api.url });
        }

        let host_name = std::env::var("HOSTNAME").unwrap_or("leat".into());
        let identity = format!("{host_name}_{}", options.id);
        let ((events, queued), is_local) =
            (mpsc::channel(recorder::QUEUED_EVENTS), !options.cluster.is_replicated);
        let store = Arc::new(Self {
            followers: Followers::new(api.clone(), mirror.clone(), !options.namespaces.is_empty()),
            members: Arc::new(Members::new(
                api.apart(),
                mirror.clone(),
                (&options.id, identity.clone()),
                is_local,
            )),
            writer: Arc::new(ApiWriter { api: api.clone(), mirror: mirror.clone(), events }),
            watches: scopes(&options)
                .into_iter()
                .map(|scope| (scope, watch::Sender::new(Health::Starting)))
                .collect(),
            is_leader: watch::Sender::new(false),
            defaults: Mutex::default(),
            tasks: Mutex::default(),
            options: options.clone(),
            api,
            identity,
            mirror,
        });
        store.followers.restore().await;
        let scopes = scopes(&options);
        let restored = store
            .mirror
            .save(move |state| state.restore(&scopes).map_err(|cause| cause.to_string()));
        let is_restored = restored.await.flatten().map_err(disk_error)?;

        store.spawn(store.clone().keep_reporting());
        store.spawn(store.followers.clone().keep_sweeping());
        store.spawn(recorder::keep_recording(store.api.apart(), queued));
        let members = store.members.clone();
        store.spawn(async move { members.keep_watching().await });
        store.spawn(store.clone().reflect());
        match store.join(is_restored).await {
            Ok(()) => Ok(store),
            Err(error) => {
                store.stop().await;
                Err(error)
            }
        }
    }

    pub fn cluster(self: &Arc<Self>) -> Cluster {
        Cluster {
            cache: self.mirror.cache.clone(),
            writer: self.writer.clone(),
            lease: Box::new(LeaderLease::new(
                self.api.apart(),
                self.identity.clone(),
                self.is_leader.clone(),
            )),
            local: self.clone(),
            host: Some(self.clone()),
        }
    }

    /// Returns the TLS configuration of the listener for the operations.
    pub fn front_proxy(
        &self,
        identity: Arc<Identity>,
    ) -> Result<Arc<rustls::ServerConfig>, rustls::Error> {
        let front_proxy = FrontProxy::new();
        self.spawn(front_proxy.clone().keep_current(self.api.clone()));
        front_proxy.config(identity)
    }

    pub async fn signing_keys(&self) -> Result<Value, String> {
        accounts::signing_keys(&self.api, &self.mirror).await
    }

    /// Says what keeps this replica from following the cluster, without naming anything in other namespaces than that.
    pub fn troubles(&self, namespace: Option<&str>) -> Vec<String> {
        let mut troubles = Vec::from_iter(self.members.error().map(|error| error.to_string()));
        for (scope, health) in &self.watches {
            match &*health.borrow() {
                Health::Failing(error) => troubles.push(error.to_string()),
                Health::Undefined if [&BROKER, &TRIGGER].contains(&scope.kind) => {
                    troubles.push(format!(
                        "the cluster has no {}; run `leat crds | kubectl apply -f -`",
                        scope.kind.plural
                    ));
                }
                _ => {}
            }
        }
        troubles.extend(self.followers.refusals(&self.options.namespaces));
        troubles.sort();
        troubles.dedup();
        let is_wanted = |key: &Key| {
            key.kind == &SECRET
                && namespace.is_none_or(|wanted| wanted == key.namespace)
                && self.mirror.cache.get(key).is_some()
        };
        let secrets = Vec::from_iter(
            self.followers
                .unknown()
                .into_iter()
                .filter(is_wanted)
                .take(10)
                .map(|key| key.to_string()),
        );
        if !troubles.is_empty() && !secrets.is_empty() {
            troubles.push(format!(
                "no Secret is kept on disk, so what needs these waits: {}",
                secrets.join(", ")
            ));
        }
        troubles
    }

    /// Lets another replica take the Lease at once. The controller must have stopped.
    pub async fn resign(&self) {
        leader::release(&self.api.apart(), &self.identity).await;
    }

    pub async fn stop(&self) {
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.shutdown().await;
        self.followers.stop();
        self.members.leave().await;
        self.mirror.close().await;
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.lock().spawn(vital::task(task));
    }

    /// The resources are admitted only once the ConfigMaps that give their defaults are known.
    async fn reflect(self: Arc<Self>) {
        let defaults = Vec::from_iter(default_keys().filter_map(|key| self.followers.follow(&key)));
        self.defaults.lock().clone_from(&defaults);
        let are_known =
            |(): &()| defaults.iter().all(|interest| interest.is_known.load(Ordering::Acquire));
        let _ = self.followers.learned.subscribe().wait_for(are_known).await;
        let reflector = |(scope, health): &(Scope, watch::Sender<Health>)| {
            Reflector {
                api: self.api.clone(),
                mirror: self.mirror.clone(),
                scope: scope.clone(),
                health: health.clone(),
            }
            .run()
        };
        join_all(self.watches.iter().map(reflector)).await;
    }

    async fn join(self: &Arc<Self>, is_restored: bool) -> Result<(), StartError> {
        let synced = async {
            for (_, health) in &self.watches {
                let _ = health
                    .subscribe()
                    .wait_for(|health| matches!(health, Health::Watching | Health::Undefined))
                    .await;
            }
            self.members.is_watching().await;
        };
        let is_away = async {
            let _ = timeout(START_PATIENCE, async {
                while self.api.get("/version").await.is_ok() {
                    sleep(REPORT_INTERVAL).await
                }
            })
            .await;
        };
        tokio::select! {
            () = synced => {}
            () = is_away, if is_restored => tracing::warn!("starting from the last known resources, without the API server"),
        }
        self.members.renew().await;
        let (members, is_leader) = (self.members.clone(), self.is_leader.subscribe());
        self.spawn(async move { members.keep_renewing(is_leader).await });
        if let Some(rival) = self.members.rival().await {
            return Err(StartError::SeveralReplicas(rival));
        }
        let store = self.clone();
        self.spawn(async move {
            finalizers::keep_removing(
                &store.api,
                &store.mirror,
                &store.members,
                store.options.cluster.served,
                store.leadership(),
            )
            .await
        });
        Ok(())
    }

    async fn keep_reporting(self: Arc<Self>) {
        let (mut last, mut quiet) = (Vec::new(), 0);
        loop {
            sleep(REPORT_INTERVAL).await;
            let mut troubles = self.troubles(None);
            if self.watches.iter().all(|(_, health)| *health.borrow() == Health::Starting) {
                troubles.extend(
                    self.api
                        .get("/version")
                        .await
                        .err()
                        .map(|error| error.to_string())
                        .filter(|error| !troubles.contains(error)),
                );
            }
            quiet = if troubles == last { (quiet + 1) % REPORTS_BETWEEN_REMINDERS } else { 0 };
            if !troubles.is_empty() && quiet == 0 {
                tracing::warn!(
                    why = troubles.join("; "),
                    "cannot follow the cluster; events flow on the last known rules"
                );
            } else if troubles.is_empty() && !last.is_empty() {
                tracing::info!("following the cluster again");
            }
            last = troubles;
        }
    }
}

/// Returns what is watched: the kinds that are served, and those that they need all of.
fn scopes(options: &Options) -> Vec<Scope> {
    let served = options.cluster.served;
    let needed = match served {
        Served::Brokers => [&EVENT_POLICY, &RABBITMQ_BROKER_CONFIG],
        Served::Eventing => [&JOB, &DEPLOYMENT],
    };
    let mut namespaces = Vec::from_iter(options.namespaces.iter().cloned().map(Some));
    if namespaces.is_empty() {
        namespaces.push(None);
    }
    let kinds = served.kinds().chain(needed);
    kinds
        .flat_map(|kind| {
            namespaces.iter().map(move |namespace| Scope { kind, namespace: namespace.clone() })
        })
        .collect()
}

#[async_trait]
impl LocalState for Store {
    async fn forget(&self, deleted: &Arc<Object>) -> Result<(), WriteError> {
        let uid = deleted.metadata.uid.clone();
        self.mirror.save(move |state| state.forget(uid)).await.map_err(WriteError::Unavailable)
    }

    fn spool(&self, source: &Arc<Object>) -> Arc<dyn Spool> {
        stored_spool(Arc::new(self.mirror.clone()), &self.mirror.spools, source.clone())
    }

    async fn with_database(&self, work: Box<dyn for<'a> FnOnce(&'a mut Database) + Send>) {
        self.mirror.read(work).await;
    }
}

#[async_trait]
impl Host for Store {
    fn follow(&self, key: &Key) -> Option<Arc<Interest>> {
        self.followers.follow(key)
    }

    async fn followed(&self) {
        let mut learned = self.followers.learned.subscribe();
        let _ = timeout(
            FETCH_PATIENCE,
            learned.wait_for(|()| !self.is_live() || self.followers.unknown().is_empty()),
        )
        .await;
    }

    fn note_applied(&self, object: &Object) {
        let (uid, version) =
            (&object.metadata.uid, object.metadata.resource_version.parse().unwrap_or(0));
        let mut tracking = self.mirror.tracking.lock();
        if tracking.pending.get(uid).is_some_and(|pending| *pending <= version) {
            tracking.pending.remove(uid);
            self.mirror.progressed.send_replace(());
        }
    }

    fn laggard(&self, key: &Key) -> Option<String> {
        self.members.laggard(key)
    }

    fn replicas(&self) -> watch::Receiver<()> {
        self.members.changed.subscribe()
    }

    fn leadership(&self) -> watch::Receiver<bool> {
        self.is_leader.subscribe()
    }

    fn is_live(&self) -> bool {
        self.members.is_member()
            && self
                .watches
                .iter()
                .all(|(_, health)| matches!(*health.borrow(), Health::Watching | Health::Undefined))
    }

    fn position(&self, key: &Key) -> u64 {
        let tracking = self.mirror.tracking.lock();
        // The answer to a write can be ahead of the watch.
        let known =
            key.kind.range(&tracking.objects, Some(&key.namespace)).map(|known| known.version);
        known.fold(tracking.position(key), u64::max)
    }

    async fn token(&self, identity: &str, audience: &str) -> Result<(String, Duration), String> {
        accounts::sender_token(&self.api, &self.mirror, identity, audience).await
    }

    async fn start_job(
        &self,
        job: Object,
        event: &[u8],
        replaces: Option<&str>,
    ) -> Result<(), WriteError> {
        self.writer.start_job(job, event, replaces).await
    }

    async fn write(&self, write: Write) -> Result<(), WriteError> {
        self.writer.write(vec![write]).await
    }

    fn watch(
        &self,
        source: &Admitted,
        namespaces: Vec<String>,
        from: Bookmark,
    ) -> BoxStream<'static, Sighting> {
        source_watch::watch(self.api.clone(), source.clone(), namespaces, from)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.api.fmt(f)
    }
}
