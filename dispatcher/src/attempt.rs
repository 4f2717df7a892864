//! One attempt at the subscriber: waiting for its turn, sending, and forwarding the replies.

use std::sync::Arc;
use std::time::Duration;

use leat_channel::Failure;
use leat_event::Event;
use leat_platform::telemetry::{self, Span, SpanKind};
use tokio::time::{Instant, timeout};

use crate::controls::{Pass, Strikes};
use crate::delivery::Courier;
use crate::subscriber::Current;
use crate::{Outcome, Policy, Prospect, Request, Route, Target, span_for};

/// How often to look again at something that is unavailable.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

type Attempt = Result<(), (Failure, Prospect)>;

impl Courier {
    pub async fn attempt(&self, event: &Event) -> Option<Attempt> {
        let mut span = telemetry::is_on().then(|| self.span(event)).flatten();
        let traced = span.as_ref().map(|span| event.clone().with_traceparent(&span.traceparent()));
        let attempt = self.hand_over(traced.as_ref().unwrap_or(event)).await?;
        match &attempt {
            Ok(()) => self.subscriber.note_success(),
            Err((failure, _)) => {
                self.subscriber.note_failure(failure);
                span.iter_mut().for_each(|span| span.fail(&failure.message));
            }
        }
        Some(attempt)
    }

    fn span(&self, event: &Event) -> Option<Span> {
        let address = self.subscriber.current().route.subscriber.address().to_owned();
        let name = format!("deliver {}", self.subscriber.id);
        span_for(event, name, SpanKind::Client, ("url.full", address))
    }

    /// It succeeds only once the replies are with their own target.
    async fn hand_over(&self, event: &Event) -> Option<Attempt> {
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
        Some(Ok(()))
    }

    /// Sends to one of the route's targets, waiting for as long as that is unavailable or held.
    async fn send(
        &self,
        event: &Event,
        wants_reply: bool,
        pick: fn(&Route) -> Option<&dyn Target>,
    ) -> Option<Result<Vec<Event>, (Failure, Prospect)>> {
        let mut strikes = Strikes::default();
        loop {
            let current = self.subscriber.current();
            let Some(target) = pick(&current.route) else { return Some(Ok(Vec::new())) };
            let refusal = |why: String| {
                Some(Err((Failure::plain(target.address(), why), Prospect::Hopeless)))
            };
            let (slot, controls, mut pass) =
                (current.slots.acquire().await, &current.route.controls, None);
            if wants_reply && controls.hold_anything_back() {
                if controls.is_paused && !self.is_patient {
                    return refusal("it is paused; see `leat resume`".into());
                }
                let turn = Box::pin(self.stopping.run_until_cancelled(self.turn(&current)));
                let Some(granted) = turn.await? else { continue };
                pass = granted;
            }
            let started = Instant::now();
            let sent = target.deliver(self.request(&current.route, event, wants_reply));
            let Some(outcome) = current.moved.run_until_cancelled(sent).await else { continue };
            drop(slot);
            if wants_reply && !matches!(outcome, Outcome::Unavailable(_)) {
                self.subscriber.meters.attempt_time.observe(started.elapsed());
            }
            let is_held = pass.is_some_and(|own| {
                own.holds(&outcome, &mut strikes, current.route.policy.retry_after_max)
            });
            match outcome {
                Outcome::Accepted(replies) => return Some(Ok(replies)),
                Outcome::Failed(failure, _) if is_held => self.subscriber.note_hold(&failure),
                Outcome::Failed(failure, prospect) => return Some(Err((failure, prospect))),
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

    /// Waits for the controls to let an attempt go. `None` if the route has changed meanwhile.
    async fn turn(&self, current: &Arc<Current>) -> Option<Option<Pass<'_>>> {
        let (subscriber, controls) = (&self.subscriber, &current.route.controls);
        let granted = async {
            let pass = if controls.holds_when_down && self.is_patient {
                Some(subscriber.breaker.admit().await)
            } else {
                None
            };
            subscriber.pacer.wait(controls.interval).await;
            pass
        };
        tokio::select! {
            biased;
            () = subscriber.rerouted(current) => None,
            pass = granted, if !controls.is_paused => Some(pass),
        }
    }

    pub fn request<'a>(
        &'a self,
        route: &'a Route,
        event: &'a Event,
        wants_reply: bool,
    ) -> Request<'a> {
        let Route { policy: Policy { format, timeout, .. }, namespace, controls, .. } = route;
        Request {
            event,
            format: *format,
            wants_reply,
            namespace,
            credentials: controls.credentials.as_deref().filter(|_| wants_reply),
            timeout: *timeout,
            stopping: &self.stopping,
        }
    }
}
