//! A channel is a log: [`Log`] states the contract, and each backend keeps it.

mod account;
mod bisect;
mod dead_letter;
mod error;
pub mod kafka;
mod local;
mod log;
mod loss;
mod progress;
mod recent;

pub use dead_letter::{Burial, Closure, DeadLetter, Fate, Recollection};
pub use error::{AppendError, LogError};
pub use local::{Inspection, Limits, MemoryLog, SledLog};
pub use log::{
    Enrolment, Health, Log, Offset, Origin, Ownership, Page, Partition, Position, Record, Start,
    SubscriberId, Usage,
};
pub use loss::Loss;
pub use progress::{Checkpoint, Failure, Parked, Progress, Resume, Stage};

#[cfg(test)]
mod tests;
