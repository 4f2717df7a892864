//! The contract that every backend keeps.

mod dead_letters;
mod events;
mod subscribers;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

pub use self::dead_letters::DeadLetterStore;
pub use self::events::{EventStore, Origin};
pub use self::subscribers::{Ownership, SubscriberStore};
use crate::{LogError, Loss, Offset, Record, SubscriberId, Warning};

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
    /// If the data folder has a quota, only the log that holds the most of it has this.
    pub folder: Option<FolderUsage>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FolderUsage {
    pub held: u64,
    pub ceiling: u64,
}

/// How long a server keeps the events that Leat cannot erase.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Retention {
    /// Where they are, such as "the Kafka topic orders".
    pub place: String,
    /// The time after which the server may delete an event, if there is one and it is known.
    pub time: Option<Duration>,
    /// What else the deletion waits for, or why there is no time.
    pub condition: String,
    /// When the data of a purged dead letter leaves the server.
    pub of_dead_letters: &'static str,
}

/// Tells a log which of the events that its subscribers have not read are meant for them.
#[async_trait]
pub trait Audience: Send + Sync {
    /// Its answers hold only below this offset.
    fn end(&self) -> Offset;

    /// Whether an append has just been refused.
    fn needs_room(&self) -> bool;

    /// Returns the offsets of the records that any of the subscribers may want. Each subscriber comes
    /// with the first offset that it has not read.
    async fn wanted(&self, records: Vec<Record>, unread: &[(SubscriberId, Offset)]) -> Vec<Offset>;
}

/// Everything that one channel stores. Its three parts share one handle, because events are trimmed
/// as the subscribers make progress. Code that needs only one part takes only that part.
///
/// "Durable" means as durable as the backend's events are. A call that changes something may take
/// effect although it fails or is cancelled.
#[async_trait]
pub trait Log: EventStore + SubscriberStore + DeadLetterStore {
    /// The text that was last [saved](Self::save_metadata) under `key`, by any process.
    async fn metadata(&self, key: &str) -> Result<Option<String>, LogError>;

    /// Durably keeps a text about the channel as a whole, or removes it. It is replaced atomically.
    async fn save_metadata(&self, key: &str, text: Option<String>) -> Result<(), LogError>;

    /// Whether the log is short of room, or keeps expired events, for the sake of some that may be
    /// undelivered.
    fn wants_thinning(&self) -> bool {
        false
    }

    /// Drops the delivered events that lie among the undelivered ones, in one stretch of the log.
    /// Returns whether that has made room.
    async fn thin(&self, _audience: &dyn Audience) -> Result<bool, LogError> {
        Ok(false)
    }

    /// Removes the records at those offsets for good, with what is recorded of their fates, and the data of the
    /// dead letters that have left the queue. No subscriber may have one of them in flight or parked.
    ///
    /// A log that has a [`retention`](Self::retention) cannot do this.
    async fn erase(&self, _offsets: Arc<BTreeSet<Offset>>) -> Result<(), LogError> {
        Err(LogError::new("its server cannot erase single events"))
    }

    /// This is `None` for a log that can [`erase`](Self::erase).
    async fn retention(&self) -> Option<Retention> {
        None
    }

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

    /// Whether other processes may serve the same subscribers.
    fn is_shared(&self) -> bool {
        false
    }

    /// The health as last observed. This makes no request to the storage.
    fn health(&self) -> Health {
        Health::Good
    }

    /// What is wrong with parts of the log while its health is good. This makes no request.
    fn warnings(&self) -> Vec<Warning> {
        Vec::new()
    }

    /// The longest that a shared log takes to notice that a process has died, and to move its
    /// partitions.
    fn takeover_time(&self) -> Duration {
        Duration::ZERO
    }

    /// Finishes the writes under way and lets go of the storage.
    async fn close(&self);

    /// Closes the log, and deletes the events and subscribers that no other process shares. Dead
    /// letters stay.
    async fn destroy(&self) -> Result<(), LogError>;
}
