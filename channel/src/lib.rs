//! A channel is a log: [`Log`] states the contract, and each backend keeps it.

pub mod backends;
mod bisect;
mod dead_letter;
mod error;
mod log;
mod loss;
mod parked_set;
mod position;
mod progress;
mod provider;
mod record;
mod record_cache;
mod subscriber;
mod subscriber_state;
mod warning;

pub use backends::local::{ChannelFolders, Inspection, Limits, MemoryLog, SledProvider};
pub use backends::{
    ChannelSpec, FEED_BATCH, Feed, FeedSpec, HISTORY_RETENTION, LeaseSpec, Providers,
    StorageSettings,
};
pub use dead_letter::{DeadLetter, FailedDelivery, Fate, FateKind, FateLookup};
pub use error::{AppendError, LogError};
pub use log::{
    Audience, DeadLetterStore, EventStore, FolderUsage, Health, Log, Origin, Ownership, Retention,
    SubscriberStore, Usage,
};
pub use loss::Loss;
pub use position::{Offset, Partition, Position};
pub use progress::{
    Checkpoint, Failure, Parked, ParkedFrom, ParkedSummary, Progress, ResumeState, Stage,
};
pub use provider::{ChannelName, Provider};
pub use record::{Page, Record, UNDECODABLE, UNDECODABLE_MESSAGE};
pub use subscriber::{Start, SubscriberId, SubscriberSpec};
pub use warning::{Warning, WarningKind};

#[cfg(test)]
mod tests;
