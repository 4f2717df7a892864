//! One attempt at the subscriber: waiting for its turn, sending, and forwarding the replies.

use std::sync::Arc;
use std::time::Duration;

use leat_channel::Failure;
use leat_event::Event;
use leat_event::kafka::PARTITION_KEY;
use leat_platform::telemetry::{self, Span, SpanKind};
use tokio::time::{Instant, timeout};

use crate::controls::Permit;
use crate::deliverer::Deliverer;
use crate::subscriber::ActiveRoute;
use crate::{Outcome, Policy, Request, Retryability, Route, span_for};

/// How often to look again at something that is unavailable.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// How long a reply that is under way may still take after its target changes, as when a flow gains
/// a step. If it were sent again at once, it would reach both targets.
const REPLY_GRACE: Duration = Duration::from_secs(5);

/// Why an event is not delivered.
pub(crate) enum AttemptError {
    Failed(Failure, Retryability),
    /// The sink is down. This does not count as one of the event's attempts.
    Held(Failure),
    /// The route's ordering changed while the event waited, so it has to be scheduled again.
    Reordered,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Deliver { is_retry: bool },
    ForwardReply,
}

impl Deliverer {
    pub async fn attempt(&self, event: &Event, is_retry: bool) -> Option<Result<(), AttemptError>> {
        let mut span = telemetry::is_on().then(|| self.span(event)).flatten();
        let traced = span.as_ref().map(|span| event.clone().with_traceparent(&span.traceparent()));
        let attempt = self.hand_over(traced.as_ref().unwrap_or(event), is_retry).await?;
        match &attempt {
            Ok(()) => self.subscriber.note_success(),
            Err(AttemptError::Failed(failure, _)) => self.subscriber.note_failure(failure),
            Err(AttemptError::Held(failure)) => self.subscriber.note_hold(failure),
            Err(AttemptError::Reordered) => {}
        }
        if let (Some(span), Err(AttemptError::Failed(failure, _) | AttemptError::Held(failure))) =
            (&mut span, &attempt)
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

    /// Sends the event and forwards its replies. It succeeds only once the reply target has
    /// accepted them all.
    async fn hand_over(&self, event: &Event, is_retry: bool) -> Option<Result<(), AttemptError>> {
        let replies = match self.send(event, Purpose::Deliver { is_retry }).await? {
            Ok(replies) => replies,
            Err(error) => return Some(Err(error)),
        };
        for reply in replies {
            let mut reply = reply.caused_by(event);
            if self.subscriber.current().route.controls.keeps_key
                && reply.get(PARTITION_KEY).is_none()
                && let Some(key) = event.text(PARTITION_KEY)
            {
                reply = reply.with_extension(PARTITION_KEY, &key);
            }
            if let Err(mut error) = Box::pin(self.send(&reply, Purpose::ForwardReply)).await? {
                if let AttemptError::Failed(failure, _) = &mut error {
                    failure.message.insert_str(0, "cannot forward the reply: ");
                }
                return Some(Err(error));
            }
        }
        Some(Ok(()))
    }

    /// Sends to one of the route's targets, waiting for as long as that is unavailable.
    async fn send(
        &self,
        event: &Event,
        purpose: Purpose,
    ) -> Option<Result<Vec<Event>, AttemptError>> {
        let (is_delivery, mut order) = (purpose != Purpose::ForwardReply, None);
        loop {
            let current = self.subscriber.current();
            let Route { subscriber, reply, controls, policy, .. } = &current.route;
            if is_delivery
                && self.waits_for_target
                && *order.get_or_insert(current.route.order) != current.route.order
            {
                return Some(Err(AttemptError::Reordered));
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
            let (slot, mut permit) = (current.slots.acquire().await, None);
            if let Purpose::Deliver { is_retry } = purpose
                && controls.hold_anything_back()
            {
                if controls.is_paused && !self.waits_for_target {
                    return refusal("it is paused; see `leat resume`".into());
                }
                let turn =
                    Box::pin(self.stopping.run_until_cancelled(self.turn(&current, is_retry)));
                let Some(granted) = turn.await? else { continue };
                permit = granted;
            }
            let started = Instant::now();
            let sent = target.deliver(self.request(&current.route, event, is_delivery));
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
            drop(slot);
            if is_delivery && !matches!(outcome, Outcome::Unavailable(_)) {
                self.subscriber.metrics.attempt_time.observe(started.elapsed());
            }
            let is_held =
                permit.is_some_and(|permit| permit.holds(&outcome, policy.retry_after_max));
            match outcome {
                Outcome::Accepted(replies) => return Some(Ok(replies)),
                Outcome::Failed(failure, _) if is_held => {
                    return Some(Err(AttemptError::Held(failure)));
                }
                Outcome::Failed(failure, retryability) => {
                    return Some(Err(AttemptError::Failed(failure, retryability)));
                }
                Outcome::Unavailable(_) if self.stopping.is_cancelled() => return None,
                Outcome::Unavailable(why) if !self.waits_for_target => return refusal(why),
                Outcome::Unavailable(why) => {
                    self.subscriber.note_waiting(why);
                    let rerouted = timeout(POLL_INTERVAL, self.subscriber.rerouted(&current));
                    let _ = Box::pin(self.stopping.run_until_cancelled(rerouted)).await?;
                }
            }
        }
    }

    /// Waits until the controls allow an attempt. Returns `None` if the caller has to ask again,
    /// because the route changed or the permit is stale.
    async fn turn(&self, current: &Arc<ActiveRoute>, is_retry: bool) -> Option<Option<Permit<'_>>> {
        let (subscriber, controls) = (&self.subscriber, &current.route.controls);
        let granted = async {
            let permit = if controls.holds_when_down && self.waits_for_target {
                Some(subscriber.breaker.admit(is_retry).await)
            } else {
                None
            };
            subscriber.pacer.wait(controls.interval).await;
            (!permit.as_ref().is_some_and(Permit::is_stale)).then_some(permit)
        };
        tokio::select! {
            biased;
            () = subscriber.rerouted(current) => None,
            granted = granted, if !controls.is_paused => granted,
        }
    }

    pub fn request<'a>(
        &'a self,
        route: &'a Route,
        event: &'a Event,
        is_for_subscriber: bool,
    ) -> Request<'a> {
        let Route { policy: Policy { format, timeout, .. }, namespace, controls, .. } = route;
        Request {
            event,
            format: *format,
            is_for_subscriber,
            wants_reply: is_for_subscriber && !controls.ignores_replies,
            namespace,
            credentials: controls.credentials.as_deref().filter(|_| is_for_subscriber),
            timeout: *timeout,
            stopping: &self.stopping,
        }
    }
}
