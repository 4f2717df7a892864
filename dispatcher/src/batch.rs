//! One step for several deliveries, which go to the subscriber in one request. Each event keeps its
//! own attempts, and is parked and given up by itself.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{StreamExt, iter};
use leat_channel::{Offset, Record};
use leat_event::Event;
use tokio::time::timeout;

use crate::allowance::Need;
use crate::attempt::{AttemptError, Batch};
use crate::deliverer::Deliverer;
use crate::delivery::{Job, StepOutcome, remaining};
use crate::recording::Tried;
use crate::replies::Replies;
use crate::subscriber::ActiveRoute;
use crate::{Order, Retryability};

/// A batch is in memory as its records, as their JSON, and as the request's body.
const COPIES: usize = 3;
/// The jobs that are past the subscriber each read their record, so only this many run at a time.
const OTHERS_AT_ONCE: usize = 16;

type Outcomes = Vec<(Offset, StepOutcome)>;

struct Member {
    job: Job,
    record: Record,
    json: Vec<u8>,
}

impl Member {
    fn later(self, delay: Duration) -> (Offset, StepOutcome) {
        (self.job.offset, Job { record: Some(self.record), ..self.job }.later(delay))
    }
}

/// Sends a job on to the next batch, which does not wait for others on its account.
fn turn_away(job: Job) -> (Offset, StepOutcome) {
    (job.offset, Job { has_gathered: true, ..job }.later(Duration::ZERO))
}

impl Deliverer {
    /// A job that has no outcome stays as the log has it, since the dispatcher is stopping.
    pub async fn step_batch(&self, jobs: Vec<Job>) -> Outcomes {
        let mut outcomes = Vec::with_capacity(jobs.len());
        self.try_step_batch(jobs, &mut outcomes).await;
        outcomes
    }

    async fn try_step_batch(&self, mut jobs: Vec<Job>, outcomes: &mut Outcomes) -> Option<()> {
        let current = self.subscriber.current();
        let limits = current.route.controls.batch;
        let (room, wait) = limits.map_or((0, Duration::ZERO), |limits| (limits.bytes, limits.wait));
        let is_ordered = current.route.order != Order::Unordered;
        let sizes = jobs.iter().map(|job| job.record.as_ref().map(|_| job.kept_bytes()));
        let bytes = COPIES * sizes.sum::<Option<usize>>().unwrap_or(room);
        let answers = self.subscriber.reachable.load(Ordering::Relaxed);
        let loan = self.subscriber.event_allowance.borrow(Need { bytes, answers, record: None });
        let loan = self.stopping.run_until_cancelled(loan).await?;

        jobs.sort_by_key(|job| job.offset);
        let (mut members, mut early, mut others) = (Vec::new(), Vec::new(), Vec::new());
        let (mut size, mut is_closed) = (1, false);
        for mut job in jobs {
            if !job.needs_subscriber() {
                others.push(job);
                continue;
            }
            if is_closed {
                outcomes.push(turn_away(job));
                continue;
            }
            let record = match job.record.take() {
                Some(record) => Some(record),
                None => self.read(self.position(job.offset)).await?,
            };
            let Some(record) = record else {
                outcomes.push((job.offset, job.settled()));
                continue;
            };
            if record.defect.is_some() {
                is_closed = is_ordered;
                others.push(Job { record: Some(record), ..job });
                continue;
            }
            if let Some(next) = self.unless_due(&record, &job) {
                is_closed = is_ordered;
                early.push((Job { cached: None, ..job }, next));
                continue;
            }
            let json = Batch::encode_item(&record.event, &current.route);
            size += json.len() + 1;
            // In order, a part of a split batch is retried by itself, or the splitting would start over.
            let attempts = |job: &Job| job.failed().map(|failed| failed.attempts);
            let is_apart = |first: &Member| {
                size > room || (is_ordered && attempts(&first.job) != attempts(&job))
            };
            is_closed = members.first().is_some_and(is_apart);
            let member = Member { job: Job { cached: None, ..job }, record, json };
            if is_closed {
                outcomes.push(turn_away(Job { record: Some(member.record), ..member.job }))
            } else {
                members.push(member)
            }
        }
        let is_blocked = self.send_members(members, &current, outcomes).await?;
        // The loan is given back first, since each of the others borrows what it needs.
        drop(loan);
        let parking = early.into_iter().map(|(mut job, next)| async move {
            self.store(&mut job, next).await;
            let mut delay = job.parked.as_ref().map(remaining).unwrap_or_default();
            // In order, the later events stand behind this one, and would each fall due just after its batch.
            if is_ordered && job.needs_subscriber() {
                (delay, job.has_gathered) = (delay.saturating_add(wait), true);
            }
            (job.offset, job.later(delay))
        });
        outcomes.extend(join_all(parking).await);
        if is_blocked {
            outcomes.extend(others.into_iter().map(|job| (job.offset, job.later(Duration::ZERO))));
        } else {
            let steps = iter(others).map(|job| self.step(job)).buffer_unordered(OTHERS_AT_ONCE);
            outcomes.extend(steps.collect::<Outcomes>().await);
        }
        Some(())
    }

    /// Makes one attempt, and returns also whether it was a reply that failed. The replies belong to no one
    /// event, so the whole batch stays in flight while they are retried.
    async fn attempt_batch(
        &self,
        cause: &Event,
        tried: &[Tried<'_>],
        batch: &Batch,
    ) -> Option<(Result<(), AttemptError>, bool)> {
        let mut replies = Replies::default();
        loop {
            let (failure, retryability) =
                match self.attempt(cause, tried, Some(batch), &mut replies).await? {
                    Err(AttemptError::Failed(failure, retryability)) if replies.are_pending() => {
                        (failure, retryability)
                    }
                    attempt => return Some((attempt, false)),
                };
            replies.attempts = replies.attempts.saturating_add(1);
            let current = self.subscriber.current();
            let Some(delay) =
                current.route.policy.delay(replies.attempts, retryability, fastrand::f64())
            else {
                let last = if retryability == Retryability::Loop {
                    retryability
                } else {
                    Retryability::Permanent
                };
                return Some((Err(AttemptError::Failed(failure, last)), true));
            };
            self.subscriber.log_failure(cause, replies.attempts, &failure);
            let rest = timeout(delay, self.subscriber.rerouted(&current));
            let _ = self.stopping.run_until_cancelled(rest).await?;
        }
    }

    /// Sends the members, and halves a batch for as long as its refusal would make dead letters. Returns
    /// whether an event waits for a retry that later ones must not overtake.
    async fn send_members(
        &self,
        members: Vec<Member>,
        current: &Arc<ActiveRoute>,
        outcomes: &mut Outcomes,
    ) -> Option<bool> {
        let (mut parts, mut is_blocked) = (vec![members], false);
        while let Some(mut part) = parts.pop() {
            // The event that is nearest to the end of its time to live stands for the batch.
            let cause =
                part.iter().map(|member| &member.record.event).min_by_key(|event| event.ttl());
            let Some(cause) = cause.filter(|_| !is_blocked) else {
                outcomes.extend(part.into_iter().map(|member| member.later(Duration::ZERO)));
                continue;
            };
            let batch =
                Batch::of(&Vec::from_iter(part.iter().map(|member| &*member.json)), current);
            let spent = part.iter().filter_map(|member| Some(member.job.failed()?.attempts)).max();
            let tried =
                Vec::from_iter(part.iter().map(|member| (&member.record, member.job.failed())));
            let (attempt, is_reply) = self.attempt_batch(cause, &tried, &batch).await?;
            if let Err(AttemptError::Failed(failure, retryability)) = &attempt
                && part.len() > 1
                && !is_reply
                && failure.status.is_some()
                && current
                    .route
                    .policy
                    .delay(spent.unwrap_or(0).saturating_add(1), *retryability, 0.0)
                    .is_none()
            {
                let second = part.split_off(part.len() / 2);
                parts.extend([second, part]);
                continue;
            }
            // With the same jitter, the events are retried together.
            let (chance, mut unsettled) = (fastrand::f64(), Vec::new());
            for mut member in part {
                let failed = member.job.failed();
                let next = self.after(
                    attempt.clone(),
                    &member.record,
                    failed,
                    &mut Replies::default(),
                    chance,
                );
                match next.delay() {
                    None => outcomes.push((member.job.offset, member.job.settled())),
                    Some(delay) => unsettled.push(async move {
                        self.store(&mut member.job, next).await;
                        (member.job.needs_subscriber(), member.later(delay))
                    }),
                }
            }
            for (is_retried, outcome) in join_all(unsettled).await {
                is_blocked |= is_retried && current.route.order != Order::Unordered;
                outcomes.push(outcome);
            }
        }
        Some(is_blocked)
    }
}
