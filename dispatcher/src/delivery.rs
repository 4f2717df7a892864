//! One step in the life of a delivery: an attempt, and its consequence made durable.
//!
//! ```text
//! subscriber ──out of attempts──▶ dead-letter sink ──out of attempts──▶ dead-letter queue
//! ```
//!
//! Every move along that line, and every retry, goes through a durable [`Parked`] entry.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_channel::{
    Burial, DeadLetter, Failure, LogError, Offset, Parked, Partition, Position, Record, Stage,
};
use leat_event::Event;
use leat_platform::Backoff;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::{Outcome, Prospect, Request, Route, Subscriber, Target};

/// How often to look again at something that is unavailable.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Job {
    pub offset: Offset,
    /// `None` when it has to be read from the log.
    pub record: Option<Record>,
    /// `None` before the first failure.
    pub parked: Option<Parked>,
}

impl Job {
    pub fn kept_bytes(&self) -> usize {
        self.record.as_ref().map_or(0, |record| record.event.stored_len())
    }
}

#[derive(Debug)]
pub(crate) enum Verdict {
    Settled,
    Parked {
        job: Box<Job>,
        delay: Duration,
    },
    /// The lane is stopping, and the delivery stays as the log has it.
    None,
}

/// What an attempt calls for.
enum Next {
    Settle,
    Park {
        stage: Stage,
        attempts: u32,
        failure: Arc<Failure>,
        delay: Duration,
    },
    /// Nothing happened, so there is nothing to store.
    Postpone,
}

type Attempt = Result<(), (Failure, Prospect)>;

#[derive(Debug)]
pub(crate) struct Courier {
    pub subscriber: Arc<Subscriber>,
    pub partition: Partition,
    pub stopping: CancellationToken,
}

impl Courier {
    pub async fn step(&self, job: Job) -> (Offset, Verdict) {
        (job.offset, self.try_step(job).await.unwrap_or(Verdict::None))
    }

    /// `None`, here and below, means that the lane stopped while there was nothing to do but wait.
    async fn try_step(&self, job: Job) -> Option<Verdict> {
        let Job { offset, record, mut parked } = job;
        let position = Position { partition: self.partition, offset };
        let record = match record {
            Some(record) => Some(record),
            None => Box::pin(self.read(position)).await?,
        };
        let Some(record) = record else { return Some(Verdict::Settled) };
        // The rare paths are boxed, which keeps the future of a plain delivery small.
        let next = match &parked {
            None => self.to_subscriber(&record.event, 0).await?,
            Some(parked) => match parked.stage {
                Stage::Subscriber => self.to_subscriber(&record.event, parked.attempts).await?,
                Stage::DeadLetterSink { attempts } => {
                    Box::pin(self.to_dead_letter_sink(&record.event, parked, attempts)).await
                }
                Stage::DeadLetterQueue => Box::pin(self.to_queue(position, &record, parked)).await,
            },
        };
        let delay = match next {
            Next::Settle => return Some(Verdict::Settled),
            Next::Postpone => POLL_INTERVAL,
            Next::Park { stage, attempts, failure, delay } => {
                let parked_at = Timestamp::now();
                let due = parked_at.checked_add(delay).unwrap_or(Timestamp::MAX);
                let entry = parked.insert(Parked { stage, attempts, failure, parked_at, due });
                let Subscriber { id, log, .. } = &*self.subscriber;
                Box::pin(self.persist("park a retry", || log.park(id, position, entry.clone())))
                    .await?;
                delay
            }
        };
        Some(Verdict::Parked { job: Box::new(Job { offset, record: Some(record), parked }), delay })
    }

    async fn to_subscriber(&self, event: &Event, spent: u32) -> Option<Next> {
        let Err((failure, prospect)) = self.attempt(event).await? else {
            return Some(Next::Settle);
        };
        let attempts = spent.saturating_add(1);
        let current = self.subscriber.current();
        let delay = current.route.policy.delay(attempts, prospect, fastrand::f64());
        let error = format!("{}: {}", failure.destination, failure.message);
        if let Some(times) = self.subscriber.note_failure(&error) {
            let subscriber = &self.subscriber.label;
            tracing::warn!(subscriber, id = ?event.id(), attempts, error, times, "delivery failed");
        }
        let stage = match (delay, &current.route.dead_letter_sink) {
            (Some(_), _) => Stage::Subscriber,
            (None, Some(_)) if prospect != Prospect::Loop => Stage::DeadLetterSink { attempts: 0 },
            (None, _) => Stage::DeadLetterQueue,
        };
        Some(Next::Park {
            stage,
            attempts,
            failure: failure.into(),
            delay: delay.unwrap_or_default(),
        })
    }

    /// An attempt succeeds only once its replies are with their own target.
    async fn attempt(&self, event: &Event) -> Option<Attempt> {
        let replies = match self.send(event, true, |route| Some(&*route.subscriber)).await? {
            Ok(replies) => replies,
            Err(failed) => return Some(Err(failed)),
        };
        for reply in replies {
            let reply = reply.caused_by(event);
            let forwarded = Box::pin(self.send(&reply, false, |route| route.reply.as_deref()));
            if let Err((mut failure, prospect)) = forwarded.await? {
                failure.message.insert_str(0, "cannot forward the reply: ");
                return Some(Err((failure, prospect)));
            }
        }
        self.subscriber.note_success();
        Some(Ok(()))
    }

    /// Sends to one of the route's targets, waiting for as long as that is unavailable.
    async fn send(
        &self,
        event: &Event,
        wants_reply: bool,
        pick: fn(&Route) -> Option<&dyn Target>,
    ) -> Option<Result<Vec<Event>, (Failure, Prospect)>> {
        loop {
            let current = self.subscriber.current();
            let Some(target) = pick(&current.route) else { return Some(Ok(Vec::new())) };
            let slot = current.slots.acquire().await;
            let why = match request(target, &current.route, event, wants_reply).await {
                Outcome::Accepted(replies) => return Some(Ok(replies)),
                Outcome::Failed(failure, prospect) => return Some(Err((failure, prospect))),
                Outcome::Unavailable(why) => why,
            };
            drop(slot);
            if self.subscriber.note_failure(&why).is_some() {
                tracing::warn!(subscriber = self.subscriber.label, why, "events are waiting");
            }
            let mut routes = self.subscriber.current.subscribe();
            let rerouted =
                timeout(POLL_INTERVAL, routes.wait_for(|new| !Arc::ptr_eq(new, &current)));
            Box::pin(self.stopping.run_until_cancelled(async { drop(rerouted.await) })).await?;
        }
    }

    /// An unavailable sink postpones the event instead of holding a slot that others could use.
    async fn to_dead_letter_sink(&self, event: &Event, parked: &Parked, spent: u32) -> Next {
        let route = &self.subscriber.current().route;
        let move_to = |stage: Stage, delay: Duration| Next::Park {
            stage,
            attempts: parked.attempts,
            failure: parked.failure.clone(),
            delay,
        };
        let Some(sink) = &route.dead_letter_sink else {
            return move_to(Stage::DeadLetterQueue, Duration::ZERO);
        };
        let Failure { destination, status, response, .. } = &*parked.failure;
        let letter = (event.clone())
            .with_extension("knativeerrordest", destination)
            .with_extension("knativeerrorcode", &status.unwrap_or(500).to_string())
            .with_extension("knativeerrordata", response);
        match request(&**sink, route, &letter, false).await {
            Outcome::Accepted(_) => {
                self.report_burial(event, parked, sink.address());
                Next::Settle
            }
            Outcome::Unavailable(why) => {
                self.report_trouble("reach the dead-letter sink", &why);
                Next::Postpone
            }
            Outcome::Failed(failure, prospect) => {
                self.report_trouble("deliver to the dead-letter sink", &failure.message);
                let attempts = spent.saturating_add(1);
                match route.policy.delay(attempts, prospect, fastrand::f64()) {
                    Some(delay) => move_to(Stage::DeadLetterSink { attempts }, delay),
                    None => move_to(Stage::DeadLetterQueue, Duration::ZERO),
                }
            }
        }
    }

    async fn to_queue(&self, position: Position, record: &Record, parked: &Parked) -> Next {
        let burial = Burial {
            subscriber: self.subscriber.id.clone(),
            position,
            stored_at: record.stored_at,
            buried_at: Timestamp::now(),
            attempts: parked.attempts,
            failure: parked.failure.clone(),
        };
        if let Err(error) =
            self.subscriber.log.bury(DeadLetter { event: record.event.clone(), burial }).await
        {
            self.report_trouble("store a dead letter", &error.to_string());
            return Next::Postpone;
        }
        self.report_burial(&record.event, parked, "the built-in queue");
        Next::Settle
    }

    /// The inner `None` is a record that damage or the backend's own retention has taken.
    async fn read(&self, position: Position) -> Option<Option<Record>> {
        let page = self.persist("read an event", || self.subscriber.log.read(position, 1)).await?;
        let record = page.records.into_iter().find(|record| record.offset == position.offset);
        if record.is_none() {
            let subscriber = &self.subscriber.label;
            tracing::error!(subscriber, ?position, "an undelivered event is no longer in the log");
        }
        Some(record)
    }

    /// Calls the log until it works.
    async fn persist<T, F>(&self, action: &str, call: impl Fn() -> F) -> Option<T>
    where
        F: Future<Output = Result<T, LogError>>,
    {
        let mut backoff = Backoff::default();
        loop {
            match call().await {
                Ok(value) => return Some(value),
                Err(error) => self.report_trouble(action, &error.to_string()),
            }
            self.stopping.run_until_cancelled(sleep(backoff.next_delay())).await?;
        }
    }

    fn report_burial(&self, event: &Event, parked: &Parked, to: &str) {
        if let Some(times) = self.subscriber.burials.note() {
            let (subscriber, id, error) =
                (&self.subscriber.label, event.id(), &parked.failure.message);
            tracing::warn!(
                subscriber,
                ?id,
                attempts = parked.attempts,
                error,
                to,
                times,
                "dead-lettered"
            );
        }
    }

    fn report_trouble(&self, action: &str, error: &str) {
        if let Some(times) = self.subscriber.troubles.note() {
            let subscriber = &self.subscriber.label;
            tracing::warn!(subscriber, error, times, "cannot {action}; the event is kept");
        }
    }
}

async fn request(target: &dyn Target, route: &Route, event: &Event, wants_reply: bool) -> Outcome {
    let Route { policy, namespace, .. } = route;
    let delivered =
        target.deliver(Request { event, format: policy.format, wants_reply, namespace });
    timeout(policy.timeout, delivered).await.unwrap_or_else(|_| {
        let message = format!("no answer within the timeout of {:?}", policy.timeout);
        Outcome::failed(target, message, Prospect::Retry(None))
    })
}
