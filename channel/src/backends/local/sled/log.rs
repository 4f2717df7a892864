//! One channel's log in the [`Store`].

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use leat_event::Event;
use leat_platform::files::create_private_dir;
use leat_platform::{Database, Transaction, unblock};
use tokio::sync::{OnceCell, mpsc};

use super::event_writer::Append;
use super::layout::STATE;
use super::losses::Losses;
use super::shared::{ChannelFiles, Shared, Working};
use super::state_writer::Effect;
use super::store::Store;
use super::stored_states::StoredStates;
use super::thinner::Thinner;
use super::{eraser, folder, format_1, keys};
use crate::backends::local::limits::{Limits, QUOTA_REACHED, RetryRoom};
use crate::backends::local::retained::own;
use crate::record_cache::{RecordCache, weight};
use crate::{
    AppendError, Audience, ChannelName, Checkpoint, DeadLetter, DeadLetterStore, EventStore, Fate,
    FateLookup, Log, LogError, Loss, Offset, Origin, Ownership, Page, Parked, ParkedFrom,
    Partition, Position, Progress, Record, ResumeState, SubscriberId, SubscriberSpec,
    SubscriberStore, Usage,
};

/// Fates may take a tenth of a channel's quota, and at least this much.
const LEAST_FATE_BYTES: u64 = 256 * 1024;

#[derive(Debug)]
pub struct SledLog {
    store: Arc<Store>,
    shared: Arc<Shared>,
    /// A file that is made after the folder, and says that the folder should exist.
    marker: Option<PathBuf>,
    has_folder: Arc<OnceCell<()>>,
    thinner: Thinner,
}

impl SledLog {
    /// Opens the log whose folder is `path`, and recovers that if it exists.
    pub(crate) async fn open(
        store: Arc<Store>,
        name: ChannelName,
        path: PathBuf,
        marker: Option<PathBuf>,
    ) -> Result<Self, LogError> {
        let shared = Arc::new(Shared::new(name, path));
        store.register(&shared)?;
        let log =
            Self { store, shared, marker, has_folder: Arc::default(), thinner: Thinner::default() };
        let recovered = log.recover().await;
        recovered.inspect_err(|_| log.store.unregister(&log.shared))?;
        Ok(log)
    }

    /// The [losses](Log::losses) of a log that is not open. This blocks.
    pub fn losses_in(path: &Path) -> Vec<Loss> {
        Losses::load(path).all()
    }

    /// Whether the state database knows a channel, which need not be open.
    pub(crate) async fn has_state(store: &Store, name: &ChannelName) -> Result<bool, LogError> {
        let (stranger, prefix) =
            (Arc::new(Shared::new(name.clone(), PathBuf::new())), keys::of_channel(name));
        store
            .state
            .run(&stranger, Effect::Reads, move |txn, _| Ok(txn.bounds(&[&prefix])?.is_some()))
            .await
    }

    /// Removes a channel that is not open from the state database.
    pub(crate) async fn forget(store: &Store, name: &ChannelName) -> Result<(), LogError> {
        let (stranger, prefix) =
            (Arc::new(Shared::new(name.clone(), PathBuf::new())), keys::of_channel(name));
        let forget = move |txn: &mut Transaction<'_>, working: &mut Working| {
            working.states.clear(txn).and_then(|()| txn.remove_all(&[&prefix]))
        };
        store.state.run(&stranger, Effect::Closes, forget).await
    }

    async fn recover(&self) -> Result<(), LogError> {
        let (store, path, marker) =
            (self.store.clone(), self.shared.path.clone(), self.marker.clone());
        let look = move || {
            let failed = |cause| LogError::io("open", &path, &cause);
            if marker.is_some_and(|marker| marker.exists()) {
                folder::note_if_lost(&path)?;
            }
            if !path.try_exists().map_err(failed)? {
                return Ok(None);
            }
            folder::salt_of(&path)?;
            folder::empty_trash(&path.join(STATE)).map_err(failed)?;
            store.journal.check(&path).or_else(|_| store.journal.settle(&path)).map_err(failed)?;
            Ok(Some((
                folder::has_events(&*store.files, &path).map_err(failed)?,
                path.join(STATE).exists(),
            )))
        };
        let found = self.store.chore(look).await?;
        let (has_events, is_of_format_1) = found.unwrap_or_default();
        if is_of_format_1 {
            self.migrate().await?;
        }
        let prefix = keys::of_channel(&self.shared.name);
        let load = move |txn: &mut Transaction<'_>, working: &mut Working| {
            if has_events || is_of_format_1 {
                working.states = StoredStates::load(txn, &prefix, has_events)?;
            }
            Ok(working.states.are_lost())
        };
        if self.change(load).await? {
            tracing::error!(channel = %self.shared.name, "progress is missing or damaged, so every kept event is routed again");
        }
        if found.is_some() || self.shared.retained.lock().first_unseen > Offset::ZERO {
            self.ensure_folder().await?;
        }
        Ok(())
    }

    async fn migrate(&self) -> Result<(), LogError> {
        let (old, prefix) = (self.shared.path.join(STATE), keys::of_channel(&self.shared.name));
        let mut database = Database::on(self.store.files.clone(), old.clone());
        let path = old.clone();
        // The old database is opened here, so that an unreadable one changes nothing in the new.
        let open = move || match database.is_rolled_back() {
            Ok(_) => Ok(database),
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                Err(LogError::new(format!(
                    "cannot migrate {}: {cause}; delete that folder to have the channel's kept events routed again",
                    path.display()
                )))
            }
            Err(cause) => Err(LogError::io("migrate", &path, &cause)),
        };
        let mut database = self.store.chore(open).await?;
        self.change(move |txn, _| format_1::import(&mut database, txn, &prefix)).await?;
        self.store
            .chore(move || {
                folder::remove(&old).map_err(|cause| LogError::io("delete", &old, &cause))
            })
            .await
    }

    /// Makes or recovers the folder, unless that has been done. A task does it, so that a caller who
    /// is cancelled leaves nothing half done.
    async fn ensure_folder(&self) -> Result<(), LogError> {
        if self.has_folder.initialized() {
            return Ok(());
        }
        let (store, shared, marker) =
            (self.store.clone(), self.shared.clone(), self.marker.clone());
        let has_folder = self.has_folder.clone();
        let make = async move {
            has_folder.get_or_try_init(|| make_folder(store, shared, marker)).await.copied()
        };
        tokio::spawn(make).await.map_err(|_| leat_platform::Stopped)?
    }

    fn files(&self) -> Option<&ChannelFiles> {
        self.shared.files.get()
    }

    async fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Transaction<'_>, &StoredStates) -> io::Result<T> + Send + 'static,
    ) -> Result<T, LogError> {
        self.store
            .state
            .run(&self.shared, Effect::Reads, |txn, working| look(txn, &working.states))
            .await
    }

    async fn change<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Transaction<'_>, &mut Working) -> io::Result<T> + Send + 'static,
    ) -> Result<T, LogError> {
        self.store.state.run(&self.shared, Effect::Writes, work).await
    }

    /// Erases the bytes of letters that have left the queue. It takes one segment at a time, so
    /// that progress is saved in between.
    async fn erase_letters(&self) -> Result<(), LogError> {
        let mut next = Some(Offset::ZERO);
        while let Some(from) = next {
            let erase = move |txn: &mut Transaction<'_>, working: &mut Working| {
                working.letters.as_mut().map_or(Ok(None), |letters| letters.erase(from, txn))
            };
            next = self.change(erase).await?;
        }
        Ok(())
    }

    /// Ends all writing. The channel stays registered, so that no other log opens it yet.
    async fn shut(&self) {
        if self.shared.is_closed() {
            return;
        }
        if self.files().is_some_and(|files| files.dead_letters.has_leftovers())
            && let Err(error) = self.erase_letters().await
        {
            tracing::warn!(%error, "purged dead letters stay in their files until the next start");
        }
        // These wait for the writes that were queued before them.
        let _ = self.has_folder.get_or_try_init(async || Err(())).await;
        let _ = self.store.state.run(&self.shared, Effect::Closes, |_, _| Ok(())).await;
        self.shared.is_closed.store(true, Ordering::Release);
        let (shared, journal) = (self.shared.clone(), self.store.journal.clone());
        let release = move || {
            if let Some(files) = shared.files.get() {
                let mut segments = files.event_writer.lock();
                segments.update_inventory();
                segments.close_file();
                drop(segments);
                // What stays in the journal after a failure is written again at the next start.
                let _ = journal.retire(false);
            }
            Ok(())
        };
        let _ = self.store.chore(release).await;
    }
}

async fn make_folder(
    store: Arc<Store>,
    shared: Arc<Shared>,
    marker: Option<PathBuf>,
) -> Result<(), LogError> {
    // The head comes before any event, since events without one mean that the state is lost.
    store.state.run(&shared, Effect::Writes, |txn, working| working.states.save_head(txn)).await?;
    let (owner, channel) = (store.clone(), shared.clone());
    let recover = move || {
        let first_unused = channel.retained.lock().first_unseen;
        // The quota sets the size of the segments, which is how finely room can be made.
        let quota = owner.limits.quota.min(owner.total_quota.unwrap_or(u64::MAX));
        let recovered = folder::recover(
            &channel,
            &owner.files,
            Limits { quota, ..owner.limits },
            first_unused,
        )?;
        let mark = |marker: PathBuf| {
            marker.parent().map_or(Ok(()), create_private_dir)?;
            owner.files.open(&marker).map(drop)
        };
        // The marker is written after the folder, so that a crash in between is not reported as a
        // loss. Events still flow if it cannot be written.
        if let Some(Err(error)) = marker.filter(|marker| !marker.exists()).map(mark) {
            tracing::warn!(channel = %channel.name, %error, "cannot note that it has a folder; check the disk");
        }
        Ok(recovered)
    };
    let (files, letters) = store.chore(recover).await?;
    let install = move |txn: &mut Transaction<'_>, working: &mut Working| {
        working.letters.insert(letters).load(txn)
    };
    store.state.run(&shared, Effect::Writes, install).await?;
    let end = files.event_writer.lock().end();
    *shared.recent.lock() = RecordCache::starting_at(end);
    let _ = shared.files.set(files);
    shared.end.send_replace(end);
    Ok(())
}

#[async_trait]
impl EventStore for SledLog {
    async fn append(&self, events: Vec<Event>, origin: Origin) -> Result<(), AppendError> {
        if !self.has_folder.initialized() {
            Box::pin(self.ensure_folder()).await?;
        }
        self.store.appends.append(Append { channel: self.shared.clone(), events, origin }).await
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
        let Some(events) = self.files().map(|files| files.events.clone()) else {
            return Ok(Page { records: Vec::new(), next: from.offset });
        };
        let read = move || {
            events.read(from.offset, max_records, |frame| {
                let event = Event::from_stored(frame.payload)?;
                Some(Record { offset: frame.offset, stored_at: frame.time, event, defect: None })
            })
        };
        let (records, next) = Box::pin(self.store.read(read)).await?;
        Ok(Page { records, next })
    }

    fn extend_retention(&self, time: Weak<Duration>) {
        *self.shared.least_retention.lock() = time;
    }

    async fn trim(&self) -> Result<(), LogError> {
        if self.files().is_none() {
            return Ok(());
        }
        self.shared.recent.lock().shrink_to(0);
        let (shared, limits) = (self.shared.clone(), self.store.limits);
        let trim = move || {
            folder::trim(&shared, limits)
                .map_err(|cause| LogError::io("make room in", &shared.path, &cause))
        };
        let trimmed = self.store.chore(trim).await;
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
        let (SubscriberSpec { id, filter_history, .. }, shared) =
            (subscriber.clone(), self.shared.clone());
        let subscribe = move |txn: &mut Transaction<'_>, Working { states, .. }: &mut Working| {
            let end = *shared.end.borrow();
            // The subscriber may have existed before the state was lost, so it then starts from the
            // beginning.
            let (next, filter_history) = match states.are_lost() {
                true => (Offset::ZERO, None),
                false => (start.map_or(end, |start| start.min(end)), filter_history),
            };
            states.subscribe(txn, &id, Progress { next, in_flight: Vec::new() }, filter_history)
        };
        Ok(own(self.change(subscribe).await?))
    }

    async fn subscriber_states(
        &self,
        id: &SubscriberId,
    ) -> Result<Vec<(Partition, ResumeState)>, LogError> {
        Ok(Vec::from_iter(
            self.shared.states.lock().get(id).map(|state| (Partition::FIRST, state.clone())),
        ))
    }

    async fn unsubscribe(&self, id: &SubscriberId) -> Result<(), LogError> {
        let id = id.clone();
        self.change(move |txn, working| working.states.unsubscribe(txn, &id)).await
    }

    async fn checkpoint(&self, _: Partition, all: Vec<Checkpoint>) -> Result<(), LogError> {
        self.change(|txn, working| working.states.checkpoint(txn, all)).await
    }

    async fn save_filter_history(
        &self,
        id: &SubscriberId,
        _: Partition,
        filter_history: String,
    ) -> Result<(), LogError> {
        let id = id.clone();
        self.change(move |txn, working| working.states.set_filter_history(txn, &id, filter_history))
            .await
    }

    async fn park(&self, id: &SubscriberId, at: Position, parked: Parked) -> Result<(), LogError> {
        let (id, limits, event_bytes) = (id.clone(), self.store.limits, self.shared.event_bytes());
        let is_full = self.store.pressure.is_full();
        let park = move |txn: &mut Transaction<'_>, Working { states, .. }: &mut Working| {
            let room = if is_full {
                RetryRoom::Short
            } else {
                RetryRoom::of(limits, event_bytes + states.retry_bytes)
            };
            let is_update = room == RetryRoom::Enough || states.is_parked(txn, &id, at.offset)?;
            room.fit(parked, is_update)
                .map(|parked| states.park(txn, &id, at.offset, &parked))
                .transpose()
        };
        self.change(park).await?.ok_or_else(|| LogError::new(QUOTA_REACHED))
    }

    async fn parked(
        &self,
        id: &SubscriberId,
        _: Partition,
        from: ParkedFrom,
        max: usize,
    ) -> Result<Vec<(Offset, Parked)>, LogError> {
        let id = id.clone();
        self.inspect(move |txn, states| states.parked(txn, &id, from, max)).await
    }
}

#[async_trait]
impl DeadLetterStore for SledLog {
    async fn dead_letter(&self, letter: DeadLetter) -> Result<(), AppendError> {
        self.ensure_folder().await?;
        if self.store.total_quota.is_some() {
            let (space, path, size) =
                (self.store.space.clone(), self.shared.path.clone(), weight(&letter.event));
            let relieve = move || {
                space
                    .lock()
                    .relieve(size)
                    .map_err(|cause| LogError::io("make room for", &path, &cause))
            };
            if !self.store.chore(relieve).await? {
                return Err(LogError::new("the data folder's quota is used up; purge dead letters, or raise --total-disk-quota").into());
            }
        }
        let stage = move |txn: &mut Transaction<'_>, working: &mut Working| {
            working
                .letters
                .as_mut()
                .map_or(Ok(Err(AppendError::Closed)), |letters| letters.stage(&letter, txn))
        };
        self.change(stage).await?
    }

    async fn dead_letters(
        &self,
        after: Option<u64>,
        max: usize,
    ) -> Result<Vec<(u64, DeadLetter)>, LogError> {
        let Some(queue) = self.files().map(|files| files.dead_letters.clone()) else {
            return Ok(Vec::new());
        };
        let letters = unblock(move || queue.list(after.map(Offset::new), max)).await??;
        Ok(letters.into_iter().map(|(number, letter)| (number.get(), letter)).collect())
    }

    async fn dead_letter_counts(&self) -> Result<HashMap<SubscriberId, u64>, LogError> {
        Ok(self.files().map(|files| files.dead_letters.counts.lock().clone()).unwrap_or_default())
    }

    async fn record_fates(&self, fates: Vec<(Option<u64>, Fate)>) -> Result<(), LogError> {
        let room = (self.store.limits.quota / 10).max(LEAST_FATE_BYTES);
        let record = move |txn: &mut Transaction<'_>,
                           Working { states, letters, .. }: &mut Working| {
            for (number, fate) in fates {
                if let Some((number, letters)) = number.zip(letters.as_mut()) {
                    letters.remove(Offset::new(number), &fate.failed_delivery, txn)?;
                }
                states.record_fate(txn, &fate, room)?;
            }
            Ok(())
        };
        self.change(record).await
    }

    async fn fate(
        &self,
        id: &SubscriberId,
        at: Position,
        stored_at: Timestamp,
    ) -> Result<FateLookup, LogError> {
        let id = id.clone();
        self.inspect(move |txn, states| states.fate(txn, &id, at.offset, stored_at)).await
    }
}

#[async_trait]
impl Log for SledLog {
    async fn metadata(&self, key: &str) -> Result<Option<String>, LogError> {
        let key = key.to_owned();
        self.inspect(move |txn, states| states.metadata(txn, &key)).await
    }

    async fn save_metadata(&self, key: &str, text: Option<String>) -> Result<(), LogError> {
        let key = key.to_owned();
        self.change(move |txn, working| working.states.set_metadata(txn, &key, text.as_deref()))
            .await
    }

    fn wants_thinning(&self) -> bool {
        Thinner::is_wanted(&self.shared, &self.store)
    }

    async fn thin(&self, audience: &dyn Audience) -> Result<bool, LogError> {
        self.thinner.thin(self, &self.store, &self.shared, audience).await
    }

    /// A fate has the start of a sink's response, which may quote the event. So the fates of all the events that are
    /// gone are removed, since nothing else tells which of them were meant.
    async fn erase(&self, offsets: Arc<BTreeSet<Offset>>) -> Result<(), LogError> {
        let _no_thinning = self.thinner.pause().await;
        let (shared, journal) = (self.shared.clone(), self.store.journal.clone());
        let erase = move || {
            eraser::erase(&shared, &journal, &offsets)
                .map_err(|cause| LogError::io("erase events from", &shared.path, &cause))
        };
        self.store.chore(erase).await?;
        let (shared, fated) =
            (self.shared.clone(), self.inspect(|txn, states| states.fated(txn)).await?);
        let vacant = self.store.chore(move || eraser::vacant(&shared, fated)).await?;
        self.change(move |txn, working| working.states.remove_fates(txn, &vacant)).await?;
        self.erase_letters().await
    }

    fn usage(&self) -> Option<Usage> {
        let (shared, state) = (&self.shared, self.shared.state_bytes());
        let held = shared.held_bytes() + state;
        let own =
            self.store.limits.usage(shared.event_bytes() + state, held, shared.dead_letter_bytes());
        Some(Usage { folder: self.store.pressure.usage_if_largest(&shared.name), ..own })
    }

    async fn losses(&self) -> Vec<Loss> {
        self.files().map(|files| files.losses.all()).unwrap_or_default()
    }

    async fn acknowledge_losses(&self) -> Result<Vec<Loss>, LogError> {
        let Some(losses) = self.files().map(|files| files.losses.clone()) else {
            return Ok(Vec::new());
        };
        unblock(move || losses.acknowledge()).await?
    }

    async fn close(&self) {
        self.shut().await;
        self.store.unregister(&self.shared);
    }

    async fn destroy(&self) -> Result<(), LogError> {
        self.change(|txn, working| working.states.clear(txn)).await?;
        self.acknowledge_losses().await?;
        self.shut().await;
        let (shared, journal) = (self.shared.clone(), self.store.journal.clone());
        let delete = move || {
            let settled = shared.files.get().map_or(Ok(()), |_| journal.settle(&shared.path));
            settled
                .and_then(|()| folder::delete(&shared))
                .map_err(|cause| LogError::io("delete", &shared.path, &cause))
        };
        let mut deleted = self.store.chore(delete).await;
        if deleted.is_ok() && self.shared.dead_letter_bytes() == 0 {
            deleted = Self::forget(&self.store, &self.shared.name).await;
        }
        self.store.unregister(&self.shared);
        deleted
    }
}
