use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use leat_channel::{Checkpoint, Offset, Partition, Progress, Record, ResumeState};
use leat_platform::vital;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

use crate::deliverer::Deliverer;
use crate::queue::{DeliveryQueue, Unsettled};
use crate::scheduler::Scheduler;
use crate::{AttemptKind, Subscriber};

/// Delivers one subscriber's events from one partition. Dropping it abandons the deliveries under
/// way without an outcome, so they are made again.
#[derive(Debug)]
pub struct PartitionDispatcher {
    subscriber: Arc<Subscriber>,
    queue: Arc<DeliveryQueue>,
    stopping: CancellationToken,
    stopped: CancellationToken,
    task: AbortHandle,
}

#[derive(Debug)]
pub struct DispatcherSnapshot {
    pub checkpoint: Checkpoint,
    /// The offsets in flight that only wait for an earlier event with the same key.
    pub blocked_by_key: BTreeSet<Offset>,
    pub parked: u64,
    pub given_up: u64,
    pub delayed: u64,
}

impl PartitionDispatcher {
    /// Starts the dispatcher with the deliveries that `resume` left unsettled. `progressed` is
    /// notified whenever a checkpoint would differ from the last.
    pub fn start(
        subscriber: Arc<Subscriber>,
        partition: Partition,
        resume: ResumeState,
        progressed: Arc<Notify>,
    ) -> Self {
        let queue = Arc::new(DeliveryQueue::default());
        let (stopping, stopped) = (CancellationToken::new(), CancellationToken::new());
        let scheduler = Scheduler::new(queue.clone(), resume, progressed);
        let deliverer = Deliverer {
            subscriber: subscriber.clone(),
            partition,
            started_at: Timestamp::now(),
            stopping: stopping.clone(),
            kind: AttemptKind::Delivery,
        };
        let ended = stopped.clone().drop_guard();
        let task = vital::spawn(async move {
            scheduler.run(&deliverer).await;
            drop(ended);
        });
        Self { subscriber, queue, stopping, stopped, task: task.abort_handle() }
    }

    /// Queues a record, or returns false if the queue is full. Records must come in the order of
    /// their offsets.
    pub fn offer(&self, record: &Record) -> bool {
        let mut state = self.queue.state.lock();
        if state.is_full() {
            return false;
        }
        state.push(record);
        drop(state);
        self.queue.arrived.notify_one();
        self.subscriber.metrics.matched.add(1);
        true
    }

    /// Whether the queue is at most half full.
    pub fn has_room(&self) -> bool {
        self.queue.state.lock().is_half_empty()
    }

    pub async fn room(&self) {
        while !self.has_room() {
            self.queue.half_empty.notified().await;
        }
    }

    /// Returns the dispatcher's progress, given that it was offered all its records below `unread`.
    pub fn checkpoint(&self, unread: Offset) -> Checkpoint {
        self.checkpoint_of(&self.queue.state.lock(), unread)
    }

    /// Works like [`checkpoint`](Self::checkpoint), and adds what else is true at that moment.
    pub fn snapshot(&self, unread: Offset) -> DispatcherSnapshot {
        let state = self.queue.state.lock();
        DispatcherSnapshot {
            checkpoint: self.checkpoint_of(&state, unread),
            blocked_by_key: state.blocked_by_key.clone(),
            parked: state.parked as u64,
            given_up: state.given_up as u64,
            delayed: state.delayed as u64,
        }
    }

    fn checkpoint_of(&self, state: &Unsettled, unread: Offset) -> Checkpoint {
        let defective = state.defective.first().copied();
        let next = defective.or(state.first_queued()).unwrap_or(unread);
        let in_flight = state.in_flight.range(..defective.unwrap_or(Offset::MAX));
        let progress = Progress { next, in_flight: in_flight.copied().collect() };
        Checkpoint {
            subscriber: self.subscriber.id.clone(),
            progress,
            released: state.released.clone(),
        }
    }

    /// Notes that the last checkpoint, which released that many deliveries, is durable.
    pub fn checkpoint_saved(&self, released: usize) {
        let pending = &mut self.queue.state.lock().released;
        pending.drain(..released.min(pending.len()));
    }

    /// How many of the records that it has taken are not settled.
    pub fn unsettled(&self) -> usize {
        let state = self.queue.state.lock();
        state.queued() + state.in_flight.len() + state.parked
    }

    pub fn parked(&self) -> usize {
        self.queue.state.lock().parked
    }

    /// How many records are queued or in flight, which is all the unsettled ones that are not
    /// parked.
    pub fn unparked(&self) -> usize {
        let state = self.queue.state.lock();
        state.queued() + state.in_flight.len()
    }

    /// Frees memory that the queue does not need. Call this every few seconds.
    pub fn trim(&self) {
        self.queue.state.lock().trim();
    }

    /// Starts no more deliveries; those under way go on.
    pub fn stop(&self) {
        self.stopping.cancel();
    }

    /// Stops the dispatcher and cancels the deliveries under way too.
    pub fn abandon(&self) {
        self.task.abort();
    }

    /// After [`stop`](Self::stop) or [`abandon`](Self::abandon), returns once nothing runs.
    pub async fn stopped(&self) {
        self.stopped.cancelled().await;
    }
}

impl Drop for PartitionDispatcher {
    fn drop(&mut self) {
        self.abandon();
    }
}
