//! The policies that a subscriber can ask for. None is consulted unless it is set.

mod breaker;
mod credentials;
mod key_lines;
mod pacer;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::breaker::{Breaker, Permit, next_pause};
pub use self::credentials::Credentials;
pub(crate) use self::key_lines::KeyLines;
pub use self::pacer::Pacer;

#[derive(Debug, Clone, Default)]
pub struct Controls {
    pub is_paused: bool,
    /// The least time between two attempts.
    pub interval: Duration,
    /// Whether events wait, and spend no attempt, while the sink is down.
    pub holds_when_down: bool,
    /// For the subscriber alone.
    pub credentials: Option<Arc<Credentials>>,
    /// Whether the subscriber's answer is never read for events.
    pub ignores_replies: bool,
    /// Whether a reply without a `partitionkey` gets that of the event that it answers.
    pub keeps_key: bool,
}

impl Controls {
    pub(crate) fn hold_anything_back(&self) -> bool {
        self.is_paused || self.holds_when_down || !self.interval.is_zero()
    }
}
