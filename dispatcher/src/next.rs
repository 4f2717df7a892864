use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_channel::{Failure, Parked, Stage};

/// What has to happen after an attempt.
pub(crate) enum Next {
    Settle,
    /// The event is to be parked, and is due after the given delay.
    Park(Parked, Duration),
    /// The step is to be repeated after the given delay. Nothing has changed, so there is nothing
    /// to store.
    Postpone(Duration),
}

impl Next {
    pub fn park(stage: Stage, attempts: u32, failure: Arc<Failure>, delay: Duration) -> Self {
        let parked_at = Timestamp::now();
        let due = parked_at.checked_add(delay).unwrap_or(Timestamp::MAX);
        Self::Park(Parked { stage, attempts, failure, parked_at, due }, delay)
    }

    /// Returns the delay until the next step, or `None` when there is no further step.
    pub fn delay(&self) -> Option<Duration> {
        match self {
            Self::Settle => None,
            Self::Park(_, delay) | Self::Postpone(delay) => Some(*delay),
        }
    }
}
