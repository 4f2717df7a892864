use std::io;

use leat_platform::{FolderError, Stopped};

use crate::SubscriberId;

/// Why events were not stored.
#[derive(Debug, Clone, thiserror::Error)]
pub enum AppendError {
    /// The channel is full. A retry can succeed once `holder`, the subscriber with the largest
    /// backlog, has caught up.
    #[error(
        "{limit}, and {}; try again later",
        .holder.as_ref().map_or("none of this channel's subscribers holds events back".into(), |holder| {
            format!("{holder} holds the most undelivered events")
        })
    )]
    Full { limit: &'static str, holder: Option<SubscriberId> },
    #[error("the built-in queue is full; use `leat dlq`, or raise --dead-letter-quota")]
    DeadLettersFull,
    /// The events exceed the limit by themselves, so a retry never succeeds.
    #[error("{size} bytes can never fit the channel's limit of {limit}; send less, or raise it")]
    TooLarge { size: u64, limit: u64 },
    /// The storage does not take such an event, so a retry never succeeds.
    #[error("{0}")]
    Unfit(String),
    /// The log is closed. A retry can succeed if another log replaces it.
    #[error("it is being removed or stopped")]
    Closed,
    /// The storage failed. A retry can succeed once it is repaired.
    #[error(transparent)]
    Unavailable(#[from] LogError),
}

/// The storage failed. The same call may succeed later.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct LogError(String);

impl LogError {
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    pub(crate) fn io(action: &str, path: &std::path::Path, cause: &io::Error) -> Self {
        Self(format!("cannot {action} {}: {cause}; check the disk", path.display()))
    }
}

impl From<Stopped> for LogError {
    fn from(_: Stopped) -> Self {
        Self("the channel is closed".into())
    }
}

impl From<FolderError> for LogError {
    fn from(error: FolderError) -> Self {
        Self(error.to_string())
    }
}
