//! Decides which delivery of a lane runs next, and books each verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use jiff::Timestamp;
use leat_channel::{Offset, Position, ResumeState};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::Order;
use crate::controls::KeyLines;
use crate::delivery::{Deliverer, Job, StepOutcome};
use crate::queue::{DeliveryQueue, Unsettled};

/// Events that wait stay in memory up to this many bytes; the others are read again when due.
const KEPT_BYTES: usize = 512 * 1024;

pub(crate) struct Scheduler {
    mailbox: Arc<DeliveryQueue>,
    progressed: Arc<Notify>,
    waiting: BTreeMap<(Instant, Offset), Job>,
    kept_bytes: usize,
    /// Parked after the last checkpoint of an earlier run, so the log will offer them again.
    already_taken: BTreeSet<Offset>,
    parked_limit: usize,
    /// Retries and new events take turns, so that neither starves the other.
    retry_first: bool,
    order: Order,
    /// In key order, once the keys of all that it has taken are known.
    lines: Option<KeyLines>,
}

impl Scheduler {
    pub fn new(mailbox: Arc<DeliveryQueue>, resume: ResumeState, progressed: Arc<Notify>) -> Self {
        let ResumeState { progress, parked, parked_limit, .. } = resume;
        let mut taken: BTreeSet<Offset> = parked.iter().map(|(offset, _)| *offset).collect();
        let cut_short: BTreeSet<Offset> =
            progress.in_flight.into_iter().filter(|offset| !taken.contains(offset)).collect();
        let (now, mut waiting) = (Instant::now(), BTreeMap::new());
        for &offset in &cut_short {
            waiting.insert((now, offset), Job::new(offset, None, None));
        }
        for (offset, parked) in parked {
            let job = Job::new(offset, None, Some(parked));
            waiting.insert((now + remaining(&job), offset), job);
        }
        let mut state = mailbox.state.lock();
        (state.parked, state.in_flight) = (taken.len(), cut_short);
        drop(state);
        let already_taken = taken.split_off(&progress.next);
        Self {
            mailbox,
            progressed,
            waiting,
            kept_bytes: 0,
            already_taken,
            parked_limit,
            retry_first: true,
            order: Order::Unordered,
            lines: None,
        }
    }

    pub async fn run(mut self, courier: &Deliverer) {
        let mailbox = self.mailbox.clone();
        let mut running = FuturesUnordered::new();
        let mut current = courier.subscriber.current.subscribe();
        let mut moves = current.borrow().moves;
        let mut stopping = pin!(courier.stopping.cancelled());
        loop {
            let concurrency = {
                let latest = current.borrow_and_update();
                if moves != latest.moves {
                    moves = latest.moves;
                    self.hasten();
                }
                self.order = latest.route.order;
                match self.order {
                    _ if latest.route.controls.is_paused => 0,
                    Order::Key if self.lines.is_none() => 0,
                    Order::Strict => 1,
                    Order::Key | Order::Unordered => latest.route.concurrency,
                }
            };
            if self.order != Order::Key {
                let followers = self.lines.take().into_iter().flat_map(KeyLines::into_followers);
                followers.for_each(|job| self.release(job, &mut mailbox.state.lock()));
            } else if self.lines.is_none() && running.is_empty() {
                if Box::pin(self.line_up(courier)).await.is_none() {
                    break;
                }
                continue;
            }
            {
                let mut state = mailbox.state.lock();
                while running.len() < concurrency
                    && let Some(job) = self.next_job(&mut state)
                {
                    running.push(courier.step(job));
                }
                let stuck = state.parked + state.following.len();
                if stuck >= self.parked_limit && state.parked > 0 && state.queued() > 0 {
                    courier.subscriber.note_stall(courier.partition, stuck);
                }
                if state.is_half_empty() {
                    mailbox.half_empty.notify_one();
                }
            }
            let has_slot = running.len() < concurrency;
            let due = self.next_waiting().map(|(due, _)| due).filter(|_| has_slot);
            tokio::select! {
                biased;
                () = &mut stopping => break,
                Some(done) = running.next() => {
                    self.book(done);
                    while let Some(Some(done)) = running.next().now_or_never() {
                        self.book(done);
                    }
                }
                () = mailbox.arrived.notified(), if has_slot => {}
                () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => {}
                _ = current.changed() => {}
            }
        }
        while let Some(done) = running.next().await {
            self.book(done);
        }
    }

    /// Reads the keys of those that wait, which are not stored apart from their events.
    async fn line_up(&mut self, courier: &Deliverer) -> Option<()> {
        let (mut lines, mut all) =
            (KeyLines::default(), Vec::from_iter(std::mem::take(&mut self.waiting)));
        all.sort_by_key(|(_, job)| job.offset);
        for (place, job) in all {
            let position = Position { partition: courier.partition, offset: job.offset };
            let record = courier.stopping.run_until_cancelled(courier.read(position)).await??;
            match lines.join(record.and_then(|own| lines.key_of(&own.event)), job.offset) {
                Some(line) => {
                    self.mailbox
                        .state
                        .lock()
                        .following
                        .extend(job.parked.is_none().then_some(job.offset));
                    line.push_back(job);
                }
                None => drop(self.waiting.insert(place, job)),
            }
        }
        self.lines = Some(lines);
        Some(())
    }

    /// For one that follows no other any more.
    fn release(&mut self, job: Job, state: &mut Unsettled) {
        state.following.remove(&job.offset);
        self.waiting.insert((Instant::now() + remaining(&job), job.offset), job);
    }

    /// Makes every parked delivery due.
    fn hasten(&mut self) {
        let (now, waiting) = (Instant::now(), std::mem::take(&mut self.waiting));
        self.waiting = waiting.into_values().map(|job| ((now, job.offset), job)).collect();
    }

    fn next_job(&mut self, state: &mut Unsettled) -> Option<Job> {
        let job = if self.retry_first {
            self.next_due().or_else(|| self.next_new(state))
        } else {
            self.next_new(state).or_else(|| self.next_due())
        }?;
        self.retry_first = job.parked.is_none();
        Some(job)
    }

    fn next_waiting(&self) -> Option<(Instant, Offset)> {
        let mut keys = self.waiting.keys().copied();
        match self.order {
            Order::Unordered | Order::Key => keys.next(),
            Order::Strict => keys.min_by_key(|(_, offset)| *offset),
        }
    }

    fn next_due(&mut self) -> Option<Job> {
        let key = self.next_waiting().filter(|(due, _)| *due <= Instant::now())?;
        let job = self.waiting.remove(&key)?;
        self.kept_bytes -= job.kept_bytes();
        Some(job)
    }

    fn next_new(&mut self, state: &mut Unsettled) -> Option<Job> {
        let limit = if self.order == Order::Strict { 1 } else { self.parked_limit };
        // Whatever is in flight may have to be parked, so it counts toward the bound.
        while state.parked + state.in_flight.len() < limit {
            let mut queued = std::iter::from_fn(|| state.pop());
            let record = queued.find(|record| !self.already_taken.remove(&record.offset))?;
            state.in_flight.insert(record.offset);
            let line = self
                .lines
                .as_mut()
                .and_then(|lines| lines.join(lines.key_of(&record.event), record.offset));
            let job = Job::new(record.offset, Some(record), None);
            let Some(line) = line else { return Some(job) };
            state.following.insert(job.offset);
            line.push_back(keep(job, &mut self.kept_bytes));
        }
        None
    }

    fn book(&mut self, (offset, verdict): (Offset, StepOutcome)) {
        let mailbox = self.mailbox.clone();
        let mut state = mailbox.state.lock();
        match verdict {
            StepOutcome::None => return,
            StepOutcome::Settled { was_parked } => {
                if !state.in_flight.remove(&offset) {
                    state.parked -= 1;
                }
                // Even a park that failed may have reached the log since.
                state.released.extend(was_parked.then_some(offset));
                if let Some(next) = self.lines.as_mut().and_then(|lines| lines.advance(offset)) {
                    self.release(next, &mut state);
                }
            }
            StepOutcome::Later { job, delay } => {
                if job.parked.is_some() && !job.is_unsaved && state.in_flight.remove(&offset) {
                    state.parked += 1;
                }
                self.waiting
                    .insert((Instant::now() + delay, offset), keep(*job, &mut self.kept_bytes));
            }
        }
        self.progressed.notify_one();
    }
}

/// Lets go of the event if there is no room for it.
fn keep(mut job: Job, kept_bytes: &mut usize) -> Job {
    if *kept_bytes + job.kept_bytes() > KEPT_BYTES {
        job.record = None;
    }
    *kept_bytes += job.kept_bytes();
    job
}

/// Never more than the whole delay, in case the clock was set back.
fn remaining(job: &Job) -> Duration {
    let Some(parked) = &job.parked else { return Duration::ZERO };
    let from = Timestamp::now().max(parked.parked_at);
    parked.due.duration_since(from).try_into().unwrap_or_default()
}
