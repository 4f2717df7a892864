//! A lease, with which replicas agree that only one of them does some job.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{sleep, timeout};

/// One replica's candidacy for a lease. Dropping it lets the lease pass to another.
///
/// A replica that is frozen or cut off can believe that it holds the lease for a while after it has
/// passed on, so the job must be safe to do twice.
#[async_trait]
pub trait Lease: Debug + Send {
    /// Tries to acquire the lease or to keep it, and returns its state. This waits up to `wait` for
    /// the state to change, and longer only while it connects. Call it in a loop.
    async fn renew(&mut self, wait: Duration) -> LeaseState;

    /// Durably leaves a short note for the next holder. Only the holder may do that.
    async fn save_note(&mut self, note: String) -> Result<(), LeaseError>;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LeaseState {
    /// Another replica holds the lease, or none has been chosen yet.
    Standby,
    /// This replica holds the lease. `note` is what the previous holder left.
    Held { note: Option<String> },
    /// This replica must stop its job. It may still save a note, and the lease passes on at the
    /// next renewal.
    Revoked,
    /// Nobody can be known to hold the lease, since the server that keeps it is unavailable.
    Unknown(LeaseError),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LeaseError {
    #[error("this replica does not hold the lease")]
    NotHeld,
    #[error("{0}")]
    Unavailable(String),
}

/// A lease among the tasks of one process, for a store that no other process can open. Its note
/// ends with the process.
#[derive(Debug, Default)]
pub struct LocalLease {
    note: Arc<Mutex<Option<String>>>,
    /// While the lease is held, this has its lock and the note that it came with.
    held: Option<(OwnedMutexGuard<Option<String>>, Option<String>)>,
}

impl LocalLease {
    /// Returns another candidacy for the same lease.
    pub fn candidate(&self) -> Box<dyn Lease> {
        Box::new(Self { note: self.note.clone(), held: None })
    }
}

#[async_trait]
impl Lease for LocalLease {
    async fn renew(&mut self, wait: Duration) -> LeaseState {
        if self.held.is_some() {
            sleep(wait).await;
        } else if let Ok(lock) = timeout(wait, self.note.clone().lock_owned()).await {
            let note = lock.clone();
            self.held = Some((lock, note));
        }
        let held = self.held.as_ref().map(|(_, note)| LeaseState::Held { note: note.clone() });
        held.unwrap_or(LeaseState::Standby)
    }

    async fn save_note(&mut self, note: String) -> Result<(), LeaseError> {
        *self.held.as_mut().ok_or(LeaseError::NotHeld)?.0 = Some(note);
        Ok(())
    }
}
