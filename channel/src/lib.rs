//! A channel is a log: [`Log`] states the contract, and each backend keeps it.

mod bisect;
mod dead_letter;
mod error;
pub mod kafka;
mod local;
mod log;
mod loss;
mod position;
mod progress;
mod record;
mod record_cache;
mod subscriber;
mod subscriber_state;

pub use dead_letter::{DeadLetter, FailedDelivery, Fate, FateKind, FateLookup};
pub use error::{AppendError, LogError};
pub use local::{Inspection, Limits, MemoryLog, SledLog};
pub use log::{Health, Log, Origin, Ownership, Usage};
pub use loss::Loss;
pub use position::{Offset, Partition, Position};
pub use progress::{Checkpoint, Failure, Parked, Progress, ResumeState, Stage};
pub use record::{Page, Record};
pub use subscriber::{Start, SubscriberId, SubscriberSpec};

#[cfg(test)]
mod tests;
