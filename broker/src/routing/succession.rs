//! Keeps the order of an ordered subscriber's events across a rename.
//!
//! The subscriber with the old name drains while the one with the new name takes over, and a rename
//! can be reverted. So two ordered subscribers take turns if they deliver to one address and one
//! began where the other was closed: neither is offered an event while the other has an earlier one
//! left.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use indexmap::IndexMap;
use leat_channel::{Offset, SubscriberId};
use leat_dispatcher::Subscriber;
use leat_filter::Filter;
use parking_lot::Mutex;

use super::Subscription;
use super::cursor::Cursor;

/// The subscriptions of a channel that are closed, which means that they only drain their backlog.
#[derive(Debug, Default)]
pub(super) struct Successions(Mutex<HashMap<SubscriberId, Weak<Subscription>>>);

/// The first offset that a subscriber may not be offered yet, and the subscriber that it waits for.
pub(super) type Barrier = (Offset, SubscriberId);

impl Successions {
    /// Records whether the subscription is closed. It must be called when a subscription joins, and
    /// when its filter changes.
    pub fn note(&self, subscription: &Arc<Subscription>) {
        if *subscription.filter() == Filter::NOTHING {
            self.0
                .lock()
                .insert(subscription.subscriber.id().clone(), Arc::downgrade(subscription));
        } else {
            self.forget(subscription.subscriber.id());
        }
    }

    pub fn forget(&self, id: &SubscriberId) {
        self.0.lock().remove(id);
    }

    /// `cursors` are all those of the partition, and `head` is where its shared reader is.
    pub fn barrier(
        &self,
        cursor: &Cursor,
        cursors: &IndexMap<SubscriberId, Cursor>,
        head: Offset,
    ) -> Option<Barrier> {
        let closed = self.0.lock();
        if closed.is_empty() || is_done(cursor, head) {
            return None;
        }
        let address = Some(cursor.subscriber.ordered_address()?);
        let shares_address = |other: &Subscriber| {
            other.id() != cursor.subscriber.id() && other.ordered_address() == address
        };
        // A closed subscription whose assignment is incomplete may still be given this partition,
        // with a backlog.
        let mut closed_subscriptions = closed.values().filter_map(Weak::upgrade);
        if let Some(other) = closed_subscriptions
            .find(|other| !other.is_assigned() && shares_address(&other.subscriber))
        {
            return Some((Offset::ZERO, other.subscriber.id().clone()));
        }
        let others: Vec<_> = if is_closed(cursor) {
            cursors.values().collect()
        } else {
            closed.keys().filter_map(|id| cursors.get(id)).collect()
        };
        let barrier =
            |other: &Cursor| Some((wait_for(cursor, other, head)?, other.subscriber.id().clone()));
        others
            .into_iter()
            .filter(|other| shares_address(&other.subscriber))
            .filter_map(barrier)
            .min()
    }
}

fn is_closed(cursor: &Cursor) -> bool {
    **cursor.history.current() == Filter::NOTHING
}

/// Whether the subscriber is closed and has been offered every record that it will ever get.
fn is_done(cursor: &Cursor, head: Offset) -> bool {
    is_closed(cursor) && cursor.unread(head) >= cursor.history.changed_at()
}

fn wait_for(cursor: &Cursor, other: &Cursor, head: Offset) -> Option<Offset> {
    let succeeds = |later: &Cursor, earlier: &Cursor| {
        is_closed(earlier)
            && later.history.began().max(later.history.changed_at()) >= earlier.history.changed_at()
    };
    if !(succeeds(cursor, other) || succeeds(other, cursor)) {
        None
    } else if other.dispatcher.unsettled() > 0 {
        Some(Offset::ZERO)
    } else {
        (!is_done(other, head)).then(|| other.unread(head) + 1)
    }
}
