use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use jiff::Timestamp;
use leat_channel::{AppendError, Origin};
use leat_platform::metrics::Counter;
use parking_lot::Mutex;

/// How an event comes to a channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    Posted,
    /// From a subscriber or a source of Leat's own.
    Forwarded,
    /// A reply or a dead letter, which may well have the id of its cause.
    Consequence,
}

impl Arrival {
    pub(crate) fn origin(self) -> Origin {
        if self == Self::Posted { Origin::Producer } else { Origin::Internal }
    }
}

/// How storing events in a channel has gone in this process.
#[derive(Debug, Default)]
pub struct IngressStats {
    pub from_producers: Counter,
    /// Replies, hops, and what Leat's own sources make.
    pub from_within: Counter,
    pub refused: Counter,
    pub repeats: Counter,
    /// In milliseconds since 1970.
    last_stored: AtomicI64,
    is_refusing: AtomicBool,
    refusal: Mutex<String>,
}

impl IngressStats {
    pub(crate) fn new() -> Self {
        Self { last_stored: Timestamp::now().as_millisecond().into(), ..Self::default() }
    }

    /// `dropped` is how many of them were repeats.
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
                    *self.refusal.lock() = why.to_string();
                    self.is_refusing.store(true, Ordering::Relaxed);
                }
            }
        }
    }

    /// For a source that begins anew, and owes nothing for the time before.
    pub fn restart_quiet(&self) {
        self.last_stored.store(Timestamp::now().as_millisecond(), Ordering::Relaxed);
    }

    /// When the last event was stored, or else when the channel was opened.
    pub fn quiet_since(&self) -> Timestamp {
        Timestamp::from_millisecond(self.last_stored.load(Ordering::Relaxed)).unwrap_or_default()
    }

    /// How the storage failed, if nothing has been stored since.
    pub fn failure(&self) -> Option<String> {
        self.is_refusing.load(Ordering::Relaxed).then(|| self.refusal.lock().clone())
    }
}
