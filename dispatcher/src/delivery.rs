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
use leat_channel::{Offset, Parked, ParkedFrom, Position, Record, Stage};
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
            replies: Replies::default(),
        }
    }

    /// Whether the job's next step is an attempt at the subscriber.
    pub fn needs_subscriber(&self) -> bool {
        !self.replies.are_pending()
            && self.record.as_ref().is_none_or(|record| record.defect.is_none())
            && self.parked.as_ref().is_none_or(|parked| parked.stage == Stage::Subscriber)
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
    async fn try_step(&self, job: Job) -> Option<StepOutcome> {
        let Job {
            offset, record, cached, mut parked, mut is_unsaved, is_crowded, mut replies, ..
        } = job;
        drop(cached);
        let position = Position { partition: self.partition, offset };
        let loaded = match record {
            Some(record) if record.event.stored_len() <= UNCOUNTED_BYTES => Some((record, None)),
            other => Box::pin(self.load(position, other)).await?,
        };
        let Some((record, _loan)) = loaded else {
            return Some(StepOutcome::Settled { was_parked: parked.is_some() });
        };
        loop {
            let next = self.advance(&record, parked.as_ref(), &mut replies).await?;
            let Some(delay) = next.delay() else {
                return Some(StepOutcome::Settled { was_parked: parked.is_some() });
            };
            let next = match (next, &parked) {
                (Next::Postpone(delay), Some(entry)) if is_crowded => {
                    Next::park(entry.stage, entry.attempts, entry.failure.clone(), delay)
                }
                (next, _) => next,
            };
            let is_postponed = matches!(next, Next::Postpone(_));
            if let Next::Park(entry, _) = next {
                (parked, is_unsaved) = (Some(entry), true);
            }
            // A failed write is not retried here: waiting for a full disk would hold a delivery
            // slot, and soon all of them.
            if let Some(entry) = parked.as_ref().filter(|_| is_unsaved) {
                let Subscriber { id, storage, .. } = &*self.subscriber;
                match storage.retries.park(id, position, entry.clone()).await {
                    Ok(()) => is_unsaved = false,
                    Err(error) => self.subscriber.log_error("park a retry", error.to_string()),
                }
            }
            if !replies.are_pending() || replies.reserve(&self.subscriber.reply_budget) {
                let job = Job {
                    offset,
                    record: Some(record),
                    cached: None,
                    parked,
                    is_unsaved,
                    is_crowded,
                    is_postponed,
                    replies,
                };
                return Some(StepOutcome::Later { job: Box::new(job), delay });
            }
            Box::pin(self.stopping.run_until_cancelled(sleep(delay))).await?;
        }
    }

    /// The rare paths are boxed, which keeps the future of a plain delivery small.
    pub async fn advance(
        &self,
        record: &Record,
        parked: Option<&Parked>,
        replies: &mut Replies,
    ) -> Option<Next> {
        let spent = match (parked, &record.defect) {
            (None, None) => 0,
            (None, Some(defect)) => return Some(self.give_up_on(defect)),
            (Some(parked), _) => match parked.stage {
                Stage::Subscriber => parked.attempts,
                Stage::DeadLetterSink { attempts } => {
                    return Some(
                        Box::pin(self.to_dead_letter_sink(record, parked, attempts)).await,
                    );
                }
                Stage::DeadLetterQueue => {
                    return Some(Box::pin(self.to_queue(record, parked)).await);
                }
            },
        };
        self.to_subscriber(record, spent, parked, replies).await
    }

    async fn to_subscriber(
        &self,
        record: &Record,
        spent: u32,
        parked: Option<&Parked>,
        replies: &mut Replies,
    ) -> Option<Next> {
        let (attempt, metrics) = (
            self.attempt(&record.event, parked.is_some(), replies).await?,
            &self.subscriber.metrics,
        );
        if parked.is_some() && !matches!(attempt, Err(AttemptError::Rescheduled(_))) {
            metrics.retries.add(1);
        }
        let (failure, retryability) = match attempt {
            Ok(()) => {
                metrics
                    .latency
                    .observe(Timestamp::now().duration_since(record.stored_at).unsigned_abs());
                return Some(Next::Settle);
            }
            Err(AttemptError::Rescheduled(delay)) => return Some(Next::Postpone(delay)),
            Err(AttemptError::Held(failure, asked)) => {
                let last =
                    parked.map(|retry| retry.due.duration_since(retry.parked_at).unsigned_abs());
                return Some(Next::park(
                    Stage::Subscriber,
                    spent,
                    failure.into(),
                    next_pause(last).max(asked),
                ));
            }
            Err(AttemptError::Failed(failure, retryability)) => (failure, retryability),
        };
        let attempts = spent.saturating_add(1);
        let current = self.subscriber.current();
        // A reply has attempts of its own, and its failures do not count against the subscriber.
        let is_reply = replies.are_pending();
        replies.attempts = replies.attempts.saturating_add(is_reply.into());
        let counted = if is_reply { replies.attempts } else { attempts };
        let delay = current.route.policy.delay(counted, retryability, fastrand::f64());
        self.subscriber.log_failure(&record.event, counted, &failure);
        match (delay, is_reply) {
            (Some(delay), true) => {
                return Some(Next::park(Stage::Subscriber, spent, failure.into(), delay));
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
        Some(Next::park(stage, counted, failure.into(), delay.unwrap_or_default()))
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
