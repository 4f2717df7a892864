//! One attempt at the subscriber: waiting for its turn, sending, and forwarding the replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use bytes::Bytes;
use leat_channel::{Failure, Record};
use leat_event::kafka::PARTITION_KEY;
use leat_event::{Event, json};
use leat_platform::telemetry::{self, Span, SpanKind};
use parking_lot::Mutex;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, timeout};

use crate::controls::Permit;
use crate::deliverer::Deliverer;
use crate::recording::Tried;
use crate::replies::Replies;
use crate::subscriber::ActiveRoute;
use crate::{
    AttemptKind, Outcome, Policy, RateTurn, ReplyMemory, Request, Retryability, Route, Sender,
    in_span, span_for,
};

/// How often to look again at something that is unavailable.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// How long a reply that is under way may still take after its target changes, as when a flow gains
/// a step. If it were sent again at once, it would reach both targets.
const REPLY_GRACE: Duration = Duration::from_secs(5);

/// Why an event is not delivered.
#[derive(Clone)]
pub(crate) enum AttemptError {
    Failed(Failure, Retryability),
    /// The subscriber has chosen to pass nothing on.
    Dropped(Failure),
    /// The sink is down. This does not count as one of the event's attempts, and the next is
    /// not made before the wait that the sink has asked for.
    Held(Failure, Duration),
    /// No attempt was made, and the event has to be scheduled again after this delay. Either the
    /// route has changed in its ordering or its batches, or the sink is down and no probe is due.
    Rescheduled(Duration),
}

/// What waiting for the right to make an attempt ends in.
enum Turn<'a> {
    Granted(Option<SemaphorePermit<'a>>, Option<Permit<'a>>, Option<RateTurn>),
    /// The route has changed, or the breaker's permit is stale.
    AskAgain,
    NotBefore(Instant),
}

#[derive(Clone, Copy)]
enum Purpose<'a> {
    Deliver { is_retry: bool, batch: Option<&'a Batch> },
    ForwardReply,
}

/// Events in the JSON batch format, as they are to be sent under one route.
pub(crate) struct Batch {
    body: Bytes,
    count: usize,
    route: Arc<ActiveRoute>,
}

impl Batch {
    pub fn encode_item(event: &Event, route: &Route) -> Vec<u8> {
        match route.controls.is_external {
            true => json::encode(&event.clone().without_internals()),
            false => json::encode(event),
        }
    }

    pub fn of(items: &[&[u8]], route: &Arc<ActiveRoute>) -> Self {
        Self { body: json::array_of(items).into(), count: items.len(), route: route.clone() }
    }
}

impl Deliverer {
    /// Sends the event, unless `replies` shows that the subscriber has it already, and forwards the
    /// replies. After a failure, `replies` holds those that are left. With a `batch`, the event stands for
    /// all of that as the cause of the replies.
    pub async fn attempt(
        &self,
        event: &Event,
        tried: &[Tried<'_>],
        batch: Option<&Batch>,
        replies: &mut Replies,
    ) -> Option<Result<(), AttemptError>> {
        let mut span = (telemetry::is_on() && batch.is_none()).then(|| self.span(event)).flatten();
        let traced = span.as_ref().map(|span| in_span(event, span));
        let is_retry =
            self.kind == AttemptKind::Redrive || tried.iter().any(|(_, failed)| failed.is_some());
        let purpose = Purpose::Deliver { is_retry, batch };
        let attempt =
            self.hand_over(traced.as_ref().unwrap_or(event), tried, purpose, replies).await?;
        match &attempt {
            Ok(()) => self.subscriber.note_success(batch.map_or(1, |batch| batch.count)),
            Err(AttemptError::Dropped(_)) => {
                self.subscriber.metrics.dropped.add(1);
                self.subscriber.note_success(0);
            }
            Err(AttemptError::Failed(failure, _)) => self.subscriber.note_failure(failure),
            Err(AttemptError::Held(failure, _)) => self.subscriber.note_hold(failure),
            Err(AttemptError::Rescheduled(_)) => {}
        }
        if let (
            Some(span),
            Err(AttemptError::Failed(failure, _) | AttemptError::Held(failure, _)),
        ) = (&mut span, &attempt)
        {
            span.fail(&failure.message);
        }
        Some(attempt)
    }

    fn span(&self, event: &Event) -> Option<Span> {
        let address = self.subscriber.current().route.subscriber.address().to_owned();
        let name = format!("deliver {}", self.subscriber.id);
        span_for(event, name, SpanKind::Client, ("url.full", address))
    }

    async fn hand_over(
        &self,
        event: &Event,
        tried: &[Tried<'_>],
        purpose: Purpose<'_>,
        replies: &mut Replies,
    ) -> Option<Result<(), AttemptError>> {
        let memory = ReplyMemory::new(&self.subscriber.reply_allowance);
        if !replies.are_pending() {
            replies.events = match self.send(event, tried, purpose, Some(&memory)).await? {
                Ok(events) => events.into_iter().map(|reply| self.as_reply(reply, event)).collect(),
                Err(error) => return Some(Err(error)),
            };
        }
        while let Some(reply) = replies.events.front() {
            if let Err(mut error) =
                Box::pin(self.send(reply, tried, Purpose::ForwardReply, None)).await?
            {
                if let AttemptError::Failed(failure, _) = &mut error {
                    failure.message.insert_str(0, "cannot forward the reply: ");
                }
                return Some(Err(error));
            }
            replies.events.pop_front();
            replies.attempts = 0;
        }
        Some(Ok(()))
    }

    fn as_reply(&self, reply: Event, cause: &Event) -> Event {
        let reply = reply.caused_by(cause);
        let wants_key = self.subscriber.current().route.controls.keeps_key
            && reply.get(PARTITION_KEY).is_none();
        match cause.text(PARTITION_KEY).filter(|_| wants_key) {
            Some(key) => reply.with_extension(PARTITION_KEY, &key),
            None => reply,
        }
    }

    /// Sends to one of the route's targets, waiting for as long as that is unavailable.
    async fn send(
        &self,
        event: &Event,
        tried: &[Tried<'_>],
        purpose: Purpose<'_>,
        reply_memory: Option<&ReplyMemory<'_>>,
    ) -> Option<Result<Vec<Event>, AttemptError>> {
        let (is_delivery, mut order) = (!matches!(purpose, Purpose::ForwardReply), None);
        loop {
            let current = self.subscriber.current();
            let Route { subscriber, reply, controls, policy, .. } = &current.route;
            if is_delivery
                && self.waits_for_target()
                && *order.get_or_insert(current.route.order) != current.route.order
            {
                return Some(Err(AttemptError::Rescheduled(Duration::ZERO)));
            }
            let batch = match (purpose, controls.batch) {
                (Purpose::Deliver { batch: Some(batch), .. }, _)
                    if Arc::ptr_eq(&batch.route, &current) =>
                {
                    Some(batch.body.clone())
                }
                (Purpose::Deliver { batch: Some(_), .. }, _) => {
                    return Some(Err(AttemptError::Rescheduled(Duration::ZERO)));
                }
                // A probe or a redrive has one event, and the sink still expects a batch.
                (Purpose::Deliver { .. }, Some(_)) => {
                    Some(Batch::of(&[&Batch::encode_item(event, &current.route)], &current).body)
                }
                _ => None,
            };
            let Some(target) = (if is_delivery { Some(subscriber) } else { reply.as_ref() }) else {
                return Some(Ok(Vec::new()));
            };
            let refusal = |why: String| {
                Some(Err(AttemptError::Failed(
                    Failure::plain(target.address(), why),
                    Retryability::Permanent,
                )))
            };
            let is_free = is_delivery && !controls.hold_anything_back();
            let (mut slot, mut permit, mut rate_turn) =
                (is_free.then(|| self.subscriber.slots.try_take()).flatten(), None, None);
            if let (Purpose::Deliver { is_retry, .. }, None) = (purpose, &slot) {
                if controls.is_paused && !self.waits_for_target() {
                    return refusal("it is paused; see `leat resume`".into());
                }
                let turn =
                    Box::pin(self.stopping.run_until_cancelled(self.turn(&current, is_retry)));
                (slot, permit, rate_turn) = match turn.await? {
                    Turn::Granted(slot, permit, turn) => (slot, permit, Some(Mutex::new(turn))),
                    Turn::AskAgain => continue,
                    Turn::NotBefore(due) => {
                        return Some(Err(AttemptError::Rescheduled(due - Instant::now())));
                    }
                };
            }
            let (started, status) = (Instant::now(), AtomicU16::new(0));
            let sent = target.deliver(Request {
                batch: batch.as_ref(),
                rate_turn: rate_turn.as_ref(),
                reply_memory,
                status: Some(&status),
                ..self.request(
                    &current,
                    event,
                    tried.first().map(|(record, _)| *record),
                    is_delivery,
                )
            });
            let (address, grace) = if is_delivery {
                (&current.subscriber, Duration::ZERO)
            } else {
                (&current.reply, REPLY_GRACE)
            };
            let outcome = address.unless_moved(&**target, grace, sent).await;
            // The outcome from a retired address counts only if that address accepted the event.
            let counts = |outcome: &Outcome| {
                matches!(outcome, Outcome::Accepted(_) | Outcome::Dropped(_))
                    || !address.is_retired()
            };
            let Some(mut outcome) = outcome.filter(counts) else { continue };
            // The response may quote one event of a batch, and would outlast its erasure under the others.
            if let (Outcome::Failed(failure, _), [_, _, ..]) = (&mut outcome, tried) {
                failure.response.clear();
            }
            drop((slot, rate_turn));
            if is_delivery && !matches!(outcome, Outcome::Unavailable(_)) {
                self.subscriber.metrics.attempt_time.observe(started.elapsed());
            }
            let held_for = permit.and_then(|permit| permit.holds(&outcome, policy.retry_after_max));
            if is_delivery && (controls.keeps_history || self.is_notable(tried, &outcome)) {
                let answer = (&outcome, status.load(Ordering::Relaxed));
                Box::pin(self.record(tried, answer, started.elapsed(), controls.keeps_history))
                    .await;
            }
            match outcome {
                Outcome::Accepted(replies) => return Some(Ok(replies)),
                Outcome::Dropped(_) if !is_delivery => return Some(Ok(Vec::new())),
                Outcome::Dropped(why) => {
                    return Some(Err(AttemptError::Dropped(Failure::plain(target.address(), why))));
                }
                Outcome::Failed(failure, _)
                    if failure.status == Some(410) && is_delivery && controls.is_external =>
                {
                    self.subscriber.note_gone(address, &failure)
                }
                Outcome::Failed(failure, _) if let Some(asked) = held_for => {
                    return Some(Err(AttemptError::Held(failure, asked)));
                }
                Outcome::Failed(failure, retryability) => {
                    return Some(Err(AttemptError::Failed(failure, retryability)));
                }
                Outcome::Unavailable(_) if self.stopping.is_cancelled() => return None,
                Outcome::Unavailable(_) if current.tightened.is_cancelled() => {}
                Outcome::Unavailable(why) if !self.waits_for_target() => return refusal(why),
                Outcome::Unavailable(why) => {
                    self.subscriber.note_waiting(why);
                    let news = async {
                        tokio::select! {
                            () = self.subscriber.rerouted(&current) => {}
                            () = target.becomes_available() => {}
                        }
                    };
                    let _ =
                        Box::pin(self.stopping.run_until_cancelled(timeout(POLL_INTERVAL, news)))
                            .await?;
                }
            }
        }
    }

    /// Waits until the limits and the controls allow an attempt under this route. The rate comes
    /// last, since attempts that waited for anything after it would start in a burst.
    async fn turn(&self, current: &Arc<ActiveRoute>, is_retry: bool) -> Turn<'_> {
        let (subscriber, controls) = (&self.subscriber, &current.route.controls);
        let granted = async {
            let mut permit = None;
            if controls.holds_when_down && self.waits_for_target() {
                match subscriber.breaker.admit(is_retry).await {
                    Ok(admitted) => permit = Some(admitted),
                    Err(due) => return Turn::NotBefore(due),
                }
            }
            let is_stale = || permit.as_ref().is_some_and(Permit::is_stale);
            let slot = subscriber.slots.take().await;
            if is_stale() {
                return Turn::AskAgain;
            }
            let turn = subscriber.pacer.take_turn(controls.interval).await;
            if is_stale() { Turn::AskAgain } else { Turn::Granted(slot, permit, turn) }
        };
        tokio::select! {
            biased;
            () = subscriber.rerouted(current) => Turn::AskAgain,
            granted = granted, if !controls.is_paused => granted,
        }
    }

    pub fn request<'a>(
        &'a self,
        current: &'a ActiveRoute,
        event: &'a Event,
        cause: Option<&'a Record>,
        is_for_subscriber: bool,
    ) -> Request<'a> {
        let Route {
            policy: Policy { format, timeout, .. },
            namespace,
            identity,
            controls,
            reply,
            ..
        } = &current.route;
        Request {
            event,
            batch: None,
            is_external: is_for_subscriber && controls.is_external,
            format: *format,
            is_for_subscriber,
            wants_reply: is_for_subscriber && !controls.ignores_replies,
            takes_bare_reply: false,
            routes_replies: is_for_subscriber && !controls.ignores_replies && reply.is_some(),
            replies_return: controls.replies_return,
            namespace,
            sender: Some(Sender {
                id: &self.subscriber.id,
                channel: &*self.subscriber.storage.events,
                is_draining: controls.is_draining,
                is_redrive: !self.waits_for_target(),
                is_replay: self.kind == AttemptKind::Replay,
                cause,
            }),
            identity: Some(identity),
            caller_token: None,
            depth: 0,
            credentials: controls.credentials.as_deref().filter(|_| is_for_subscriber),
            timeout: *timeout,
            stopping: &self.stopping,
            tightened: &current.tightened,
            rate_turn: None,
            reply_memory: None,
            status: None,
        }
    }
}
