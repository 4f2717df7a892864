//! The one writer of a channel's subscriber state. Membership, checkpoints, filter histories and
//! retries all reach the log through here.

use std::sync::Arc;

use async_trait::async_trait;
use leat_channel::{
    Checkpoint, LogError, Offset, Ownership, Parked, ParkedFrom, Partition, Position, SubscriberId,
    SubscriberSpec, SubscriberStore,
};
use leat_dispatcher::RetryStore;
use tokio::sync::mpsc;

use super::filter_history::FilterHistory;

#[derive(Debug, Clone)]
pub(super) struct StateWriter(Arc<dyn SubscriberStore>);

impl StateWriter {
    pub fn new(store: Arc<dyn SubscriberStore>) -> Self {
        Self(store)
    }

    pub async fn join(&self, spec: &SubscriberSpec) -> Result<mpsc::Receiver<Ownership>, LogError> {
        self.0.subscribe(spec).await
    }

    /// Forgets the subscriber's state, unless other processes may share it.
    pub async fn leave(&self, id: &SubscriberId) -> Result<(), LogError> {
        self.0.unsubscribe(id).await
    }

    /// Forgets the subscriber's state in a shared log too.
    pub async fn delete(&self, spec: &SubscriberSpec) -> Result<(), LogError> {
        self.0.delete_subscriber(spec).await
    }

    pub async fn checkpoint(
        &self,
        partition: Partition,
        all: Vec<Checkpoint>,
    ) -> Result<(), LogError> {
        self.0.checkpoint(partition, all).await
    }

    pub async fn save_filter_history(
        &self,
        id: &SubscriberId,
        partition: Partition,
        history: &FilterHistory,
    ) -> Result<(), LogError> {
        self.0.save_filter_history(id, partition, history.to_stored()).await
    }
}

#[async_trait]
impl RetryStore for StateWriter {
    async fn park(&self, id: &SubscriberId, at: Position, parked: Parked) -> Result<(), LogError> {
        self.0.park(id, at, parked).await
    }

    async fn parked(
        &self,
        id: &SubscriberId,
        partition: Partition,
        from: ParkedFrom,
        max: usize,
    ) -> Result<Vec<(Offset, Parked)>, LogError> {
        self.0.parked(id, partition, from, max).await
    }
}
