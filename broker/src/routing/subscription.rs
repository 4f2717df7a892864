//! Adds and removes a subscriber's cursors as the log assigns and revokes its partitions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use leat_channel::{LogError, Ownership, SubscriberSpec};
use leat_dispatcher::Subscriber;
use leat_filter::Filter;
use parking_lot::Mutex;

use super::Router;
use super::filter_history::{FilterChange, MAX_EARLIER, WantedFilters};
use crate::SubscribeError;

/// Longer than a shared log takes to notice that a process has died, and to move its partitions.
const LONGEST_SESSION: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub(crate) struct Subscription {
    pub who: SubscriberSpec,
    pub subscriber: Arc<Subscriber>,
    /// The version of the configuration that was last applied in full.
    pub version: Mutex<Option<u64>>,
    router: Arc<Router>,
    /// This lock is held while a cursor is added or changed, so that no cursor misses a new filter.
    pub(super) wanted_filters: Mutex<WantedFilters>,
    /// Whether the subscriber is still subscribed. The lock is held while cursors are added,
    /// removed or saved.
    is_present: tokio::sync::Mutex<bool>,
    /// When the log last completed its assignment, unless it is rebalancing now.
    assigned_at: Mutex<Option<Instant>>,
}

impl Subscription {
    /// Subscribes to the log, and adds cursors for the partitions that are assigned at once. A
    /// background task applies later changes of ownership.
    pub(super) async fn join(
        router: Arc<Router>,
        who: &SubscriberSpec,
        subscriber: Arc<Subscriber>,
        wanted_filters: WantedFilters,
    ) -> Result<Arc<Self>, LogError> {
        let mut changes = router.log.subscribe(who).await?;
        let subscription = Arc::new(Self {
            who: SubscriberSpec::in_group(&who.id, who.group.clone()),
            subscriber,
            version: Mutex::default(),
            router,
            wanted_filters: Mutex::new(wanted_filters),
            is_present: true.into(),
            assigned_at: Mutex::default(),
        });
        subscription.router.successions.note(&subscription);
        subscription.router.subscriptions.lock().insert(who.id.clone(), subscription.clone());
        while let Ok(change) = changes.try_recv() {
            subscription.apply(change).await;
        }
        let weak = Arc::downgrade(&subscription);
        tokio::spawn(async move {
            while let Some(change) = changes.recv().await
                && let Some(subscription) = weak.upgrade()
            {
                subscription.apply(change).await;
            }
        });
        Ok(subscription)
    }

    /// Whether the log has assigned the subscriber all the partitions that it is to have. Until
    /// then, it may still be given one with a backlog.
    pub fn is_assigned(&self) -> bool {
        self.assigned_at.lock().is_some()
    }

    /// Whether the partitions that other processes hold have nothing left for this one to take over.
    ///
    /// A process that has died keeps its partitions until its session ends. One that holds them for
    /// longer than that is alive, and delivers their backlog itself.
    pub async fn others_are_done(&self) -> Result<bool, LogError> {
        let (log, id) = (&self.router.log, self.subscriber.id());
        let is_stable = self.assigned_at.lock().is_some_and(|at| at.elapsed() > LONGEST_SESSION);
        if !log.is_shared() || is_stable {
            return Ok(true);
        }
        let (mut last, readers) =
            (self.wanted_filters.lock().latest.clone(), self.router.readers());
        if *last.filter != Filter::NOTHING {
            last.at = log.ends().await?.into();
        }
        let is_held_here = |partition| {
            readers
                .iter()
                .any(|reader| reader.partition == partition && reader.snapshot(id).is_some())
        };
        let mut states = log.subscriber_states(id).await?.into_iter();
        Ok(states.all(|(partition, state)| {
            is_held_here(partition) || state.floor() >= last.offset_in(partition)
        }))
    }

    pub fn filter(&self) -> Arc<Filter> {
        self.wanted_filters.lock().latest.filter.clone()
    }

    /// Whether the log has stored the subscriber's latest filter, in every partition that this
    /// process serves.
    pub(super) fn is_saved(&self) -> bool {
        let (id, filter) = (self.subscriber.id(), self.filter());
        self.is_assigned()
            && self.router.readers().iter().all(|reader| reader.has_saved(id, &filter))
    }

    /// Changes the filter in memory. [`save`](Self::save) reports a partition that refuses it.
    pub(super) fn change_filter(self: &Arc<Self>, change: FilterChange) {
        let is_saved = self.is_saved();
        let mut wanted_filters = self.wanted_filters.lock();
        let replaced = std::mem::replace(&mut wanted_filters.latest, change);
        if *replaced.filter != Filter::NOTHING && is_saved {
            wanted_filters.first = replaced.filter;
            wanted_filters.earlier.clear();
        } else {
            let surplus = wanted_filters.earlier.len().saturating_sub(MAX_EARLIER);
            wanted_filters.earlier.drain(..surplus);
            wanted_filters.earlier.push(replaced);
        }
        for reader in self.router.readers() {
            let _ = reader.change_filter(self.subscriber.id(), &wanted_filters.latest);
        }
        drop(wanted_filters);
        self.router.successions.note(self);
    }

    /// Makes the subscriber's filter history durable.
    pub(super) async fn save(&self) -> Result<(), SubscribeError> {
        let (_cursors_locked, id) = (self.is_present.lock().await, self.subscriber.id());
        let readers = self.router.readers();
        let saved = join_all(readers.iter().map(async |reader| {
            reader.change_filter(id, &self.wanted_filters.lock().latest)?;
            Ok(reader.save_filter_history(id).await?)
        }));
        saved.await.into_iter().collect()
    }

    pub async fn leave(&self) {
        let mut is_present = self.is_present.lock().await;
        *is_present = false;
        let (readers, id) = (self.router.readers(), self.subscriber.id());
        join_all(readers.iter().map(async |reader| {
            // A shared log keeps the subscriber's progress for other replicas.
            if let Some(last) = self.router.remove_cursor(reader.partition, id).await {
                let _ = self.router.log.checkpoint(reader.partition, vec![last]).await;
            }
        }))
        .await;
    }

    async fn apply(&self, change: Ownership) {
        let (is_present, id) = (self.is_present.lock().await, self.subscriber.id());
        if !*is_present {
            return;
        }
        match change {
            Ownership::Gained(partition, resume) => {
                if let Some(reader) = self.router.add_cursor(partition, self, resume).await
                    && let Err(error) = reader.save_filter_history(id).await
                {
                    reader.report("store a filter", &error);
                    // Clearing the version has the configuration applied again, and the caller then
                    // learns why that fails.
                    *self.version.lock() = None;
                }
            }
            Ownership::Lost(partition, last) => {
                if let Some(checkpoint) = self.router.remove_cursor(partition, id).await {
                    let _ = last.send(checkpoint);
                }
            }
            Ownership::Complete => *self.assigned_at.lock() = Some(Instant::now()),
            Ownership::Incomplete => *self.assigned_at.lock() = None,
        }
    }
}
