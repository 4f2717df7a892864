use std::collections::VecDeque;
use std::sync::Arc;

use leat_event::Event;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most bytes of replies that a subscriber keeps for parked deliveries. Beyond that, a delivery
/// keeps its place among those under way until its replies are forwarded.
pub(crate) const PARKED_REPLY_BYTES: usize = 8 * 1024 * 1024;

/// The replies to an event that have yet to be forwarded. They are kept only in memory, so after a
/// restart the subscriber is called again.
#[derive(Debug, Default)]
pub(crate) struct Replies {
    pub events: VecDeque<Event>,
    /// The attempts that the first of the events has spent.
    pub attempts: u32,
    room: Option<OwnedSemaphorePermit>,
}

impl Replies {
    pub fn are_pending(&self) -> bool {
        !self.events.is_empty()
    }

    /// Counts the replies toward `budget`, and returns whether they fit.
    pub fn reserve(&mut self, budget: &Arc<Semaphore>) -> bool {
        if self.room.is_none() {
            let bytes: usize = self.events.iter().map(Event::stored_len).sum();
            let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
            self.room = budget.clone().try_acquire_many_owned(bytes).ok();
        }
        self.room.is_some()
    }
}
