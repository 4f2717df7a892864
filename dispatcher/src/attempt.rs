//! One attempt at the subscriber: waiting for its turn, sending, and forwarding the replies.

use std::sync::Arc;
use std::time::Duration;

use leat_channel::Failure;
use leat_event::Event;
use leat_event::kafka::PARTITION_KEY;
use leat_platform::telemetry::{self, Span, SpanKind};
use parking_lot::Mutex;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, timeout};

use crate::controls::Permit;
use crate::deliverer::Deliverer;
use crate::replies::Replies;
use crate::subscriber::ActiveRoute;
use crate::{
    Outcome, Policy, RateTurn, ReplyMemory, Request, Retryability, Route, Sender, in_span, span_for,
};

/// How often to look again at something that is unavailable.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// How long a reply that is under way may still take after its target changes, as when a flow gains
/// a step. If it were sent again at once, it would reach both targets.
const REPLY_GRACE: Duration = Duration::from_secs(5);

/// Why an event is not delivered.
pub(crate) enum AttemptError {
    Failed(Failure, Retryability),
    /// The sink is down. This does not count as one of the event's attempts, and the next is
    /// not made before the wait that the sink has asked for.
    Held(Failure, Duration),
    /// No attempt was made, and the event has to be scheduled again after this delay. Either the
    /// route's ordering has changed, or the sink is down and no probe is due.
    Rescheduled(Duration),
}

/// What waiting for the right to make an attempt ends in.
enum Turn<'a> {
    Granted(Option<SemaphorePermit<'a>>, Option<Permit<'a>>, Option<RateTurn>),
    /// The route has changed, or the breaker's permit is stale.
    AskAgain,
    NotBefore(Instant),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Deliver { is_retry: bool },
    ForwardReply,
}

impl Deliverer {
    /// Sends the event, unless `replies` shows that the subscriber has it already, and forwards the
    /// replies. After a failure, `replies` holds those that are left.
    pub async fn attempt(
        &self,
        event: &Event,
        is_retry: bool,
        replies: &mut Replies,
    ) -> Option<Result<(), AttemptError>> {
        let mut span = telemetry::is_on().then(|| self.span(event)).flatten();
        let traced = span.as_ref().map(|span| in_span(event, span));
        let attempt = self.hand_over(traced.as_ref().unwrap_or(event), is_retry, replies).await?;
        match &attempt {
            Ok(()) => self.subscriber.note_success(),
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
        is_retry: bool,
        replies: &mut Replies,
    ) -> Option<Result<(), AttemptError>> {
        let memory = ReplyMemory::new(&self.subscriber.reply_allowance);
        if !replies.are_pending() {
            replies.events = match self
                .send(event, Purpose::Deliver { is_retry }, Some(&memory))
                .await?
            {
                Ok(events) => events.into_iter().map(|reply| self.as_reply(reply, event)).collect(),
                Err(error) => return Some(Err(error)),
            };
        }
        while let Some(reply) = replies.events.front() {
            if let Err(mut error) = Box::pin(self.send(reply, Purpose::ForwardReply, None)).await? {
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
        purpose: Purpose,
        reply_memory: Option<&ReplyMemory<'_>>,
    ) -> Option<Result<Vec<Event>, AttemptError>> {
        let (is_delivery, mut order) = (purpose != Purpose::ForwardReply, None);
        loop {
            let current = self.subscriber.current();
            let Route { subscriber, reply, controls, policy, .. } = &current.route;
            if is_delivery
                && self.waits_for_target
                && *order.get_or_insert(current.route.order) != current.route.order
            {
                return Some(Err(AttemptError::Rescheduled(Duration::ZERO)));
            }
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
            if let (Purpose::Deliver { is_retry }, None) = (purpose, &slot) {
                if controls.is_paused && !self.waits_for_target {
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
            let started = Instant::now();
            let sent = target.deliver(Request {
                rate_turn: rate_turn.as_ref(),
                reply_memory,
                ..self.request(&current, event, is_delivery)
            });
            let (address, grace) = if is_delivery {
                (&current.subscriber, Duration::ZERO)
            } else {
                (&current.reply, REPLY_GRACE)
            };
            let outcome = address.unless_moved(&**target, grace, sent).await;
            // The outcome from a retired address counts only if that address accepted the event.
            let counts = |outcome: &Outcome| {
                matches!(outcome, Outcome::Accepted(_)) || !address.is_retired()
            };
            let Some(outcome) = outcome.filter(counts) else { continue };
            drop((slot, rate_turn));
            if is_delivery && !matches!(outcome, Outcome::Unavailable(_)) {
                self.subscriber.metrics.attempt_time.observe(started.elapsed());
            }
            let held_for = permit.and_then(|permit| permit.holds(&outcome, policy.retry_after_max));
            match outcome {
                Outcome::Accepted(replies) => return Some(Ok(replies)),
                Outcome::Failed(failure, _) if let Some(asked) = held_for => {
                    return Some(Err(AttemptError::Held(failure, asked)));
                }
                Outcome::Failed(failure, retryability) => {
                    return Some(Err(AttemptError::Failed(failure, retryability)));
                }
                Outcome::Unavailable(_) if self.stopping.is_cancelled() => return None,
                Outcome::Unavailable(_) if current.tightened.is_cancelled() => {}
                Outcome::Unavailable(why) if !self.waits_for_target => return refusal(why),
                Outcome::Unavailable(why) => {
                    self.subscriber.note_waiting(why);
                    let rerouted = timeout(POLL_INTERVAL, self.subscriber.rerouted(&current));
                    let _ = Box::pin(self.stopping.run_until_cancelled(rerouted)).await?;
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
            if controls.holds_when_down && self.waits_for_target {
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
        is_for_subscriber: bool,
    ) -> Request<'a> {
        let Route { policy: Policy { format, timeout, .. }, namespace, controls, .. } =
            &current.route;
        Request {
            event,
            format: *format,
            is_for_subscriber,
            wants_reply: is_for_subscriber && !controls.ignores_replies,
            replies_return: controls.replies_return,
            namespace,
            sender: Sender { id: &self.subscriber.id, channel: &*self.subscriber.storage.events },
            credentials: controls.credentials.as_deref().filter(|_| is_for_subscriber),
            timeout: *timeout,
            stopping: &self.stopping,
            tightened: &current.tightened,
            rate_turn: None,
            reply_memory: None,
        }
    }
}
