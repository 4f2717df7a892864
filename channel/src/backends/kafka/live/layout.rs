//! Which partitions a log has, and which of them can be reached.

use std::collections::{BTreeMap, BTreeSet};

use super::topic_ids::TopicId;
use crate::{Offset, Partition};

/// Kafka's id for a broker.
pub(super) type BrokerId = i32;

#[derive(Debug, Default)]
pub(super) struct Layout {
    /// Each partition with its leader, as the last probe saw them.
    pub leaders: BTreeMap<Partition, Option<BrokerId>>,
    /// The brokers that the cluster takes for alive, and that do not answer this process.
    pub silent: BTreeSet<BrokerId>,
    /// The highest end that this process has seen in each partition.
    pub ends: BTreeMap<Partition, Offset>,
    pub topic_ids: BTreeMap<String, TopicId>,
}

impl Layout {
    /// A partition that the last probe did not see is new, and counts as reachable.
    pub fn is_reachable(&self, partition: Partition) -> bool {
        let answers = |leader: BrokerId| !self.silent.contains(&leader);
        self.leaders.get(&partition).is_none_or(|leader| leader.is_some_and(answers))
    }

    pub fn note_end(&mut self, partition: Partition, end: Offset) {
        let known = self.ends.entry(partition).or_default();
        *known = end.max(*known);
    }
}
