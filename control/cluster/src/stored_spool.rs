//! One source's handle on its spool.

use std::sync::Arc;
use std::{fmt, io};

use async_trait::async_trait;
use leat_event::Event;
use leat_platform::Database;
use leat_platform::Stopped;
use leat_resources::Object;
use leat_sources::{Loss, Spool, SpoolError, SpoolState};
use tokio::sync::oneshot;
use tokio::sync::watch;

use crate::spools::{Published, Spools, event_key};

const PAGE_EVENTS: u64 = 256;
const PAGE_BYTES: usize = 1024 * 1024;

pub type SpoolChange = Box<dyn FnOnce(&mut Spools, &Object) + Send>;

/// The thread that owns the database in which the spools lie.
#[async_trait]
pub trait SpoolKeeper: Send + Sync {
    /// Makes the change durably, unless the source has been deleted.
    async fn change(&self, source: Arc<Object>, change: SpoolChange) -> Result<(), SpoolError>;

    async fn read(&self, read: Box<dyn for<'a> FnOnce(&'a mut Database) + Send>);
}

/// Returns the source's spool, which lasts until the source has been deleted and cleaned up after.
pub fn stored_spool(
    keeper: Arc<dyn SpoolKeeper>,
    all: &Published,
    source: Arc<Object>,
) -> Arc<dyn Spool> {
    let state = all.lock().entry(source.metadata.uid.clone()).or_default().subscribe();
    Arc::new(StoredSpool { keeper, source, state })
}

struct StoredSpool {
    keeper: Arc<dyn SpoolKeeper>,
    source: Arc<Object>,
    state: watch::Receiver<SpoolState>,
}

impl StoredSpool {
    async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Spools, &Object) -> T + Send + 'static,
    ) -> Result<T, SpoolError> {
        let (done, result) = oneshot::channel();
        let change =
            move |spools: &mut Spools, source: &Object| drop(done.send(change(spools, source)));
        self.keeper.change(self.source.clone(), Box::new(change)).await?;
        result.await.map_err(|_| SpoolError::Unavailable(Stopped.to_string()))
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
        let (done, result) = oneshot::channel();
        self.keeper.read(Box::new(move |database| drop(done.send(read(database))))).await;
        let read = result.await.map_err(|_| SpoolError::Unavailable(Stopped.to_string()))?;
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
