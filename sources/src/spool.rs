//! Where a source's events wait until its outbox takes them.
//!
//! A tick or a change to a resource has no producer that could be refused and try again. So its
//! event is first stored atomically with its cause, and only then moved to the outbox.

use std::fmt::Debug;

use async_trait::async_trait;
use leat_channel::Loss;
use leat_event::{Event, InvalidEvent};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// A durable queue of one source's events. A call that fails has changed nothing.
#[async_trait]
pub trait Spool: Debug + Send + Sync {
    /// Watches the spool's state, which shows only what is durable.
    fn state(&self) -> watch::Receiver<SpoolState>;

    /// Adds events and replaces the bookmark, atomically. Events that do not fit count as lost.
    async fn push(&self, events: Vec<Event>, bookmark: String) -> Result<(), SpoolError>;

    /// Reads the oldest events. It returns none if the oldest event is gone, and the caller then
    /// only has to pop that one.
    async fn peek(&self) -> Result<Vec<Event>, SpoolError>;

    /// Removes the `count` oldest events, which take up `bytes`. If `lost` gives a cause, they
    /// count as lost.
    async fn pop(&self, count: u64, bytes: u64, lost: Option<String>) -> Result<(), SpoolError>;

    /// Clears the record of the events lost so far, and returns it.
    async fn acknowledge(&self) -> Result<Option<Loss>, SpoolError>;
}

#[derive(Debug, thiserror::Error)]
pub enum SpoolError {
    /// The source cannot make its event, and will not until it is edited.
    #[error(transparent)]
    Invalid(#[from] InvalidEvent),
    /// The storage failed, or the source was deleted.
    #[error("{0}")]
    Unavailable(String),
}

/// This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SpoolState {
    /// The waiting events have the numbers from this up to `next`.
    pub first: u64,
    pub next: u64,
    pub bytes: u64,
    /// How far the source has come, in a format that the source chooses.
    pub bookmark: String,
    /// The lost events that have not been acknowledged, with the time and cause of the latest loss.
    pub loss: Option<Loss>,
}

impl SpoolState {
    pub fn waiting(&self) -> u64 {
        self.next.saturating_sub(self.first)
    }
}
