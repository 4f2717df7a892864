use std::collections::{BTreeMap, BTreeSet, HashMap};

use leat_channel::{LogError, Offset, Parked, Partition, SubscriberId};

use crate::Channel;
use crate::routing::FilterHistory;

/// A subscriber's progress in one partition.
#[derive(Debug)]
pub(crate) struct SubscriberSnapshot {
    pub partition: Partition,
    pub next: Offset,
    pub in_flight: BTreeSet<Offset>,
    /// The offsets in `in_flight` that wait for an earlier event with the same key.
    pub following: BTreeSet<Offset>,
    pub parked: BTreeMap<Offset, Parked>,
    pub history: FilterHistory,
}

impl SubscriberSnapshot {
    /// Whether the subscriber has finished with the record at `offset`, by settling it or by
    /// passing over it.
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
            let (progress, released, following, history) = match live.remove(&partition) {
                Some((checkpoint, following, history)) => {
                    (checkpoint.progress, checkpoint.released, following, history)
                }
                None => {
                    let history = FilterHistory::read(&resume, &filter);
                    (resume.progress, Vec::new(), BTreeSet::new(), history)
                }
            };
            let (mut parked, mut in_flight) =
                (BTreeMap::from_iter(resume.parked), BTreeSet::from_iter(progress.in_flight));
            released.iter().for_each(|offset| drop(parked.remove(offset)));
            in_flight.retain(|offset| !parked.contains_key(offset));
            SubscriberSnapshot {
                partition,
                next: progress.next,
                in_flight,
                following,
                parked,
                history,
            }
        });
        Ok(snapshots.collect())
    }
}
