//! The policies that a subscriber can ask for. None is consulted unless it is set.

mod breaker;
mod credentials;
mod gathering;
mod held;
mod key_queues;
mod pacer;
mod schedule;
mod slots;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::breaker::{Breaker, Permit, ProbeTimes, next_pause};
pub use self::credentials::Credentials;

pub(crate) use self::gathering::Gathering;
pub(crate) use self::held::Held;
pub(crate) use self::key_queues::{KeyQueues, key_of};
pub use self::pacer::{Pacer, RateTurn};
pub(crate) use self::schedule::ClockWatch;
pub use self::schedule::Schedule;
pub(crate) use self::slots::Slots;

#[derive(Debug, Clone, Default)]
pub struct Controls {
    pub is_paused: bool,
    /// The least time between two attempts.
    pub interval: Duration,
    /// Whether events wait, and spend no attempt, while the sink is down.
    pub holds_when_down: bool,
    /// The credentials are sent to the subscriber only, never to the reply target or the
    /// dead-letter sink.
    pub credentials: Option<Arc<Credentials>>,
    /// Whether the subscriber's response is never read for reply events.
    pub ignores_replies: bool,
    /// Whether replies go back to the channel that the events come from, as a Trigger's do.
    pub replies_return: bool,
    /// Whether a reply without a `partitionkey` gets that of the event that it answers.
    pub keeps_key: bool,
    pub schedule: Option<Schedule>,
    pub batch: Option<BatchLimits>,
    /// Whether the subscriber is someone else's endpoint.
    pub is_external: bool,
    /// Whether every attempt is recorded.
    pub keeps_history: bool,
    /// When its resource was made, which tells its recorded attempts from those of an earlier one of its name.
    pub created: Option<jiff::Timestamp>,
    /// Whether the subscriber is no longer declared, and only finishes its backlog.
    pub is_draining: bool,
}

/// A batch goes as soon as it meets any one of these.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchLimits {
    pub events: usize,
    /// The size of the request's body. A larger event goes in a batch by itself.
    pub bytes: usize,
    /// How long the first event waits for others.
    pub wait: Duration,
}

impl Controls {
    pub(crate) fn hold_anything_back(&self) -> bool {
        self.is_paused || self.holds_when_down || !self.interval.is_zero()
    }
}
