//! What all the channels of a data folder share: the journal, the state database, and the two
//! threads that write them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use leat_platform::files::Files;
use leat_platform::{Database, Folder, LogThrottle, unblock, vital};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::append_batcher::AppendBatcher;
use super::event_writer::EventWriter;
use super::journal::Journal;
use super::layout::{FORMAT_VERSION, JOURNAL, STATE};
use super::shared::{OpenChannels, Shared};
use super::snapshot;
use super::space::{Pressure, Space};
use super::state_writer::StateWriter;
use crate::LogError;
use crate::backends::local::Limits;

/// Each of these takes a thread and a buffer, and thousands of channels may ask together.
const CONCURRENT_READS: usize = 4;
const CONCURRENT_CHORES: usize = 4;
/// A journal that is little used is emptied this often, so that it keeps no event for long.
const RETIRE_INTERVAL: Duration = Duration::from_secs(10);
const RELIEVE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Store {
    pub(super) files: Arc<dyn Files>,
    pub(super) limits: Limits,
    pub(super) total_quota: Option<u64>,
    /// Whoever holds this lock may wait for the disk.
    pub(super) space: Arc<Mutex<Space>>,
    pub(super) pressure: Arc<Pressure>,
    pub(super) journal: Arc<Journal>,
    pub(super) appends: AppendBatcher,
    pub(super) state: StateWriter,
    channels: Arc<OpenChannels>,
    reads: Semaphore,
    chores: Semaphore,
    retirer: AbortOnDropHandle<()>,
    reliever: AbortOnDropHandle<()>,
    lock: Mutex<Option<Folder>>,
}

impl Store {
    /// The folder of the state database, in the data folder.
    pub const STATE: &str = STATE;

    /// Opens or recovers the store in the data folder `root`.
    pub async fn open(
        root: PathBuf,
        limits: Limits,
        total_quota: Option<u64>,
        files: Arc<dyn Files>,
    ) -> Result<Self, LogError> {
        unblock(move || Self::recover(&root, limits, total_quota, files)).await?
    }

    fn recover(
        root: &Path,
        limits: Limits,
        total_quota: Option<u64>,
        files: Arc<dyn Files>,
    ) -> Result<Self, LogError> {
        let failed = |cause| LogError::io("open", root, &cause);
        let lock = Folder::open(&root.join(JOURNAL), FORMAT_VERSION)?;
        let journal = Arc::new(Journal::recover(files.clone(), root, lock.salt()).map_err(failed)?);
        let (channels, is_due) = (Arc::<OpenChannels>::default(), Arc::new(Notify::new()));
        let space = Space::new(files.clone(), root.into(), limits, total_quota, channels.clone());
        let (pressure, space) = (space.pressure.clone(), Arc::new(Mutex::new(space)));
        let mut writer = EventWriter::new(journal.clone(), space.clone());
        let (watched, notify) = (journal.clone(), is_due.clone());
        let append = move |group| {
            let results = writer.append(group);
            if watched.is_due() {
                notify.notify_one();
            }
            results
        };
        Ok(Self {
            state: StateWriter::start(files.clone(), root, limits).map_err(failed)?,
            appends: AppendBatcher::start(append).map_err(failed)?,
            retirer: AbortOnDropHandle::new(vital::spawn(keep_retiring(journal.clone(), is_due))),
            reliever: AbortOnDropHandle::new(vital::spawn(keep_relieving(space.clone()))),
            reads: Semaphore::new(CONCURRENT_READS),
            chores: Semaphore::new(CONCURRENT_CHORES),
            lock: Some(lock).into(),
            files,
            limits,
            total_quota,
            space,
            pressure,
            journal,
            channels,
        })
    }

    /// Ends the threads, and leaves the journal empty. The logs must be closed first.
    pub async fn close(&self) {
        let Some(_lock) = self.lock.lock().take() else { return };
        self.retirer.abort();
        self.reliever.abort();
        self.appends.stop().await;
        self.state.stop().await;
        let journal = self.journal.clone();
        // What is left in the journal is written again at the next start.
        let _ = unblock(move || journal.retire(true).and_then(|()| journal.retire(true))).await;
    }

    /// Drops the bytes that the journal and the state database still hold of what has been removed.
    pub async fn scrub(&self) -> io::Result<()> {
        let journal = self.journal.clone();
        unblock(move || journal.wipe()).await.map_err(io::Error::other)??;
        self.state.with_database(Database::rewrite).await
    }

    /// See [`SledProvider::snapshot`](crate::SledProvider::snapshot).
    pub async fn snapshot(
        &self,
        root: PathBuf,
        folders: impl FnOnce() -> io::Result<Vec<PathBuf>> + Send + 'static,
        to: PathBuf,
    ) -> io::Result<HashMap<PathBuf, u64>> {
        let (journal, channels) = (self.journal.clone(), self.channels.clone());
        let take = move |database: &mut Database| {
            snapshot::take(database, (&journal, &channels), (&root, &folders()?), &to)
        };
        self.state.with_database(take).await
    }

    pub(super) fn register(&self, channel: &Arc<Shared>) -> Result<(), LogError> {
        match self.channels.lock().entry(channel.path.clone()) {
            Entry::Occupied(other) if other.get().strong_count() > 0 => {
                Err(LogError::new(format!("{} is open already; try again", channel.name)))
            }
            entry => {
                entry.insert_entry(Arc::downgrade(channel));
                Ok(())
            }
        }
    }

    pub(super) fn unregister(&self, channel: &Arc<Shared>) {
        let mut channels = self.channels.lock();
        if channels.get(&channel.path).is_some_and(|open| open.as_ptr() == Arc::as_ptr(channel)) {
            channels.remove(&channel.path);
        }
    }

    /// Runs a read of segment files.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> Result<T, LogError> + Send + 'static,
    ) -> Result<T, LogError> {
        let _permit = self.reads.acquire().await;
        unblock(read).await?
    }

    /// Runs other work on a channel's files, such as opening or trimming them.
    pub(super) async fn chore<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, LogError> + Send + 'static,
    ) -> Result<T, LogError> {
        let _permit = self.chores.acquire().await;
        unblock(work).await?
    }
}

/// Retries grow without any append, which would otherwise measure the folder.
async fn keep_relieving(space: Arc<Mutex<Space>>) {
    loop {
        sleep(RELIEVE_INTERVAL).await;
        let space = space.clone();
        // The next append meets the same failure, and reports it.
        let _ = unblock(move || space.lock().relieve(0)).await;
    }
}

async fn keep_retiring(journal: Arc<Journal>, is_due: Arc<Notify>) {
    let failures = LogThrottle::default();
    loop {
        let is_idle = timeout(RETIRE_INTERVAL, is_due.notified()).await.is_err();
        let journal = journal.clone();
        if (is_idle || journal.is_due())
            && let Ok(Err(error)) = unblock(move || journal.retire(is_idle)).await
        {
            failures.log(move |times| tracing::error!(%error, times, "cannot empty the journal; check the disk"));
        }
    }
}
