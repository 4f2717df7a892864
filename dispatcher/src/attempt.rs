//! One attempt at the subscriber: waiting for its turn, sending, and forwarding the replies.

use std::sync::Arc;
use std::time::Duration;

use leat_channel::Failure;
use leat_event::Event;
use leat_event::kafka::PARTITION_KEY;
use leat_platform::telemetry::{self, Span, SpanKind};
use tokio::time::{Instant, timeout};

use crate::controls::Permit;
use crate::delivery::Deliverer;
use crate::subscriber::ActiveRoute;
use crate::{Outcome, Policy, Request, Retryability, Route, span_for};

/// How often to look again at something that is unavailable.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// For a reply that is on its way when a flow gains a step. Sent again at once, it would go both ways.
const REPLY_GRACE: Duration = Duration::from_secs(5);

/// Why an event is not delivered.
pub(crate) enum AttemptError {
    Failed(Failure, Retryability),
    /// The sink is down, which is no attempt of the event's.
    Held(Failure),
    /// The order changed while it waited, and its turn has to be decided anew.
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

    /// It succeeds only once the replies are with their own target.
    async fn hand_over(&self, event: &Event, is_retry: bool) -> Option<Result<(), AttemptError>> {
        let replies = match self.send(event, Purpose::Deliver { is_retry }).await? {
            Ok(replies) => replies,
            Err(setback) => return Some(Err(setback)),
        };
        for reply in replies {
            let mut reply = reply.caused_by(event);
            if self.subscriber.current().route.controls.keeps_key
                && reply.get(PARTITION_KEY).is_none()
                && let Some(key) = event.text(PARTITION_KEY)
            {
                reply = reply.with_extension(PARTITION_KEY, &key);
            }
            if let Err(mut setback) = Box::pin(self.send(&reply, Purpose::ForwardReply)).await? {
                if let AttemptError::Failed(failure, _) = &mut setback {
                    failure.message.insert_str(0, "cannot forward the reply: ");
                }
                return Some(Err(setback));
            }
        }
        Some(Ok(()))
    }

    /// Sends to one of the route's targets, waiting for as long as that is unavailable.
    async fn send(
        &self,
        event: &Event,
        errand: Purpose,
    ) -> Option<Result<Vec<Event>, AttemptError>> {
        let (is_delivery, mut order) = (errand != Purpose::ForwardReply, None);
        loop {
            let current = self.subscriber.current();
            let Route { subscriber, reply, controls, policy, .. } = &current.route;
            if is_delivery
                && self.is_patient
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
            let (slot, mut pass) = (current.slots.acquire().await, None);
            if let Purpose::Deliver { is_retry } = errand
                && controls.hold_anything_back()
            {
                if controls.is_paused && !self.is_patient {
                    return refusal("it is paused; see `leat resume`".into());
                }
                let turn =
                    Box::pin(self.stopping.run_until_cancelled(self.turn(&current, is_retry)));
                let Some(granted) = turn.await? else { continue };
                pass = granted;
            }
            let started = Instant::now();
            let sent = target.deliver(self.request(&current.route, event, is_delivery));
            let (address, grace) = if is_delivery {
                (&current.subscriber, Duration::ZERO)
            } else {
                (&current.reply, REPLY_GRACE)
            };
            let outcome = address.unless_moved(&**target, grace, sent).await;
            // What an address that was left makes of it counts only if it took the event.
            let counts = |it: &Outcome| matches!(it, Outcome::Accepted(_)) || !address.is_left();
            let Some(outcome) = outcome.filter(counts) else { continue };
            drop(slot);
            if is_delivery && !matches!(outcome, Outcome::Unavailable(_)) {
                self.subscriber.meters.attempt_time.observe(started.elapsed());
            }
            let is_held = pass.is_some_and(|own| own.holds(&outcome, policy.retry_after_max));
            match outcome {
                Outcome::Accepted(replies) => return Some(Ok(replies)),
                Outcome::Failed(failure, _) if is_held => {
                    return Some(Err(AttemptError::Held(failure)));
                }
                Outcome::Failed(failure, prospect) => {
                    return Some(Err(AttemptError::Failed(failure, prospect)));
                }
                Outcome::Unavailable(_) if self.stopping.is_cancelled() => return None,
                Outcome::Unavailable(why) if !self.is_patient => return refusal(why),
                Outcome::Unavailable(why) => {
                    self.subscriber.note_waiting(why);
                    let rerouted = timeout(POLL_INTERVAL, self.subscriber.rerouted(&current));
                    let _ = Box::pin(self.stopping.run_until_cancelled(rerouted)).await?;
                }
            }
        }
    }

    /// Waits for the controls to let an attempt go. `None` if it has to ask again.
    async fn turn(&self, current: &Arc<ActiveRoute>, is_retry: bool) -> Option<Option<Permit<'_>>> {
        let (subscriber, controls) = (&self.subscriber, &current.route.controls);
        let granted = async {
            let pass = if controls.holds_when_down && self.is_patient {
                Some(subscriber.breaker.admit(is_retry).await)
            } else {
                None
            };
            subscriber.pacer.wait(controls.interval).await;
            (!pass.as_ref().is_some_and(Permit::is_stale)).then_some(pass)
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
