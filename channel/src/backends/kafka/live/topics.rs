//! Looks up the partitions and offsets of a log's topics, and creates the topics that are missing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use leat_platform::unblock;
use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{ClientConfig, TopicPartitionList};
use tokio::sync::Semaphore;

use super::client::{self, Client, ClientErrors, PROBE_TIMEOUT, REQUEST_TIMEOUT};
use crate::backends::kafka::{Spec, TopicConfig};
use crate::{LogError, Offset, Partition, Position};

/// A log's `Partition` is the topic's index in the spec, followed by this many bits of Kafka's
/// partition number.
const PARTITION_BITS: u32 = 20;
/// Requests are limited because each holds a blocking thread, for seconds while Kafka is
/// unavailable.
const CONCURRENT_REQUESTS: usize = 8;
/// librdkafka takes no higher limit.
const LARGEST_RECORD: usize = 1_000_000_000;
const MAX_MESSAGE_BYTES: &str = "max.message.bytes";

pub(super) struct Topics {
    pub spec: Spec,
    pub errors: ClientErrors,
    config: ClientConfig,
    topic_indexes: HashMap<String, u32>,
    metadata_client: Client<BaseConsumer<ClientErrors>>,
    requests: Semaphore,
    /// The partitions of all the topics, as the last probe saw them.
    partitions: Mutex<Vec<Partition>>,
}

/// What the cluster says of a topic.
pub(super) struct Found {
    pub brokers: usize,
    /// The number of partitions, or `None` if the topic does not exist.
    pub partitions: Option<usize>,
}

impl Topics {
    pub fn new(spec: Spec) -> Result<Self, LogError> {
        // Kafka hands out partitions in the order of client ids. With one id for all its groups, a
        // process gets the same partitions in each, and so reads a record once.
        let config = client::config(&spec.cluster, &format!("leat-{:016x}", fastrand::u64(..)));
        let errors = ClientErrors::default();
        Ok(Self {
            metadata_client: Client::create(&config, errors.clone())?,
            topic_indexes: spec.topics.iter().cloned().zip(0..).collect(),
            requests: Semaphore::new(CONCURRENT_REQUESTS),
            partitions: Mutex::default(),
            spec,
            errors,
            config,
        })
    }

    pub fn config(&self, settings: &[(&str, &str)]) -> ClientConfig {
        let mut config = self.config.clone();
        config.extend(settings.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
        config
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
        self.partitions.lock().clone()
    }

    pub fn set_partitions(&self, partitions: Vec<Partition>) {
        *self.partitions.lock() = partitions;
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

    /// Runs blocking calls to Kafka. `action` is for the message if they fail.
    pub async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        action: &str,
        calls: impl Fn(&Self) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T, LogError> {
        let (_permit, topics) = (self.requests.acquire().await, self.clone());
        unblock(move || with_retries(|| calls(&topics)))
            .await?
            .map_err(|error| self.failed(action, &error))
    }

    pub fn failed(&self, action: &str, error: &KafkaError) -> LogError {
        let cause = cause_of(error);
        LogError::new(format!("cannot {action} at {}: {cause}", self.spec.cluster.bootstrap))
    }

    /// The first offset that Kafka still has, and the end.
    pub async fn bounds(
        self: &Arc<Self>,
        topic: &str,
        number: i32,
    ) -> Result<(Offset, Offset), LogError> {
        let name = topic.to_owned();
        let fetch = move |topics: &Self| {
            topics.metadata_client.fetch_watermarks(&name, number, REQUEST_TIMEOUT)
        };
        let (first, end) = self.ask(&format!("find the end of {topic}"), fetch).await?;
        Ok((Offset::new(first.max(0) as u64), Offset::new(end.max(0) as u64)))
    }

    /// Where `Beginning` or `End` lies in each of these partitions.
    pub async fn offsets(
        self: &Arc<Self>,
        partitions: Vec<Partition>,
        which: rdkafka::Offset,
    ) -> Result<Vec<Position>, LogError> {
        if partitions.is_empty() {
            return Ok(Vec::new());
        }
        let fetch = move |topics: &Self| {
            let wanted = topics.list(partitions.iter().map(|partition| (*partition, which)))?;
            topics.positions(&topics.metadata_client.offsets_for_times(wanted, REQUEST_TIMEOUT)?)
        };
        self.ask("list offsets", fetch).await
    }

    /// Finds the first offset at or after `time` in each partition, or the end if it has no record
    /// so late.
    pub async fn offsets_at(self: &Arc<Self>, time: Timestamp) -> Result<Vec<Position>, LogError> {
        if time.as_millisecond() <= 0 {
            return self.offsets(self.partitions(), rdkafka::Offset::Beginning).await;
        }
        let mut starts = self.offsets(self.partitions(), rdkafka::Offset::End).await?;
        let millis = rdkafka::Offset::Offset(time.as_millisecond());
        for found in self.offsets(self.partitions(), millis).await? {
            starts
                .iter_mut()
                .filter(|start| start.partition == found.partition)
                .for_each(|start| *start = found);
        }
        Ok(starts)
    }

    pub async fn find(self: &Arc<Self>, topic: &str) -> Result<Found, LogError> {
        let refused =
            |code| self.failed(&format!("use the topic {topic}"), &KafkaError::Global(code));
        self.describe(topic).await?.map_err(refused)
    }

    /// Whether the topic exists and Leat is authorized to describe it.
    pub async fn is_usable(self: &Arc<Self>, topic: &str) -> Result<bool, LogError> {
        Ok(match self.describe(topic).await? {
            Ok(found) => found.partitions.is_some(),
            Err(code) => code != RDKafkaErrorCode::TopicAuthorizationFailed,
        })
    }

    /// Fetches a topic's metadata. The outer error means that Kafka is unreachable, and the inner
    /// one is Kafka's answer about this topic.
    async fn describe(
        self: &Arc<Self>,
        topic: &str,
    ) -> Result<Result<Found, RDKafkaErrorCode>, LogError> {
        let (name, topics) = (topic.to_owned(), self.clone());
        let fetch = move || {
            let metadata = topics.metadata_client.fetch_metadata(Some(&name), PROBE_TIMEOUT);
            // Polling passes the reasons for a failure to `ClientErrors`.
            while topics.metadata_client.poll(Duration::ZERO).is_some() {}
            metadata
        };
        let metadata = unblock(fetch).await?.map_err(|error| {
            let cause = self.errors.last_error().unwrap_or_else(|| cause_of(&error));
            let bootstrap = &self.spec.cluster.bootstrap;
            LogError::new(format!("cannot reach Kafka at {bootstrap}: {cause}; Leat keeps trying"))
        })?;
        let described = metadata.topics().first();
        let partitions = match described.and_then(|topic| topic.error()).map(Into::into) {
            None => described.map(|topic| topic.partitions().len()).filter(|count| *count > 0),
            Some(RDKafkaErrorCode::UnknownTopicOrPartition) => None,
            Some(code) => return Ok(Err(code)),
        };
        Ok(Ok(Found { brokers: metadata.brokers().len(), partitions }))
    }

    /// Creates a compacted topic of one partition, unless it exists.
    pub async fn ensure_compacted(
        self: &Arc<Self>,
        topic: &str,
        settings: &[(&str, String)],
    ) -> Result<(), LogError> {
        let found = self.find(topic).await?;
        if found.partitions.is_some() {
            return Ok(());
        }
        let compact = [("cleanup.policy", "compact".to_owned())];
        let config =
            compact.iter().chain(settings).map(|(name, value)| (name.to_string(), value.clone()));
        let config = config.collect();
        let replication = self.spec.topic_config.as_ref().and_then(|config| config.replication);
        self.create(topic, &TopicConfig { partitions: 1, replication, config }, found.brokers)
            .await?;
        // Writes that reach a leader as it starts can be taken out of order, which stalls the producer.
        self.bounds(topic, 0).await.map(drop)
    }

    /// Creates a topic. It also succeeds if another replica has created it first.
    pub async fn create(
        &self,
        topic: &str,
        topic_config: &TopicConfig,
        brokers: usize,
    ) -> Result<(), LogError> {
        let replication = topic_config.replication.unwrap_or(brokers.clamp(1, 3) as u32);
        let mut config = topic_config.config.clone();
        config.entry(MAX_MESSAGE_BYTES.into()).or_insert(self.max_record_bytes().to_string());
        let mut new = NewTopic::new(
            topic,
            topic_config.partitions as i32,
            TopicReplication::Fixed(replication as i32),
        );
        new.config.extend(config.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let created = self.admin().await?.create_topics([&new], &admin_options()).await;
        let refusal = created.map(|results| results.into_iter().find_map(Result::err));
        let next_step = match refusal {
            Ok(None) => {
                tracing::info!(
                    topic,
                    partitions = topic_config.partitions,
                    replication,
                    "created a Kafka topic"
                );
                return Ok(());
            }
            Ok(Some((_, RDKafkaErrorCode::TopicAlreadyExists))) => return Ok(()),
            Ok(Some((_, RDKafkaErrorCode::InvalidReplicationFactor))) => {
                format!("it asks for {replication} copies, and there are {brokers} broker(s)")
            }
            Ok(Some((_, code))) => format!("{code}; mend its settings, or create it beforehand"),
            Err(error) => error.to_string(),
        };
        Err(LogError::new(format!("cannot create the topic {topic}: {next_step}")))
    }

    /// Deletes a consumer group. Kafka refuses while it has members, so only the last replica to
    /// leave succeeds.
    pub async fn delete_group(&self, group: &str) {
        let Ok(admin) = self.admin().await else { return };
        let deleted = admin.delete_groups(&[group], &admin_options()).await;
        let error = match deleted.map(|results| results.into_iter().find_map(Result::err)) {
            Ok(None) => return tracing::info!(group, "deleted a consumer group"),
            Ok(Some((_, RDKafkaErrorCode::NonEmptyGroup | RDKafkaErrorCode::GroupIdNotFound))) => {
                return;
            }
            Ok(Some((_, code))) => KafkaError::AdminOp(code),
            Err(error) => error,
        };
        tracing::warn!(
            group,
            error = cause_of(&error),
            "cannot delete a consumer group, so a new subscriber of its name would take over its \
             backlog; delete it with Kafka's own tools"
        );
    }

    /// The size of the largest record that this process can write, which is an event in structured
    /// mode.
    pub fn max_record_bytes(&self) -> usize {
        leat_event::json::max_len(self.spec.max_event_bytes).min(LARGEST_RECORD)
    }

    /// The topic's `max.message.bytes`, or `None` if Kafka does not report it.
    pub async fn size_limit(&self, topic: &str) -> Option<usize> {
        let (admin, wanted) = (self.admin().await.ok()?, ResourceSpecifier::Topic(topic));
        let described = admin.describe_configs([&wanted], &admin_options()).await.ok()?.pop()?;
        described.ok()?.get(MAX_MESSAGE_BYTES)?.value.as_ref()?.parse().ok()
    }

    async fn admin(&self) -> Result<Client<AdminClient<ClientErrors>>, LogError> {
        let (config, errors) = (self.config.clone(), self.errors.clone());
        unblock(move || Client::create(&config, errors)).await?
    }
}

/// Repeats a blocking call while leaders and coordinators are being chosen, as after a topic is made.
pub(super) fn with_retries<T>(call: impl Fn() -> KafkaResult<T>) -> KafkaResult<T> {
    use RDKafkaErrorCode as Code;
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    loop {
        let result = call();
        let is_transient = matches!(
            result.as_ref().err().and_then(KafkaError::rdkafka_error_code),
            Some(
                Code::NotLeaderForPartition
                    | Code::LeaderNotAvailable
                    | Code::UnknownTopicOrPartition
                    | Code::UnknownPartition
                    | Code::NotCoordinator
                    | Code::CoordinatorNotAvailable
                    | Code::CoordinatorLoadInProgress
            )
        );
        if !is_transient || Instant::now() >= deadline {
            return result;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Extracts librdkafka's description of an error, without its codes.
fn cause_of(error: &KafkaError) -> String {
    let text = error.rdkafka_error_code().map_or(error.to_string(), |code| code.to_string());
    let sentence = text.split_once(" (Local: ").or(text.split_once(" (Broker: "));
    sentence.map_or(text.clone(), |(_, sentence)| sentence.trim_end_matches(')').to_owned())
}

fn admin_options() -> AdminOptions {
    AdminOptions::new()
        .request_timeout(Some(REQUEST_TIMEOUT))
        .operation_timeout(Some(REQUEST_TIMEOUT))
}
