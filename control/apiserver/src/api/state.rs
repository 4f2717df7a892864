//! What the API's handlers share.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use axum::body::Bytes;
use leat_resources::Object;
use leat_serving::Serving;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::Credentials;
use super::sessions::Sessions;
use crate::store::Store;

/// What the API offers beside resources, and leaves to those who know about channels.
#[async_trait]
pub trait Operations: Send + Sync {
    /// Whether the operation changes nothing, so that the read-only token may run it.
    fn is_read_only(&self, name: &str) -> bool;

    /// Starts an operation, and returns the lines of its answer. Returns `None` if too many are
    /// under way.
    fn spawn(
        &self,
        name: &str,
        request: Bytes,
        cancellation: CancellationToken,
    ) -> Option<mpsc::Receiver<Vec<u8>>>;

    /// Returns about how many bytes an archive of the data folder has, and its chunks.
    async fn backup(&self) -> io::Result<(u64, mpsc::Receiver<io::Result<Vec<u8>>>)>;

    /// How many channels keep their events elsewhere than in the data folder.
    fn channels_not_backed_up(&self) -> usize;

    /// Whether replicas with stores of their own may serve some of the channels too.
    fn may_have_other_replicas(&self) -> bool;

    /// Counts the events that would be lost if these resources were deleted.
    async fn undelivered(&self, to_delete: &[Arc<Object>]) -> Undelivered;
}

#[derive(Debug, Clone, Copy)]
pub struct Undelivered {
    pub events: u64,
    pub is_estimate: bool,
}

pub struct Api {
    pub(super) store: Store,
    pub(super) serving: Serving,
    pub(super) operations: Box<dyn Operations>,
    pub(super) credentials: Credentials,
    pub(super) sessions: Sessions,
    pub(super) console_url: String,
    pub(super) stop: CancellationToken,
    /// Cancelling this ends the running watches and operations. That happens when the server stops,
    /// since they would delay the stop, and when the bearer tokens are rotated.
    pub(super) cancellation: Mutex<CancellationToken>,
}

impl Api {
    pub fn new(
        store: Store,
        serving: Serving,
        operations: Box<dyn Operations>,
        credentials: Credentials,
        console_url: String,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let (sessions, cancellation) = (Sessions::default(), stop.child_token().into());
        Arc::new(Self {
            store,
            serving,
            operations,
            credentials,
            sessions,
            console_url,
            stop,
            cancellation,
        })
    }
}
