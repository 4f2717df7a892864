use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use leat_channel::{
    Log, LogError, Offset, Parked, ParkedFrom, ParkedSummary, Partition, SubscriberId,
};

use crate::Channel;
use crate::routing::FilterHistory;

const PARKED_PAGE: u64 = 1024;

/// A subscriber's progress in one partition.
#[derive(Debug, Clone)]
pub(crate) struct SubscriberSnapshot {
    pub partition: Partition,
    pub next: Offset,
    pub in_flight: BTreeSet<Offset>,
    /// The offsets in `in_flight` that wait for an earlier event with the same key.
    pub following: BTreeSet<Offset>,
    pub summary: ParkedSummary,
    /// The parked deliveries that have been [read](SubscriberSnapshot::read_parked).
    pub parked: BTreeMap<Offset, Parked>,
    /// The deliveries that are settled, though the log still has them as parked.
    released: BTreeSet<Offset>,
    id: SubscriberId,
    pub history: FilterHistory,
}

impl SubscriberSnapshot {
    /// Adds the parked deliveries with those offsets to `parked`.
    pub async fn read_parked(
        &mut self,
        log: &dyn Log,
        offsets: Range<Offset>,
    ) -> Result<(), LogError> {
        // What was in flight may have been parked since the summary was taken.
        let end = self
            .in_flight
            .last()
            .map_or(Offset::ZERO, |last| *last + 1)
            .max(self.summary.offsets.end);
        let (mut from, end) = (
            offsets.start,
            offsets.end.min(if self.summary.count > 0 { end } else { Offset::ZERO }),
        );
        while from < end {
            let max = (end - from).min(PARKED_PAGE) as usize;
            let page = log.parked(&self.id, self.partition, ParkedFrom::Offset(from), max).await?;
            from = page.get(max - 1).map_or(end, |(last, _)| *last + 1);
            let is_wanted =
                |(offset, _): &(Offset, Parked)| *offset < end && !self.released.contains(offset);
            self.parked.extend(page.into_iter().filter(is_wanted));
        }
        Ok(())
    }

    /// Whether the subscriber has finished with the record at `offset`, by settling it or by
    /// passing over it. Its parked deliveries must have been read that far.
    pub fn is_past(&self, offset: Offset) -> bool {
        offset < self.next
            && !self.in_flight.contains(&offset)
            && !self.parked.contains_key(&offset)
    }
}

impl Channel {
    /// Returns the subscriber's progress in each partition: the live state where this process owns
    /// the partition, and the last saved state elsewhere.
    pub(crate) async fn snapshots(
        &self,
        id: &SubscriberId,
    ) -> Result<Vec<SubscriberSnapshot>, LogError> {
        let Some(filter) = self.filter(id) else { return Ok(Vec::new()) };
        // The live state is read before the stored state. A delivery moves from in flight to parked
        // in the same order, so none is missed between the two reads.
        let readers = self.router.readers();
        let mut live: HashMap<_, _> = readers
            .iter()
            .filter_map(|reader| Some((reader.partition, reader.snapshot(id)?)))
            .collect();
        let states = self.log.subscriber_states(id).await?;
        let snapshots = states.into_iter().map(|(partition, resume)| {
            let mut summary = resume.parked.clone();
            let (progress, released, following, history) = match live.remove(&partition) {
                Some((live, history)) => {
                    (summary.count, summary.given_up) = (live.parked, live.given_up);
                    summary.delayed = live.delayed;
                    (
                        live.checkpoint.progress,
                        live.checkpoint.released,
                        live.blocked_by_key,
                        history,
                    )
                }
                None => {
                    let history = FilterHistory::read(&resume, &filter);
                    (resume.progress, Vec::new(), BTreeSet::new(), history)
                }
            };
            SubscriberSnapshot {
                partition,
                next: progress.next,
                in_flight: BTreeSet::from_iter(progress.in_flight),
                following,
                summary,
                parked: BTreeMap::new(),
                released: BTreeSet::from_iter(released),
                id: id.clone(),
                history,
            }
        });
        Ok(snapshots.collect())
    }
}
