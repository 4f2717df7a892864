//! One reconciler for each kind, each run and supervised by a controller of its own.

mod channel_folders;
mod channels;
mod cluster;
mod context;
mod controller;
mod flow_parts;
mod kafka_logs;
mod kinds;
mod queue;
mod retirement;
mod routing;
mod runtime;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use leat_resources::{Kind, Object, Status};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use self::cluster::Cluster;
use self::context::ReconcileContext;
use self::controller::Controller;
pub use self::runtime::{Runtime, Settings};

const RECONCILER_DOWN: &str = "ReconcilerDown";
const SINK_PROVIDED: &str = "SinkProvided";
/// If a reconciler is stuck for this long at the start, the others go ahead without it.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(60);

/// Brings the data plane into line with the resources of one kind.
///
/// Calls for one resource never overlap. Each must be safe to repeat.
#[async_trait]
trait Reconciler: Send + Sync {
    fn kind(&self) -> &'static Kind;

    /// Returns the status without Ready, which is derived from the other conditions. This is called
    /// again whenever a resource that it read through `context` changes.
    async fn reconcile(&self, object: &Arc<Object>, context: &ReconcileContext) -> Status;

    /// Undoes what was made for a deleted resource. It is called until it succeeds, also after a
    /// restart, and before a new resource of the same name is reconciled.
    async fn clean_up(&self, _deleted: &Object, _context: &ReconcileContext) -> Result<(), String> {
        Ok(())
    }

    /// Whether the status no longer matches the data plane. The controller asks about once a
    /// second.
    fn is_stale(&self, _object: &Object, _cluster: &dyn Cluster) -> bool {
        false
    }

    /// Returns a signal that makes the controller call `is_stale` at once, without waiting for the
    /// next poll.
    fn stale_signal(&self) -> Option<watch::Receiver<()>> {
        None
    }
}

/// The running reconcilers. Dropping this stops them and leaves the data plane as it is.
pub struct Reconcilers {
    tasks: JoinSet<()>,
    cluster: Arc<dyn Cluster>,
    /// For each controller, the revision up to which it has nothing left to do.
    caught_up: Vec<watch::Receiver<Option<u64>>>,
}

impl Reconcilers {
    /// Returns once every resource that is there has been reconciled.
    pub async fn start(cluster: Arc<dyn Cluster>, runtime: Arc<Runtime>) -> Self {
        Self::start_with(cluster, runtime.clone(), kinds::stages(&runtime)).await
    }

    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
    }

    /// Each stage settles before the next starts, so that no reconciler finds what it depends on
    /// half made.
    async fn start_with(
        cluster: Arc<dyn Cluster>,
        runtime: Arc<Runtime>,
        stages: Vec<Vec<Arc<dyn Reconciler>>>,
    ) -> Self {
        let mut all =
            Self { tasks: JoinSet::new(), cluster: cluster.clone(), caught_up: Vec::new() };
        for stage in stages {
            for reconciler in stage {
                let controller = Controller::new(reconciler, cluster.clone());
                all.caught_up.push(controller.caught_up());
                all.tasks.spawn(controller.supervise());
            }
            if tokio::time::timeout(SETTLE_TIMEOUT, all.settled()).await.is_err() {
                tracing::warn!("some resources are still being reconciled; see their status");
            }
        }
        all.tasks.spawn(retirement::supervise(cluster, runtime));
        all
    }

    async fn settled(&mut self) {
        loop {
            let revision = self.cluster.revision();
            for caught_up in &mut self.caught_up {
                let _ = caught_up.wait_for(|reached| *reached >= Some(revision)).await;
            }
            if self.cluster.revision() == revision {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests;
