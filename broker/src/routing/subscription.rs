//! What a channel knows of one subscriber, across all partitions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use jiff::{SignedDuration, Timestamp};
use leat_channel::{SubscriberId, SubscriberSpec};
use leat_dispatcher::Subscriber;
use leat_filter::Filter;
use parking_lot::Mutex;

use super::filter_history::WantedFilters;

/// After a subscriber has been drained for this long, no other replica is taken to want its events.
const LONGEST_ROLLOUT: SignedDuration = SignedDuration::from_hours(1);

pub(crate) type Subscriptions = Mutex<HashMap<SubscriberId, Arc<Subscription>>>;

#[derive(Debug)]
pub(crate) struct Subscription {
    pub spec: SubscriberSpec,
    pub subscriber: Arc<Subscriber>,
    /// The version of the configuration that was last applied in full.
    pub version: Mutex<Option<u64>>,
    /// This lock is held while a cursor is added or changed, so that no cursor misses a new filter.
    pub(super) wanted_filters: Mutex<WantedFilters>,
    /// Whether the subscriber is still subscribed. The lock is held while cursors are added,
    /// removed or saved.
    pub(super) is_present: tokio::sync::Mutex<bool>,
    /// When the log last completed its assignment, unless it is rebalancing now.
    pub(super) assigned_at: Mutex<Option<Instant>>,
    /// Since when the partitions of other processes have been behind, with nothing under way.
    pub(super) others_idle_since: Mutex<Option<Instant>>,
    /// Since when it has been found drained whenever that was asked.
    drained_since: Mutex<Option<Timestamp>>,
}

impl Subscription {
    pub(super) fn new(
        spec: &SubscriberSpec,
        subscriber: Arc<Subscriber>,
        wanted_filters: WantedFilters,
    ) -> Arc<Self> {
        Arc::new(Self {
            spec: SubscriberSpec::in_group(&spec.id, spec.group.clone()),
            subscriber,
            version: Mutex::default(),
            wanted_filters: Mutex::new(wanted_filters),
            is_present: true.into(),
            assigned_at: Mutex::default(),
            others_idle_since: Mutex::default(),
            drained_since: Mutex::default(),
        })
    }

    /// Whether the log has assigned the subscriber all the partitions that it is to have. Until
    /// then, it may still be given one with a backlog.
    pub fn is_assigned(&self) -> bool {
        self.assigned_at.lock().is_some()
    }

    pub fn note_drained(&self, is_drained: bool) {
        let mut since = self.drained_since.lock();
        *since = is_drained.then(|| since.unwrap_or_else(Timestamp::now));
    }

    pub(super) fn has_long_been_drained(&self) -> bool {
        self.drained_since
            .lock()
            .is_some_and(|since| Timestamp::now().duration_since(since) > LONGEST_ROLLOUT)
    }

    pub fn filter(&self) -> Arc<Filter> {
        self.wanted_filters.lock().latest.filter.clone()
    }
}
