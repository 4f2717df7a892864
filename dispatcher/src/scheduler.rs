//! Decides which of a dispatcher's deliveries runs next, and records each outcome.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::{FuturesUnordered, StreamExt, iter, select};
use leat_channel::{Offset, Parked, ParkedFrom, Position, ResumeState};
use leat_platform::memory::CACHES;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::Order;
use crate::controls::{ClockWatch, Gathering, Held, KeyQueues, key_of};
use crate::deliverer::Deliverer;
use crate::delivery::{Job, StepOutcome};
use crate::queue::{Content, DeliveryQueue, Queued, Unsettled};
use crate::retry_pages::{MOST_IN_MEMORY, PAGE, RetryPages};

/// Events that wait stay in memory up to this many bytes; the others are read again when due.
const KEPT_BYTES: usize = 512 * 1024;
/// New events wait while this many retries are in memory because the log has not taken them.
const MOST_WAITING: usize = 4 * PAGE;

pub(crate) struct Scheduler {
    queue: Arc<DeliveryQueue>,
    progressed: Arc<Notify>,
    waiting: BTreeMap<(Instant, Offset), Job>,
    pages: RetryPages,
    kept_bytes: usize,
    /// Jobs that were held are due from this time, so that they go before all others.
    started: Instant,
    /// The offsets that were parked after the last checkpoint of an earlier run. They will be
    /// offered again, and must then be skipped.
    already_taken: BTreeSet<Offset>,
    /// Where those begin, until they have been read.
    already_taken_from: Option<Offset>,
    parked_limit: usize,
    /// Retries and new events take turns, so that neither starves the other.
    retry_first: bool,
    order: Order,
    /// The queues for ordering by key. They exist only in that order, once the keys of all waiting
    /// jobs have been read.
    key_queues: Option<KeyQueues>,
    held: Held,
    gathering: Gathering,
    /// The delivery that is probing a sink that is down.
    probe: Option<Offset>,
}

impl Scheduler {
    pub fn new(queue: Arc<DeliveryQueue>, resume: ResumeState, progressed: Arc<Notify>) -> Self {
        let ResumeState { progress, parked, parked_limit, .. } = resume;
        let now = Instant::now();
        let cut_short =
            progress.in_flight.iter().map(|&offset| ((now, offset), Job::new(offset, None, None)));
        let waiting = cut_short.collect();
        let mut state = queue.state.lock();
        (state.parked, state.given_up) = (parked.count as usize, parked.given_up as usize);
        state.delayed = parked.delayed as usize;
        state.in_flight = progress.in_flight.into_iter().collect();
        drop(state);
        Self {
            queue,
            progressed,
            waiting,
            kept_bytes: 0,
            started: now,
            already_taken: BTreeSet::new(),
            already_taken_from: (parked.offsets.end > progress.next).then_some(progress.next),
            pages: RetryPages::new(parked.count > 0),
            parked_limit,
            retry_first: true,
            order: Order::Unordered,
            key_queues: None,
            held: Held::default(),
            gathering: Gathering::default(),
            probe: None,
        }
    }

    pub async fn run(mut self, deliverer: &Deliverer) {
        let queue = self.queue.clone();
        // The steps are boxed, since even an empty set takes the room of one.
        let (mut running, mut batches) = (FuturesUnordered::new(), FuturesUnordered::new());
        let mut clock = None;
        let mut current = deliverer.subscriber.current.subscribe();
        let mut moves = current.borrow().moves;
        let mut stopping = pin!(deliverer.stopping.cancelled());
        if Box::pin(deliverer.stopping.run_until_cancelled(self.read_already_taken(deliverer)))
            .await
            .is_none()
        {
            return;
        }
        let (mut is_reordered, mut is_first_page) = (false, !self.pages.are_all_in_memory());
        let mut reading: Option<BoxFuture<'_, _>> = None;
        loop {
            let (concurrency, probe_times, batch) = {
                let latest = current.borrow_and_update();
                let controls = &latest.route.controls;
                // In strict order there is only one event to probe with.
                let may_hold = controls.holds_when_down && latest.route.order != Order::Strict;
                let probe_times =
                    may_hold.then(|| deliverer.subscriber.breaker.probe_times()).flatten();
                if !may_hold || self.order != latest.route.order {
                    let held = self.held.release();
                    self.waiting.extend(held.map(|job| ((self.started, job.offset), job)));
                }
                if controls.batch.is_none() || self.order != latest.route.order {
                    for job in self.gathering.take() {
                        self.waiting
                            .insert((self.started, job.offset), keep(job, &mut self.kept_bytes));
                    }
                }
                self.pages.set_order(latest.route.order);
                clock = controls
                    .schedule
                    .as_ref()
                    .map(|_| clock.take().unwrap_or_else(ClockWatch::start));
                if clock.as_mut().is_some_and(ClockWatch::has_jumped) || moves != latest.moves {
                    moves = latest.moves;
                    self.make_all_due();
                }
                is_reordered |=
                    std::mem::replace(&mut self.order, latest.route.order) != self.order;
                let concurrency = match self.order {
                    _ if controls.is_paused || self.pages.is_needed_for_order() => 0,
                    Order::Key if self.key_queues.is_none() => 0,
                    Order::Strict => 1,
                    Order::Key | Order::Unordered => latest.route.concurrency,
                };
                (concurrency.saturating_sub(batches.len()), probe_times, controls.batch)
            };
            let mut room = concurrency;
            if self.order != Order::Key {
                let followers =
                    self.key_queues.take().into_iter().flat_map(KeyQueues::into_followers);
                followers.for_each(|job| self.unblock(job, &mut queue.state.lock()));
            } else if self.key_queues.is_none()
                && running.is_empty()
                && batches.is_empty()
                && !self.pages.is_needed_for_order()
            {
                if Box::pin(self.build_key_queues(deliverer)).await.is_none() {
                    break;
                }
                continue;
            }
            if std::mem::take(&mut is_reordered) {
                self.evict();
            }
            {
                let mut state = queue.state.lock();
                while running.len() < room
                    && let Some(job) = self.next_job(&mut state, probe_times.is_none())
                {
                    let job = Job {
                        is_crowded: !self.pages.are_all_in_memory()
                            || self.pages.in_memory() > PAGE,
                        ..job
                    };
                    if probe_times.is_some() && job.needs_subscriber() {
                        self.held.push(keep(job, &mut self.kept_bytes));
                    } else if let Some(limits) = batch {
                        if self.gathering.push(job, limits) {
                            batches.push(deliverer.step_batch(self.gathering.take()).boxed());
                            room -= 1;
                        }
                    } else {
                        running.push(Box::pin(deliverer.step(job)));
                    }
                }
                let stuck = state.parked + state.blocked_by_key.len();
                if state.queued() > 0
                    && running.len() < room
                    && stuck > 0
                    && !self.has_room(&state)
                    && self.order != Order::Strict
                {
                    deliverer.subscriber.note_stall(deliverer.partition, stuck);
                }
                if state.is_half_empty() {
                    queue.half_empty.notify_one();
                }
            }
            let has_slot = running.len() < room;
            let batch_due =
                batch.and_then(|limits| self.gathering.due(limits)).filter(|_| has_slot);
            if batch_due.is_some_and(|due| due <= Instant::now()) {
                batches.push(deliverer.step_batch(self.gathering.take()).boxed());
                continue;
            }
            let probe_due = probe_times
                .filter(|_| has_slot && self.probe.is_none())
                .and_then(|times| self.held.probe_due(times));
            if probe_due.is_some_and(|due| due <= Instant::now())
                && let Some(job) = self.held.take_probe()
            {
                self.kept_bytes -= job.kept_bytes();
                self.probe = Some(job.offset);
                running.push(Box::pin(deliverer.step(job)));
                continue;
            }
            let due = self.next_waiting().map(|(due, _)| due).filter(|_| has_slot);
            let page_due = self.page_due(concurrency);
            let is_page_due = page_due.is_some_and(|due| due <= Instant::now());
            if is_page_due && let Some((from, max)) = self.pages.begin(&queue.state.lock().released)
            {
                reading = Some(deliverer.read_parked(from, max).boxed());
            }
            let (page_due, look_due) =
                (page_due.filter(|_| !is_page_due), clock.as_ref().map(ClockWatch::next_look));
            let due = [due, probe_due, batch_due, page_due, look_due].into_iter().flatten().min();
            tokio::select! {
                biased;
                () = &mut stopping => break,
                Some(page) = OptionFuture::from(reading.as_mut()) => {
                    reading = None;
                    // A restart may have interrupted the move to a new address.
                    let has_moved = std::mem::take(&mut is_first_page)
                        && page.iter().any(|(_, parked)| current.borrow().has_left(parked));
                    self.take_page(page);
                    if has_moved {
                        self.make_all_due();
                    }
                }
                Some(done) = running.next() => {
                    self.record_outcome(done);
                    while let Some(Some(done)) = running.next().now_or_never() {
                        self.record_outcome(done);
                    }
                }
                Some(all) = batches.next() => all.into_iter().for_each(|done| self.record_outcome(done)),
                () = queue.arrived.notified(), if has_slot => {}
                () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => {}
                () = deliverer.subscriber.breaker.closed(), if probe_times.is_some() => {}
                _ = current.changed() => {}
            }
        }
        let rest = select(running, batches.flat_map(iter));
        rest.for_each(|done| {
            self.record_outcome(done);
            std::future::ready(())
        })
        .await;
    }

    async fn read_already_taken(&mut self, deliverer: &Deliverer) {
        while let Some(from) = self.already_taken_from {
            let page = deliverer.read_parked(ParkedFrom::Offset(from), PAGE).await;
            self.already_taken_from = page.get(PAGE - 1).map(|(last, _)| *last + 1);
            self.already_taken.extend(page.into_iter().map(|(offset, _)| offset));
        }
    }

    /// When to read more retries from the log. Those in memory that were due earlier start first.
    fn page_due(&self, concurrency: usize) -> Option<Instant> {
        let is_next = |page: &Instant| self.next_waiting().is_none_or(|(due, _)| due > *page);
        self.pages
            .due()
            .filter(|page| self.order != Order::Unordered || (concurrency > 0 && is_next(page)))
    }

    fn take_page(&mut self, page: Vec<(Offset, Parked)>) {
        let queue = self.queue.clone();
        let mut state = queue.state.lock();
        let new = self.pages.end(page, |offset| state.in_flight.contains(&offset));
        if !new.is_empty() && self.order == Order::Key {
            // The queues by key are built again, with these in their places.
            let followers = self.key_queues.take().into_iter().flat_map(KeyQueues::into_followers);
            followers.for_each(|job| self.unblock(job, &mut state));
            self.waiting.extend(self.held.release().map(|job| ((self.started, job.offset), job)));
        }
        for (due, offset, parked) in new {
            self.waiting.insert((due, offset), Job::new(offset, None, Some(parked)));
        }
        self.evict();
    }

    /// Leaves the retries that are due last to the log, so that memory holds a few pages at most.
    fn evict(&mut self) {
        if self.waiting.len() <= 2 * PAGE || !self.pages.may_evict() {
            return;
        }
        let (now, surplus) = (Instant::now(), self.waiting.len() - PAGE);
        let later = self.waiting.iter().rev().take_while(|((due, _), _)| *due > now);
        let stored = later.filter(|(_, job)| job.as_stored().is_some());
        for key @ (due, offset) in Vec::from_iter(stored.take(surplus).map(|(key, _)| *key)) {
            if let Some(job) = self.waiting.remove(&key)
                && let Some(parked) = job.as_stored()
            {
                self.kept_bytes -= job.kept_bytes();
                self.pages.evict(offset, parked, due);
            }
        }
    }

    /// Whether another event may be taken. Whatever is in flight may have to be parked, so it counts
    /// toward the bounds.
    fn has_room(&self, state: &Unsettled) -> bool {
        let (unsettled, in_flight) = (state.parked + state.in_flight.len(), state.in_flight.len());
        unsettled < self.parked_limit
            && match self.order {
                Order::Strict => unsettled == self.gathering.count(),
                Order::Key => unsettled < MOST_IN_MEMORY && self.pages.are_all_in_memory(),
                Order::Unordered => {
                    self.pages.in_memory() + in_flight < MOST_IN_MEMORY
                        && self.waiting.len() < MOST_WAITING
                }
            }
    }

    /// Sorts the waiting jobs into queues by key. It reads their records, since keys are not stored
    /// apart from their events.
    async fn build_key_queues(&mut self, deliverer: &Deliverer) -> Option<()> {
        let (mut key_queues, mut all) =
            (KeyQueues::default(), Vec::from_iter(std::mem::take(&mut self.waiting)));
        all.sort_by_key(|(_, job)| job.offset);
        for (due_key, job) in all {
            let position = Position { partition: deliverer.partition, offset: job.offset };
            let record = deliverer.stopping.run_until_cancelled(deliverer.read(position)).await??;
            match key_queues.join(record.and_then(|record| key_of(&record.event)), job.offset) {
                Some(key_queue) => {
                    self.queue
                        .state
                        .lock()
                        .blocked_by_key
                        .extend(job.parked.is_none().then_some(job.offset));
                    key_queue.push_back(job);
                }
                None => drop(self.waiting.insert(due_key, job)),
            }
        }
        self.key_queues = Some(key_queues);
        Some(())
    }

    /// Schedules a job that no longer waits for an earlier event with the same key.
    fn unblock(&mut self, job: Job, state: &mut Unsettled) {
        state.blocked_by_key.remove(&job.offset);
        let delay = job.parked.as_ref().map(|parked| self.pages.delay_of(parked));
        self.waiting.insert((Instant::now() + delay.unwrap_or_default(), job.offset), job);
    }

    /// Makes every parked delivery due.
    fn make_all_due(&mut self) {
        self.pages.make_all_due();
        let (now, waiting) = (Instant::now(), std::mem::take(&mut self.waiting));
        self.waiting = waiting.into_values().map(|job| ((now, job.offset), job)).collect();
    }

    fn next_job(&mut self, state: &mut Unsettled, is_up: bool) -> Option<Job> {
        if let Some(job) = is_up.then(|| self.held.take_next()).flatten() {
            self.kept_bytes -= job.kept_bytes();
            return Some(job);
        }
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
        while self.has_room(state) {
            let mut queued = std::iter::from_fn(|| state.pop());
            let Queued { offset, content, .. } =
                queued.find(|queued| !self.already_taken.remove(&queued.offset))?;
            state.in_flight.insert(offset);
            let (record, key) = match content {
                Content::Cached(record, _) if record.defect.is_some() => {
                    state.defective.insert(offset);
                    return Some(Job::new(offset, Some(record), None));
                }
                Content::Cached(record, _) => {
                    let key = self.key_queues.as_ref().and_then(|_| key_of(&record.event));
                    (Some(record), key)
                }
                Content::InLog { key } => (None, key),
            };
            let key_queue = self.key_queues.as_mut().and_then(|queues| queues.join(key, offset));
            let job = Job::new(offset, record, None);
            let Some(key_queue) = key_queue else { return Some(job) };
            state.blocked_by_key.insert(job.offset);
            key_queue.push_back(keep(job, &mut self.kept_bytes));
        }
        None
    }

    fn record_outcome(&mut self, (offset, outcome): (Offset, StepOutcome)) {
        let queue = self.queue.clone();
        let mut state = queue.state.lock();
        self.probe.take_if(|probe| *probe == offset);
        match outcome {
            StepOutcome::None => return,
            StepOutcome::Settled { was_parked } => {
                if !state.in_flight.remove(&offset) {
                    state.parked = state.parked.saturating_sub(1);
                }
                if was_parked {
                    state.recount(self.pages.note_settled(offset), None);
                }
                state.defective.remove(&offset);
                // Even a write of the parked entry that failed may have reached the log since, so
                // the entry is released in any case.
                state.released.extend(was_parked.then_some(offset));
                if let Some(next) =
                    self.key_queues.as_mut().and_then(|key_queues| key_queues.advance(offset))
                {
                    self.unblock(next, &mut state);
                }
            }
            StepOutcome::Later { job, delay } => {
                if let Some(parked) = job.parked.as_ref().filter(|_| !job.is_unsaved) {
                    state.parked += usize::from(state.in_flight.remove(&offset));
                    state.defective.remove(&offset);
                    state.recount(self.pages.note_parked(offset, parked), Some(parked.stage));
                }
                self.waiting
                    .insert((Instant::now() + delay, offset), keep(*job, &mut self.kept_bytes));
                self.evict();
            }
        }
        self.progressed.notify_one();
    }
}

/// Counts the job's record toward `kept_bytes`, or drops the record from memory if there is no room
/// for it.
fn keep(mut job: Job, kept_bytes: &mut usize) -> Job {
    if *kept_bytes + job.kept_bytes() > KEPT_BYTES || CACHES.is_short() {
        job.record = None;
    }
    job.cached = Some(CACHES.take(job.kept_bytes()));
    *kept_bytes += job.kept_bytes();
    job
}
