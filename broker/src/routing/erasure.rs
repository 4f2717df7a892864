//! Takes events away from the subscribers of a local log before they are erased.
//!
//! A dispatcher holds records in memory, and would deliver or dead-letter them afterwards. So the dispatchers are ended,
//! as when a partition of a shared log moves, and start again from progress that no longer names those offsets.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use leat_channel::{Checkpoint, LogError, Offset, Ownership, ParkedFrom, Partition};
use leat_platform::Backoff;

use super::{Router, Subscription};

/// The attempts under way get this long, so that few other events are delivered twice.
const GRACE: Duration = Duration::from_secs(2);
const PARKED_PAGE: usize = 1024;

impl Router {
    /// No edit may be under way.
    pub async fn erase(&self, mut offsets: BTreeSet<Offset>) -> Result<(), LogError> {
        let (subscriptions, mut floor) =
            (Vec::from_iter(self.subscriptions.lock().values().cloned()), Offset::MAX);
        for subscription in &subscriptions {
            let states = self.log.subscriber_states(subscription.subscriber.id()).await?;
            floor = states.iter().map(|(_, state)| state.floor()).fold(floor, Offset::min);
        }
        let unsettled = Arc::new(offsets.split_off(&floor));
        self.log.erase(offsets.into()).await?;
        if unsettled.is_empty() {
            return Ok(());
        }
        let checkpoints = self.suspend(&subscriptions).await;
        let erased = self.erase_unsettled(checkpoints, unsettled).await;
        // No reader routes until all are back, or one could overtake the subscriber whose order it keeps.
        let _no_routing = self.filtering.write().await;
        join_all(subscriptions.iter().map(|subscription| self.resume(subscription))).await;
        erased
    }

    async fn suspend(&self, subscriptions: &[Arc<Subscription>]) -> Vec<Checkpoint> {
        // Without this, a subscriber that has no cursor would pass for drained.
        for subscription in subscriptions {
            self.apply(subscription, Ownership::Incomplete).await;
        }
        let readers = self.readers();
        let _ = tokio::time::timeout(
            GRACE,
            join_all(readers.iter().map(|reader| reader.finish_deliveries())),
        )
        .await;
        let mut checkpoints = Vec::new();
        for subscription in subscriptions {
            let _cursors_locked = subscription.is_present.lock().await;
            checkpoints
                .extend(self.remove_cursor(Partition::FIRST, subscription.subscriber.id()).await);
        }
        checkpoints
    }

    async fn erase_unsettled(
        &self,
        mut checkpoints: Vec<Checkpoint>,
        offsets: Arc<BTreeSet<Offset>>,
    ) -> Result<(), LogError> {
        for Checkpoint { subscriber, progress, released } in &mut checkpoints {
            progress.in_flight.retain(|offset| !offsets.contains(offset));
            let mut from = offsets.first().copied();
            while let Some(start) = from {
                let page = self
                    .log
                    .parked(subscriber, Partition::FIRST, ParkedFrom::Offset(start), PARKED_PAGE)
                    .await?;
                from = page
                    .get(PARKED_PAGE - 1)
                    .and_then(|(last, _)| offsets.range(*last + 1..).next().copied());
                released.extend(
                    page.iter()
                        .map(|(offset, _)| *offset)
                        .filter(|offset| offsets.contains(offset)),
                );
            }
        }
        self.state.checkpoint(Partition::FIRST, checkpoints).await?;
        self.log.erase(offsets).await
    }

    /// Tries for as long as it takes, since the subscriber gets nothing until then.
    async fn resume(&self, subscription: &Subscription) {
        let mut backoff = Backoff::default();
        while !self.halted.is_cancelled() && *subscription.is_present.lock().await {
            match self.state.join(&subscription.spec).await {
                Ok(mut changes) => {
                    while let Ok(change) = changes.try_recv() {
                        self.apply(subscription, change).await;
                    }
                    return;
                }
                Err(error) => {
                    tracing::error!(channel = self.channel, %error, "cannot resume after an erasure")
                }
            }
            backoff.wait().await;
        }
    }
}
