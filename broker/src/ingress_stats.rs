use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use leat_channel::{AppendError, Origin};
use leat_platform::metrics::Counter;
use parking_lot::Mutex;

/// Without another write, nothing shows whether the storage still fails.
const FAILURE_LIFETIME: Duration = Duration::from_secs(60);

/// How an event comes to a channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    Posted,
    /// The event comes from a subscriber or a source within Leat.
    Forwarded,
    /// The event is a reply or a dead letter, which may well have the same id as the event that
    /// caused it. The flag says whether that event is in the same channel.
    ReplyOrDeadLetter {
        is_own: bool,
    },
}

impl Arrival {
    pub(crate) fn origin(self) -> Origin {
        match self {
            Self::Posted => Origin::Producer,
            Self::Forwarded | Self::ReplyOrDeadLetter { is_own: false } => Origin::Internal,
            Self::ReplyOrDeadLetter { is_own: true } => Origin::Subscriber,
        }
    }
}

/// How storing events in a channel has gone in this process.
#[derive(Debug, Default)]
pub struct IngressStats {
    pub from_producers: Counter,
    /// Counts replies, hops between channels, and the events of Leat's own sources.
    pub from_within: Counter,
    pub refused: Counter,
    pub repeats: Counter,
    /// When the last event was stored, in milliseconds since 1970.
    last_stored: AtomicI64,
    is_refusing: AtomicBool,
    refusal: Mutex<Option<(Instant, String)>>,
}

impl IngressStats {
    pub(crate) fn new() -> Self {
        Self { last_stored: Timestamp::now().as_millisecond().into(), ..Self::default() }
    }

    /// Records an append of `count` events. `dropped` is its result: how many of them were
    /// duplicates, or the error.
    pub(crate) fn note(
        &self,
        count: usize,
        origin: Origin,
        millis: i64,
        dropped: &Result<usize, AppendError>,
    ) {
        match dropped {
            Ok(dropped) => {
                let stored = if origin == Origin::Producer {
                    &self.from_producers
                } else {
                    &self.from_within
                };
                stored.add((count - dropped) as u64);
                if *dropped > 0 {
                    self.repeats.add(*dropped as u64);
                }
                self.last_stored.store(millis, Ordering::Relaxed);
                self.is_refusing.store(false, Ordering::Relaxed);
            }
            Err(error) => {
                self.refused.add(count as u64);
                if let AppendError::Unavailable(why) = error {
                    *self.refusal.lock() = Some((Instant::now(), why.to_string()));
                    self.is_refusing.store(true, Ordering::Relaxed);
                }
            }
        }
    }

    /// Resets [`quiet_since`](Self::quiet_since) to now, for a source that begins anew and was not
    /// expected to send anything before.
    pub fn restart_quiet(&self) {
        self.last_stored.store(Timestamp::now().as_millisecond(), Ordering::Relaxed);
    }

    /// When the last event was stored, or else when the channel was opened.
    pub fn quiet_since(&self) -> Timestamp {
        Timestamp::from_millisecond(self.last_stored.load(Ordering::Relaxed)).unwrap_or_default()
    }

    /// How the storage failed in the last minute, if nothing has been stored since.
    pub fn failure(&self) -> Option<String> {
        let (at, why) = self.refusal.lock().clone()?;
        (self.is_refusing.load(Ordering::Relaxed) && at.elapsed() < FAILURE_LIFETIME).then_some(why)
    }
}
