//! Drops an event whose `source` and `id` were stored a short while ago. The ids are not stored
//! separately: they are read back from the log.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::TryStreamExt;
use jiff::Timestamp;
use leat_channel::{AppendError, Log, LogError, Origin, Record};
use leat_event::Event;
use leat_platform::Backoff;
use leat_platform::vital;
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell, Semaphore};
use tokio_util::task::AbortOnDropHandle;

use crate::inspect::{Scan, follow};

/// Beyond this many ids, the oldest are forgotten early. The number is chosen to just fill a hash
/// table.
const MAX_IDS: usize = 900_000;
const MAX_APPENDS: usize = 1024;
/// After a failure, this much of the log is read again, since one partition may have lagged behind
/// the others.
const LEARNING_SLACK: Duration = Duration::from_secs(60);

/// A hash of an event's `source` and `id`. It is wide enough that two never collide, and keyed so
/// that nobody can craft a collision.
type Digest = [u64; 2];

#[derive(Debug)]
pub(crate) struct Dedup {
    pub window: Duration,
    log: Arc<dyn Log>,
    /// While this is alive, the log retains the whole window, from which the ids are read at a
    /// start.
    _retention: Arc<Duration>,
    hashers: [RandomState; 2],
    /// This is set once the ids have been read from the log. On a shared log, it holds the task
    /// that reads the ids that other replicas store.
    loaded: OnceCell<Option<AbortOnDropHandle<()>>>,
    state: Mutex<State>,
    appended: Notify,
    append_permits: Arc<Semaphore>,
}

#[derive(Debug, Default)]
struct State {
    /// The ids that are stored, each with the number of its duplicates that were dropped.
    stored: HashMap<Digest, u32>,
    /// The stored ids, each with its time in milliseconds.
    oldest_first: VecDeque<(i64, Digest)>,
    /// The ids that are being appended. A duplicate of one of them waits, since the append may
    /// still fail.
    pending: HashSet<Digest>,
}

impl Dedup {
    pub fn new(window: Duration, log: Arc<dyn Log>) -> Arc<Self> {
        let (hashers, loaded, state, appended) = Default::default();
        let _retention = Arc::new(window);
        log.extend_retention(Arc::downgrade(&_retention));
        Arc::new(Self {
            window,
            _retention,
            log,
            hashers,
            loaded,
            state,
            appended,
            append_permits: Semaphore::new(MAX_APPENDS).into(),
        })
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
        let digests: Vec<_> = events.iter().map(|event| self.digest(event)).collect();
        let (count, mut is_new) = (events.len(), self.claim(&digests).await.into_iter());
        let claimed: Vec<_> = digests
            .into_iter()
            .zip(is_new.clone())
            .filter_map(|(digest, is_new)| is_new.then_some(digest))
            .collect();
        events.retain(|_| is_new.next() == Some(true) || !may_drop);
        let dropped = count - events.len();
        let stored = if events.is_empty() { Ok(()) } else { self.log.append(events, origin).await };
        let (mut state, now) = (self.state.lock(), Timestamp::now().as_millisecond());
        for digest in claimed {
            state.pending.remove(&digest);
            if stored.is_ok() {
                state.remember(digest, now);
            }
        }
        self.appended.notify_waiters();
        stored.map(|()| dropped)
    }

    /// How many duplicates of the event this process has seen within the window.
    pub fn repeats(&self, event: &Event) -> u32 {
        self.state.lock().stored.get(&self.digest(event)).copied().unwrap_or(0)
    }

    /// Returns whether each digest is new, and marks the new ones as pending. All are claimed at
    /// once, so two batches cannot wait for each other.
    async fn claim(&self, digests: &[Digest]) -> Vec<bool> {
        loop {
            let mut appended = pin!(self.appended.notified());
            appended.as_mut().enable();
            if let state = &mut *self.state.lock()
                && !digests.iter().any(|digest| state.pending.contains(digest))
            {
                let start = self.start().as_millisecond();
                while let Some((_, expired)) =
                    state.oldest_first.pop_front_if(|(at, _)| *at < start)
                {
                    state.stored.remove(&expired);
                }
                let is_new = |digest: &Digest| match state.stored.get_mut(digest) {
                    Some(repeats) => {
                        *repeats = repeats.saturating_add(1);
                        false
                    }
                    None => state.pending.insert(*digest),
                };
                return digests.iter().map(is_new).collect();
            }
            appended.await;
        }
    }

    async fn load(self: &Arc<Self>) -> Result<Option<AbortOnDropHandle<()>>, LogError> {
        let began = Timestamp::now();
        let mut scan =
            Scan::new(self.log.clone(), Some(self.start()), None).await?.newest(MAX_IDS as u64);
        let mut found = Vec::new();
        while let Some((_, records)) = scan.next().await? {
            found.extend(
                records
                    .iter()
                    .map(|record| (record.stored_at.as_millisecond(), self.digest(&record.event))),
            );
        }
        let sorted = move || {
            let mut state = State::default();
            found.sort_unstable();
            found.into_iter().for_each(|(at, digest)| state.remember(digest, at));
            state
        };
        let state = leat_platform::unblock(sorted).await?;
        *self.state.lock() = state;
        let (weak, log) = (Arc::downgrade(self), self.log.clone());
        let learn = || AbortOnDropHandle::new(vital::spawn(keep_learning(weak, log, began)));
        Ok(self.log.is_shared().then(learn))
    }

    fn learn(&self, records: &[Record]) {
        let mut state = self.state.lock();
        for record in records {
            let digest = self.digest(&record.event);
            if !state.stored.contains_key(&digest) && !state.pending.contains(&digest) {
                state.remember(digest, record.stored_at.as_millisecond());
            }
        }
    }

    fn start(&self) -> Timestamp {
        Timestamp::now().checked_sub(self.window).unwrap_or_default()
    }

    fn digest(&self, event: &Event) -> Digest {
        let identity = (event.text("source"), event.id());
        self.hashers.each_ref().map(|hasher| hasher.hash_one(&identity))
    }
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
        if self.oldest_first.len() >= MAX_IDS
            && let Some((_, oldest)) = self.oldest_first.pop_front()
        {
            self.stored.remove(&oldest);
        }
        if self.stored.insert(digest, 0).is_none() {
            self.oldest_first.push_back((at, digest));
        }
    }
}
