//! A subscriber's progress: a read position, and the events below it that are still in flight or
//! parked. The serialised forms are part of the stored format.

use std::sync::Arc;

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
    /// These may lie at or beyond `progress.next`, since parking does not wait for a checkpoint.
    pub parked: Vec<(Offset, Parked)>,
    /// The most deliveries that can be parked or in flight at once.
    pub parked_limit: usize,
    /// What was last given to [`save_filter_history`](crate::SubscriberStore::save_filter_history).
    pub filter_history: Option<String>,
}

/// A failed delivery that waits for its next step.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Parked {
    pub stage: Stage,
    /// Attempts spent on the subscriber.
    pub attempts: u32,
    /// The subscriber's last failure.
    pub failure: Arc<Failure>,
    pub parked_at: Timestamp,
    pub due: Timestamp,
}

/// Where a parked event goes next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    Subscriber,
    DeadLetterSink { attempts: u32 },
    DeadLetterQueue,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    /// The address that failed.
    pub destination: String,
    /// The HTTP status, if there was a response.
    pub status: Option<u16>,
    pub message: String,
    /// The start of the response's body, in base64.
    pub response: String,
}

impl Failure {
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
        let parked = self.parked.iter().map(|(offset, _)| offset);
        parked.chain(&self.progress.in_flight).copied().fold(self.progress.next, Offset::min)
    }
}
