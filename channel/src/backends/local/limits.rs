use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::{AppendError, Origin, Parked, Usage};

pub(super) const QUOTA_REACHED: &str = "the channel's quota is used up";

/// The bounds of one local channel.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The most bytes of events and parked deliveries.
    pub quota: u64,
    /// The most bytes of dead letters.
    pub dead_letter_quota: u64,
    /// How long settled events are kept, room permitting.
    pub retention: Duration,
}

impl Limits {
    /// The most bytes that the log may hold after an append from `origin`. Fails if `size` alone
    /// exceeds that.
    pub(super) fn ceiling(&self, origin: Origin, size: u64) -> Result<u64, AppendError> {
        let limit = match origin {
            Origin::Producer => self.producer_ceiling(),
            Origin::Internal => self.quota / 10 * 9,
            Origin::Subscriber => self.quota,
        };
        if size > limit { Err(AppendError::TooLarge { size, limit }) } else { Ok(limit) }
    }

    /// Whether so much is held that it is time to look for what can go.
    pub(super) fn is_crowded(&self, held: u64) -> bool {
        held > self.producer_ceiling() / 10 * 7
    }

    pub(super) fn producer_ceiling(&self) -> u64 {
        self.quota / 5 * 4
    }

    pub(super) fn usage(&self, events: u64, held: u64, dead_letters: u64) -> Usage {
        let (ceiling, dead_letter_quota) = (self.producer_ceiling(), self.dead_letter_quota);
        Usage { events, held, ceiling, dead_letters, dead_letter_quota, folder: None }
    }

    pub(super) fn check_dead_letters(&self, bytes: u64) -> Result<(), AppendError> {
        if bytes > self.dead_letter_quota {
            return Err(AppendError::DeadLettersFull);
        }
        Ok(())
    }

    /// Settled events stored up to this time have expired.
    pub(super) fn expiry(&self) -> Timestamp {
        Timestamp::now().checked_sub(self.retention).unwrap_or(Timestamp::MIN)
    }
}

/// Whether a channel's quota has room for its retries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RetryRoom {
    Enough,
    Short,
}

impl RetryRoom {
    pub fn of(limits: Limits, used: u64) -> Self {
        if used < limits.quota { Self::Enough } else { Self::Short }
    }

    /// Returns what may be stored. An update is never refused, so that retries can end and make room,
    /// but it may lose the sink's response.
    pub fn fit(self, mut parked: Parked, is_update: bool) -> Option<Parked> {
        if self == Self::Short && !parked.is_given_up() {
            Arc::make_mut(&mut parked.failure).response.clear();
        }
        (self == Self::Enough || is_update).then_some(parked)
    }
}
