//! The durable local backend.
//!
//! ```text
//! format.json    the format version, and the salt of the checksums
//! events/        segment files of events, deleted whole once settled
//! dead-letters/  segment files of dead letters
//! state/         sled: progress, parked deliveries, the index of dead letters
//! *.inventory    the segments that each of those two folders should hold
//! losses.json    what was found to be missing, until that is acknowledged
//! damaged/       bytes that failed their checksum, kept for inspection
//! ```
//!
//! One thread writes events and another writes state, so a failing subscriber's bookkeeping never
//! stands in a producer's way. Both serve all waiting callers with one sync.
//!
//! Invariants:
//! - A reader sees only records that are synced.
//! - A segment is deleted only when synced progress says that all of it is settled.
//! - An offset that saved progress has passed is never given out again.

mod append_batcher;
mod damage;
mod dead_letters;
mod event_writer;
mod frame;
mod inventory;
mod layout;
mod losses;
mod segment_reader;
mod segment_writer;
mod shared;
mod state_writer;
mod stored_states;
mod survey;
mod verify;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use leat_event::Event;
use leat_platform::files::{Files, create_private_dir};
use leat_platform::{Folder, Worker, unblock};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use self::append_batcher::AppendBatcher;
use self::dead_letters::Queue;
use self::event_writer::{EventJob, EventWriter};
use self::inventory::Inventory;
use self::layout::{DEAD_LETTERS, EVENTS, FORMAT_VERSION};
use self::losses::Losses;
use self::segment_reader::SegmentReader;
use self::segment_writer::SegmentWriter;
use self::shared::Shared;
use self::state_writer::{Change, StateJob, StateWriter};
pub use self::verify::Inspection;
use super::Limits;
use super::subscriber_states::SubscriberStates;
use crate::{
    AppendError, Checkpoint, DeadLetter, DeadLetterStore, EventStore, Fate, FateLookup, Log,
    LogError, Loss, Offset, Origin, Ownership, Page, Parked, Partition, Position, Record,
    ResumeState, SubscriberId, SubscriberSpec, SubscriberStore, Usage,
};

/// Reads from disk are limited because each takes a thread and a buffer, and thousands of retries
/// can fall due together.
const CONCURRENT_READS: usize = 2;

#[derive(Debug)]
pub struct SledLog {
    path: PathBuf,
    shared: Arc<Shared>,
    events: Arc<SegmentReader>,
    dead_letters: Arc<Queue>,
    losses: Arc<Losses>,
    limits: Limits,
    reads: Semaphore,
    append_batcher: AppendBatcher,
    event_writer: Arc<Worker<EventJob>>,
    state_writer: Worker<StateJob>,
    folder: Mutex<Option<Folder>>,
}

impl SledLog {
    /// Opens the log in the folder `path`, creating or recovering it.
    pub async fn open(path: PathBuf, limits: Limits, files: impl Files) -> Result<Self, LogError> {
        unblock(move || Self::recover(path, limits, Arc::new(files))).await?
    }

    /// Checks the folder `path` of a log that is known to have existed. If nothing is left of it,
    /// this records a loss for the next log that is opened there to report. This blocks.
    pub fn note_if_lost(path: &Path) -> Result<(), LogError> {
        if Folder::is_marked(path) || path.join(EVENTS).exists() {
            return Ok(());
        }
        let cause = "its folder is missing, with all its events and dead letters";
        let noted = create_private_dir(path)
            .and_then(|()| Losses::load(path).write(&[Loss::new(cause.into(), 0)]));
        noted.map_err(|cause| LogError::io("make", path, &cause))
    }

    /// The [losses](Log::losses) of a log that is not open. This blocks.
    pub fn losses_in(path: &Path) -> Vec<Loss> {
        Losses::load(path).all()
    }

    fn recover(path: PathBuf, limits: Limits, files: Arc<dyn Files>) -> Result<Self, LogError> {
        // With a new salt, every record would fail its checksum.
        if path.join(EVENTS).exists() && !Folder::is_marked(&path) {
            return Err(LogError::new(format!(
                "{} has lost its format.json; restore that, or delete the resource",
                path.display()
            )));
        }
        let folder = Folder::open(&path, FORMAT_VERSION)?;
        let failed = |cause| LogError::io("open", &path, &cause);
        let losses = Arc::new(Losses::load(&path));
        losses.all().iter().for_each(|earlier| losses.log(earlier));
        let segments = |name: &str, quota: u64, first_unused: Offset| {
            let reader = SegmentReader::new(
                files.clone(),
                path.join(name),
                folder.salt(),
                Some(losses.clone()),
            );
            SegmentWriter::recover(Arc::new(reader), quota, first_unused).map_err(failed)
        };
        let shared = Arc::new(Shared::default());
        let letters = segments(DEAD_LETTERS, limits.dead_letter_quota, Offset::ZERO)?;

        let has_events =
            files.list(&path.join(EVENTS)).map_err(failed)?.iter().any(|file| file.len > 0);
        let mut state = StateWriter::open(&path, has_events, letters, limits, shared.clone())
            .map_err(failed)?;
        let segments = segments(EVENTS, limits.quota, state.first_unseen())?;
        let (events, dead_letters) = (segments.reader(), state.dead_letters());
        let mut writer = EventWriter::new(segments, limits, shared.clone());
        let event_writer =
            Arc::new(Worker::spawn("leat-events", move |jobs| writer.run(jobs)).map_err(failed)?);
        Ok(Self {
            append_batcher: AppendBatcher::start(&event_writer),
            event_writer,
            state_writer: Worker::spawn("leat-state", move |jobs| state.run(jobs))
                .map_err(failed)?,
            path,
            shared,
            events,
            dead_letters,
            losses,
            limits,
            reads: Semaphore::new(CONCURRENT_READS),
            folder: Mutex::new(Some(folder)),
        })
    }

    async fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(&SubscriberStates) -> T + Send + 'static,
    ) -> Result<T, LogError> {
        let job = |done: tokio::sync::oneshot::Sender<T>| {
            StateJob::Inspect(Box::new(|subscribers| drop(done.send(look(subscribers)))))
        };
        Ok(self.state_writer.ask(job).await?)
    }

    /// Erases the bytes of letters that have left the queue. It takes one segment at a time, so
    /// that progress is saved in between.
    async fn erase_letters(&self) -> Result<(), LogError> {
        let mut next = Some(Offset::ZERO);
        while let Some(from) = next {
            next = self.state_writer.ask(|done| StateJob::Erase(from, done)).await??;
        }
        Ok(())
    }

    async fn change(&self, change: Change) -> Result<(), LogError> {
        self.state_writer.ask(|done| StateJob::Change(change, done)).await?
    }
}

#[async_trait]
impl EventStore for SledLog {
    async fn append(&self, events: Vec<Event>, origin: Origin) -> Result<(), AppendError> {
        self.append_batcher.append(events, origin).await
    }

    async fn end(&self, _: Partition) -> Result<Offset, LogError> {
        Ok(*self.shared.end.borrow())
    }

    async fn wait_for(&self, position: Position) {
        let _ = self.shared.end.subscribe().wait_for(|&end| end > position.offset).await;
    }

    async fn read(&self, from: Position, max_records: usize) -> Result<Page, LogError> {
        if let recent = self.shared.recent.lock()
            && from.offset >= recent.start()
        {
            return Ok(recent.page(from.offset, max_records));
        }
        let (events, _permit) = (self.events.clone(), self.reads.acquire().await);
        let (records, next) = unblock(move || {
            events.read(from.offset, max_records, |frame| {
                let event = Event::from_stored(frame.payload)?;
                Some(Record { offset: frame.offset, stored_at: frame.time, event, defect: None })
            })
        })
        .await??;
        Ok(Page { records, next })
    }

    fn extend_retention(&self, time: Weak<Duration>) {
        *self.shared.least_retention.lock() = time;
    }

    async fn trim(&self) -> Result<(), LogError> {
        let trimmed = self.event_writer.ask(EventJob::Trim).await?;
        self.erase_letters().await.and(trimmed)
    }
}

#[async_trait]
impl SubscriberStore for SledLog {
    async fn subscribe(
        &self,
        subscriber: &SubscriberSpec,
    ) -> Result<mpsc::Receiver<Ownership>, LogError> {
        let start = subscriber.start.offset_in(self).await?;
        self.state_writer.ask(|done| StateJob::Subscribe(subscriber.clone(), start, done)).await?
    }

    async fn subscriber_states(
        &self,
        id: &SubscriberId,
    ) -> Result<Vec<(Partition, ResumeState)>, LogError> {
        let id = id.clone();
        self.inspect(move |subscribers| subscribers.resume_states(&id)).await
    }

    async fn unsubscribe(&self, id: &SubscriberId) -> Result<(), LogError> {
        self.change(Change::Unsubscribe(id.clone())).await
    }

    async fn checkpoint(&self, _: Partition, all: Vec<Checkpoint>) -> Result<(), LogError> {
        self.change(Change::Checkpoint(all)).await
    }

    async fn save_filter_history(
        &self,
        id: &SubscriberId,
        _: Partition,
        filter_history: String,
    ) -> Result<(), LogError> {
        self.change(Change::FilterHistory(id.clone(), filter_history)).await
    }

    async fn park(&self, id: &SubscriberId, at: Position, parked: Parked) -> Result<(), LogError> {
        self.change(Change::Park(id.clone(), at.offset, parked)).await
    }
}

#[async_trait]
impl DeadLetterStore for SledLog {
    async fn dead_letter(&self, letter: DeadLetter) -> Result<(), AppendError> {
        let stored = self.state_writer.ask(|done| StateJob::DeadLetter(letter, done));
        stored.await.map_err(LogError::from)?
    }

    async fn dead_letters(
        &self,
        after: Option<u64>,
        max: usize,
    ) -> Result<Vec<(u64, DeadLetter)>, LogError> {
        let queue = self.dead_letters.clone();
        let letters = unblock(move || queue.list(after.map(Offset::new), max)).await??;
        Ok(letters.into_iter().map(|(number, letter)| (number.get(), letter)).collect())
    }

    async fn dead_letter_counts(&self) -> Result<HashMap<SubscriberId, u64>, LogError> {
        Ok(self.dead_letters.counts.lock().clone())
    }

    async fn record_fates(&self, fates: Vec<(Option<u64>, Fate)>) -> Result<(), LogError> {
        self.change(Change::RecordFates(fates)).await
    }

    async fn fate(
        &self,
        id: &SubscriberId,
        at: Position,
        stored_at: Timestamp,
    ) -> Result<FateLookup, LogError> {
        let id = id.clone();
        self.inspect(move |subscribers| subscribers.fate(&id, at.offset, stored_at)).await
    }
}

#[async_trait]
impl Log for SledLog {
    async fn metadata(&self, key: &str) -> Result<Option<String>, LogError> {
        let key = key.to_owned();
        self.inspect(move |subscribers| subscribers.metadata.get(&key).cloned()).await
    }

    async fn save_metadata(&self, key: &str, text: Option<String>) -> Result<(), LogError> {
        self.change(Change::Metadata(key.to_owned(), text)).await
    }

    fn usage(&self) -> Option<Usage> {
        let (retained, events) = (self.shared.retained.lock().clone(), self.events.bytes());
        let letters = self.dead_letters.segments.bytes();
        let segments = self.events.segments.lock();
        let held = segments.iter().filter(|segment| !retained.is_settled(segment.offsets.clone()));
        Some(self.limits.usage(events, held.map(|segment| segment.len).sum(), letters))
    }

    async fn losses(&self) -> Vec<Loss> {
        self.losses.all()
    }

    async fn acknowledge_losses(&self) -> Result<Vec<Loss>, LogError> {
        let losses = self.losses.clone();
        unblock(move || losses.acknowledge()).await?
    }

    async fn close(&self) {
        let is_open = self.folder.lock().is_some();
        if is_open
            && self.dead_letters.has_leftovers()
            && let Err(error) = self.erase_letters().await
        {
            tracing::warn!(%error, "purged dead letters stay in their files until the next start");
        }
        self.event_writer.stop().await;
        self.state_writer.stop().await;
        self.folder.lock().take();
    }

    async fn destroy(&self) -> Result<(), LogError> {
        self.change(Change::UnsubscribeAll).await?;
        self.acknowledge_losses().await?;
        self.close().await;
        let has_letters = self.dead_letters.segments.bytes() > 0;
        let doomed = if has_letters { self.path.join(EVENTS) } else { self.path.clone() };
        let events = self.events.clone();
        let delete = move || Inventory::remove(&events).and_then(|()| remove(&doomed));
        unblock(delete).await?.map_err(|cause| LogError::io("delete", &self.path, &cause))
    }
}

/// Renames first, so that a crash cannot leave half a folder under its old name.
fn remove(folder: &Path) -> std::io::Result<()> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let trash = folder.with_file_name(format!(".{name}"));
    if trash.exists() {
        std::fs::remove_dir_all(&trash)?;
    }
    std::fs::rename(folder, &trash)?;
    std::fs::remove_dir_all(trash)
}
