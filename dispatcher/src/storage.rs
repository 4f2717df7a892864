//! What a dispatcher needs of its channel's log.

use std::fmt::Debug;
use std::sync::Arc;

use crate::AttemptStore;
use async_trait::async_trait;
use leat_channel::{
    DeadLetterStore, EventStore, LogError, Offset, Parked, ParkedFrom, Partition, Position,
    SubscriberId,
};

#[derive(Debug, Clone)]
pub struct Storage {
    pub events: Arc<dyn EventStore>,
    pub dead_letters: Arc<dyn DeadLetterStore>,
    pub retries: Arc<dyn RetryStore>,
    pub attempts: Option<Arc<dyn AttemptStore>>,
}

/// Takes a subscriber's retries. The dispatcher does not write subscriber state itself, but hands
/// its retries to the one writer that also saves the checkpoints which release them.
#[async_trait]
pub trait RetryStore: Debug + Send + Sync {
    /// Durably parks a delivery, or updates it, until a checkpoint releases it.
    async fn park(&self, id: &SubscriberId, at: Position, parked: Parked) -> Result<(), LogError>;

    /// Reads parked deliveries. It returns fewer than `max` only if there are no more.
    async fn parked(
        &self,
        id: &SubscriberId,
        partition: Partition,
        from: ParkedFrom,
        max: usize,
    ) -> Result<Vec<(Offset, Parked)>, LogError>;
}
