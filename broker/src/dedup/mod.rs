//! Drops an event whose `source` and `id` were stored a short while ago. At a start, the ids are
//! read back from the log, as far as they were not saved.

mod saved_ids;

use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use leat_channel::{AppendError, Log, LogError, Origin, Record};
use leat_event::Event;
use leat_platform::Backoff;
use leat_platform::vital;
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell, Semaphore};
use tokio_util::task::AbortOnDropHandle;

use self::saved_ids::{CHUNK_IDS, Digest, Entry, Head};
use crate::inspect::{Scan, follow};

/// Beyond this many ids, the oldest are forgotten early. The number is chosen to just fill a hash
/// table.
const MAX_IDS: usize = 900_000;
const MAX_APPENDS: usize = 1024;
/// The ids are saved after this many bytes of events, which is the most that a start reads again.
const SAVE_INTERVAL_BYTES: usize = 8 * 1024 * 1024;
/// After a failure, this much of the log is read again, since one partition may have lagged behind
/// the others.
const LEARNING_SLACK: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct Dedup {
    pub window: Duration,
    log: Arc<dyn Log>,
    /// While this is alive, the log retains the whole window, from which the ids are read at a
    /// start.
    _retention: Arc<Duration>,
    /// What the log has of the ids. It is `None` for a log that does not outlive the process, or that
    /// other replicas write too.
    saved: Option<Arc<tokio::sync::Mutex<Head>>>,
    /// This is set once the ids have been read from the log. On a shared log, it holds the task
    /// that reads the ids that other replicas store.
    loaded: OnceCell<Option<AbortOnDropHandle<()>>>,
    state: Mutex<State>,
    /// A measure of the log's losses when they were last looked at.
    known_losses: AtomicU64,
    appended: Notify,
    append_permits: Arc<Semaphore>,
}

#[derive(Debug, Default)]
struct State {
    /// The ids that are stored, each with the number of its duplicates that were dropped.
    stored: HashMap<Digest, u32>,
    /// The stored ids, each with its time in milliseconds.
    oldest_first: VecDeque<Entry>,
    /// The number of the first of those.
    first_number: u64,
    unsaved_bytes: usize,
    /// The ids that are being appended. A duplicate of one of them waits, since the append may
    /// still fail. Each comes with the time at which its append began.
    pending: HashMap<Digest, i64>,
}

impl Dedup {
    /// Starts to load the ids at once, so that the first event seldom waits for that.
    pub fn start(window: Duration, log: Arc<dyn Log>, is_volatile: bool) -> Arc<Self> {
        let (loaded, state, known_losses, appended) = Default::default();
        let _retention = Arc::new(window);
        log.extend_retention(Arc::downgrade(&_retention));
        let dedup = Arc::new(Self {
            window,
            _retention,
            saved: (!is_volatile && !log.is_shared()).then(|| Arc::new(Head::empty().into())),
            log,
            loaded,
            state,
            known_losses,
            appended,
            append_permits: Semaphore::new(MAX_APPENDS).into(),
        });
        // A failure is left for the first append to meet again.
        let loader = dedup.clone();
        vital::spawn(async move { loader.loaded.get_or_try_init(|| loader.load()).await.is_ok() });
        dedup
    }

    /// Whether the log has lost events since the ids were loaded. Those ids must be forgotten, or the
    /// events would be dropped when they are sent again.
    pub async fn is_outdated(&self) -> bool {
        self.saved.is_some() && self.loaded.initialized() && self.has_new_loss().await
    }

    async fn has_new_loss(&self) -> bool {
        let losses = self.log.losses().await;
        let measure = losses
            .iter()
            .fold(0, |sum: u64, loss| sum.saturating_add(loss.records).saturating_add(1));
        self.known_losses.swap(measure, Ordering::Relaxed) < measure
    }

    /// Removes the saved ids.
    pub async fn discard(&self) {
        if let Some(saved) = &self.saved {
            let _saving = saved.lock().await;
            if let Err(error) = saved_ids::clear(&*self.log).await {
                tracing::warn!(%error, "cannot remove the ids of a dedup window");
            }
        }
    }

    /// Appends the events, and returns how many were dropped as duplicates. The work runs in its
    /// own task, because the append would go on if the caller were cancelled, and its ids must
    /// still be recorded.
    pub async fn append(
        self: Arc<Self>,
        events: Vec<Event>,
        origin: Origin,
        may_drop: bool,
    ) -> Result<usize, AppendError> {
        let permit = self.append_permits.clone().acquire_owned().await;
        let append = async move { (self.append_new(events, origin, may_drop).await, permit).0 };
        vital::spawn(append).await.unwrap_or(Err(AppendError::Closed))
    }

    async fn append_new(
        self: &Arc<Self>,
        mut events: Vec<Event>,
        origin: Origin,
        may_drop: bool,
    ) -> Result<usize, AppendError> {
        self.loaded.get_or_try_init(|| self.load()).await?;
        let digests: Vec<_> = events.iter().map(digest).collect();
        let (count, mut is_new) = (events.len(), self.claim(&digests).await.into_iter());
        let claimed: Vec<_> = digests
            .into_iter()
            .zip(is_new.clone())
            .filter_map(|(digest, is_new)| is_new.then_some(digest))
            .collect();
        events.retain(|_| is_new.next() == Some(true) || !may_drop);
        let dropped = count - events.len();
        let bytes: usize = events.iter().map(Event::memory_len).sum();
        let stored = match (events.is_empty(), may_drop) {
            (true, _) => Ok(0),
            (false, true) => self.log.append_new(events, origin).await,
            (false, false) => self.log.append(events, origin).await.map(|()| 0),
        };
        let (mut state, now) = (self.state.lock(), Timestamp::now().as_millisecond());
        for digest in claimed {
            state.pending.remove(&digest);
            if stored.is_ok() {
                state.remember(digest, now);
            }
        }
        self.appended.notify_waiters();
        state.unsaved_bytes += bytes;
        self.save_if_due(&mut state);
        stored.map(|by_server| dropped + by_server)
    }

    fn save_if_due(&self, state: &mut State) {
        let saved = self.saved.as_ref().filter(|_| state.unsaved_bytes >= SAVE_INTERVAL_BYTES);
        let Some(mut saved) = saved.and_then(|saved| saved.clone().try_lock_owned().ok()) else {
            return;
        };
        let State { oldest_first, first_number, pending, unsaved_bytes, .. } = state;
        let until = pending.values().copied().fold(Timestamp::now().as_millisecond(), i64::min);
        let head = Head {
            lineage: saved.lineage,
            numbers: *first_number..*first_number + oldest_first.len() as u64,
            covers: self.window_start().as_millisecond()..until,
        };
        let unchanged = (saved.numbers.end / CHUNK_IDS * CHUNK_IDS).saturating_sub(*first_number);
        let newest = Vec::from_iter(oldest_first.iter().skip(unchanged as usize).copied());
        let log = self.log.clone();
        *unsaved_bytes = 0;
        vital::spawn(async move {
            match saved_ids::save(&*log, &saved, &head, &newest).await {
                Ok(()) => *saved = head,
                Err(error) => tracing::debug!(%error, "the next start will read more of the log"),
            }
        });
    }

    /// How many duplicates of the event this process has seen within the window.
    pub fn repeats(&self, event: &Event) -> u32 {
        self.state.lock().stored.get(&digest(event)).copied().unwrap_or(0)
    }

    /// Returns whether each digest is new, and marks the new ones as pending. All are claimed at
    /// once, so two batches cannot wait for each other.
    async fn claim(&self, digests: &[Digest]) -> Vec<bool> {
        loop {
            let mut appended = pin!(self.appended.notified());
            appended.as_mut().enable();
            if let state = &mut *self.state.lock()
                && !digests.iter().any(|digest| state.pending.contains_key(digest))
            {
                let (start, now) =
                    (self.window_start().as_millisecond(), Timestamp::now().as_millisecond());
                while state.oldest_first.front().is_some_and(|(at, _)| *at < start) {
                    state.forget_oldest();
                }
                let is_new = |digest: &Digest| match state.stored.get_mut(digest) {
                    Some(repeats) => {
                        *repeats = repeats.saturating_add(1);
                        false
                    }
                    None => state.pending.insert(*digest, now).is_none(),
                };
                return digests.iter().map(is_new).collect();
            }
            appended.await;
        }
    }

    async fn load(self: &Arc<Self>) -> Result<Option<AbortOnDropHandle<()>>, LogError> {
        let (began, start) = (Timestamp::now(), self.window_start());
        let loaded = match &self.saved {
            Some(_)
                if self.has_new_loss().await || self.known_losses.load(Ordering::Relaxed) > 0 =>
            {
                saved_ids::clear(&*self.log).await.map(|()| None)?
            }
            Some(_) => saved_ids::load(&*self.log, start.as_millisecond()).await?,
            None => None,
        };
        let (head, entries) = loaded.unwrap_or((Head::empty(), Vec::new()));
        let since = Timestamp::from_millisecond(head.covers.end).unwrap_or_default().max(start);
        let mut scan = Scan::new(self.log.clone(), Some(since), None).await?.newest(MAX_IDS as u64);
        let (mut found, mut unsaved_bytes) = (Vec::new(), 0);
        while let Some((_, records)) = scan.next().await? {
            unsaved_bytes += records.iter().map(|record| record.event.memory_len()).sum::<usize>();
            found.extend(
                records
                    .iter()
                    .map(|record| (record.stored_at.as_millisecond(), digest(&record.event))),
            );
        }
        let first_number = head.numbers.start;
        let sorted = move || {
            let mut state = State { first_number, unsaved_bytes, ..State::default() };
            found.sort_unstable();
            entries.into_iter().chain(found).for_each(|(at, digest)| state.remember(digest, at));
            state
        };
        let mut state = leat_platform::unblock(sorted).await?;
        if let Some(saved) = &self.saved {
            *saved.lock().await = head;
        }
        self.save_if_due(&mut state);
        *self.state.lock() = state;
        let (weak, log) = (Arc::downgrade(self), self.log.clone());
        let learn = || AbortOnDropHandle::new(vital::spawn(keep_learning(weak, log, began)));
        Ok(self.log.is_shared().then(learn))
    }

    fn learn(&self, records: &[Record]) {
        let mut state = self.state.lock();
        for record in records {
            let digest = digest(&record.event);
            if !state.stored.contains_key(&digest) && !state.pending.contains_key(&digest) {
                state.remember(digest, record.stored_at.as_millisecond());
            }
        }
    }

    fn window_start(&self) -> Timestamp {
        Timestamp::now().checked_sub(self.window).unwrap_or_default()
    }
}

/// The hash is a cryptographic one, so that nobody can craft a collision.
fn digest(event: &Event) -> Digest {
    let (source, mut hash) = (event.text("source").unwrap_or_default(), Context::new(&SHA256));
    hash.update(&(source.len() as u64).to_le_bytes());
    hash.update(source.as_bytes());
    hash.update(event.id().as_bytes());
    let hash = hash.finish();
    let words = hash.as_ref().as_chunks().0;
    [words[0], words[1]].map(u64::from_le_bytes)
}

/// Remembers the ids that are stored from `since` on, whoever stores them.
async fn keep_learning(dedup: Weak<Dedup>, log: Arc<dyn Log>, mut since: Timestamp) {
    let learn = |records: &[Record]| dedup.upgrade().inspect(|dedup| dedup.learn(records));
    let mut backoff = Backoff::default();
    loop {
        let read = async {
            // The log is followed before it is scanned, so that no record falls between the two.
            let mut later = pin!(follow(log.clone()).await?);
            let mut scan = Scan::new(log.clone(), Some(since), None).await?.newest(MAX_IDS as u64);
            while let Some((_, records)) = scan.next().await? {
                learn(&records);
            }
            while let Some(records) = later.try_next().await? {
                learn(&records);
                since = Timestamp::now().checked_sub(LEARNING_SLACK).unwrap_or(since);
            }
            Ok::<_, LogError>(())
        };
        if let Err(error) = read.await {
            tracing::debug!(%error, "will read the ids of other replicas again");
        }
        backoff.wait().await;
    }
}

impl State {
    fn remember(&mut self, digest: Digest, at: i64) {
        if self.oldest_first.len() >= MAX_IDS {
            self.forget_oldest();
        }
        if self.stored.insert(digest, 0).is_none() {
            self.oldest_first.push_back((at, digest));
        }
    }

    fn forget_oldest(&mut self) {
        if let Some((_, oldest)) = self.oldest_first.pop_front() {
            self.stored.remove(&oldest);
            self.first_number += 1;
        }
    }
}
