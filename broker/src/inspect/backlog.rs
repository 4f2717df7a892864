use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use leat_channel::{Failure, LogError, Offset, ParkedFrom, Position, SubscriberId};
use leat_dispatcher::{Controls, Schedule};
use leat_filter::Filter;
use tokio::task::yield_now;

use super::SubscriberSnapshot;
use crate::Channel;
use crate::routing::{Filters, PAGE_RECORDS};

/// What a subscriber has yet to settle.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Backlog {
    /// The number of unsettled events, including those in flight and those that are being retried.
    pub events: u64,
    /// Whether `events` was extrapolated from samples of the log.
    pub is_estimate: bool,
    pub in_flight: u64,
    pub retrying: u64,
    /// How many of `retrying` only wait for a dead-letter sink or the dead-letter queue to take
    /// them.
    pub given_up: u64,
    /// How many are parked until they are due for their first attempt.
    pub delayed: u64,
    /// When the first of `retrying` and `delayed` is due.
    pub next_retry: Option<Timestamp>,
    /// When the oldest unsettled event was stored.
    pub oldest: Option<Timestamp>,
    /// When the oldest of those that are not parked was stored, if any is delayed.
    pub oldest_unparked: Option<Timestamp>,
    /// Since when some event could have been delivered. With a delay or batches, that is later than
    /// `oldest`, and may be still to come.
    pub due_since: Option<Timestamp>,
    /// The number of offsets from the oldest unsettled event to the end of the log, whether or not
    /// their records match this subscriber.
    pub lag: u64,
}

/// How many pages of each partition may be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    Glance = 2,
    Quick = 12,
    Thorough = 200,
}

impl Channel {
    pub async fn backlog(&self, id: &SubscriberId, effort: Effort) -> Result<Backlog, LogError> {
        self.backlog_below(&self.log.known_ends().await?, id, effort).await
    }

    /// Returns the failure of one of the subscriber's stored retries.
    pub async fn stored_failure(
        &self,
        id: &SubscriberId,
    ) -> Result<Option<Arc<Failure>>, LogError> {
        for (partition, _) in self
            .log
            .subscriber_states(id)
            .await?
            .into_iter()
            .filter(|(_, state)| state.parked.count > state.parked.delayed)
        {
            let page = self
                .log
                .parked(id, partition, ParkedFrom::Offset(Offset::ZERO), PAGE_RECORDS)
                .await?;
            let failed =
                page.into_iter().map(|(_, parked)| parked).filter(|parked| !parked.is_delayed());
            if let Some(latest) = failed.max_by_key(|parked| parked.parked_at) {
                return Ok(Some(latest.failure));
            }
        }
        Ok(None)
    }

    /// Returns the backlog of every subscriber, sorted by id.
    pub async fn backlogs(&self, effort: Effort) -> Result<Vec<(SubscriberId, Backlog)>, LogError> {
        let (ends, mut all) = (self.log.known_ends().await?, Vec::new());
        for id in self.subscribers() {
            all.push((id.clone(), self.backlog_below(&ends, &id, effort).await?));
        }
        all.sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(all)
    }

    /// Counts only the partitions that `ends` names.
    pub(crate) async fn backlog_below(
        &self,
        ends: &[Position],
        id: &SubscriberId,
        effort: Effort,
    ) -> Result<Backlog, LogError> {
        let snapshots = match self.snapshots(id).await {
            // One subscriber's trouble must not hide the backlogs of the others.
            Err(_) if self.log.subscriber_warning(id).is_some() => {
                return Ok(Backlog { is_estimate: true, ..Backlog::default() });
            }
            snapshots => snapshots?,
        };
        let parts = snapshots.into_iter().filter_map(|snapshot| {
            let end = ends.iter().find(|end| end.partition == snapshot.partition)?;
            Some(self.count(snapshot, end.offset, effort))
        });
        let mut backlog: Backlog = try_join_all(parts).await?.into_iter().sum();
        // A partition that is out of reach may hold more than is known.
        backlog.is_estimate |= ends.iter().any(|end| !self.log.is_reachable(end.partition));
        let Some(subscriber) = self.subscriber(id) else { return Ok(backlog) };
        if subscriber.is_holding() {
            backlog.in_flight = 0;
        }
        backlog.due_since = backlog.due_under(&subscriber.route().controls);
        Ok(backlog)
    }

    async fn count(
        &self,
        mut snapshot: SubscriberSnapshot,
        end: Offset,
        effort: Effort,
    ) -> Result<Backlog, LogError> {
        snapshot.read_parked(&*self.log, snapshot.next..Offset::MAX).await?;
        let SubscriberSnapshot { partition, in_flight, parked, summary, history, .. } = &snapshot;
        let has_parked = summary.count > 0 && !summary.offsets.is_empty();
        let first_parked = has_parked.then_some(&summary.offsets.start);
        let at = |offset: Offset| Position { partition: *partition, offset };
        let (mut first, mut oldest) =
            (in_flight.first().into_iter().chain(first_parked).min().copied(), None);
        let is_reachable = self.log.is_reachable(*partition);
        let end = if end == Offset::MAX { snapshot.next } else { end };
        // A draining subscriber gets nothing from beyond the place where it was closed.
        let is_closed = **history.current() == Filter::NOTHING;
        let end = if is_closed { end.min(history.changed_at().max(snapshot.next)) } else { end };
        if let Some(offset) = first.filter(|_| is_reachable) {
            oldest =
                self.log.read(at(offset), 1).await?.records.first().map(|record| record.stored_at);
        }
        let mut oldest_unparked = None;
        if let Some(offset) = in_flight.first().filter(|_| is_reachable && summary.delayed > 0) {
            oldest_unparked =
                self.log.read(at(*offset), 1).await?.records.first().map(|record| record.stored_at);
        }
        let (mut next, mut waiting, mut is_estimate) = (snapshot.next, 0, false);
        let takes_all = **history.current() == Filter::EVERYTHING && history.since() <= next;
        if !is_reachable {
            (waiting, first, next) =
                (end.saturating_distance_from(next), first.or(Some(next)), end);
        }
        for pages_left in (0..effort as u64).rev() {
            if next >= end {
                break;
            }
            let (mut page, mut matched) = (self.log.read(at(next), PAGE_RECORDS).await?, 0);
            page.records.retain(|record| !parked.contains_key(&record.offset));
            let is_gap = page.records.is_empty();
            let filters = Filters::Histories(vec![(history.clone(), next)]);
            let matches = filters.apply(page.records).await;
            page.next = matches.next(page.next);
            for (_, record) in matches.iter() {
                (first, oldest) =
                    (first.or(Some(record.offset)), oldest.or(Some(record.stored_at)));
                oldest_unparked = oldest_unparked.or(Some(record.stored_at));
                matched += 1;
            }
            // If the remaining pages cannot cover the rest of the log, an equal stretch is skipped
            // after each page, and is assumed to match at the same rate as that page.
            let (span, rest) = ((page.next - next).max(1), end.saturating_distance_from(page.next));
            let skipped = match is_gap && pages_left > 0 {
                true => 0,
                false if takes_all && effort != Effort::Thorough => rest,
                false => rest.saturating_sub(span * pages_left) / (pages_left + 1),
            };
            (next, is_estimate) = (page.next + skipped, is_estimate || skipped > 0);
            waiting += matched + skipped * matched / span;
            yield_now().await;
        }
        let (in_flight, retrying) = (in_flight.len() as u64, summary.count);
        Ok(Backlog {
            events: waiting + in_flight + retrying,
            is_estimate,
            given_up: summary.given_up,
            delayed: summary.delayed,
            oldest_unparked,
            due_since: None,
            in_flight: in_flight.saturating_sub(snapshot.following.len() as u64),
            retrying: retrying.saturating_sub(summary.delayed),
            next_retry: summary.next_due.filter(|_| has_parked),
            oldest,
            lag: end.saturating_distance_from(first.unwrap_or(next)),
        })
    }
}

impl Backlog {
    fn due_under(&self, controls: &Controls) -> Option<Timestamp> {
        let after = |time: Option<Timestamp>, wait: Duration| time?.checked_add(wait).ok();
        let due = match &controls.schedule {
            None => self.oldest,
            Some(Schedule { delay, attribute: None }) => after(self.oldest, *delay),
            // Only a parked event's own time is known. The others have yet to be looked at.
            Some(Schedule { delay, .. }) => after(self.oldest_unparked, *delay)
                .into_iter()
                .chain(self.next_retry)
                .min()
                .or(after(self.oldest, *delay)),
        };
        after(due, controls.batch.map(|limits| limits.wait).unwrap_or_default())
    }
}

impl std::iter::Sum for Backlog {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |total, part| Self {
            events: total.events + part.events,
            is_estimate: total.is_estimate || part.is_estimate,
            in_flight: total.in_flight + part.in_flight,
            retrying: total.retrying + part.retrying,
            given_up: total.given_up + part.given_up,
            delayed: total.delayed + part.delayed,
            oldest_unparked: total.oldest_unparked.into_iter().chain(part.oldest_unparked).min(),
            due_since: None,
            next_retry: total.next_retry.into_iter().chain(part.next_retry).min(),
            oldest: total.oldest.into_iter().chain(part.oldest).min(),
            lag: total.lag + part.lag,
        })
    }
}
