use std::collections::{BTreeMap, BTreeSet, HashMap};

use leat_channel::{LogError, Offset, Parked, Partition, SubscriberId};

use crate::Channel;
use crate::routing::FilterHistory;

/// Where a subscriber stands in one partition.
#[derive(Debug)]
pub(crate) struct SubscriberSnapshot {
    pub partition: Partition,
    pub next: Offset,
    pub in_flight: BTreeSet<Offset>,
    /// Those of them that wait for an earlier event with their key.
    pub following: BTreeSet<Offset>,
    pub parked: BTreeMap<Offset, Parked>,
    pub rules: FilterHistory,
}

impl SubscriberSnapshot {
    /// Whether it has nothing more to do with that record, be it its own or not.
    pub fn is_past(&self, offset: Offset) -> bool {
        offset < self.next
            && !self.in_flight.contains(&offset)
            && !self.parked.contains_key(&offset)
    }
}

impl Channel {
    /// As it is now in this process's partitions, and as it was last saved in the others.
    pub(crate) async fn standings(
        &self,
        id: &SubscriberId,
    ) -> Result<Vec<SubscriberSnapshot>, LogError> {
        let Some(filter) = self.filter(id) else { return Ok(Vec::new()) };
        // In the order in which a delivery moves, so that none slips between the two.
        let feeds = self.feeds.all();
        let mut live: HashMap<_, _> =
            feeds.iter().filter_map(|feed| Some((feed.partition, feed.snapshot(id)?))).collect();
        let accounts = self.log.subscriber_states(id).await?;
        let standings = accounts.into_iter().map(|(partition, resume)| {
            let (progress, released, following, rules) = match live.remove(&partition) {
                Some((checkpoint, following, rules)) => {
                    (checkpoint.progress, checkpoint.released, following, rules)
                }
                None => {
                    let rules = FilterHistory::read(&resume, &filter);
                    (resume.progress, Vec::new(), BTreeSet::new(), rules)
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
                rules,
            }
        });
        Ok(standings.collect())
    }
}
