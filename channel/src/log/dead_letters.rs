use std::collections::HashMap;
use std::fmt::Debug;

use async_trait::async_trait;
use jiff::Timestamp;

use crate::{AppendError, DeadLetter, Fate, FateLookup, LogError, Position, SubscriberId};

/// The part of a [`Log`](crate::Log) that holds the built-in dead-letter queue, and remembers what
/// became of the deliveries that were given up.
#[async_trait]
pub trait DeadLetterStore: Debug + Send + Sync {
    /// Durably adds to the dead-letter queue. Adding the same delivery again changes nothing.
    async fn dead_letter(&self, letter: DeadLetter) -> Result<(), AppendError>;

    /// Up to `max` dead letters, oldest first, each with a number to continue `after`. A page of large
    /// letters may be shorter, and only an empty one is the end.
    async fn dead_letters(
        &self,
        after: Option<u64>,
        max: usize,
    ) -> Result<Vec<(u64, DeadLetter)>, LogError>;

    /// How many dead letters each subscriber has, including subscribers that were removed.
    async fn dead_letter_counts(&self) -> Result<HashMap<SubscriberId, u64>, LogError>;

    /// Durably records what became of these deliveries. A fate that comes with a dead letter's
    /// number also removes that letter from the queue.
    async fn record_fates(&self, fates: Vec<(Option<u64>, Fate)>) -> Result<(), LogError>;

    /// Looks up what became of the subscriber's delivery of the record with this position and time.
    async fn fate(
        &self,
        id: &SubscriberId,
        at: Position,
        stored_at: Timestamp,
    ) -> Result<FateLookup, LogError>;
}
