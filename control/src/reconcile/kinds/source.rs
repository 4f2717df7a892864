//! What the reconcilers of all sources share.

use std::collections::HashMap;
use std::sync::Arc;

use leat_broker::Channel;
use leat_dispatcher::{Order, Route};
use leat_filter::Filter;
use leat_resources::fields::Backend;
use leat_resources::kinds::sources::SourceSpec;
use leat_resources::{Key, Object, Status, Verdict};
use leat_sources::{Lead, SINK};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{reachability, without_oidc};
use crate::plan::Resolved;
use crate::reconcile::{Pass, Runtime, SINK_PROVIDED};

const REACHABLE: &str = "SinkReachable";

/// The running sources of one kind. They outlive a panic of its reconciler.
pub(super) struct Sources {
    pub runtime: Arc<Runtime>,
    tasks: Mutex<HashMap<Key, Task>>,
}

struct Task {
    generation: Option<u64>,
    lead: Option<Lead>,
    _running: AbortOnDropHandle<()>,
}

impl Sources {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self { runtime, tasks: Mutex::default() }
    }

    /// Points the source's outbox at its sink. Returns the outbox if the source should run, which it
    /// also does while the sink is missing, so that its events wait.
    pub async fn connect(
        &self,
        object: &Object,
        spec: &SourceSpec,
        pass: &Pass,
    ) -> (Status, Option<Arc<Channel>>) {
        let (runtime, key) = (&self.runtime, object.key());
        let sink = runtime.resolver(pass).resolve(&spec.sink, object);
        let is_volatile =
            runtime.settings.default_backend == Backend::Memory && !runtime.has_folder(&key).await;
        let backend = if is_volatile { Backend::Memory } else { Backend::Sled };
        let connected = async {
            let outbox = runtime.open_channel(object, Ok(backend), pass).await?;
            // One at a time, so that a sink sees changes in their order.
            let route =
                Route { concurrency: 1, order: Order::Key, ..runtime.route(&sink, &key.namespace) };
            let subscribed = outbox.subscribe(&SINK.into(), Filter::EVERYTHING, route).await;
            subscribed.map(|()| outbox).map_err(|error| error.to_string())
        };
        let outbox = connected.await;
        let mut status = delivery_status(object, &sink, runtime);
        status.mark("Deployed", pass.verdict(&outbox, "DeploymentUnavailable"));
        let outbox = outbox.ok().filter(|_| !object.is_retiring());
        if outbox.is_none() {
            self.tasks.lock().remove(&key);
        }
        (status, outbox)
    }

    /// Runs what `start` makes, unless this generation of the source already runs under this lead.
    pub fn keep_running<F>(&self, object: &Object, lead: Option<Lead>, start: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (key, generation) = (object.key(), object.metadata.generation);
        let mut tasks = self.tasks.lock();
        if tasks.get(&key).is_none_or(|task| task.generation != generation || task.lead != lead) {
            tasks.insert(
                key,
                Task { generation, lead, _running: AbortOnDropHandle::new(tokio::spawn(start())) },
            );
        }
    }

    pub fn is_stale(&self, object: &Object) -> bool {
        is_stale(object, &self.runtime)
    }

    pub async fn remove(&self, deleted: &Object) -> Result<(), String> {
        self.tasks.lock().remove(&deleted.key());
        self.runtime.destroy_channel(&deleted.key()).await.map_err(|error| error.to_string())
    }
}

/// What every source says of its sink.
pub(super) fn sink_status(sink: &Resolved) -> Status {
    let mut status = Status::default();
    status.mark(SINK_PROVIDED, Verdict::of(sink, "NotFound"));
    status.mark("OIDCIdentityCreated", without_oidc());

    if let Ok(address) = sink {
        status.set("sinkUri", address.shown());
    }
    status
}

/// The same, for one whose events Leat delivers.
pub(super) fn delivery_status(source: &Object, sink: &Resolved, runtime: &Runtime) -> Status {
    let mut status = sink_status(sink);
    status.inform(REACHABLE, sink_reachability(source, runtime));
    status
}

pub(super) fn is_stale(source: &Object, runtime: &Runtime) -> bool {
    source.status.verdict(REACHABLE) != Some(&sink_reachability(source, runtime))
}

fn sink_reachability(source: &Object, runtime: &Runtime) -> Verdict {
    reachability(runtime.channel(&source.key()).as_deref(), &SINK.into())
}
