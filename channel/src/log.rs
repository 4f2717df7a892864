use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Weak;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use leat_event::Event;
use tokio::sync::{mpsc, oneshot};

use crate::bisect::bisect;
use crate::{
    AppendError, Checkpoint, DeadLetter, Fate, FateLookup, LogError, Loss, Offset, Page, Parked,
    Partition, Position, ResumeState, SubscriberId, SubscriberSpec,
};

/// Who appends. Producers are refused before the log is full, so that the replies and hops that
/// let it drain still find room.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Producer,
    Internal,
}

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

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Health {
    Good,
    /// The storage is out of reach, and the log will go on by itself when it is back.
    Unavailable(LogError),
    /// The log has to be closed and opened anew.
    NeedsReopen(LogError),
}

impl Health {
    pub fn into_result(self) -> Result<(), LogError> {
        match self {
            Self::Good => Ok(()),
            Self::Unavailable(error) | Self::NeedsReopen(error) => Err(error),
        }
    }
}

/// How full a log is, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    pub events: u64,
    /// The part of `events` that cannot be deleted, since some subscriber still needs it.
    pub held: u64,
    /// The size at which producers are refused.
    pub ceiling: u64,
    pub dead_letters: u64,
    pub dead_letter_quota: u64,
}

/// An ordered store of events, with what each subscriber has done with them.
///
/// "Durable" means as durable as the backend's events are. A call that changes something may take
/// effect although it fails or is cancelled.
#[async_trait]
pub trait Log: Debug + Send + Sync {
    /// Stores the events in order. On success they are durable, and only then can they be read.
    async fn append(&self, events: Vec<Event>, origin: Origin) -> Result<(), AppendError>;

    /// An offset beyond every event whose append has returned, and not beyond any later one.
    async fn end(&self, partition: Partition) -> Result<Offset, LogError>;

    /// The [`end`](Self::end) of every partition.
    async fn ends(&self) -> Result<Vec<Position>, LogError> {
        Ok(vec![Position {
            partition: Partition::FIRST,
            offset: self.end(Partition::FIRST).await?,
        }])
    }

    /// In each partition, where the kept events that were stored from `time` on begin.
    async fn positions_at(&self, time: Timestamp) -> Result<Vec<Position>, LogError> {
        let at = |offset| Position { partition: Partition::FIRST, offset };
        let end = self.end(Partition::FIRST).await?;
        Ok(vec![at(bisect(end, time, |offset| self.read(at(offset), 1)).await?)])
    }

    /// Returns once a read from `position` would advance.
    async fn wait_for(&self, position: Position);

    /// Reads up to `max_records`, and fewer where they are large. It does not wait for new ones.
    async fn read(&self, from: Position, max_records: usize) -> Result<Page, LogError>;

    /// Adds a subscriber, or resumes one that the log knows. Its start position is durable on
    /// return, and from then on nothing that it has not settled is trimmed.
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

    /// The text that was last [saved](Self::save_metadata) under `key`, by any process.
    async fn metadata(&self, key: &str) -> Result<Option<String>, LogError>;

    /// Durably keeps a text about the channel as a whole, or removes it. It is replaced atomically.
    async fn save_metadata(&self, key: &str, text: Option<String>) -> Result<(), LogError>;

    /// Durably parks a delivery, or updates it, until a checkpoint releases it.
    async fn park(&self, id: &SubscriberId, at: Position, parked: Parked) -> Result<(), LogError>;

    /// Durably adds to the dead-letter queue. Adding the same delivery again changes nothing.
    async fn dead_letter(&self, letter: DeadLetter) -> Result<(), AppendError>;

    /// Up to `max` dead letters, oldest first, each with a number to continue `after`.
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

    /// How full the log is, or `None` if an outside system manages its space.
    fn usage(&self) -> Option<Usage> {
        None
    }

    /// The unacknowledged losses: stored data that is gone though Leat has not deleted it.
    async fn losses(&self) -> Vec<Loss> {
        Vec::new()
    }

    /// Stops reporting the losses so far, and returns them.
    async fn acknowledge_losses(&self) -> Result<Vec<Loss>, LogError> {
        Ok(Vec::new())
    }

    /// While `time` has a strong reference, settled events are kept for at least that long, room
    /// permitting. This affects only a log that Leat trims and that outlasts the process.
    fn extend_retention(&self, _time: Weak<Duration>) {}

    /// Drops settled events that are older than the retention, the data of the dead letters that
    /// have left the queue, and idle caches.
    async fn trim(&self) -> Result<(), LogError>;

    /// Whether other processes may serve the same subscribers.
    fn is_shared(&self) -> bool {
        false
    }

    /// The health as last observed. This makes no request to the storage.
    fn health(&self) -> Health {
        Health::Good
    }

    /// Finishes the writes under way and lets go of the storage.
    async fn close(&self);

    /// Closes the log, and deletes the events and subscribers that no other process shares. Dead
    /// letters stay.
    async fn destroy(&self) -> Result<(), LogError>;
}
