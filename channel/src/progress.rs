//! A subscriber's progress: a read position, and the events below it that are still in flight or
//! parked. The serialised forms are part of the stored format.

use std::ops::Range;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Offset, SubscriberId};

/// Every event below `next` is settled, unless it is in flight or parked.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    pub next: Offset,
    pub in_flight: Vec<Offset>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Checkpoint {
    pub subscriber: SubscriberId,
    pub progress: Progress,
    /// Parked deliveries that have been settled since the last checkpoint.
    pub released: Vec<Offset>,
}

/// The state from which a subscriber resumes in one partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResumeState {
    pub progress: Progress,
    /// Some may lie at or beyond `progress.next`, since parking does not wait for a checkpoint.
    pub parked: ParkedSummary,
    /// The most deliveries that can be parked or in flight at once.
    pub parked_limit: usize,
    /// What was last given to [`save_filter_history`](crate::SubscriberStore::save_filter_history).
    pub filter_history: Option<String>,
}

/// Describes a subscriber's parked deliveries, which can be too many to list. They are
/// [read](crate::SubscriberStore::parked) a page at a time.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ParkedSummary {
    pub count: u64,
    /// How many only wait for a dead-letter sink or the dead-letter queue.
    pub given_up: u64,
    /// How many have not failed, and only wait for their time.
    pub delayed: u64,
    /// From the lowest offset to just beyond the highest.
    pub offsets: Range<Offset>,
    pub next_due: Option<Timestamp>,
}

/// Where a page of parked deliveries starts, and so in which order they come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ParkedFrom {
    Offset(Offset),
    /// They come by due time, and then by offset. A log may keep times only to the microsecond.
    Due(Timestamp, Offset),
}

/// A failed or delayed delivery that waits for its next step.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Parked {
    pub stage: Stage,
    /// Attempts spent on the subscriber.
    pub attempts: u32,
    /// The subscriber's last failure. For a delayed delivery, `destination` describes the schedule.
    pub failure: Arc<Failure>,
    pub parked_at: Timestamp,
    pub due: Timestamp,
}

/// Where a parked event goes next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// The event goes to the subscriber, and has had no attempt since it is not due.
    Delayed,
    Subscriber,
    DeadLetterSink {
        attempts: u32,
    },
    DeadLetterQueue,
}

impl Parked {
    pub fn is_given_up(&self) -> bool {
        self.stage.is_given_up()
    }

    pub fn is_delayed(&self) -> bool {
        self.stage == Stage::Delayed
    }
}

impl Stage {
    pub fn is_given_up(self) -> bool {
        !matches!(self, Self::Delayed | Self::Subscriber)
    }

    /// This number is part of the stored formats.
    pub(crate) fn to_number(self) -> u32 {
        match self {
            Self::Subscriber => 0,
            Self::DeadLetterQueue => 1,
            Self::DeadLetterSink { attempts } => attempts.min(u32::MAX - 3) + 2,
            Self::Delayed => u32::MAX,
        }
    }

    pub(crate) fn from_number(number: u32) -> Self {
        match number {
            0 => Self::Subscriber,
            1 => Self::DeadLetterQueue,
            u32::MAX => Self::Delayed,
            more => Self::DeadLetterSink { attempts: more - 2 },
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    /// The address that failed.
    pub destination: String,
    /// The HTTP status, if there was a response.
    pub status: Option<u16>,
    /// This reaches the log and the resources' status, where no erasure follows, so it must not quote the event's data.
    pub message: String,
    /// The start of the response's body, or other words that may quote the event, in base64.
    pub response: String,
}

impl Failure {
    /// In base64 this fills the 1,024 characters that `knativeerrordata` may have.
    pub const RESPONSE_BYTES: usize = 768;

    /// Roughly the bytes that it takes in memory.
    pub(crate) fn size(&self) -> u64 {
        (size_of::<Self>() + self.destination.len() + self.message.len() + self.response.len())
            as u64
    }

    /// Works like [`plain`](Self::plain), with details that may quote the event.
    pub fn quoting(message: &str, details: &str) -> Self {
        let details = &details[..details.floor_char_boundary(Self::RESPONSE_BYTES)];
        Self { response: BASE64_STANDARD.encode(details), ..Self::plain("", message) }
    }

    pub fn decoded_response(&self) -> Vec<u8> {
        BASE64_STANDARD.decode(&self.response).unwrap_or_default()
    }

    /// Describes a failure that has no HTTP response.
    pub fn plain(destination: &str, message: impl Into<String>) -> Self {
        Self {
            destination: destination.to_owned(),
            status: None,
            message: message.into(),
            response: String::new(),
        }
    }
}

impl ResumeState {
    /// The lowest offset that is not settled.
    pub fn floor(&self) -> Offset {
        let parked = (self.parked.count > 0).then_some(&self.parked.offsets.start);
        self.progress.in_flight.iter().chain(parked).copied().fold(self.progress.next, Offset::min)
    }
}
