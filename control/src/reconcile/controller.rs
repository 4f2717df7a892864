//! Runs one reconciler: watches, queues, writes status, and survives its panics.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use leat_platform::Backoff;
use leat_resources::kinds::{CONFIGURATION, ROUTE};
use leat_resources::{ConditionState, Key, Object, Status, Truth};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};

use super::context::Dependencies;
use super::queue::Queue;
use super::{Cluster, RECONCILER_DOWN, ReconcileContext, Reconciler};
use crate::store::{self, Change};

/// Reconciliations mostly wait for the store to sync, and the more wait together, the fewer syncs
/// are needed.
const CONCURRENT_RECONCILES: usize = 512;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_DOWNTIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Controller {
    reconciler: Arc<dyn Reconciler>,
    cluster: Arc<dyn Cluster>,
    caught_up: watch::Sender<Option<u64>>,
}

impl Controller {
    pub fn new(reconciler: Arc<dyn Reconciler>, cluster: Arc<dyn Cluster>) -> Self {
        Self { reconciler, cluster, caught_up: watch::Sender::new(None) }
    }

    pub fn caught_up(&self) -> watch::Receiver<Option<u64>> {
        self.caught_up.subscribe()
    }

    pub async fn supervise(self) {
        let kind = self.reconciler.kind();
        let mut backoff = Backoff::new(Duration::from_millis(500), LONGEST_DOWNTIME);
        loop {
            let (started, mut task) = (Instant::now(), JoinSet::new());
            task.spawn(self.clone().run());
            task.join_next().await;
            tracing::error!(
                kind = kind.name,
                "the reconciler panicked and will restart; traffic goes on"
            );
            self.caught_up.send_replace(Some(u64::MAX));
            let down = ConditionState::unknown(
                RECONCILER_DOWN,
                format!("the {} reconciler is restarting; see the log", kind.name),
            );
            join_all(self.cluster.list(kind, None).into_iter().map(|object| {
                let mut status = object.status.clone();
                status.conditions.iter_mut().for_each(|condition| condition.state = down.clone());
                status.mark("Reconciling", down.clone());
                self.publish(object, status)
            }))
            .await;
            if started.elapsed() > LONGEST_DOWNTIME {
                backoff.reset();
            }
            backoff.wait().await;
        }
    }

    /// Returns only after a panic, once the work that was queued beside it is done.
    async fn run(self) {
        let dependencies = Arc::<Mutex<Dependencies>>::default();
        let (mut queue, mut running, mut panicked) = (Queue::default(), JoinSet::new(), false);
        let mut revision = self.enqueue_all(&mut queue);
        let mut poll = tokio::time::interval_at(Instant::now() + POLL_INTERVAL, POLL_INTERVAL);
        poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut stale_signal = self.reconciler.stale_signal();
        loop {
            while running.len() < CONCURRENT_RECONCILES
                && let Some(key) = queue.start()
            {
                let context =
                    ReconcileContext::new(key.clone(), self.cluster.clone(), dependencies.clone());
                running.spawn(self.clone().reconcile_key(key, context));
            }
            if running.is_empty() {
                if panicked {
                    return;
                }
                self.caught_up.send_replace(Some(revision));
            }
            tokio::select! {
                Some(ended) = running.join_next() => match ended {
                    Ok((key, retry)) => queue.finish(key, retry),
                    Err(_) => panicked = true,
                },
                changes = self.cluster.changes_after(revision), if !panicked => {
                    let Ok(changes) = changes else {
                        revision = self.enqueue_all(&mut queue);
                        continue;
                    };
                    for change in changes {
                        revision = change.revision;
                        self.enqueue_affected(&change, &dependencies.lock(), &mut queue);
                    }
                }
                Some(()) = async { stale_signal.as_mut()?.changed().await.ok() }, if !panicked => self.enqueue_stale(&mut queue),
                _ = poll.tick(), if !panicked => {
                    queue.add_due_retries();
                    self.enqueue_stale(&mut queue);
                }
            }
        }
    }

    fn enqueue_affected(&self, change: &Change, dependencies: &Dependencies, queue: &mut Queue) {
        if change.key.kind == self.reconciler.kind() && change.status_only().is_none() {
            queue.add(Arc::new(change.key.clone()));
        }
        let mut readers = dependencies.readers_of(&change.key).peekable();
        if readers.peek().is_some() && concerns_others(change) {
            readers.for_each(|reader| queue.add(reader.clone()));
        }
    }

    fn enqueue_stale(&self, queue: &mut Queue) {
        for object in self.cluster.list(self.reconciler.kind(), None) {
            if self.reconciler.is_stale(&object, &*self.cluster) {
                queue.add(Arc::new(object.key()));
            }
        }
    }

    /// Returns the revision to watch from.
    fn enqueue_all(&self, queue: &mut Queue) -> u64 {
        let (kind, revision) = (self.reconciler.kind(), self.cluster.revision());
        for object in self.cluster.deleted(kind, None).iter().chain(&self.cluster.list(kind, None))
        {
            queue.add(Arc::new(object.key()));
        }
        revision
    }

    /// Reconciles one resource. Returns its key, and whether it needs a retry.
    async fn reconcile_key(self, key: Arc<Key>, context: ReconcileContext) -> (Arc<Key>, bool) {
        // The resource is read before the deleted ones. If it replaces an older one of the same
        // name, the older one is then sure to be listed.
        let mut object = self.cluster.get(&key);
        let result = async {
            for deleted in self.cluster.deleted(key.kind, Some(&key)) {
                object.take_if(|object| object.metadata.uid == deleted.metadata.uid);
                self.reconciler.clean_up(&deleted, &context).await?;
                self.cluster.forget(deleted).await.map_err(|error| error.to_string())?;
            }
            let Some(object) = object else {
                context.forget_reads();
                return Ok(());
            };
            let mut status = self.reconciler.reconcile(&object, &context).await;
            if object.is_retiring() {
                let Key { kind, namespace, name } = &*key;
                let delete = format!("leat delete {}/{name} -n {namespace}", kind.singular());
                let message = format!(
                    "it is no longer declared, and goes once its backlog and those of what was \
                     removed with it are delivered; `{delete}` discards its own"
                );
                status.mark("Declared", ConditionState::failed("Draining", message));
                // The condition is moved to the front, so that Ready gives its reason.
                status.conditions.rotate_right(1);
            }
            self.publish(object, status).await
        };
        let failed = result
            .await
            .inspect_err(|error| tracing::warn!(resource = %key, error, "cannot reconcile"))
            .is_err();
        (key, failed || context.wants_retry())
    }

    async fn publish(&self, object: Arc<Object>, mut status: Status) -> Result<(), String> {
        status.finalize(object.metadata.generation, &object.status, store::now());
        if status == object.status {
            return Ok(());
        }
        if let Some(ready) = status
            .ready()
            .filter(|ready| ready.status == Truth::False && Some(*ready) != object.status.ready())
        {
            tracing::warn!(
                resource = %object.key(),
                reason = ready.reason,
                why = ready.message,
                "not ready"
            );
        }
        self.cluster.set_status(object, status).await.map_err(|error| error.to_string())
    }
}

/// Whether the resources that read the changed one must be reconciled again. They read only the
/// readiness from its status, except that a Configuration and a Route also name Revisions there.
fn concerns_others(change: &Change) -> bool {
    [&CONFIGURATION, &ROUTE].contains(&change.key.kind)
        || change.status_only().is_none_or(|(before, after)| {
            let (before, after) = (&before.status, &after.status);
            before.ready() != after.ready()
                || before.observed_generation != after.observed_generation
        })
}
