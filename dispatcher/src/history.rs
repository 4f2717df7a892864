//! What is recorded of the attempts at a subscriber.

use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use leat_channel::{Failure, Position, SubscriberId};
use leat_event::Event;
use serde::{Deserialize, Serialize};

/// One request to a subscriber, for one event. This is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    pub subscriber: SubscriberId,
    /// When the subscriber's resource was made, on the replica that made the attempt.
    pub created: Option<Timestamp>,
    /// This field and the next say which of the channel's records it was for.
    pub position: Position,
    pub stored_at: Timestamp,
    pub at: Timestamp,
    pub microseconds: u64,
    /// The attempts that count toward the retries, from one.
    pub number: u32,
    pub kind: AttemptKind,
    pub outcome: AttemptOutcome,
    pub status: Option<u16>,
    /// Why it failed, or for a retry that succeeded, why the attempt before had.
    pub failure: Option<Arc<Failure>>,
    /// Whether the subscriber keeps a history. Otherwise only a retry that succeeds and a redrive that fails are recorded.
    pub is_in_history: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum AttemptKind {
    Delivery,
    Redrive,
    Replay,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum AttemptOutcome {
    Delivered,
    Dropped,
    Failed,
}

#[async_trait]
pub trait AttemptStore: Debug + Send + Sync {
    /// Stores each attempt with its event's attributes. It gives up by itself, since no delivery may depend on it.
    async fn record(&self, attempts: Vec<(Attempt, Event)>);
}
