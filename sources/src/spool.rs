//! Where a source's events wait until its outbox takes them.
//!
//! A tick or a change has no producer that could be refused and try again. So its event is first
//! stored in one step with its cause, and only then moved on.

use std::fmt::Debug;

use async_trait::async_trait;
use leat_channel::Loss;
use leat_event::Event;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// A durable queue of one source's events. A call that fails has changed nothing.
#[async_trait]
pub trait Spool: Debug + Send + Sync {
    /// Shows only what is durable.
    fn state(&self) -> watch::Receiver<SpoolState>;

    /// Adds events and replaces the bookmark, in one step. What does not fit counts as lost.
    async fn push(&self, events: Vec<Event>, bookmark: String) -> Result<(), String>;

    /// Reads the oldest events. It gives none if the oldest is gone, which then only has to be popped.
    async fn peek(&self) -> Result<Vec<Event>, String>;

    /// Removes the `count` oldest, which take `bytes`. With a cause, they count as lost.
    async fn pop(&self, count: u64, bytes: u64, lost: Option<String>) -> Result<(), String>;

    /// Ends the report of the loss so far, and returns that.
    async fn acknowledge(&self) -> Result<Option<Loss>, String>;
}

/// This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SpoolState {
    /// The waiting events have the numbers from this up to `next`.
    pub first: u64,
    pub next: u64,
    pub bytes: u64,
    /// How far the source has come, in a form of its own.
    pub bookmark: String,
    /// Those that were lost and are not acknowledged, with the latest time and cause.
    pub loss: Option<Loss>,
}

impl SpoolState {
    pub fn waiting(&self) -> u64 {
        self.next.saturating_sub(self.first)
    }
}
