//! One step in the life of a delivery: an attempt, and its consequence made durable.
//!
//! ```text
//! subscriber ──out of attempts──▶ dead-letter sink ──out of attempts──▶ dead-letter queue
//! ```
//!
//! Every move along that line, and every retry, goes through a [`Parked`] entry in the log. Until that
//! is durable, the event counts as in flight.

use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use leat_channel::{Failure, FateKind, Offset, Parked, ParkedFrom, Position, Record, Stage};
use leat_platform::Backoff;
use leat_platform::memory::Reservation;
use tokio::time::sleep;

use crate::allowance::{Loan, Need, UNCOUNTED_BYTES};
use crate::attempt::AttemptError;
use crate::controls::next_pause;
use crate::deliverer::Deliverer;
use crate::next::Next;
use crate::replies::Replies;
use crate::shared_records::RecordKey;
use crate::{Retryability, Subscriber};

#[derive(Debug)]
pub(crate) struct Job {
    pub offset: Offset,
    /// The record is `None` when it has to be read from the log.
    pub record: Option<Record>,
    /// Counts the record among the caches while the job waits.
    pub cached: Option<Reservation>,
    /// The retry state is `None` before the first failure.
    pub parked: Option<Parked>,
    /// Whether the log has failed to store `parked`.
    pub is_unsaved: bool,
    /// Whether there are too many retries for memory, so that the log has to know even a mere
    /// postponement.
    pub is_crowded: bool,
    /// Whether the job is due later than the log says.
    pub is_postponed: bool,
    /// Whether the job has had its wait for a batch to fill.
    pub has_gathered: bool,
    pub replies: Replies,
}

impl Job {
    pub fn new(offset: Offset, record: Option<Record>, parked: Option<Parked>) -> Self {
        Self {
            offset,
            record,
            cached: None,
            parked,
            is_unsaved: false,
            is_crowded: false,
            is_postponed: false,
            has_gathered: false,
            replies: Replies::default(),
        }
    }

    /// Whether the job's next step is an attempt at the subscriber.
    pub fn needs_subscriber(&self) -> bool {
        !self.replies.are_pending()
            && self.record.as_ref().is_none_or(|record| record.defect.is_none())
            && self.parked.as_ref().is_none_or(|parked| !parked.is_given_up())
    }

    /// Returns its retry state, if it has had an attempt or was given up.
    pub fn failed(&self) -> Option<&Parked> {
        self.parked.as_ref().filter(|parked| !parked.is_delayed())
    }

    pub fn settled(&self) -> StepOutcome {
        StepOutcome::Settled { was_parked: self.parked.is_some() }
    }

    pub fn later(self, delay: Duration) -> StepOutcome {
        StepOutcome::Later { job: Box::new(self), delay }
    }

    /// Returns its retry state, if the log has all that it takes to go on with the job.
    pub fn as_stored(&self) -> Option<&Parked> {
        self.parked
            .as_ref()
            .filter(|_| !self.is_unsaved && !self.is_postponed && !self.replies.are_pending())
    }

    pub fn kept_bytes(&self) -> usize {
        self.record.as_ref().map_or(0, |record| record.event.stored_len())
    }
}

#[derive(Debug)]
pub(crate) enum StepOutcome {
    Settled {
        was_parked: bool,
    },
    /// The job is to run again after `delay`. It is parked in the log, unless it has not failed yet
    /// or `is_unsaved` is set.
    Later {
        job: Box<Job>,
        delay: Duration,
    },
    /// The dispatcher is stopping, and the delivery stays as the log has it.
    None,
}

impl Deliverer {
    pub async fn step(&self, job: Job) -> (Offset, StepOutcome) {
        (job.offset, self.try_step(job).await.unwrap_or(StepOutcome::None))
    }

    /// Here and in the functions below, `None` means that the dispatcher stopped while the delivery
    /// was only waiting.
    async fn try_step(&self, mut job: Job) -> Option<StepOutcome> {
        job.cached = None;
        let loaded = match job.record.take() {
            Some(record) if record.event.stored_len() <= UNCOUNTED_BYTES => Some((record, None)),
            other => Box::pin(self.load(self.position(job.offset), other)).await?,
        };
        let Some((record, _loan)) = loaded else { return Some(job.settled()) };
        loop {
            let next = match self.unless_due(&record, &job) {
                Some(next) => next,
                None => {
                    let failed = job.parked.as_ref().filter(|parked| !parked.is_delayed());
                    self.advance(&record, failed, &mut job.replies).await?
                }
            };
            let Some(delay) = next.delay() else { return Some(job.settled()) };
            Box::pin(self.store(&mut job, next)).await;
            if !job.replies.are_pending() || job.replies.reserve(&self.subscriber.reply_budget) {
                return Some(Job { record: Some(record), ..job }.later(delay));
            }
            Box::pin(self.stopping.run_until_cancelled(sleep(delay))).await?;
        }
    }

    pub fn position(&self, offset: Offset) -> Position {
        Position { partition: self.partition, offset }
    }

    /// Returns what to do with an event that may not have its first attempt now. The time is worked out
    /// anew whenever the event comes up, since the schedule or the clock may have changed.
    pub fn unless_due(&self, record: &Record, job: &Job) -> Option<Next> {
        let schedule = self.subscriber.current.borrow().route.controls.schedule.clone()?;
        if job.failed().is_some() || record.defect.is_some() || job.replies.are_pending() {
            return None;
        }
        let delay = match schedule.due(&record.event, record.stored_at) {
            Ok(due) => Duration::try_from(due.duration_since(Timestamp::now())).ok()?,
            Err(why) => return Some(self.give_up_on(&why)),
        };

        Some(Next::park(Stage::Delayed, 0, Failure::plain(&schedule.to_string(), "").into(), delay))
    }

    /// Has the log keep what it needs of a job that is not settled.
    pub async fn store(&self, job: &mut Job, next: Next) {
        let next = match (next, &job.parked) {
            (Next::Postpone(delay), Some(entry)) if job.is_crowded => {
                Next::park(entry.stage, entry.attempts, entry.failure.clone(), delay)
            }
            (next, _) => next,
        };
        job.is_postponed = matches!(next, Next::Postpone(_));
        if let Next::Park(entry, _) = next {
            if entry.is_delayed() && job.parked.is_none() {
                self.subscriber.note_delayed();
            }
            (job.parked, job.is_unsaved) = (Some(entry), true);
        }
        // A failed write is not retried here: waiting for a full disk would hold a delivery slot, and soon
        // all of them.
        if let Some(entry) = job.parked.as_ref().filter(|_| job.is_unsaved) {
            let Subscriber { id, storage, .. } = &*self.subscriber;
            match storage.retries.park(id, self.position(job.offset), entry.clone()).await {
                Ok(()) => job.is_unsaved = false,
                Err(error) => self.subscriber.log_error("park a retry", error.to_string()),
            }
        }
    }

    /// The rare paths are boxed, which keeps the future of a plain delivery small.
    pub async fn advance(
        &self,
        record: &Record,
        parked: Option<&Parked>,
        replies: &mut Replies,
    ) -> Option<Next> {
        match (parked, &record.defect) {
            (None, Some(defect)) => return Some(self.give_up_on(defect)),
            (Some(parked @ Parked { stage: Stage::DeadLetterSink { attempts }, .. }), _) => {
                return Some(Box::pin(self.to_dead_letter_sink(record, parked, *attempts)).await);
            }
            (Some(parked @ Parked { stage: Stage::DeadLetterQueue, .. }), _) => {
                return Some(Box::pin(self.to_queue(record, parked)).await);
            }
            _ => {}
        }
        let attempt = self.attempt(&record.event, &[(record, parked)], None, replies).await?;
        if let Err(AttemptError::Dropped(why)) = &attempt {
            let attempts = parked.map_or(0, |parked| parked.attempts).saturating_add(1);
            Box::pin(self.record_fate(FateKind::Dropped, record, attempts, why.clone().into()))
                .await;
        }
        Some(self.after(attempt, record, parked, replies, fastrand::f64()))
    }

    /// Decides what follows from an attempt at the subscriber. `chance` sets the jitter.
    pub fn after(
        &self,
        attempt: Result<(), AttemptError>,
        record: &Record,
        parked: Option<&Parked>,
        replies: &mut Replies,
        chance: f64,
    ) -> Next {
        let (spent, metrics) =
            (parked.map_or(0, |parked| parked.attempts), &self.subscriber.metrics);
        if parked.is_some() && !matches!(attempt, Err(AttemptError::Rescheduled(_))) {
            metrics.retries.add(1);
        }
        let (failure, retryability) = match attempt {
            Ok(()) => {
                metrics
                    .latency
                    .observe(Timestamp::now().duration_since(record.stored_at).unsigned_abs());
                return Next::Settle;
            }
            Err(AttemptError::Dropped(_)) => return Next::Settle,
            Err(AttemptError::Rescheduled(delay)) => return Next::Postpone(delay),
            Err(AttemptError::Held(failure, asked)) => {
                let last =
                    parked.map(|retry| retry.due.duration_since(retry.parked_at).unsigned_abs());
                return Next::park(
                    Stage::Subscriber,
                    spent,
                    failure.into(),
                    next_pause(last).max(asked),
                );
            }
            Err(AttemptError::Failed(failure, retryability)) => (failure, retryability),
        };
        let attempts = spent.saturating_add(1);
        let current = self.subscriber.current();
        // A reply has attempts of its own, and its failures do not count against the subscriber.
        let is_reply = replies.are_pending();
        replies.attempts = replies.attempts.saturating_add(is_reply.into());
        let counted = if is_reply { replies.attempts } else { attempts };
        let delay = current.route.policy.delay(counted, retryability, chance);
        self.subscriber.log_failure(&record.event, counted, &failure);
        match (delay, is_reply) {
            (Some(delay), true) => {
                return Next::park(Stage::Subscriber, spent, failure.into(), delay);
            }
            (Some(_), false) => {}
            (None, true) => *replies = Replies::default(),
            (None, false) => {
                current.route.subscriber.note_given_up(&record.event.id(), failure.status);
            }
        }
        let stage = match delay {
            Some(_) => Stage::Subscriber,
            None if retryability == Retryability::Loop => Stage::DeadLetterQueue,
            None => current.route.first_dead_stage(),
        };
        Next::park(stage, counted, failure.into(), delay.unwrap_or_default())
    }

    /// Reads a page of parked deliveries, trying for as long as that takes.
    pub async fn read_parked(&self, from: ParkedFrom, max: usize) -> Vec<(Offset, Parked)> {
        let (Subscriber { id, storage, .. }, mut backoff) = (&*self.subscriber, Backoff::default());
        loop {
            match storage.retries.parked(id, self.partition, from, max).await {
                Ok(page) => return page,
                Err(error) => self.subscriber.log_error("read its retries", error.to_string()),
            }
            backoff.wait().await;
        }
    }

    /// Returns the record with the memory to deliver it, and reads it unless it is `at_hand`. While it
    /// waits for memory, it holds no record.
    async fn load(
        &self,
        position: Position,
        mut at_hand: Option<Record>,
    ) -> Option<Option<(Record, Option<Box<Loan>>)>> {
        let Subscriber { event_allowance: allowance, storage, reachable, .. } = &*self.subscriber;
        let (key, mut loan) = (RecordKey::new(&storage.events, position), None);
        loop {
            at_hand = at_hand.or_else(|| Some(key.find()?.record.clone()));
            if at_hand.is_none() {
                at_hand = self.read(position).await?;
            }
            let Some(record) = at_hand.take() else { return Some(None) };
            let bytes = record.event.stored_len();
            if bytes <= UNCOUNTED_BYTES {
                return Some(Some((record, None)));
            }
            // A defect is not stored with its record, so that could not be read again.
            if record.defect.is_some() {
                return Some(Some((record, Some(allowance.lend(bytes).into()))));
            }
            let need =
                Need { bytes, answers: reachable.load(Ordering::Relaxed), record: Some(key) };
            if let Some(mut loan) = loan.take().or_else(|| allowance.try_borrow(need)) {
                return Some(Some((loan.share(key, record), Some(loan.into()))));
            }
            drop(record);
            loan = Some(self.stopping.run_until_cancelled(allowance.borrow(need)).await?);
        }
    }

    /// Reads one record. The inner `None` means that it was lost to damage or to the backend's own
    /// retention.
    pub async fn read(&self, position: Position) -> Option<Option<Record>> {
        let mut backoff = Backoff::default();
        let page = loop {
            match self.subscriber.storage.events.read(position, 1).await {
                Ok(page) => break page,
                Err(error) => self.subscriber.log_error("read an event", error.to_string()),
            }
            self.stopping.run_until_cancelled(sleep(backoff.next_delay())).await?;
        };
        let record = page.records.into_iter().find(|record| record.offset == position.offset);
        if record.is_none() {
            self.subscriber.note_loss(position.offset);
        }
        Some(record)
    }
}

/// Returns the time until a delivery is due. That is never more than its whole delay, in case the
/// clock was set back.
pub(crate) fn remaining(parked: &Parked) -> Duration {
    let from = Timestamp::now().max(parked.parked_at);
    parked.due.duration_since(from).try_into().unwrap_or_default()
}
