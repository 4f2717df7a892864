//! Asks Kafka where partitions begin and end, and where a time lies in them.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use leat_platform::unblock;
use rdkafka::Offset as Which;
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaResult;

use super::client::REQUEST_TIMEOUT;
use super::errors::is_silence;
use super::layout::BrokerId;
use super::topics::{MetadataClient, Topics};
use crate::{LogError, Offset, Partition, Position};

const RIGHTS: &str = "Describe on the topic";

impl Topics {
    /// The first offset that Kafka still has, and the end.
    pub async fn bounds(
        self: &Arc<Self>,
        topic: &str,
        number: i32,
    ) -> Result<(Offset, Offset), LogError> {
        let (name, partition) = (topic.to_owned(), self.partition(topic, number));
        partition.map_or(Ok(()), |partition| self.check_reachable(partition))?;
        let fetch = move |topics: &Self| {
            topics.metadata_client.fetch_watermarks(&name, number, REQUEST_TIMEOUT)
        };
        let bounds = self.ask(fetch).await?;
        let (first, end) =
            bounds.map_err(|e| self.failed(&format!("find the end of {topic}"), RIGHTS, &e))?;
        Ok((Offset::new(first.max(0) as u64), Offset::new(end.max(0) as u64)))
    }

    /// Where `Beginning`, `End` or a time lies in those of the partitions that can be reached. With
    /// open transactions, `End` is where the oldest of them begins.
    ///
    /// Each leader is asked by itself, so that one which does not answer costs only its own
    /// partitions.
    pub async fn offsets(
        self: &Arc<Self>,
        partitions: &[Partition],
        which: Which,
    ) -> Result<Vec<Position>, LogError> {
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        {
            let layout = self.layout.lock();
            for &partition in partitions.iter().filter(|partition| layout.is_reachable(**partition))
            {
                by_leader
                    .entry(layout.leaders.get(&partition).copied().flatten())
                    .or_default()
                    .push(partition);
            }
        }
        let asked = by_leader.into_iter().map(|(leader, led)| self.ask_leader(leader, led, which));
        Ok(try_join_all(asked).await?.concat())
    }

    /// Asks a broker that has not answered once more.
    pub async fn probe_leader(self: &Arc<Self>, leader: BrokerId) -> Result<(), LogError> {
        let led = self
            .layout
            .lock()
            .leaders
            .iter()
            .find(|entry| *entry.1 == Some(leader))
            .map(|entry| *entry.0);
        let answers = match led {
            Some(led) => !self.ask_leader(Some(leader), vec![led], Which::End).await?.is_empty(),
            None => true,
        };
        if answers {
            self.layout.lock().silent.remove(&leader);
        }
        Ok(())
    }

    async fn ask_leader(
        self: &Arc<Self>,
        leader: Option<BrokerId>,
        partitions: Vec<Partition>,
        which: Which,
    ) -> Result<Vec<Position>, LogError> {
        let fetch =
            move |topics: &Self| topics.list_offsets(&topics.metadata_client, &partitions, which);
        match (self.ask(fetch).await?, leader) {
            (Ok(positions), _) => {
                let (mut layout, ends) =
                    (self.layout.lock(), positions.iter().filter(|_| which == Which::End));
                ends.for_each(|end| layout.note_end(end.partition, end.offset));
                drop(layout);
                Ok(positions)
            }
            (Err(error), Some(leader)) if is_silence(&error) => {
                self.layout.lock().silent.insert(leader);
                Ok(Vec::new())
            }
            (Err(error), _) => Err(self.failed("list offsets", RIGHTS, &error)),
        }
    }

    /// Finds the first offset at or after `time` in those of the partitions that can be reached, or
    /// the end if one has no record so late.
    pub async fn offsets_at(
        self: &Arc<Self>,
        partitions: &[Partition],
        time: Timestamp,
    ) -> Result<Vec<Position>, LogError> {
        if time.as_millisecond() <= 0 {
            return self.offsets(partitions, Which::Beginning).await;
        }
        let ends = self.offsets(partitions, Which::End).await?;
        let mut found = self.offsets(partitions, Which::Offset(time.as_millisecond())).await?;
        for end in found.iter_mut().filter(|found| found.offset == Offset::MAX) {
            *end =
                ends.iter().find(|known| known.partition == end.partition).copied().unwrap_or(*end);
        }
        found.retain(|found| found.offset != Offset::MAX);
        Ok(found)
    }

    /// Fails unless there is a position for each of the partitions.
    pub fn require_all(
        &self,
        partitions: &[Partition],
        found: Vec<Position>,
    ) -> Result<Vec<Position>, LogError> {
        match partitions.iter().find(|partition| found.iter().all(|at| at.partition != **partition))
        {
            Some(&missing) => {
                self.check_reachable(missing).and(Err(LogError::new("a partition is moving")))
            }
            None => Ok(found),
        }
    }

    /// The ends of the partitions, counting the records of open transactions too.
    pub async fn high_watermarks(
        self: &Arc<Self>,
        partitions: Vec<Partition>,
    ) -> Result<Vec<Position>, LogError> {
        let topics = self.clone();
        let create = move || topics.clients.create(&[("isolation.level", "read_uncommitted")]);
        self.uncommitted_client.get_or_try_init(async || unblock(create).await?).await?;
        let fetch = move |topics: &Self| match topics.uncommitted_client.get() {
            Some(client) if !partitions.is_empty() => {
                topics.list_offsets(client, &partitions, Which::End)
            }
            _ => Ok(Vec::new()),
        };
        self.ask(fetch).await?.map_err(|error| self.failed("list offsets", RIGHTS, &error))
    }

    /// This blocks. A partition with no record as late as the time gets [`Offset::MAX`].
    fn list_offsets(
        &self,
        client: &MetadataClient,
        partitions: &[Partition],
        which: Which,
    ) -> KafkaResult<Vec<Position>> {
        let wanted = self.list(partitions.iter().map(|partition| (*partition, which)))?;
        let found = self.positions(&client.offsets_for_times(wanted, REQUEST_TIMEOUT)?)?;
        let found: BTreeMap<_, _> = found.into_iter().map(|at| (at.partition, at.offset)).collect();
        let is_time = matches!(which, Which::Offset(_));
        let position = |&partition: &Partition| {
            let offset = found.get(&partition).copied().or(is_time.then_some(Offset::MAX))?;
            Some(Position { partition, offset })
        };
        Ok(partitions.iter().filter_map(position).collect())
    }
}
