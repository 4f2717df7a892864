use std::fmt::Debug;

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};

use crate::{
    Checkpoint, LogError, Offset, Parked, ParkedFrom, Partition, Position, ResumeState,
    SubscriberId, SubscriberSpec, Warning,
};

/// A change in the partitions for which this process delivers to a subscriber.
#[derive(Debug)]
pub enum Ownership {
    Gained(Partition, ResumeState),
    /// The partition was revoked. The subscriber must stop at once, and send its last checkpoint.
    Lost(Partition, oneshot::Sender<Checkpoint>),
    /// The partitions gained so far are this process's whole assignment.
    Complete,
    /// A rebalance has begun, so the assignment is about to change.
    Incomplete,
}

/// The part of a [`Log`](crate::Log) that holds what each subscriber has done with the events: its
/// partitions, checkpoints, retries and filter history.
///
/// In each process, only a channel's router writes here.
#[async_trait]
pub trait SubscriberStore: Debug + Send + Sync {
    /// Adds a subscriber, or resumes one that the log knows. In the state that it gains, no delivery
    /// is both in flight and parked. Its start position is durable on
    /// return, unless it has a blocking [warning](Self::subscriber_warning). From then on nothing
    /// that it has not settled is trimmed.
    async fn subscribe(
        &self,
        subscriber: &SubscriberSpec,
    ) -> Result<mpsc::Receiver<Ownership>, LogError>;

    /// Forgets a subscriber and its backlog, unless other processes may share those. Its dead letters
    /// stay.
    async fn unsubscribe(&self, id: &SubscriberId) -> Result<(), LogError>;

    /// Like [`unsubscribe`](Self::unsubscribe), but for a subscriber that is deleted. A shared log
    /// forgets it too once no other process serves it, so that a new one of its name starts afresh.
    async fn delete_subscriber(&self, subscriber: &SubscriberSpec) -> Result<(), LogError> {
        self.unsubscribe(&subscriber.id).await
    }

    /// What is wrong with one subscriber's membership or state. This makes no request.
    fn subscriber_warning(&self, _id: &SubscriberId) -> Option<Warning> {
        None
    }

    /// A subscriber's saved state in every partition, including those that other processes own.
    async fn subscriber_states(
        &self,
        id: &SubscriberId,
    ) -> Result<Vec<(Partition, ResumeState)>, LogError>;

    /// Saves progress, which is durable within about a second and before anything that the subscriber
    /// saves later. Checkpoints of unknown subscribers are ignored.
    async fn checkpoint(&self, partition: Partition, all: Vec<Checkpoint>) -> Result<(), LogError>;

    /// Durably stores the subscriber's filter history, a text that says which events are meant for
    /// it. It comes back in the [`ResumeState`].
    async fn save_filter_history(
        &self,
        id: &SubscriberId,
        partition: Partition,
        filter_history: String,
    ) -> Result<(), LogError>;

    /// Durably parks a delivery, or updates it, until a checkpoint releases it.
    async fn park(&self, id: &SubscriberId, at: Position, parked: Parked) -> Result<(), LogError>;

    /// Reads the subscriber's parked deliveries. It returns fewer than `max` only if there are no more.
    async fn parked(
        &self,
        id: &SubscriberId,
        partition: Partition,
        from: ParkedFrom,
        max: usize,
    ) -> Result<Vec<(Offset, Parked)>, LogError>;
}
