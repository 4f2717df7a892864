//! Starts the workers in order, and keeps the lease under which the controller runs.

use std::sync::Arc;
use std::time::Duration;

use leat_cluster::Host;
use leat_cluster::{Cache, Cluster};
use leat_platform::{Lease, LeaseState};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::agent::Runtime;
use crate::controller::{Leadership, removal};
use crate::kinds;
use crate::reconciler::Reconciler;
use crate::worker::Worker;

/// If a reconciler is stuck for this long at the start, the others go ahead without it.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(60);
const RENEWAL_WAIT: Duration = Duration::from_secs(5);

/// The running reconcilers. Dropping this stops them and leaves the data plane as it is.
pub struct Reconcilers {
    tasks: JoinSet<()>,
    cache: Cache,
    /// For each worker, the change in the cache up to which it has nothing left to do.
    caught_up: Vec<watch::Receiver<Option<u64>>>,
}

impl Reconcilers {
    /// Returns once every resource that is there has been reconciled.
    pub async fn start(cluster: Cluster, runtime: Arc<Runtime>) -> Self {
        Self::start_with(cluster, runtime.clone(), kinds::stages(&runtime)).await
    }

    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
    }

    /// Each stage settles before the next starts, so that no reconciler finds what it depends on
    /// half made.
    pub(crate) async fn start_with(
        Cluster { cache, writer, mut lease, local, host }: Cluster,
        runtime: Arc<Runtime>,
        stages: Vec<Vec<Arc<dyn Reconciler>>>,
    ) -> Self {
        let mut all = Self { tasks: JoinSet::new(), cache: cache.clone(), caught_up: Vec::new() };
        let (publish, is_leader) = watch::channel(is_held(&lease.renew(Duration::ZERO).await));
        all.tasks.spawn(keep_renewing(lease, publish));
        let leadership = Leadership::new(writer, is_leader);
        let addresses = Arc::new(runtime.settings.addresses.clone());
        for stage in stages {
            for reconciler in stage {
                let worker = Worker {
                    reconciler,
                    cache: cache.clone(),
                    local: local.clone(),
                    leadership: leadership.clone(),
                    host: host.clone(),
                    addresses: addresses.clone(),
                    caught_up: watch::Sender::new(None),
                };
                all.caught_up.push(worker.caught_up.subscribe());
                all.tasks.spawn(worker.supervise());
            }
            if tokio::time::timeout(SETTLE_TIMEOUT, all.settled(host.as_deref())).await.is_err() {
                tracing::warn!("some resources are still being reconciled; see their status");
            }
        }
        all.tasks.spawn(removal::supervise(cache, addresses, leadership, runtime));
        all
    }

    async fn settled(&mut self, host: Option<&dyn Host>) {
        loop {
            let sequence = self.cache.sequence();
            for caught_up in &mut self.caught_up {
                let _ = caught_up.wait_for(|reached| *reached >= Some(sequence)).await;
            }
            if let Some(host) = host {
                host.followed().await;
            }
            if self.cache.sequence() == sequence {
                return;
            }
        }
    }
}

async fn keep_renewing(mut lease: Box<dyn Lease>, is_leader: watch::Sender<bool>) {
    loop {
        let now = is_held(&lease.renew(RENEWAL_WAIT).await);
        is_leader.send_if_modified(|before| std::mem::replace(before, now) != now);
    }
}

fn is_held(state: &LeaseState) -> bool {
    matches!(state, LeaseState::Held { .. })
}
