//! Which streams hold a partition on a server that can only delete a stream whole. Such a partition
//! moves on to a new stream now and then, so that the one before can go once it is settled. This is
//! part of the replicated state, and so of the stored format.
//!
//! A rotation takes these steps:
//!
//! 1. The next stream is created, and the rotation is announced.
//! 2. The current stream is sealed. The server knows nothing of that, and still takes messages.
//! 3. Someone reads where the sealed stream ends, and the next one becomes the current one, with its
//!    offsets going on from there. What the old stream gets beyond that end does not count.
//! 4. The old stream is deleted, and then forgotten.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Offset;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Rotation {
    pub current: Generation,
    pub phase: Phase,
    /// The stream that ends where the current one begins, with the time at which it ended.
    pub previous: Option<(Generation, Timestamp)>,
}

/// One of a partition's streams.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Generation {
    pub number: u64,
    /// The offset in the partition of the stream's first message.
    pub base: Offset,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Phase {
    #[default]
    Open,
    Announced,
    Sealed,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Step {
    Announce,
    Seal,
    /// It has the offset in the partition at which the sealed stream ends.
    Switch(Offset),
    ForgetPrevious,
}

impl Rotation {
    /// Takes the step if `generation` is the current one and the step is next, and returns whether it has.
    pub fn take(&mut self, generation: u64, step: Step, time: Timestamp) -> bool {
        match (self.phase, step) {
            _ if generation != self.current.number => return false,
            (Phase::Open, Step::Announce) if self.previous.is_none() => {
                self.phase = Phase::Announced
            }
            (Phase::Announced, Step::Seal) => self.phase = Phase::Sealed,
            (Phase::Sealed, Step::Switch(end)) => {
                *self = Self {
                    current: Generation { number: generation.saturating_add(1), base: end },
                    phase: Phase::Open,
                    previous: Some((self.current, time)),
                };
            }
            (_, Step::ForgetPrevious) => self.previous = None,
            _ => return false,
        }
        true
    }
}

impl Generation {
    pub fn in_partition(self, in_stream: Offset) -> Offset {
        self.base + in_stream.get()
    }

    pub fn in_stream(self, in_partition: Offset) -> Offset {
        Offset::new(in_partition.max(self.base) - self.base)
    }
}
