//! Keeps a subscription's cursors in step with its filter, and with the partitions that the log
//! assigns and revokes.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use leat_channel::{LogError, Ownership, SubscriberSpec};
use leat_dispatcher::Subscriber;
use leat_filter::Filter;
use leat_platform::vital;

use super::filter_history::{FilterChange, MAX_EARLIER, WantedFilters};
use super::{FilterHistory, Router, Subscription};
use crate::SubscribeError;

impl Router {
    /// Subscribes to the log, and adds cursors for the partitions that are assigned at once. A
    /// background task applies later changes of ownership.
    pub(super) async fn join(
        self: &Arc<Self>,
        spec: &SubscriberSpec,
        subscriber: Arc<Subscriber>,
        wanted_filters: WantedFilters,
    ) -> Result<(), LogError> {
        let mut changes = self.state.join(spec).await?;
        let subscription = Subscription::new(spec, subscriber, wanted_filters);
        self.successions.note(&subscription);
        self.subscriptions.lock().insert(spec.id.clone(), subscription.clone());
        while let Ok(change) = changes.try_recv() {
            self.apply(&subscription, change).await;
        }
        let (router, subscription) = (Arc::downgrade(self), Arc::downgrade(&subscription));
        vital::spawn(async move {
            while let Some(change) = changes.recv().await
                && let Some((router, subscription)) = router.upgrade().zip(subscription.upgrade())
            {
                router.apply(&subscription, change).await;
            }
        });
        Ok(())
    }

    /// Whether the partitions that other processes hold have nothing left for this one to take over.
    ///
    /// Whoever holds a backlog may die, so this process stays until that is delivered. A process that has closed
    /// the subscriber earlier stops short of this one's end, and so does one that has died. They differ only in that
    /// the dead one loses its partitions after a while. Under common rules a removal is one for all, which is simpler.
    pub async fn others_are_done(&self, subscription: &Subscription) -> Result<bool, LogError> {
        let (log, id) = (&self.log, subscription.subscriber.id());
        if log.is_shared() && self.has_common_rules {
            return self.all_have_stored_their_end(subscription).await;
        }
        if !log.is_shared() {
            return Ok(true);
        }
        let (mut last, readers) =
            (subscription.wanted_filters.lock().latest.clone(), self.readers());
        if *last.filter != Filter::NOTHING {
            last.at = log.ends().await?.into();
        }
        let is_held_here = |partition| {
            readers
                .iter()
                .any(|reader| reader.partition == partition && reader.snapshot(id).is_some())
        };
        let mut behind = log.subscriber_states(id).await?;
        behind.retain(|(partition, state)| {
            !is_held_here(*partition) && state.floor() < last.offset_in(*partition)
        });
        let is_idle = !subscription.subscriber.route().controls.is_paused
            && behind
                .iter()
                .all(|(_, state)| state.parked.count == 0 && state.progress.in_flight.is_empty());
        let mut idle_since = subscription.others_idle_since.lock();
        if behind.is_empty() || !is_idle {
            *idle_since = None;
            return Ok(behind.is_empty());
        }
        let since =
            [Some(*idle_since.get_or_insert_with(Instant::now)), *subscription.assigned_at.lock()];
        Ok(since
            .iter()
            .all(|since| since.is_some_and(|since| since.elapsed() > log.takeover_time())))
    }

    /// Whether the stored state of each partition says that the subscriber has nothing left there.
    async fn all_have_stored_their_end(
        &self,
        subscription: &Subscription,
    ) -> Result<bool, LogError> {
        let (filter, ends) = (subscription.filter(), self.log.ends().await?);
        let states = self.log.subscriber_states(subscription.subscriber.id()).await?;
        Ok(states.iter().all(|(partition, state)| {
            // Another replica may have closed the subscriber later than this one did.
            let history = FilterHistory::read(state, &filter);
            let is_closed =
                state.filter_history.is_some() && **history.current() == Filter::NOTHING;
            let end = ends.iter().find(|end| end.partition == *partition).map(|end| end.offset);
            Some(state.floor()) >= if is_closed { Some(history.changed_at()) } else { end }
        }))
    }

    /// A closed subscriber that is kept for its dead letters would otherwise keep every later event on the server.
    pub fn lift_old_ceilings(&self) {
        let old = Vec::from_iter(
            self.subscriptions.lock().values().filter(|one| one.has_long_been_drained()).cloned(),
        );
        for reader in self.readers() {
            old.iter().for_each(|subscription| reader.lift_ceiling(subscription.subscriber.id()));
        }
    }

    /// Whether the log has stored the subscriber's latest filter, in every partition that this
    /// process serves.
    pub(super) fn is_saved(&self, subscription: &Subscription) -> bool {
        let (id, filter) = (subscription.subscriber.id(), subscription.filter());
        subscription.is_assigned()
            && self.readers().iter().all(|reader| reader.has_saved(id, &filter))
    }

    /// Changes the filter in memory. [`save`](Self::save) reports a partition that refuses it.
    pub(super) fn change_filter(&self, subscription: &Arc<Subscription>, change: FilterChange) {
        subscription.note_drained(false);
        subscription.others_idle_since.lock().take();
        let is_saved = self.is_saved(subscription);
        let mut wanted_filters = subscription.wanted_filters.lock();
        let replaced = std::mem::replace(&mut wanted_filters.latest, change);
        if *replaced.filter != Filter::NOTHING && is_saved {
            wanted_filters.first = replaced.filter;
            wanted_filters.earlier.clear();
        } else {
            let surplus = wanted_filters.earlier.len().saturating_sub(MAX_EARLIER);
            wanted_filters.earlier.drain(..surplus);
            wanted_filters.earlier.push(replaced);
        }
        for reader in self.readers() {
            let _ = reader.change_filter(subscription.subscriber.id(), &wanted_filters.latest);
        }
        drop(wanted_filters);
        self.successions.note(subscription);
    }

    /// Makes the subscriber's filter history durable.
    pub(super) async fn save(&self, subscription: &Subscription) -> Result<(), SubscribeError> {
        let (_cursors_locked, id) =
            (subscription.is_present.lock().await, subscription.subscriber.id());
        let readers = self.readers();
        let saved = join_all(readers.iter().map(async |reader| {
            reader.change_filter(id, &subscription.wanted_filters.lock().latest)?;
            Ok(reader.save_filter_history(id).await?)
        }));
        saved.await.into_iter().collect()
    }

    pub(super) async fn apply(&self, subscription: &Subscription, change: Ownership) {
        let (is_present, id) = (subscription.is_present.lock().await, subscription.subscriber.id());
        if !*is_present {
            return;
        }
        match change {
            Ownership::Gained(partition, resume) => {
                if let Some(reader) = self.add_cursor(partition, subscription, resume).await
                    && let Err(error) = reader.save_filter_history(id).await
                {
                    reader.report("store a filter", &error);
                    // Clearing the version has the configuration applied again, and the caller then
                    // learns why that fails.
                    *subscription.version.lock() = None;
                }
            }
            Ownership::Lost(partition, last) => {
                if let Some(checkpoint) = self.remove_cursor(partition, id).await {
                    let _ = last.send(checkpoint);
                }
            }
            Ownership::Complete => *subscription.assigned_at.lock() = Some(Instant::now()),
            Ownership::Incomplete => *subscription.assigned_at.lock() = None,
        }
    }
}
