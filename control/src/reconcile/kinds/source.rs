//! What the reconcilers of all sources share.

use std::collections::HashMap;
use std::sync::Arc;

use leat_broker::Channel;
use leat_dispatcher::Route;
use leat_filter::Filter;
use leat_resources::fields::Backend;
use leat_resources::kinds::sources::SourceSpec;
use leat_resources::{Key, Object, Status, Verdict};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{reachability, without_oidc};
use crate::reconcile::{Pass, Runtime, SINK_PROVIDED};

const SINK: &str = "sink";
const REACHABLE: &str = "SinkReachable";

/// The running sources of one kind. They outlive a panic of its reconciler.
pub(super) struct Sources {
    pub runtime: Arc<Runtime>,
    tasks: Mutex<HashMap<Key, Task>>,
}

struct Task {
    generation: Option<u64>,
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
        let has_backlog_on_disk = runtime.has_folder(&key).await;
        let backend =
            if has_backlog_on_disk { Backend::Sled } else { runtime.settings.default_backend };
        let connected = async {
            let outbox = runtime.open_channel(object, Ok(backend), &*pass.cluster).await?;
            // One at a time, so that a sink sees changes in their order.
            let route = Route { concurrency: 1, ..runtime.route(&sink, &key.namespace) };
            let subscribed = outbox.subscribe(&SINK.into(), Filter::EVERYTHING, route).await;
            subscribed.map(|()| outbox).map_err(|error| error.to_string())
        };
        let outbox = connected.await;
        let mut status = Status::default();
        status.mark(SINK_PROVIDED, Verdict::of(&sink, "NotFound"));
        status.mark("Deployed", pass.verdict(&outbox, "DeploymentUnavailable"));
        status.mark("OIDCIdentityCreated", without_oidc());
        status.inform(REACHABLE, self.reachability(object));
        if let Ok(address) = &sink {
            status.set("sinkUri", address.shown());
        }
        let outbox = outbox.ok().filter(|_| !object.is_retiring());
        if outbox.is_none() {
            self.tasks.lock().remove(&key);
        }
        (status, outbox)
    }

    /// Runs what `start` makes, unless this generation of the source already runs.
    pub fn keep_running<F>(&self, object: &Object, start: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (key, generation) = (object.key(), object.metadata.generation);
        let mut tasks = self.tasks.lock();
        if tasks.get(&key).is_none_or(|task| task.generation != generation) {
            tasks.insert(
                key,
                Task { generation, _running: AbortOnDropHandle::new(tokio::spawn(start())) },
            );
        }
    }

    pub fn is_stale(&self, object: &Object) -> bool {
        object.status.verdict(REACHABLE) != Some(&self.reachability(object))
    }

    fn reachability(&self, object: &Object) -> Verdict {
        reachability(self.runtime.channel(&object.key()).as_deref(), &SINK.into())
    }

    pub async fn remove(&self, deleted: &Object) -> Result<(), String> {
        self.tasks.lock().remove(&deleted.key());
        self.runtime.destroy_channel(&deleted.key()).await.map_err(|error| error.to_string())
    }
}
