//! One source's handle on its spool.

use std::sync::Arc;
use std::{fmt, io};

use async_trait::async_trait;
use leat_event::Event;
use leat_platform::Database;
use leat_resources::Object;
use leat_sources::{Loss, Spool, SpoolError, SpoolState};
use tokio::sync::watch;

use super::spools::{Spools, event_key};
use super::writer::Job;
use super::{Store, StoreError};

const PAGE_EVENTS: u64 = 256;
const PAGE_BYTES: usize = 1024 * 1024;

impl Store {
    /// Returns the source's spool, which lasts until the source has been deleted and cleaned up
    /// after.
    pub(super) fn stored_spool(&self, source: Arc<Object>) -> Arc<dyn Spool> {
        let state = self.spools.lock().entry(source.metadata.uid.clone()).or_default().subscribe();
        Arc::new(StoredSpool { store: self.clone(), source, state })
    }
}

struct StoredSpool {
    store: Store,
    source: Arc<Object>,
    state: watch::Receiver<SpoolState>,
}

impl StoredSpool {
    async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Spools, &Object) -> T + Send + 'static,
    ) -> Result<T, SpoolError> {
        let source = self.source.clone();
        let written = self.store.write(move |transaction| {
            transaction.current(&source).ok_or_else(|| StoreError::NotFound(source.key()))?;
            Ok(change(&mut transaction.working.spools, &source))
        });
        written.await.map_err(|error: StoreError| SpoolError::Unavailable(error.to_string()))
    }
}

#[async_trait]
impl Spool for StoredSpool {
    fn state(&self) -> watch::Receiver<SpoolState> {
        self.state.clone()
    }

    async fn push(&self, events: Vec<Event>, bookmark: String) -> Result<(), SpoolError> {
        self.write(move |spools, source| {
            events.iter().for_each(|event| spools.push(source, event));
            spools.change(source).bookmark = bookmark;
        })
        .await
    }

    async fn peek(&self) -> Result<Vec<Event>, SpoolError> {
        let (uid, state) = (self.source.metadata.uid.clone(), self.state.borrow().clone());
        let read = move |database: &mut Database| {
            let (mut events, mut bytes) = (Vec::new(), 0);
            for number in state.first..state.next.min(state.first + PAGE_EVENTS) {
                // The event may be missing, since a pop whose commit failed may still have removed
                // it.
                let Some(stored) = database.get(event_key(&uid, number).as_bytes())? else { break };
                events.push(Event::from_stored(&stored).ok_or(io::ErrorKind::InvalidData)?);
                bytes += stored.len();
                if bytes >= PAGE_BYTES {
                    break;
                }
            }
            Ok::<_, io::Error>(events)
        };
        let job = |done: tokio::sync::oneshot::Sender<_>| {
            Job::Read(Box::new(move |database| drop(done.send(read(database)))))
        };
        let read =
            self.store.writer.ask(job).await.map_err(|stopped| {
                SpoolError::Unavailable(StoreError::from(stopped).to_string())
            })?;
        read.map_err(|cause| {
            SpoolError::Unavailable(format!(
                "cannot read the resource store: {cause}; check the disk"
            ))
        })
    }

    async fn pop(&self, count: u64, bytes: u64, lost: Option<String>) -> Result<(), SpoolError> {
        self.write(move |spools, source| {
            spools.pop(source, count, bytes);
            lost.into_iter().for_each(|cause| spools.lose(source, count, cause));
        })
        .await
    }

    async fn acknowledge(&self) -> Result<Option<Loss>, SpoolError> {
        self.write(|spools, source| spools.change(source).loss.take()).await
    }
}

impl fmt::Debug for StoredSpool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the spool of {}", self.source.key())
    }
}
