//! Keeps the order of an ordered subscriber's events across a rename.
//!
//! The old name drains while the new one takes over, and a rename can be taken back. Ordered
//! subscribers that deliver to one address, and of which one began where another was closed, therefore
//! take turns: none is offered an event while another has an earlier one left.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use leat_channel::{Offset, SubscriberId};
use leat_dispatcher::Subscriber;
use leat_filter::Filter;
use parking_lot::Mutex;

use super::Subscription;
use super::cursors::{Cursor, Cursors};

/// The members of a channel that are closed.
#[derive(Debug, Default)]
pub(super) struct Successions(Mutex<HashMap<SubscriberId, Weak<Subscription>>>);

/// The first offset that a subscriber may not be offered yet, and whom it waits for.
pub(super) type Barrier = (Offset, SubscriberId);

impl Successions {
    /// To be called when a member joins, and when its filter changes.
    pub fn note(&self, member: &Arc<Subscription>) {
        if *member.filter() == Filter::NOTHING {
            self.0.lock().insert(member.subscriber.id().clone(), Arc::downgrade(member));
        } else {
            self.forget(member.subscriber.id());
        }
    }

    pub fn forget(&self, id: &SubscriberId) {
        self.0.lock().remove(id);
    }

    pub fn barrier(&self, seat: &Cursor, seats: &Cursors) -> Option<Barrier> {
        let closed = self.0.lock();
        if closed.is_empty() || is_done(seat, seats.head) {
            return None;
        }
        let address = Some(seat.subscriber.ordered_address()?);
        let is_twin = |other: &Subscriber| {
            other.id() != seat.subscriber.id() && other.ordered_address() == address
        };
        // One that has no seat here yet may still be given this partition, with a backlog.
        let mut unseated = closed.values().filter_map(Weak::upgrade);
        if let Some(other) = unseated.find(|it| !it.has_its_share() && is_twin(&it.subscriber)) {
            return Some((0, other.subscriber.id().clone()));
        }
        let others: Vec<_> = if is_closed(seat) {
            seats.iter().collect()
        } else {
            closed.keys().filter_map(|id| seats.get(id)).collect()
        };
        let barrier = |other: &Cursor| {
            Some((wait_for(seat, other, seats.head)?, other.subscriber.id().clone()))
        };
        others.into_iter().filter(|other| is_twin(&other.subscriber)).filter_map(barrier).min()
    }
}

fn is_closed(seat: &Cursor) -> bool {
    **seat.rules.current() == Filter::NOTHING
}

/// Whether it has been offered all that it will ever get.
fn is_done(seat: &Cursor, head: Offset) -> bool {
    is_closed(seat) && seat.unread(head) >= seat.rules.changed_at()
}

fn wait_for(seat: &Cursor, other: &Cursor, head: Offset) -> Option<Offset> {
    let succeeds = |later: &Cursor, earlier: &Cursor| {
        is_closed(earlier)
            && later.rules.began().max(later.rules.changed_at()) >= earlier.rules.changed_at()
    };
    if !(succeeds(seat, other) || succeeds(other, seat)) {
        None
    } else if other.lane.unsettled() > 0 {
        Some(0)
    } else {
        (!is_done(other, head)).then(|| other.unread(head) + 1)
    }
}
