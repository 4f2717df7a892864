use futures_util::future::try_join_all;
use jiff::Timestamp;
use leat_channel::{LogError, Offset, Position, SubscriberId};
use tokio::task::yield_now;

use super::Standing;
use crate::Channel;
use crate::routing::PAGE_RECORDS;

/// What a subscriber has yet to settle.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Backlog {
    /// With those in flight and those that are retried.
    pub events: u64,
    /// Only the start was read, and the rest is taken to be alike.
    pub is_estimate: bool,
    pub in_flight: u64,
    pub retrying: u64,
    /// When the oldest was stored.
    pub oldest: Option<Timestamp>,
    /// The offsets from the oldest to the end, whoever's they are.
    pub lag: u64,
}

/// How many pages of each partition are read before the rest is estimated.
#[derive(Debug, Clone, Copy)]
pub enum Effort {
    Glance = 2,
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
        let end_of = |own: &Standing| {
            ends.iter().find(|end| end.partition == own.partition).map_or(0, |end| end.offset)
        };
        let parts = standings.iter().map(|own| self.count(own, end_of(own), effort));
        Ok(try_join_all(parts).await?.into_iter().sum())
    }

    async fn count(
        &self,
        standing: &Standing,
        end: Offset,
        effort: Effort,
    ) -> Result<Backlog, LogError> {
        let Standing { partition, in_flight, parked, rules, .. } = standing;
        let at = |offset: Offset| Position { partition: *partition, offset };
        let (mut first, mut oldest) = (parked.keys().chain(in_flight).min().copied(), None);
        if let Some(offset) = first {
            oldest = self.log.read(at(offset), 1).await?.records.first().map(|own| own.stored_at);
        }
        let (mut next, mut waiting) = (standing.next, 0);
        for _ in 0..effort as usize {
            if next >= end {
                break;
            }
            let page = self.log.read(at(next), PAGE_RECORDS).await?;
            for record in page
                .records
                .iter()
                .filter(|own| !parked.contains_key(&own.offset) && rules.admit(own))
            {
                (first, oldest) =
                    (first.or(Some(record.offset)), oldest.or(Some(record.stored_at)));
                waiting += 1;
            }
            next = page.next;
            yield_now().await;
        }
        let unread = end.saturating_sub(next) * waiting / (next - standing.next).max(1);
        let (in_flight, retrying) = (in_flight.len() as u64, parked.len() as u64);
        Ok(Backlog {
            events: waiting + unread + in_flight + retrying,
            is_estimate: next < end,
            in_flight,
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
            oldest: total.oldest.into_iter().chain(part.oldest).min(),
            lag: total.lag + part.lag,
        })
    }
}
