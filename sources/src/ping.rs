//! PingSource: an event on a schedule.
//!
//! One task serves a source through all its edits, and stores each tick atomically with the
//! [`Clock`] that has passed it. So neither an edit nor a crash can lose a tick or fire it twice.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cloudevents::{EventBuilder, EventBuilderV10};
use jiff::{SignedDuration, Timestamp};
use leat_channel::{LeaseSpec, Providers};
use leat_event::{Event, InvalidEvent};
use leat_platform::Backoff;
use leat_platform::vital;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use crate::clock::{Clock, Due};
pub use crate::clock::{Parser, Ticks};
use crate::election::{Election, Role, Watermark, ago};
use crate::{Outbox, SpoolError};

pub const EVENT_TYPE: &str = "dev.knative.sources.ping";

/// Timers ignore the wall clock, which may jump, so it is read again at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);
/// A timer that is later than this has been through a suspension or a jump of the clock.
const LONGEST_DELAY: SignedDuration = SignedDuration::from_secs(60);
/// A new leader makes up for every missed tick within this much time, and for the latest one before
/// that.
const LONGEST_GAP: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ping {
    /// The schedule, including its time zone. An empty schedule never fires.
    pub schedule: String,
    pub source: String,
    pub content_type: String,
    pub data: Bytes,
    /// Knative's `ceOverrides`.
    pub extensions: BTreeMap<String, String>,
}

impl Ping {
    pub fn source_of(namespace: &str, name: &str) -> String {
        format!("/apis/v1/namespaces/{namespace}/pingsources/{name}")
    }

    /// The id follows from the source and the tick, so a receiver can recognise a repeat.
    fn event(&self, tick: Timestamp) -> Result<Event, InvalidEvent> {
        let id = Uuid::new_v5(&Uuid::NAMESPACE_URL, format!("{}#{tick}", self.source).as_bytes());
        let builder = EventBuilderV10::new().id(id).source(&self.source).ty(EVENT_TYPE);
        let event =
            Event::build(builder.time(tick.to_string()), &self.content_type, self.data.to_vec())?;
        Ok(event.with_overrides(&self.extensions))
    }
}

/// A running PingSource. Dropping it stops the ticks.
#[derive(Debug)]
pub struct Pinger {
    ping: watch::Sender<Ping>,
    lease: watch::Sender<Option<LeaseSpec>>,
    _task: AbortOnDropHandle<()>,
}

impl Pinger {
    /// Starts the ticks. With a `lease`, the replica that holds it fires for all.
    pub fn start(
        outbox: Arc<Outbox>,
        parse: Parser,
        ping: Ping,
        (lease, providers): (Option<LeaseSpec>, Arc<Providers>),
    ) -> Self {
        let ((ping, pings), (lease, leases)) = (watch::channel(ping), watch::channel(lease));
        let missed_until = Timestamp::now();
        let task = vital::spawn(async move {
            let (role, roles) = watch::channel(Role::Following);
            let (reached, marks) = watch::channel(None);
            let timer = Timer { outbox: &outbox, parse, pings, roles, reached, missed_until };
            tokio::join!(Election::new(&outbox, marks, role).run(leases, &providers), timer.run());
        });
        Self { ping, lease, _task: AbortOnDropHandle::new(task) }
    }

    pub fn lease(&self) -> Option<LeaseSpec> {
        self.lease.borrow().clone()
    }

    pub fn edit(&self, ping: Ping, lease: Option<LeaseSpec>) {
        self.ping.send_if_modified(|current| std::mem::replace(current, ping) != *current);
        self.lease.send_if_modified(|current| std::mem::replace(current, lease) != *current);
    }
}

struct Timer<'a> {
    outbox: &'a Outbox,
    parse: Parser,
    pings: watch::Receiver<Ping>,
    roles: watch::Receiver<Role>,
    /// Publishes the watermark from which the next leader goes on.
    reached: watch::Sender<Option<Watermark>>,
    /// The ticks up to this time passed while nobody could fire them.
    missed_until: Timestamp,
}

impl Timer<'_> {
    async fn run(mut self) {
        let mut clock = self.first_clock().await;
        let mut backoff = Backoff::default();
        loop {
            let next = match self.fire(&mut clock).await {
                Ok(next) => next,
                Err(why) => {
                    self.outbox.report(why.to_string());
                    backoff.wait().await;
                    continue;
                }
            };
            backoff.reset();
            let left = next.map(|tick| tick.duration_since(Timestamp::now()));
            let left = left.map(|left| Duration::try_from(left).unwrap_or_default());
            tokio::select! {
                Ok(()) = self.pings.changed() => {}
                Ok(()) = self.roles.changed() => {
                    self.missed_until = self.missed_until.max(ago(LONGEST_GAP));
                }
                () = tokio::time::sleep(left.unwrap_or_default().min(LONGEST_SLEEP)),
                    if left.is_some() => {}
                else => return,
            }
            let (now, has_slept) = (Timestamp::now(), left.is_some_and(|left| !left.is_zero()));
            if has_slept && next.is_some_and(|tick| now.duration_since(tick) > LONGEST_DELAY) {
                self.missed_until = now;
            }
            self.missed_until = self.missed_until.min(now);
        }
    }

    /// A source with no bookmark goes on after the last tick in its outbox, or else begins now.
    async fn first_clock(&self) -> Clock {
        if let Ok(clock) = serde_json::from_str(&self.outbox.state().bookmark) {
            return clock;
        }
        let last = self.outbox.last_event().await;
        let since = last.and_then(|event| event.text("time")?.parse().ok());
        Clock::new(&self.pings.borrow().schedule, since.unwrap_or(self.missed_until))
    }

    /// Stores the ticks that are due, and returns the next one that is this replica's to fire.
    async fn fire(&mut self, stored: &mut Clock) -> Result<Option<Timestamp>, SpoolError> {
        let ping = self.pings.borrow_and_update().clone();
        let role = self.roles.borrow_and_update().clone();
        let (mut clock, now) = (stored.clone(), Timestamp::now());
        clock.adjust(&ping.schedule, now);
        let due = match &role {
            Role::Following => Due::default(),
            Role::Alone(after) => clock.due(self.parse, Some(*after), self.missed_until, now),
            Role::Leading(mark) => {
                // A replica that is new to the source takes over what the others have missed.
                if let Some(mark) = mark.filter(|mark| mark.is_of(&ping.schedule))
                    && clock.earlier.is_none()
                {
                    clock.current.since = clock.current.since.min(mark.reached);
                }
                clock.due(self.parse, mark.map(|mark| mark.reached), self.missed_until, now)
            }
        };
        clock.fired = due.ticks.last().copied().or(clock.fired);
        let bookmark = serde_json::json!(clock).to_string();
        if bookmark != self.outbox.state().bookmark {
            let events: Result<_, _> = due.ticks.iter().map(|tick| ping.event(*tick)).collect();
            self.outbox.spool.push(events?, bookmark).await?;
        }
        if let Some((from, until)) = due.skipped.zip(due.ticks.first()) {
            tracing::warn!(
                source = self.outbox.channel.label(),
                %from,
                %until,
                "ticks passed while it was not running; only the latest of them fires"
            );
        }
        if clock.current != stored.current {
            self.outbox.channel.ingress_stats.restart_quiet();
        }
        if matches!(role, Role::Leading(_)) && due.next.is_none_or(|tick| tick > now) {
            self.reached.send_replace(Some(Watermark::new(clock.reached(), &ping.schedule)));
        }
        *stored = clock;
        Ok(due.next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tick_always_has_the_same_id() {
        let id = |name: &str, second: i64| {
            let ping = Ping { source: Ping::source_of("default", name), ..Ping::default() };
            ping.event(Timestamp::from_second(second).unwrap()).unwrap().id().into_owned()
        };
        assert_eq!(id("a", 60), "b2714ec8-31a3-5671-a035-4236c364d32b");
        assert_ne!(id("a", 60), id("a", 61));
        assert_ne!(id("a", 60), id("b", 60));
    }
}
