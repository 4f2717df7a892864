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

use super::without_oidc;
use crate::reconcile::{Pass, Runtime};

/// The running sources of one kind. They outlive a panic of its reconciler.
pub(super) struct Sources {
    pub runtime: Arc<Runtime>,
    /// Each with the generation that it runs.
    tasks: Mutex<HashMap<Key, (Option<u64>, AbortOnDropHandle<()>)>>,
}

impl Sources {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self { runtime, tasks: Mutex::default() }
    }

    /// Points the source's outbox at its sink. Returns the outbox if the source should run.
    pub async fn connect(
        &self,
        object: &Object,
        spec: &SourceSpec,
        pass: &Pass,
    ) -> (Status, Option<Arc<Channel>>) {
        let (runtime, key) = (&self.runtime, object.key());
        let sink = runtime.resolver(pass).resolve(&spec.sink, object);
        let connected = async {
            let outbox = runtime.open_channel(&key, Backend::Memory).await?;
            outbox.admit_producers(false);
            // One at a time, so that a sink sees changes in their order.
            let route = Route { concurrency: 1, ..runtime.route(&sink, &key.namespace) };
            outbox.subscribe(&"sink".into(), Filter::EVERYTHING, route).await?;
            Ok::<_, leat_broker::SubscribeError>(outbox)
        };
        let outbox = connected.await;
        let mut status = Status::default();
        status.mark("SinkProvided", Verdict::of(&sink, "NotFound"));
        status.mark("Deployed", pass.verdict(&outbox, "DeploymentUnavailable"));
        status.mark("OIDCIdentityCreated", without_oidc());
        if let Ok(address) = &sink {
            status.set("sinkUri", address.shown());
        }
        let outbox = outbox.ok().filter(|_| sink.is_ok() && !object.is_retiring());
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
        if tasks.get(&key).is_none_or(|(running, _)| *running != generation) {
            tasks.insert(key, (generation, AbortOnDropHandle::new(tokio::spawn(start()))));
        }
    }

    pub async fn remove(&self, deleted: &Object) -> Result<(), String> {
        self.tasks.lock().remove(&deleted.key());
        self.runtime.destroy_channel(&deleted.key()).await.map_err(|error| error.to_string())
    }
}
