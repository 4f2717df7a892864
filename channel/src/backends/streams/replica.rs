//! This process's copy of a channel's state. One task follows the state stream, and another writes
//! to it. An operation is done once it has been read back, since only then is it known to count.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use jiff::Timestamp;
use leat_platform::Backoff;
use parking_lot::{Mutex, MutexGuard};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use super::monitor::Monitor;
use super::operation::{Batch, Member, Operation, VERSION};
use super::rotation::Rotation;
use super::snapshot::{self, View};
use super::{Refusal, Stream};
use crate::{Health, LogError, Offset, Partition};

/// A batch takes no more requests once it has this size.
const BATCH_BYTES: usize = 128 * 1024;
const READ_BACK_TIMEOUT: Duration = Duration::from_secs(8);
/// While a snapshot is larger than this, no more retries or dead letters are taken. The retention of
/// a state stream on RabbitMQ relies on it.
const MOST_STATE_BYTES: u64 = 16 * 1024 * 1024;

#[derive(Debug)]
pub(super) struct Replica {
    pub stream: Arc<dyn Stream>,
    pub member: Member,
    pub monitor: Arc<Monitor>,
    id: Uuid,
    view: Mutex<View>,
    /// It has the state's epoch, which changes with who serves or owns something, and with rotations.
    pub epoch: watch::Sender<u64>,
    /// It has the number of this member's last batch that was read back.
    read_back: watch::Sender<u64>,
    /// Each request has a caller that waits for it, which bounds the queue.
    requests: mpsc::UnboundedSender<Request>,
    /// When the last batch that was read back was begun.
    pub last_write: Mutex<Instant>,
    /// The view has all that was written before this time. It is kept by two clocks, since the
    /// monotonic one stands still while the machine sleeps.
    complete_until: Mutex<Option<(Instant, SystemTime)>>,
    /// Its holder refreshes the view on behalf of all who wait for that.
    refreshing: tokio::sync::Mutex<()>,
    read_error: Mutex<Option<LogError>>,
    /// It is notified when a write does not come back, since the cursor may be on a server that lags.
    stuck: Notify,
    /// Where this member's last snapshot goes on from.
    last_snapshot: Mutex<Offset>,
}

#[derive(Debug)]
pub(super) struct Request {
    operations: Vec<Box<RawValue>>,
    reply: oneshot::Sender<Result<bool, LogError>>,
}

impl Replica {
    /// Reads the state, and begins it if it is new. Nothing is written until [`run`](Self::run) has
    /// the queue that this returns.
    pub async fn load(
        stream: Arc<dyn Stream>,
        replica: Uuid,
        partitions: u32,
        rotations: BTreeMap<Partition, Rotation>,
        monitor: Arc<Monitor>,
    ) -> Result<(Arc<Self>, mpsc::UnboundedReceiver<Request>), LogError> {
        let member = format!("{}/{:08x}", replica.simple(), fastrand::u32(..));
        stream.ensure().await?;
        let mut view = View::load(&*stream, &member).await?;
        if view.state.id.is_none() {
            let begin = encode(
                Uuid::new_v4(),
                &member,
                0,
                vec![Operation::Begin { partitions, rotations }],
            )?;
            stream.append(vec![begin.into()]).await?;
            view = View::load(&*stream, &member).await?;
        }
        let id = view.state.id.ok_or_else(|| LogError::new("its state was not stored"))?;
        let (requests, queue) = mpsc::unbounded_channel();
        let (epoch, read_back, read_error, stuck, last_snapshot) = Default::default();
        let (complete_until, refreshing) = Default::default();
        let (view, last_write) = (Mutex::new(view), Mutex::new(Instant::now()));
        let replica = Self {
            stream,
            member,
            monitor,
            id,
            view,
            epoch,
            read_back,
            requests,
            last_write,
            complete_until,
            refreshing,
            read_error,
            stuck,
            last_snapshot,
        };
        Ok((Arc::new(replica), queue))
    }

    pub async fn run(self: Arc<Self>, queue: mpsc::UnboundedReceiver<Request>) {
        tokio::join!(self.keep_following(), self.keep_writing(queue));
    }

    pub fn view(&self) -> MutexGuard<'_, View> {
        self.view.lock()
    }

    /// Queues the operations at once, to be applied together and after all that were queued before.
    /// The result says whether the last of them has counted.
    pub fn submit(
        &self,
        operations: &[Operation],
    ) -> impl Future<Output = Result<bool, LogError>> + use<> {
        let (reply, answer) = oneshot::channel();
        if let Ok(operations) = operations.iter().map(to_raw_value).collect() {
            let _ = self.requests.send(Request { operations, reply });
        }
        async { answer.await.map_err(|_| leat_platform::Stopped)? }
    }

    /// Returns once this copy has everything that any replica had written before the call.
    pub async fn catch_up(&self) -> Result<(), LogError> {
        self.submit(&[]).await.map(drop)
    }

    /// Works like [`catch_up`](Self::catch_up), but a member that is alone and up to date writes nothing. Among
    /// others only a write will do, since a node that is cut off from its cluster still answers with its old end.
    pub async fn refresh(&self) -> Result<(), LogError> {
        let called = Instant::now();
        let _for_all = in_turn(&self.refreshing).await?;
        if self.complete_until.lock().is_some_and(|(time, _)| time > called) {
            return Ok(());
        }
        let began = (Instant::now(), SystemTime::now());
        let is_alone = self.view().state.members.keys().eq([&self.member]);
        if !is_alone || self.stream.offsets().await?.end > self.view().next {
            return self.catch_up().await;
        }
        self.note_complete(began);
        Ok(())
    }

    /// How far the view may be behind.
    pub fn age(&self) -> Duration {
        self.complete_until.lock().map_or(Duration::MAX, |(monotonic, wall)| {
            monotonic.elapsed().max(wall.elapsed().unwrap_or_default())
        })
    }

    fn note_complete(&self, time: (Instant, SystemTime)) {
        let mut until = self.complete_until.lock();
        *until = until.max(Some(time));
    }

    pub fn is_full(&self) -> bool {
        self.view().snapshot_bytes > MOST_STATE_BYTES
    }

    /// With `is_urgent`, a state that is full is measured again, so that it takes more once it has shrunk.
    pub async fn write_snapshot_if_due(&self, is_urgent: bool) -> Result<(), LogError> {
        let is_full = self.is_full();
        let (state, next) = match &*self.view() {
            view if view.is_snapshot_due(&self.member)
                || (is_urgent && is_full && view.has_changed()) =>
            {
                (view.state.clone(), view.next)
            }
            _ => return Ok(()),
        };
        snapshot::write(&*self.stream, state, next).await?;
        self.catch_up().await?;
        // The snapshot before this one stays, for the replicas that lag behind or are just loading.
        let earlier = std::mem::replace(&mut *self.last_snapshot.lock(), next);
        self.stream.drop_below(earlier).await
    }

    async fn keep_following(&self) {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        loop {
            let ended = tokio::select! {
                ended = self.follow(&mut backoff) => ended,
                () = self.stuck.notified() => Err(self.stream.withholding()),
            };
            let Err(error) = self.monitor.observe(ended);
            *self.read_error.lock() = Some(error);
            // The stream may have been replaced or trimmed meanwhile, so the state is read anew.
            loop {
                backoff.wait().await;
                match View::load(&*self.stream, &self.member).await {
                    Ok(view) => break *self.view() = view,
                    Err(error) => *self.read_error.lock() = Some(error),
                }
            }
        }
    }

    async fn follow(&self, backoff: &mut Backoff) -> Result<Infallible, LogError> {
        self.announce();
        let next = self.view().next;
        let mut cursor = self.stream.open(next).await?;
        loop {
            for message in cursor.next().await? {
                self.view().apply(&message, &self.member)?;
            }
            self.read_error.lock().take();
            backoff.reset();
            self.announce();
        }
    }

    fn announce(&self) {
        let view = self.view();
        if view.state.id != Some(self.id) {
            let why = LogError::new("the server has lost or replaced its streams");
            self.monitor.set_health(Health::NeedsReopen(why));
        }
        self.epoch.send_if_modified(|epoch| std::mem::replace(epoch, view.state.epoch) != *epoch);
        self.read_back.send_if_modified(|last| std::mem::replace(last, view.own.0) != *last);
    }

    async fn keep_writing(&self, mut queue: mpsc::UnboundedReceiver<Request>) {
        let size = |request: &Request| {
            request.operations.iter().map(|json| json.get().len()).sum::<usize>()
        };
        let mut left_over = None;
        for sequence in 1.. {
            let first = match left_over.take() {
                Some(first) => first,
                None => match queue.recv().await {
                    Some(first) => first,
                    None => return,
                },
            };
            let (mut bytes, mut requests) = (size(&first), vec![first]);
            while left_over.is_none()
                && let Ok(request) = queue.try_recv()
            {
                bytes += size(&request);
                if bytes > BATCH_BYTES { left_over = Some(request) } else { requests.push(request) }
            }
            let operations = requests
                .iter()
                .flat_map(|request| &request.operations)
                .map(|json| &**json)
                .collect();
            let counted = self.monitor.observe(self.write(sequence, operations).await);
            if let Err(error) = &counted
                && bytes <= BATCH_BYTES
            {
                // Those that queued up meanwhile would each wait for the same failure.
                while let Ok(request) = queue.try_recv() {
                    let _ = request.reply.send(Err(error.clone()));
                }
            }
            let mut done = 0;
            for Request { operations, reply } in requests {
                done += operations.len();
                let last = |counted: &Vec<bool>| {
                    operations.is_empty() || counted.get(done - 1) == Some(&true)
                };
                let _ = reply.send(counted.as_ref().map(last).map_err(LogError::clone));
            }
        }
    }

    async fn write(
        &self,
        sequence: u64,
        operations: Vec<&RawValue>,
    ) -> Result<Vec<bool>, LogError> {
        let began = (Instant::now(), SystemTime::now());
        let batch = encode(self.id, &self.member, sequence, operations)?;
        let appended = self.stream.append(vec![batch.into()]).await;
        self.monitor
            .is_server_full
            .store(matches!(appended, Err(Refusal::Full(_))), Ordering::Relaxed);
        appended?;
        let mut read_back = self.read_back.subscribe();
        if timeout(READ_BACK_TIMEOUT, read_back.wait_for(|last| *last >= sequence)).await.is_err() {
            self.stuck.notify_waiters();
        }
        let own = self.view().own.clone();
        match own {
            (last, Some(counted)) if last == sequence => {
                *self.last_write.lock() = began.0;
                self.note_complete(began);
                Ok(counted)
            }
            _ => Err(self.read_error.lock().clone().unwrap_or_else(|| {
                LogError::new(format!(
                    "the stream {} did not give back what was written",
                    self.stream.name()
                ))
            })),
        }
    }
}

fn encode(
    state: Uuid,
    member: &Member,
    sequence: u64,
    operations: Vec<impl serde::Serialize>,
) -> Result<Vec<u8>, LogError> {
    let (member, time) = (member.clone(), Timestamp::now());
    let batch = Batch { version: VERSION, state, member, sequence, time, operations };
    serde_json::to_vec(&batch).map_err(|error| LogError::new(error.to_string()))
}

/// Takes a lock whose holders ask the server. While that fails, each would otherwise wait for all before it.
pub(super) async fn in_turn<T>(
    lock: &tokio::sync::Mutex<T>,
) -> Result<tokio::sync::MutexGuard<'_, T>, LogError> {
    timeout(READ_BACK_TIMEOUT, lock.lock())
        .await
        .map_err(|_| LogError::new("the server does not answer"))
}

/// Waits for every submission, even after one has failed, and returns the first error.
pub(super) async fn all_applied<T>(
    submissions: Vec<impl Future<Output = Result<T, LogError>>>,
) -> Result<(), LogError> {
    join_all(submissions).await.into_iter().try_for_each(|result| result.map(drop))
}
