//! What has become of an event, for each subscriber.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use leat_channel::{
    FailedDelivery, Fate, FateLookup, Log, LogError, Parked, Position, Record, SubscriberId,
};
use leat_event::Event;
use leat_filter::{Candidate, Filter, Mismatch, Verdict};
use leat_platform::unblock;

use super::{DeadLetterScan, Selection, SubscriberSnapshot};
use crate::Channel;

/// One arrival of an event in a channel.
#[derive(Debug)]
pub struct TracedArrival {
    pub position: Position,
    pub stored_at: Timestamp,
    pub event: Event,
    /// Whether the log still has the record. If not, only its dead letters are left, and nothing is
    /// known of other subscribers.
    pub is_retained: bool,
    /// How many duplicates of the event were dropped within the deduplication window.
    pub repeats: u32,
    pub deliveries: BTreeMap<SubscriberId, DeliveryState>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum DeliveryState {
    /// The filter rejected the event. The flag says whether that was an earlier filter than the
    /// current one.
    NotMatched(Mismatch, bool),
    /// The event arrived while the subscriber was being removed.
    Closed,
    Waiting,
    /// The event waits for an earlier event with the same key.
    WaitingOnKey,
    /// The event waits for a sink that is unavailable, for the reason given.
    WaitingForSink(String),
    InFlight,
    Parked(Parked),
    Delivered,
    DeadLettered(FailedDelivery),
    Recorded(Fate),
    /// The event arrived before the subscriber existed, or before its known history begins.
    TooEarly,
    /// The event is settled, under a filter that is no longer known. The flag says whether the
    /// current filter would match it.
    FilterForgotten(bool),
    /// The event matched and is settled, but it is not known whether it was delivered or given up.
    FateForgotten,
}

impl Channel {
    /// Traces the records in `found`, and the dead letters that have that `id` or the id of one of those.
    pub async fn trace(
        &self,
        id: &str,
        found: Vec<(Position, Record)>,
    ) -> Result<Vec<TracedArrival>, LogError> {
        // Progress is read first, then the dead-letter queue, then the recorded fates. A delivery
        // moves in the same order, so one that moves on meanwhile is seen at a later step.
        let mut seen: Vec<_> = found.iter().map(|_| BTreeMap::new()).collect();
        for subscriber in self.subscribers().into_iter().filter(|_| !found.is_empty()) {
            let mut snapshots = self.snapshots(&subscriber).await?;
            for snapshot in &mut snapshots {
                let partition = snapshot.partition;
                for (at, _) in found.iter().filter(|(at, _)| at.partition == partition) {
                    snapshot.read_parked(&*self.log, at.offset..at.offset + 1).await?;
                }
            }
            let records = found.clone();
            // The filters are evaluated again, which may be slow.
            let judge = move || {
                let state = |(position, record): &(Position, Record)| {
                    let snapshot =
                        snapshots.iter().find(|snapshot| snapshot.partition == position.partition);
                    snapshot
                        .map_or(DeliveryState::Waiting, |snapshot| by_progress(snapshot, record))
                };
                records.iter().map(state).collect::<Vec<_>>()
            };
            for (state, deliveries) in unblock(judge).await?.into_iter().zip(&mut seen) {
                let stranded = self
                    .subscriber(&subscriber)
                    .and_then(|subscriber| subscriber.waits_for())
                    .filter(|_| state == DeliveryState::InFlight);
                deliveries.insert(
                    subscriber.clone(),
                    stranded.map_or(state, DeliveryState::WaitingForSink),
                );
            }
        }
        let dedup = self.dedup().await;
        let to_arrival =
            |((position, record), deliveries): ((Position, Record), _)| TracedArrival {
                position,
                stored_at: record.stored_at,
                repeats: dedup.as_ref().map_or(0, |dedup| dedup.repeats(&record.event)),
                event: record.event,
                is_retained: true,
                deliveries,
            };
        let mut arrivals: Vec<_> = found.into_iter().zip(seen).map(to_arrival).collect();
        TracedArrival::add_dead_letters(&mut arrivals, id, &*self.log).await?;
        for TracedArrival { position, stored_at, deliveries, .. } in &mut arrivals {
            for (subscriber, state) in deliveries {
                if !matches!(
                    state,
                    DeliveryState::Delivered
                        | DeliveryState::FilterForgotten(_)
                        | DeliveryState::TooEarly
                ) {
                    continue;
                }
                let has_gaps = self
                    .subscriber(subscriber)
                    .is_some_and(|subscriber| subscriber.has_unnoted_dead_letters());
                match self.log.fate(subscriber, *position, *stored_at).await? {
                    FateLookup::Found(fate) => *state = DeliveryState::Recorded(fate),
                    FateLookup::NeverFailed if !has_gaps => {}
                    _ if *state == DeliveryState::Delivered => {
                        *state = DeliveryState::FateForgotten
                    }
                    _ => {}
                }
            }
        }
        Ok(arrivals)
    }
}

impl TracedArrival {
    /// The most arrivals that are traced in the log, since an id can be used any number of times.
    /// As many again may follow from those, or be found among the dead letters.
    pub const MOST: usize = 100;

    pub async fn add_dead_letters(
        arrivals: &mut Vec<Self>,
        id: &str,
        log: &dyn Log,
    ) -> Result<(), LogError> {
        let ids = BTreeSet::from_iter(
            arrivals.iter().map(|arrival| arrival.event.id().into_owned()).chain([id.to_owned()]),
        );
        let mut letters = DeadLetterScan::new(
            None,
            Selection { ids: ids.into_iter().collect(), ..Selection::default() },
        );
        while let Some(page) = letters.next(log).await? {
            for (_, letter) in page {
                let FailedDelivery { position, stored_at, .. } = letter.failed_delivery;
                let is_same_arrival =
                    |arrival: &Self| (arrival.position, arrival.stored_at) == (position, stored_at);
                if !arrivals.iter().any(is_same_arrival)
                    && arrivals.len() < 3 * Self::MOST
                    && letter.event.id() == id
                {
                    let deliveries = BTreeMap::new();
                    arrivals.push(Self {
                        position,
                        stored_at,
                        event: letter.event,
                        is_retained: false,
                        repeats: 0,
                        deliveries,
                    });
                }
                if let Some(arrival) = arrivals.iter_mut().find(|arrival| is_same_arrival(arrival))
                {
                    arrival.deliveries.insert(
                        letter.failed_delivery.subscriber.clone(),
                        DeliveryState::DeadLettered(letter.failed_delivery),
                    );
                }
            }
        }
        Ok(())
    }
}

/// Works out a delivery's state from the subscriber's progress alone. `Delivered` here means only
/// that the event is settled; it may have been dead-lettered.
pub(crate) fn by_progress(snapshot: &SubscriberSnapshot, record: &Record) -> DeliveryState {
    let (offset, history) = (record.offset, &snapshot.history);
    if let Some(parked) = snapshot.parked.get(&offset) {
        return DeliveryState::Parked(parked.clone());
    }
    let (known, candidate) = (history.known_at(offset), Candidate::uncounted(&record.event));
    let filter = known.unwrap_or(history.current());
    let is_rejected = match record.defect {
        Some(_) => *filter == Filter::NOTHING,
        None => filter.judge(&candidate) == Verdict::NoMatch,
    };
    match is_rejected.then(|| filter.explain(&record.event)).flatten() {
        _ if snapshot.following.contains(&offset) => DeliveryState::WaitingOnKey,
        _ if snapshot.in_flight.contains(&offset) => DeliveryState::InFlight,
        _ if offset < history.began() => DeliveryState::TooEarly,
        _ if known.is_none() => DeliveryState::FilterForgotten(!is_rejected),
        Some(_) if *filter == Filter::NOTHING => DeliveryState::Closed,
        Some(mismatch) => DeliveryState::NotMatched(mismatch, offset < history.changed_at()),
        None if snapshot.is_past(offset) => DeliveryState::Delivered,
        None => DeliveryState::Waiting,
    }
}
