//! One step for several deliveries, which go to the subscriber in one request. Each event keeps its
//! own attempts, and is parked and given up by itself.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use leat_channel::{Offset, Record};

use crate::Order;
use crate::allowance::Need;
use crate::attempt::{AttemptError, Batch};
use crate::deliverer::Deliverer;
use crate::delivery::{Job, StepOutcome};
use crate::replies::Replies;
use crate::subscriber::ActiveRoute;

/// A batch is in memory as its records, as their JSON, and as the request's body.
const COPIES: usize = 3;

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

impl Deliverer {
    /// A job that has no outcome stays as the log has it, since the dispatcher is stopping.
    pub async fn step_batch(&self, jobs: Vec<Job>) -> Outcomes {
        let mut outcomes = Vec::with_capacity(jobs.len());
        self.try_step_batch(jobs, &mut outcomes).await;
        outcomes
    }

    async fn try_step_batch(&self, mut jobs: Vec<Job>, outcomes: &mut Outcomes) -> Option<()> {
        let current = self.subscriber.current();
        let room = current.route.controls.batch.map_or(0, |limits| limits.bytes);
        let sizes = jobs.iter().map(|job| job.record.as_ref().map(|_| job.kept_bytes()));
        let bytes = COPIES * sizes.sum::<Option<usize>>().unwrap_or(room);
        let answers = self.subscriber.reachable.load(Ordering::Relaxed);
        let loan = self.subscriber.event_allowance.borrow(Need { bytes, answers, record: None });
        let loan = self.stopping.run_until_cancelled(loan).await?;

        jobs.sort_by_key(|job| job.offset);
        let (mut members, mut others, mut size, mut is_closed) = (Vec::new(), Vec::new(), 1, false);
        for mut job in jobs {
            if !job.needs_subscriber() {
                others.push(job);
                continue;
            }
            if is_closed {
                outcomes.push((job.offset, job.later(Duration::ZERO)));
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
            if record.defect.is_some() || self.unless_due(&record, &job).is_some() {
                is_closed = current.route.order != Order::Unordered;
                others.push(Job { record: Some(record), ..job });
                continue;
            }
            let json = Batch::encode_item(&record.event, &current.route);
            size += json.len() + 1;
            // In order, a part of a split batch is retried by itself, or the splitting would start over.
            let attempts = |job: &Job| job.failed().map(|failed| failed.attempts);
            let is_apart = |first: &Member| {
                size > room
                    || (current.route.order != Order::Unordered
                        && attempts(&first.job) != attempts(&job))
            };
            is_closed = members.first().is_some_and(is_apart);
            let member = Member { job: Job { cached: None, ..job }, record, json };
            if is_closed {
                outcomes.push(member.later(Duration::ZERO))
            } else {
                members.push(member)
            }
        }
        let is_blocked = self.send_members(members, &current, outcomes).await?;
        // The loan is given back first, since each of these borrows what it needs. They come after the
        // batch, in case one has fallen due meanwhile.
        drop(loan);
        if is_blocked {
            outcomes.extend(others.into_iter().map(|job| (job.offset, job.later(Duration::ZERO))));
        } else {
            outcomes.extend(join_all(others.into_iter().map(|job| self.step(job))).await);
        }
        Some(())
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
            let attempt =
                self.attempt(cause, Some(&batch), spent.is_some(), &mut Replies::default()).await?;
            if let Err(AttemptError::Failed(failure, retryability)) = &attempt
                && part.len() > 1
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
