use futures_util::future::try_join_all;
use jiff::Timestamp;
use leat_channel::{LogError, Offset, Position, Stage, SubscriberId};
use leat_filter::Filter;
use tokio::task::yield_now;

use super::SubscriberSnapshot;
use crate::Channel;
use crate::routing::PAGE_RECORDS;

/// What a subscriber has yet to settle.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Backlog {
    /// With those in flight and those that are retried.
    pub events: u64,
    /// Only samples were read.
    pub is_estimate: bool,
    pub in_flight: u64,
    pub retrying: u64,
    /// Those of them that only wait for a dead-letter sink or the queue to take them.
    pub given_up: u64,
    /// When the oldest was stored.
    pub oldest: Option<Timestamp>,
    /// The offsets from the oldest to the end, whoever's they are.
    pub lag: u64,
}

/// How many pages of each partition may be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    Quick = 12,
    Thorough = 200,
}

impl Channel {
    pub async fn backlog(&self, id: &SubscriberId, effort: Effort) -> Result<Backlog, LogError> {
        self.backlog_below(&self.log.ends().await?, id, effort).await
    }

    /// Of every subscriber.
    pub async fn backlogs(&self, effort: Effort) -> Result<Vec<(SubscriberId, Backlog)>, LogError> {
        let (ends, mut all) = (self.log.ends().await?, Vec::new());
        for id in self.subscribers() {
            all.push((id.clone(), self.backlog_below(&ends, &id, effort).await?));
        }
        all.sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(all)
    }

    async fn backlog_below(
        &self,
        ends: &[Position],
        id: &SubscriberId,
        effort: Effort,
    ) -> Result<Backlog, LogError> {
        let standings = self.standings(id).await?;
        let end_of = |own: &SubscriberSnapshot| {
            ends.iter().find(|end| end.partition == own.partition).map_or(0, |end| end.offset)
        };
        let parts = standings.iter().map(|own| self.count(own, end_of(own), effort));
        Ok(try_join_all(parts).await?.into_iter().sum())
    }

    async fn count(
        &self,
        standing: &SubscriberSnapshot,
        end: Offset,
        effort: Effort,
    ) -> Result<Backlog, LogError> {
        let SubscriberSnapshot { partition, in_flight, parked, rules, .. } = standing;
        let at = |offset: Offset| Position { partition: *partition, offset };
        let (mut first, mut oldest) = (parked.keys().chain(in_flight).min().copied(), None);
        if let Some(offset) = first {
            oldest = self.log.read(at(offset), 1).await?.records.first().map(|own| own.stored_at);
        }
        let (mut next, mut waiting, mut is_estimate) = (standing.next, 0, false);
        let takes_all = **rules.current() == Filter::EVERYTHING && rules.since() <= next;
        for pages_left in (0..effort as u64).rev() {
            if next >= end {
                break;
            }
            let (page, mut own) = (self.log.read(at(next), PAGE_RECORDS).await?, 0);
            for record in page
                .records
                .iter()
                .filter(|own| !parked.contains_key(&own.offset) && rules.admit(own))
            {
                (first, oldest) =
                    (first.or(Some(record.offset)), oldest.or(Some(record.stored_at)));
                own += 1;
            }
            // What the pages that are left cannot cover is skipped evenly, and taken to be like this one.
            let (span, rest) = ((page.next - next).max(1), end.saturating_sub(page.next));
            let skipped = match page.records.is_empty() && pages_left > 0 {
                true => 0,
                false if takes_all && effort == Effort::Quick => rest,
                false => rest.saturating_sub(span * pages_left) / (pages_left + 1),
            };
            (next, is_estimate) = (page.next + skipped, is_estimate || skipped > 0);
            waiting += own + skipped * own / span;
            yield_now().await;
        }
        let (in_flight, retrying) = (in_flight.len() as u64, parked.len() as u64);
        Ok(Backlog {
            events: waiting + in_flight + retrying,
            is_estimate,
            given_up: parked.values().filter(|own| own.stage != Stage::Subscriber).count() as u64,
            in_flight: in_flight.saturating_sub(standing.following.len() as u64),
            retrying,
            oldest,
            lag: end.saturating_sub(first.unwrap_or(next)),
        })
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
            oldest: total.oldest.into_iter().chain(part.oldest).min(),
            lag: total.lag + part.lag,
        })
    }
}
