//! Runs one kind's reconciler: watches, queues, and survives its panics.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use leat_cluster::Host;
use leat_cluster::Write;
use leat_cluster::{Cache, Change, Extent, LocalState};
use leat_plan::Addresses;
use leat_platform::Backoff;
use leat_resources::Role;
use leat_resources::kinds::{CONFIGURATION, ROUTE};
use leat_resources::{Key, Lookup};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};

use crate::context::{Context, Dependencies};
use crate::controller::{Leadership, replicas, status};
use crate::queue::Queue;
use crate::reconciler::Reconciler;

/// Reconciliations mostly wait for the store to sync, and the more wait together, the fewer syncs
/// are needed. Each takes tens of KiB meanwhile.
const CONCURRENT_RECONCILES: usize = 128;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_DOWNTIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Worker {
    pub reconciler: Arc<dyn Reconciler>,
    pub cache: Cache,
    pub local: Arc<dyn LocalState>,
    pub leadership: Leadership,
    pub host: Option<Arc<dyn Host>>,
    pub addresses: Arc<Addresses>,
    /// The change in the cache up to which nothing is left to do.
    pub caught_up: watch::Sender<Option<u64>>,
}

impl Worker {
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
            // The worker counts as caught up, so that the start does not wait for it.
            self.caught_up.send_replace(Some(u64::MAX));
            if let Some(writer) = self.leadership.writer() {
                let all = self.cache.list(kind, None);
                join_all(all.iter().map(|object| status::publish_down(object, writer))).await;
            }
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
        let (mut signal, mut is_leader) =
            (self.reconciler.signal(), self.leadership.is_leader.clone());
        is_leader.mark_unchanged();
        let mut sequence = self.enqueue_all(&mut queue);
        let mut poll = tokio::time::interval_at(Instant::now() + POLL_INTERVAL, POLL_INTERVAL);
        poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            while running.len() < CONCURRENT_RECONCILES
                && let Some(key) = queue.start()
            {
                let (cache, addresses) = (self.cache.clone(), self.addresses.clone());
                let context = Context::new(
                    key.clone(),
                    cache,
                    addresses,
                    self.host.clone(),
                    dependencies.clone(),
                );
                running.spawn(self.clone().work_on(key, context));
            }
            if running.is_empty() {
                if panicked {
                    return;
                }
                self.caught_up.send_replace(Some(sequence));
            }
            tokio::select! {
                Some(ended) = running.join_next() => match ended {
                    Ok((key, retry)) => queue.finish(key, retry),
                    Err(_) => panicked = true,
                },
                changes = self.cache.changes_after(sequence), if !panicked => match changes {
                    Ok(changes) => {
                        sequence += changes.len() as u64;
                        let dependencies = dependencies.lock();
                        for change in changes {
                            self.enqueue_affected(change, &dependencies, &mut queue);
                        }
                    }
                    Err(_) => sequence = self.enqueue_all(&mut queue),
                },
                // A new leader has yet to write the status of everything.
                Ok(()) = is_leader.changed(), if !panicked => sequence = self.enqueue_all(&mut queue),
                Some(()) = async { signal.as_mut()?.changed().await.ok() }, if !panicked => {
                    dependencies.lock().stale().for_each(|key| queue.add(key));
                }
                _ = poll.tick(), if !panicked => {
                    queue.add_due_retries();
                    dependencies.lock().stale().for_each(|key| queue.add(key));
                }
            }
        }
    }

    fn enqueue_affected(&self, change: Change, dependencies: &Dependencies, queue: &mut Queue) {
        let Change { key, extent } = change;
        // Other resources read only the readiness from a status, except that a Configuration and a
        // Route also name Revisions there, and a flow says whether it has opened.
        if extent >= Extent::Readiness
            || (self.host.is_some() && key.kind.has(Role::Flow))
            || [&CONFIGURATION, &ROUTE].contains(&key.kind)
        {
            dependencies.readers_of(&key).for_each(|reader| queue.add(reader.clone()));
        }
        if key.kind == self.reconciler.kind()
            && matches!(extent, Extent::Declaration | Extent::Subscribers)
        {
            queue.add(Arc::new(key));
        }
    }

    /// Returns the number of the change to watch from.
    fn enqueue_all(&self, queue: &mut Queue) -> u64 {
        let (kind, sequence) = (self.reconciler.kind(), self.cache.sequence());
        let deleted = self.cache.deleted(kind, None).into_iter().map(|object| object.key());
        let refused = self.cache.refusals().into_iter().map(|refusal| refusal.object.key());
        let admitted = self.cache.list(kind, None).into_iter().map(|object| object.key());
        let all = deleted.chain(refused).chain(admitted);
        all.filter(|key| key.kind == kind).for_each(|key| queue.add(Arc::new(key)));
        sequence
    }

    /// Reconciles one resource. Returns its key, and whether it needs a retry.
    async fn work_on(self, key: Arc<Key>, context: Context) -> (Arc<Key>, bool) {
        let result = self.reconcile(&key, &context).await;
        if let Err(error) = &result {
            tracing::warn!(resource = %key, error = error.to_string(), "cannot reconcile");
        }
        (key, result.is_err() || context.wants_retry())
    }

    async fn reconcile(
        &self,
        key: &Key,
        context: &Context,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        // The resource is read before the deleted ones. If it replaces an older one of the same
        // name, the older one is then sure to be listed.
        let (mut object, writer) = (self.cache.get(key), self.leadership.writer());
        for deleted in self.cache.deleted(key.kind, Some(key)) {
            object.take_if(|object| object.metadata.uid == deleted.metadata.uid);
            self.reconciler.clean_up(&deleted, context).await?;

            // A shared backend deletes a subscriber's state only for the last replica that leaves it. The leader
            // therefore cleans up once more after all others, of which some may have died.
            if let Some(host) = self.host.clone().filter(|_| writer.is_some() && object.is_none()) {
                if replicas::laggard(key, &host, context).await.is_some() {
                    return Ok(());
                }
                self.reconciler.clean_up(&deleted, context).await?;
            }
            self.local.forget(&deleted).await?;
        }
        let mut status = match &object {
            Some(object) => self.reconciler.reconcile(object, context, writer).await,
            None => {
                context.forget_reads();
                None
            }
        };
        if let Some((host, object)) = self.host.as_ref().zip(object.as_ref()) {
            if context.is_premature() {
                return Ok(());
            }
            if !context.wants_retry() {
                host.note_applied(object);
            }
            if let Some((status, writer)) = status.as_mut().zip(writer) {
                // After an installation that was removed, the status may be as it should be and the finalizer gone.
                writer.write(vec![Write::AddFinalizer(object.object().clone())]).await?;
                replicas::complete(status, object, host, context).await;
            }
        }
        match (writer, self.cache.refusal(key), object.zip(status)) {
            (Some(writer), Some(refusal), last_good) => {
                status::publish_refusal(&refusal, last_good.map(|(_, status)| status), writer)
                    .await?
            }
            (Some(writer), None, Some((object, status))) => {
                status::publish(&object, status, writer).await?
            }
            _ => {}
        }
        Ok(())
    }
}
