//! What has become of an event, for each subscriber.

use std::collections::BTreeMap;

use jiff::Timestamp;
use leat_channel::{
    FailedDelivery, Fate, FateLookup, Log, LogError, Parked, Position, Record, SubscriberId,
};
use leat_event::Event;
use leat_filter::{Filter, Mismatch};

use super::{DeadLetterScan, Selection, SubscriberSnapshot};
use crate::Channel;

/// One arrival of an event in a channel.
#[derive(Debug)]
pub struct TracedArrival {
    pub position: Position,
    pub stored_at: Timestamp,
    pub event: Event,
    /// Otherwise only its dead letters are left, and nothing is known of other subscribers.
    pub is_retained: bool,
    /// How often it has come again and been dropped, within the window.
    pub repeats: u32,
    pub deliveries: BTreeMap<SubscriberId, DeliveryState>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum DeliveryState {
    /// With whether it was an earlier filter that said so.
    NotMatched(Mismatch, bool),
    /// It came while the subscriber was being removed.
    Closed,
    Waiting,
    /// For an earlier event with its key.
    Following,
    /// For a sink that is not there, as this says.
    Stranded(String),
    InFlight,
    Parked(Parked),
    Delivered,
    DeadLettered(FailedDelivery),
    Recorded(Fate),
    /// It came before the subscriber, or before what is known of it.
    TooEarly,
    /// It is settled, under a filter that is not known any more. With whether today's would match.
    FilterForgotten(bool),
    /// It matched and is settled, but may have been given up.
    FateForgotten,
}

impl Channel {
    /// `found` are the log's records with that id. Its dead letters are looked for here.
    pub async fn trace(
        &self,
        id: &str,
        found: Vec<(Position, Record)>,
    ) -> Result<Vec<TracedArrival>, LogError> {
        // Progress, the queue, closures: a delivery that moves on meanwhile is met again.
        let mut seen: Vec<_> = found.iter().map(|_| BTreeMap::new()).collect();
        for subscriber in self.subscribers().into_iter().filter(|_| !found.is_empty()) {
            let standings = self.standings(&subscriber).await?;
            for ((position, record), deliveries) in found.iter().zip(&mut seen) {
                let standing = standings.iter().find(|own| own.partition == position.partition);
                let whereabouts =
                    standing.map_or(DeliveryState::Waiting, |own| by_progress(own, record));
                let stranded = self
                    .subscriber(&subscriber)
                    .and_then(|own| own.waits_for())
                    .filter(|_| whereabouts == DeliveryState::InFlight);
                deliveries.insert(
                    subscriber.clone(),
                    stranded.map_or(whereabouts, DeliveryState::Stranded),
                );
            }
        }
        let dedup = self.dedup().await;
        let sighting = |((position, record), deliveries): ((Position, Record), _)| TracedArrival {
            position,
            stored_at: record.stored_at,
            repeats: dedup.as_ref().map_or(0, |own| own.repeats(&record.event)),
            event: record.event,
            is_retained: true,
            deliveries,
        };
        let mut sightings: Vec<_> = found.into_iter().zip(seen).map(sighting).collect();
        TracedArrival::add_dead_letters(&mut sightings, id, &*self.log).await?;
        for TracedArrival { position, stored_at, deliveries, .. } in &mut sightings {
            for (subscriber, whereabouts) in deliveries {
                if !matches!(
                    whereabouts,
                    DeliveryState::Delivered
                        | DeliveryState::FilterForgotten(_)
                        | DeliveryState::TooEarly
                ) {
                    continue;
                }
                let has_gaps =
                    self.subscriber(subscriber).is_some_and(|own| own.has_unnoted_dead_letters());
                match self.log.fate(subscriber, *position, *stored_at).await? {
                    FateLookup::Closed(closure) => *whereabouts = DeliveryState::Recorded(closure),
                    FateLookup::Nothing if !has_gaps => {}
                    _ if *whereabouts == DeliveryState::Delivered => {
                        *whereabouts = DeliveryState::FateForgotten
                    }
                    _ => {}
                }
            }
        }
        Ok(sightings)
    }
}

impl TracedArrival {
    /// An id can be used any number of times. As many again may be found among the dead letters.
    pub const MOST: usize = 100;

    pub async fn add_dead_letters(
        sightings: &mut Vec<Self>,
        id: &str,
        log: &dyn Log,
    ) -> Result<(), LogError> {
        let mut letters = DeadLetterScan::new(
            None,
            Selection { ids: vec![id.to_owned()], ..Selection::default() },
        );
        while let Some(page) = letters.next(log).await? {
            for (_, letter) in page {
                let FailedDelivery { position, stored_at, .. } = letter.burial;
                let is_it = |own: &Self| (own.position, own.stored_at) == (position, stored_at);
                if !sightings.iter().any(is_it) && sightings.len() < 2 * Self::MOST {
                    let deliveries = BTreeMap::new();
                    sightings.push(Self {
                        position,
                        stored_at,
                        event: letter.event,
                        is_retained: false,
                        repeats: 0,
                        deliveries,
                    });
                }
                if let Some(own) = sightings.iter_mut().find(|own| is_it(own)) {
                    own.deliveries.insert(
                        letter.burial.subscriber.clone(),
                        DeliveryState::DeadLettered(letter.burial),
                    );
                }
            }
        }
        Ok(())
    }
}

/// "Delivered" here is only "settled".
fn by_progress(standing: &SubscriberSnapshot, record: &Record) -> DeliveryState {
    let (offset, rules) = (record.offset, &standing.rules);
    if let Some(parked) = standing.parked.get(&offset) {
        return DeliveryState::Parked(parked.clone());
    }
    let filter = rules.at(offset);
    match filter.explain(&record.event).filter(|_| !rules.admit(record)) {
        _ if standing.following.contains(&offset) => DeliveryState::Following,
        _ if standing.in_flight.contains(&offset) => DeliveryState::InFlight,
        _ if offset < rules.began() => DeliveryState::TooEarly,
        _ if offset < rules.forgotten => {
            DeliveryState::FilterForgotten(rules.current().matches(&record.event))
        }
        Some(_) if *filter == Filter::NOTHING => DeliveryState::Closed,
        Some(mismatch) => DeliveryState::NotMatched(mismatch, offset < rules.since()),
        None if standing.is_past(offset) => DeliveryState::Delivered,
        None => DeliveryState::Waiting,
    }
}
