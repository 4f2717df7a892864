//! A log's topics and partitions, and the requests that describe them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use leat_platform::unblock;
use parking_lot::Mutex;
use rdkafka::TopicPartitionList;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::metadata::MetadataPartition;
use tokio::sync::{OnceCell, Semaphore};

use super::client::{Client, ClientErrors, PROBE_TIMEOUT};
use super::clients::Clients;
use super::errors::{cause_of, with_retries};
use super::layout::{BrokerId, Layout};
use super::warnings::Warnings;
use crate::backends::kafka::Spec;
use crate::{LogError, Offset, Partition, Position};

/// A log's `Partition` is the topic's index in the spec, followed by this many bits of Kafka's
/// partition number.
const PARTITION_BITS: u32 = 20;
/// Requests are limited because each holds a blocking thread, for seconds while Kafka is
/// unavailable.
const CONCURRENT_REQUESTS: usize = 8;
/// librdkafka takes no higher limit.
const LARGEST_RECORD: usize = 1_000_000_000;
/// What Leat needs on its dead-letter and state topics.
pub(super) const OWN_TOPIC_RIGHTS: &str = "Create, Read and Write on that topic";

pub(super) type MetadataClient = Client<BaseConsumer<ClientErrors>>;

pub(super) struct Topics {
    pub spec: Spec,
    pub clients: Clients,
    pub layout: Mutex<Layout>,
    pub warnings: Warnings,
    /// The first consumer group that has subscribed.
    pub group: OnceLock<String>,
    pub metadata_client: MetadataClient,
    /// A client that also sees the records of open transactions, made when it is first needed.
    pub uncommitted_client: OnceCell<MetadataClient>,
    topic_indexes: HashMap<String, u32>,
    requests: Semaphore,
}

/// What the cluster says of a topic.
#[derive(Debug)]
pub(super) enum Found {
    Missing,
    /// Leat lacks the right to see it.
    Denied,
    /// The leader of each partition.
    Partitions(Vec<Option<BrokerId>>),
}

impl Topics {
    /// This blocks.
    pub fn new(spec: Spec) -> Result<Self, LogError> {
        let clients = Clients::new(&spec.cluster)?;
        Ok(Self {
            metadata_client: clients.create(&[])?,
            uncommitted_client: OnceCell::new(),
            topic_indexes: spec.topics.iter().cloned().zip(0..).collect(),
            requests: Semaphore::new(CONCURRENT_REQUESTS),
            layout: Mutex::default(),
            warnings: Warnings::new(format!("{:.200}", spec.topics.join(", "))),
            group: OnceLock::new(),
            spec,
            clients,
        })
    }

    pub fn partition(&self, topic: &str, number: i32) -> Option<Partition> {
        let number = u32::try_from(number).ok().filter(|number| number >> PARTITION_BITS == 0)?;
        Some(Partition::new(self.topic_indexes.get(topic)? << PARTITION_BITS | number))
    }

    /// The topic of a partition, and Kafka's number for it.
    pub fn locate(&self, partition: Partition) -> (&str, i32) {
        let topic = self.spec.topics.get((partition.get() >> PARTITION_BITS) as usize);
        (topic.map_or("", String::as_str), (partition.get() & ((1 << PARTITION_BITS) - 1)) as i32)
    }

    pub fn partitions(&self) -> Vec<Partition> {
        self.layout.lock().leaders.keys().copied().collect()
    }

    /// How many partitions the topic had at the last probe.
    pub fn partition_count(&self, topic: &str) -> usize {
        let Some(first) = self.partition(topic, 0) else { return 0 };
        let last = Partition::new(first.get() | ((1 << PARTITION_BITS) - 1));
        self.layout.lock().leaders.range(first..=last).count()
    }

    /// Offsets start again in a new topic, so everything known about this one is invalid.
    pub fn note_deletion(&self, topic: &str) -> LogError {
        let why = format!("the topic {topic} was deleted");
        self.layout.lock().deleted.insert(topic.into());
        self.clients.errors.require_reopen(why.clone());
        LogError::new(why)
    }

    pub fn is_reachable(&self, partition: Partition) -> bool {
        self.layout.lock().is_reachable(partition)
    }

    /// Fails at once for a partition that is out of reach, which spares callers a timeout.
    pub fn check_reachable(&self, partition: Partition) -> Result<(), LogError> {
        let (topic, number) = self.locate(partition);
        if self.is_reachable(partition) { Ok(()) } else { Err(leaderless(topic, number)) }
    }

    pub fn list(
        &self,
        offsets: impl IntoIterator<Item = (Partition, rdkafka::Offset)>,
    ) -> KafkaResult<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in offsets {
            let (topic, number) = self.locate(partition);
            list.add_partition(topic, number).set_offset(offset)?;
        }
        Ok(list)
    }

    /// The entries of `list` that have an offset.
    pub fn positions(&self, list: &TopicPartitionList) -> KafkaResult<Vec<Position>> {
        let mut positions = Vec::new();
        for entry in list.elements() {
            entry.error()?;
            let partition = self.partition(entry.topic(), entry.partition());
            if let (Some(partition), rdkafka::Offset::Offset(offset)) = (partition, entry.offset())
            {
                positions.push(Position { partition, offset: Offset::new(offset as u64) });
            }
        }
        Ok(positions)
    }

    /// Runs blocking calls to Kafka. The outer error means that the runtime is stopping.
    pub async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        calls: impl Fn(&Self) -> KafkaResult<T> + Send + 'static,
    ) -> Result<KafkaResult<T>, LogError> {
        let (_permit, topics) = (self.requests.acquire().await, self.clone());
        Ok(unblock(move || with_retries(|| calls(&topics))).await?)
    }

    /// `rights` are named if Kafka has denied the action.
    pub fn failed(&self, action: &str, rights: &str, error: &KafkaError) -> LogError {
        let cause = cause_of(error, rights);
        LogError::new(format!("cannot {action} at {}: {cause}", self.spec.cluster.bootstrap))
    }

    pub fn denied(&self, topic: &str, rights: &str) -> LogError {
        let denial = KafkaError::Global(RDKafkaErrorCode::TopicAuthorizationFailed);
        self.failed(&format!("use the topic {topic}"), rights, &denial)
    }

    /// Whether one of Leat's own topics exists and Leat may see it. It fails if the topic is out of
    /// reach.
    pub async fn is_usable(self: &Arc<Self>, topic: &str) -> Result<bool, LogError> {
        Ok(matches!(self.find_own(topic).await?, Found::Partitions(_)))
    }

    /// Works like [`find`](Self::find), but fails if the first partition is out of reach.
    pub async fn find_own(self: &Arc<Self>, topic: &str) -> Result<Found, LogError> {
        let found = self.find(topic).await?;
        let answers = |leader: &Option<BrokerId>| {
            leader.is_some_and(|id| !self.layout.lock().silent.contains(&id))
        };
        match &found {
            Found::Partitions(leaders) if !leaders.first().is_some_and(answers) => {
                Err(leaderless(topic, 0))
            }
            _ => Ok(found),
        }
    }

    pub async fn find(self: &Arc<Self>, topic: &str) -> Result<Found, LogError> {
        let (name, topics) = (topic.to_owned(), self.clone());
        let fetch = move || {
            let metadata = topics.metadata_client.fetch_metadata(Some(&name), PROBE_TIMEOUT);
            // Polling passes the reasons for a failure to `ClientErrors`.
            for client in
                [&topics.metadata_client].into_iter().chain(topics.uncommitted_client.get())
            {
                while client.poll(Duration::ZERO).is_some() {}
            }
            metadata
        };
        let metadata = unblock(fetch).await?.map_err(|error| {
            let cause = self.clients.errors.last_error().unwrap_or_else(|| cause_of(&error, ""));
            let bootstrap = &self.spec.cluster.bootstrap;
            LogError::new(format!("cannot reach Kafka at {bootstrap}: {cause}; Leat keeps trying"))
        })?;
        let Some(described) = metadata.topics().first() else { return Ok(Found::Missing) };
        let leader = |partition: &MetadataPartition| {
            let is_alive =
                metadata.brokers().iter().any(|broker| broker.id() == partition.leader());
            (partition.id(), is_alive.then(|| partition.leader()))
        };
        match described.error().map(Into::into) {
            None if !described.partitions().is_empty() => {
                let mut leaders: Vec<_> = described.partitions().iter().map(leader).collect();
                leaders.sort_unstable();
                Ok(Found::Partitions(leaders.into_iter().map(|(_, leader)| leader).collect()))
            }
            None | Some(RDKafkaErrorCode::UnknownTopicOrPartition) => Ok(Found::Missing),
            Some(RDKafkaErrorCode::TopicAuthorizationFailed) => Ok(Found::Denied),
            Some(code) => {
                Err(self.failed(&format!("use the topic {topic}"), "", &KafkaError::Global(code)))
            }
        }
    }

    /// The size of the largest record that this process can write, which is an event in structured
    /// mode.
    pub fn max_record_bytes(&self) -> usize {
        leat_event::json::max_len(self.spec.max_event_bytes).min(LARGEST_RECORD)
    }
}

fn leaderless(topic: &str, number: i32) -> LogError {
    LogError::new(format!("partition {number} of {topic} has no leader that answers"))
}
