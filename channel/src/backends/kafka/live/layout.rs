//! Which partitions a log has, and which of them can be reached.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Offset, Partition};

/// Kafka's id for a broker.
pub(super) type BrokerId = i32;

/// Short hashes of a cluster's id and a topic's, since a commit has little room.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct TopicId(pub u16, pub u32);

impl TopicId {
    /// A topic in another cluster does not count, since a mirror may keep the offsets.
    pub fn replaces(self, earlier: Self) -> bool {
        self.0 == earlier.0 && self.1 != earlier.1
    }
}

#[derive(Debug, Default)]
pub(super) struct Layout {
    /// Each partition with its leader, as the last probe saw them.
    pub leaders: BTreeMap<Partition, Option<BrokerId>>,
    /// The brokers that the cluster takes for alive, and that do not answer this process.
    pub silent: BTreeSet<BrokerId>,
    /// The highest end that this process has seen in each partition.
    pub ends: BTreeMap<Partition, Offset>,
    pub topic_ids: BTreeMap<String, TopicId>,
    /// The topics that were deleted while this log was open.
    pub deleted: BTreeSet<String>,
}

impl Layout {
    /// A partition that the last probe did not see is new, and counts as reachable.
    pub fn is_reachable(&self, partition: Partition) -> bool {
        let answers = |leader: BrokerId| !self.silent.contains(&leader);
        self.leaders.get(&partition).is_none_or(|leader| leader.is_some_and(answers))
    }

    /// Picks a partition that can be reached, if some others cannot. librdkafka draws only twice, and
    /// so may pick one without a leader.
    pub fn detour(&self) -> Option<Partition> {
        let all = || self.leaders.keys().copied();
        all().find(|partition| !self.is_reachable(*partition))?;
        fastrand::choice(Vec::from_iter(all().filter(|partition| self.is_reachable(*partition))))
    }

    pub fn note_end(&mut self, partition: Partition, end: Offset) {
        let known = self.ends.entry(partition).or_default();
        *known = end.max(*known);
    }
}
