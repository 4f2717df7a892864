//! Watches for subscribers whose events stand still, whatever the cause, and says why if it can.
//!
//! The backlog is read from the log and not from the router, so the watch also notices a fault in
//! routing or dispatching.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use jiff::Timestamp;
use leat_channel::{Health, LogError, Offset, Partition, Position, SubscriberId, WarningKind};
use leat_dispatcher::{Order, Reachability, Subscriber};
use leat_platform::vital;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::inspect::{Backlog, Effort};
use crate::{Channel, Stall, StallReason};

/// A backlog of which nothing has been settled for this long is a stall.
const PATIENCE: Duration = Duration::from_secs(30);
const INTERVAL: Duration = Duration::from_secs(5);

/// What the watch last saw of a subscriber.
struct Sighting {
    settled: u64,
    /// This shows progress that another replica has made.
    oldest: Option<Timestamp>,
    /// Nothing has moved since this time.
    since: Timestamp,
    /// The ends of the log, if the subscriber had no backlog below them.
    empty_at: Option<Vec<Position>>,
}

/// For each partition with unread records: the offset that is to be read next, and since when.
type Marks = HashMap<Partition, (Offset, Instant)>;

async fn watch(channel: Weak<Channel>) {
    let (mut sightings, mut all_marks) = (HashMap::new(), HashMap::<SubscriberId, Marks>::new());
    loop {
        let previous = Timestamp::now();
        sleep(INTERVAL).await;
        let Some(channel) = channel.upgrade() else { return };
        Box::pin(channel.refresh_dedup()).await;
        let ids = channel.subscribers();
        let mut earlier = std::mem::take(&mut sightings);
        all_marks.retain(|id, _| channel.has_subscriber(id));
        channel.stalls.lock().retain(|id, _| channel.has_subscriber(id));
        let ends = match ids.is_empty() {
            true => Ok(Vec::new()),
            false => in_time(channel.log.known_ends()).await,
        };
        for subscriber in ids.iter().filter_map(|id| channel.subscriber(id)) {
            let last = earlier.remove(subscriber.id());
            let (sighting, stall) = channel
                .look_at(&subscriber, last, ends.as_deref().map_err(Clone::clone), previous)
                .await;
            let mut stall = stall.map(|stall| (Some(sighting.settled), stall));
            if let (None, Ok(ends @ [_, _, ..])) = (&stall, ends.as_deref()) {
                let marks = all_marks.entry(subscriber.id().clone()).or_default();
                let partial = channel.look_at_partitions(&subscriber, marks, ends).await;
                stall = partial.map(|stall| (None, stall));
            }
            channel.note_stall(subscriber.id(), stall);
            sightings.insert(subscriber.id().clone(), sighting);
        }
    }
}

async fn in_time<T>(read: impl Future<Output = Result<T, LogError>>) -> Result<T, LogError> {
    timeout(PATIENCE, read)
        .await
        .unwrap_or_else(|_| Err(LogError::new("its storage does not answer")))
}

impl Channel {
    /// Starts the watch, which ends when the channel is halted or dropped.
    pub(crate) fn watch_for_stalls(self: &Arc<Self>) {
        *self.stall_watch.lock() =
            Some(AbortOnDropHandle::new(vital::spawn(watch(Arc::downgrade(self)))));
    }

    /// Returns why the subscriber's events have stood still for 30 s, if they have.
    pub fn stall(&self, id: &SubscriberId) -> Option<Stall> {
        let (settled, stall) = self.stalls.lock().get(id)?.clone();
        let now = self.subscriber(id)?.metrics.progress();
        settled.is_none_or(|settled| settled == now).then_some(stall)
    }

    /// `previous` is the time of the last look.
    async fn look_at(
        &self,
        subscriber: &Subscriber,
        last: Option<Sighting>,
        ends: Result<&[Position], LogError>,
        previous: Timestamp,
    ) -> (Sighting, Option<Stall>) {
        let (settled, now) = (subscriber.metrics.progress(), Timestamp::now());
        let moving = |empty_at| (Sighting { settled, oldest: None, since: now, empty_at }, None);
        let last =
            last.unwrap_or(Sighting { settled, oldest: None, since: previous, empty_at: None });
        // Neither a busy subscriber nor an idle one costs a read.
        if last.settled != settled
            || (subscriber.has_attempts_under_way() && subscriber.route().subscriber.takes_long())
        {
            return moving(None);
        }
        if last.empty_at.as_deref().is_some_and(|empty_at| ends == Ok(empty_at)) {
            return moving(last.empty_at);
        }
        let read =
            async { self.backlog_below(ends.clone()?, subscriber.id(), Effort::Glance).await };
        let backlog = in_time(read).await;
        if let Ok(Backlog { events: 0, is_estimate, .. }) = backlog {
            return moving(ends.ok().filter(|_| !is_estimate).map(<[_]>::to_vec));
        }
        // Events that are not due, or have only just fallen due, do not stand still.
        if let Ok(Backlog { retrying: 0, oldest, due_since: Some(due), .. }) = backlog
            && oldest != Some(due)
            && due > previous
        {
            return moving(None);
        }
        let oldest = backlog.as_ref().map_or(last.oldest, |backlog| backlog.oldest);
        let since = match oldest {
            Some(stored_at) if oldest != last.oldest => stored_at.clamp(previous.min(now), now),
            _ => last.since.min(now),
        };
        let waited = now.duration_since(since).unsigned_abs();
        let stall =
            (waited >= PATIENCE).then(|| self.explain_stall(subscriber, backlog, Some(waited)));
        (Sighting { settled, oldest, since, empty_at: None }, stall)
    }

    /// Finds partitions in which no attempt is made, which the progress of the others would hide.
    async fn look_at_partitions(
        &self,
        subscriber: &Subscriber,
        marks: &mut Marks,
        ends: &[Position],
    ) -> Option<Stall> {
        let (earlier, mut stuck) = (std::mem::take(marks), Vec::new());
        for reader in self.router.readers() {
            if let Some(end) = ends.iter().find(|end| end.partition == reader.partition)
                && let Some((live, _)) = reader.snapshot(subscriber.id())
                && let progress = live.checkpoint.progress
                && progress.in_flight.is_empty()
                && progress.next < end.offset
            {
                let same = earlier.get(&end.partition).filter(|(next, _)| *next == progress.next);
                let since = same.map_or_else(Instant::now, |(_, since)| *since);
                marks.insert(end.partition, (progress.next, since));
                stuck.extend((since.elapsed() >= PATIENCE).then_some(*end));
            }
        }
        let first = stuck.first()?.partition;
        let backlog = in_time(self.backlog_below(&stuck, subscriber.id(), Effort::Glance)).await;
        let is_due = |backlog: &Backlog| {
            backlog
                .due_since
                .is_none_or(|due| due <= Timestamp::now() - PATIENCE || backlog.oldest == Some(due))
        };
        if backlog.as_ref().is_ok_and(|backlog| backlog.events == 0 || !is_due(backlog)) {
            return None;
        }
        let Stall { reason, cause } = self.explain_stall(subscriber, backlog, None);
        Some(Stall { reason, cause: format!("in partition {first}, {cause}") })
    }

    /// `waited` is `None` if only some partitions stand still.
    fn explain_stall(
        &self,
        subscriber: &Subscriber,
        backlog: Result<Backlog, LogError>,
        waited: Option<Duration>,
    ) -> Stall {
        use StallReason as Reason;
        let (id, route) = (subscriber.id(), subscriber.route());
        let Backlog { events, retrying, delayed, next_retry, .. } =
            backlog.clone().unwrap_or_default();
        let failure = match subscriber.reachability() {
            Reachability::Failing(why) => Some(why),
            Reachability::Untried | Reachability::Reachable => None,
        };
        // Unless order holds them back, retries explain only their own wait.
        let waits_for_retry = retrying > 0
            && next_retry.is_some_and(|due| due > Timestamp::now() - PATIENCE)
            && (retrying + delayed == events
                || route.order != Order::Unordered
                || subscriber.is_at_parked_limit());
        // In strict order, the oldest retry holds back those that are due before it.
        let waits_for_retry = waits_for_retry || (route.order == Order::Strict && retrying > 1);
        let (reason, cause) = if route.controls.is_paused {
            (Reason::Paused, "it is paused".into())
        } else if let Some(older) = self.predecessor(id) {
            (Reason::Order, format!("its events follow those of {older}"))
        } else if let Some(why) = self.storage_trouble(subscriber) {
            (Reason::Storage, why)
        } else if let Err(why) = backlog {
            (Reason::Storage, why.to_string())
        } else if let Some(why) = subscriber.waits_for() {
            (Reason::Sink, why)
        } else if !route.controls.interval.is_zero()
            && waited.is_some_and(|waited| waited < route.controls.interval + PATIENCE)
        {
            (Reason::RateLimit, "it waits for its next turn under leat.dev/rate-limit".into())
        } else if subscriber.last_failure().is_some_and(|at| at.elapsed() < PATIENCE)
            || waits_for_retry
        {
            let why = failure.map(|why| format!("; the last failure: {why}")).unwrap_or_default();
            (Reason::Retry, format!("its events have failed, and wait for their retries{why}"))
        } else if waited.is_some() && subscriber.has_attempts_under_way() {
            (
                Reason::NoAnswer,
                format!(
                    "{} has not answered its deliveries, or has no instance ready for them",
                    route.subscriber.address()
                ),
            )
        } else if delayed > 0 && subscriber.is_at_parked_limit() {
            (
                Reason::Delay,
                "no more delayed events can be parked, so later ones wait behind them".into(),
            )
        } else if subscriber.waits_for_memory() {
            (Reason::Memory, "other deliveries hold the memory that its events need".into())
        } else {
            let elsewhere = if self.log.is_shared() { ", here or on another replica" } else { "" };
            (
                Reason::Unknown,
                format!("no attempt is being made{elsewhere}, and nothing explains it"),
            )
        };
        Stall { reason, cause }
    }

    fn storage_trouble(&self, subscriber: &Subscriber) -> Option<String> {
        if let Health::Unavailable(why) | Health::NeedsReopen(why) = self.health() {
            return Some(why.to_string());
        }
        let mut warnings =
            self.log.subscriber_warning(subscriber.id()).into_iter().chain(self.log.warnings());
        (warnings
            .find(|warning| warning.kind == WarningKind::Blocking)
            .map(|found| found.to_string()))
        .or_else(|| subscriber.storage_error())
        .or_else(|| {
            Some(self.router.readers().iter().find_map(|reader| reader.read_error())?.to_string())
        })
    }

    fn note_stall(&self, id: &SubscriberId, found: Option<(Option<u64>, Stall)>) {
        let (channel, subscriber, mut stalls) = (self.label(), &**id, self.stalls.lock());
        let before = stalls.remove(id).map(|(_, stall)| stall.reason);
        match &found {
            Some((_, Stall { reason, cause })) if before != Some(*reason) => {
                tracing::warn!(
                    channel,
                    subscriber,
                    reason = reason.name(),
                    cause,
                    "events stand still"
                );
            }
            None if before.is_some() => tracing::info!(channel, subscriber, "events move again"),
            _ => {}
        }
        stalls.extend(found.map(|found| (id.clone(), found)));
    }
}

#[cfg(test)]
mod tests {
    use leat_channel::EventStore;
    use leat_event::Draft;
    use leat_filter::Filter;

    use super::*;
    use crate::tests::{new_log, nowhere, open};
    use crate::{Arrival, DataPlane};

    #[tokio::test(start_paused = true)]
    async fn a_dispatcher_that_has_ended_is_a_stall_without_a_known_cause() {
        let (plane, log) = (DataPlane::default(), new_log());
        let channel = open(&plane, &log);
        channel.subscribe(&"s".into(), Filter::EVERYTHING, nowhere()).await.unwrap();
        channel.router.readers()[0].finish_deliveries().await;
        let event = Draft::new("1", "/s", "t").unwrap().finish().unwrap();
        channel.append(vec![event], Arrival::Posted).await.unwrap();
        let (subscriber, ends) =
            (channel.subscriber(&"s".into()).unwrap(), log.ends().await.unwrap());

        let (seen, stall) = channel.look_at(&subscriber, None, Ok(&ends), Timestamp::now()).await;
        assert_eq!(stall, None);
        let earlier = Sighting { since: seen.since - PATIENCE, ..seen };
        let (_, stall) =
            channel.look_at(&subscriber, Some(earlier), Ok(&ends), Timestamp::now()).await;
        assert_eq!(stall.unwrap().reason, StallReason::Unknown);

        let mut marks = Marks::new();
        assert_eq!(channel.look_at_partitions(&subscriber, &mut marks, &ends).await, None);
        sleep(PATIENCE).await;
        let stall = channel.look_at_partitions(&subscriber, &mut marks, &ends).await.unwrap();
        assert!(stall.cause.starts_with("in partition 0, no attempt"), "{stall:?}");
    }
}
