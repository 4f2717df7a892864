//! Reads and writes one consumer group's commits, and what does not fit in them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use leat_platform::unblock;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{Offset as KafkaOffset, TopicPartitionList};
use tokio::sync::Notify;

use super::client::{Client, REQUEST_TIMEOUT};
use super::commit::{self, Commit, FilterHistoryLocation, LEAST_LIMIT, USUAL_LIMIT};
use super::errors::with_retries;
use super::rebalances::Rebalances;
use super::state_topic::StateTopic;
use super::topics::Topics;
use crate::{LogError, Offset, Partition};

pub(super) const GROUP_RIGHTS: &str = "Read on the group and on its topics";
/// A replica that died keeps its partitions for this many milliseconds.
const SESSION_TIMEOUT: u64 = 8000;

pub(super) struct CommitStore {
    pub group: String,
    pub topics: Arc<Topics>,
    /// The group's consumer fetches no records, so no sink, however slow, can make it miss a poll.
    pub consumer: Client<BaseConsumer<Rebalances>>,
    /// Notified when the consumer has something to be polled for.
    pub poll_needed: Arc<Notify>,
    state_topic: Arc<StateTopic>,
    /// The most bytes of metadata. Kafka does not tell, so this is halved whenever it refuses some.
    limit: AtomicUsize,
    /// The most bytes of metadata that Kafka has taken.
    proven: AtomicUsize,
}

/// Why a commit was not stored.
pub(super) enum CommitError {
    /// The limit has been lowered, so another try may work.
    TooLarge,
    /// Only the group's members may commit while it has any.
    NotMember(LogError),
    Failed(LogError),
}

impl From<CommitError> for LogError {
    fn from(error: CommitError) -> Self {
        match error {
            CommitError::TooLarge => Self::new("a commit's metadata is too large for Kafka"),
            CommitError::NotMember(error) | CommitError::Failed(error) => error,
        }
    }
}

/// The milliseconds after which Kafka gives up on a silent member.
pub(super) fn session_timeout(topics: &Topics) -> u64 {
    let given = topics.spec.cluster.settings.get("session.timeout.ms");
    given.and_then(|millis| millis.parse().ok()).unwrap_or(SESSION_TIMEOUT)
}

fn size((_, (_, metadata)): &(Partition, (Offset, String))) -> usize {
    metadata.len()
}

impl CommitStore {
    pub async fn new(
        topics: Arc<Topics>,
        state_topic: Arc<StateTopic>,
        group: String,
    ) -> Result<Self, LogError> {
        let create = move || {
            let (session, poll_needed) = (session_timeout(&topics), Arc::new(Notify::new()));
            let settings = [
                ("group.id", &*group),
                ("enable.auto.commit", "false"),
                ("partition.assignment.strategy", "range"),
                ("session.timeout.ms", &session.to_string()),
                ("heartbeat.interval.ms", "1000"),
                ("max.poll.interval.ms", &session.max(60_000).to_string()),
            ];
            let (context, notify) =
                (Rebalances::new(topics.clients.errors.clone()), poll_needed.clone());
            let consumer = topics.clients.create_with(
                &settings,
                context,
                |consumer: &mut BaseConsumer<_>| {
                    consumer.set_nonempty_callback(move || notify.notify_one());
                },
            )?;
            let (limit, proven) = (USUAL_LIMIT.into(), 0.into());
            Ok(Self { group, topics, consumer, poll_needed, state_topic, limit, proven })
        };
        unblock(create).await?
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Ordering::Relaxed)
    }

    /// Decides where a filter history is stored, and writes a long one to the state topic. If that
    /// fails, it takes the room in the commit that retries would have, and is refused if that is
    /// too little.
    pub async fn place(
        &self,
        partition: Partition,
        filter_history: &str,
    ) -> Result<FilterHistoryLocation, LogError> {
        if commit::is_short(filter_history, self.limit()) {
            return Ok(FilterHistoryLocation::Commit);
        }
        match self.state_topic.put(&self.key("rules", partition), Some(filter_history)).await {
            Ok(()) => Ok(FilterHistoryLocation::StateTopic),
            Err(_) if commit::fits(filter_history, self.limit()) => {
                Ok(FilterHistoryLocation::Commit)
            }
            Err(error) => Err(LogError::new(format!(
                "its filters take {} bytes, which is more than a Kafka commit holds, and {error}",
                commit::room_for(filter_history)
            ))),
        }
    }

    /// Writes the parked deliveries to the state topic, or with `None` removes them from there.
    pub async fn spill(
        &self,
        partition: Partition,
        commit: Option<Commit>,
    ) -> Result<(), LogError> {
        let spill = unblock(move || commit.as_ref().map(commit::encode_spill)).await?;
        self.state_topic.put(&self.key("retries", partition), spill.as_deref()).await
    }

    /// Commits these offsets with their metadata. This blocks.
    ///
    /// librdkafka reports success if any partition of a commit succeeds. So what could fail by
    /// itself is committed by itself: each topic, and metadata that is larger than any before.
    pub fn write(
        &self,
        mut commits: Vec<(Partition, (Offset, String))>,
    ) -> Result<(), CommitError> {
        let largest = (0..commits.len()).max_by_key(|index| size(&commits[*index]));
        if let Some(index) =
            largest.filter(|index| size(&commits[*index]) > self.proven.load(Ordering::Relaxed))
        {
            let largest = commits.remove(index);
            let bytes = size(&largest);
            self.write_together(&[largest]).map_err(|error| self.classify(&error, bytes))?;
            self.proven.fetch_max(bytes, Ordering::Relaxed);
        }
        self.write_by_topic(&commits)
    }

    /// Commits each topic's offsets in one request. This blocks.
    pub fn write_by_topic(
        &self,
        commits: &[(Partition, (Offset, String))],
    ) -> Result<(), CommitError> {
        let topic = |partition: &Partition| self.topics.locate(*partition).0;
        let results: Vec<_> = commits
            .chunk_by(|one, other| topic(&one.0) == topic(&other.0))
            .map(|some| {
                self.write_together(some).map_err(|error| {
                    self.classify(&error, some.iter().map(size).max().unwrap_or(0))
                })
            })
            .collect();
        results.into_iter().collect()
    }

    fn write_together(&self, commits: &[(Partition, (Offset, String))]) -> KafkaResult<()> {
        with_retries(|| {
            let mut list = TopicPartitionList::new();
            for (partition, (offset, metadata)) in commits {
                let (topic, number) = self.topics.locate(*partition);
                let mut entry = list.add_partition(topic, number);
                entry.set_offset(KafkaOffset::Offset(offset.get() as i64))?;
                entry.set_metadata(metadata);
            }
            self.consumer.commit(&list, CommitMode::Sync)
        })
    }

    fn classify(&self, error: &KafkaError, bytes: usize) -> CommitError {
        use RDKafkaErrorCode as Code;
        let failed = self.topics.failed(
            &format!("commit for the group {}", self.group),
            GROUP_RIGHTS,
            error,
        );
        match error.rdkafka_error_code() {
            Some(Code::OffsetMetadataTooLarge | Code::InvalidCommitOffsetSize) => {
                let lower = bytes.next_power_of_two() / 2;
                self.proven.store(0, Ordering::Relaxed);
                if lower >= LEAST_LIMIT && self.limit.fetch_min(lower, Ordering::Relaxed) > lower {
                    return CommitError::TooLarge;
                }
                CommitError::Failed(LogError::new(format!(
                    "{failed}; raise offset.metadata.max.bytes to {bytes} or more"
                )))
            }
            Some(Code::UnknownMemberId | Code::IllegalGeneration | Code::RebalanceInProgress) => {
                CommitError::NotMember(failed)
            }
            _ => CommitError::Failed(failed),
        }
    }

    /// Returns the commits of those partitions that have one.
    pub async fn read(
        self: &Arc<Self>,
        partitions: Vec<Partition>,
    ) -> Result<BTreeMap<Partition, Commit>, LogError> {
        if partitions.is_empty() {
            return Ok(BTreeMap::new());
        }
        let store = self.clone();
        // This takes none of the log's request slots, so that a group whose coordinator is down
        // holds up no other.
        let fetch = move || with_retries(|| store.fetch(&partitions));
        let commits = unblock(fetch).await?.map_err(|error| {
            self.topics.failed(
                &format!("read the offsets of the group {}", self.group),
                GROUP_RIGHTS,
                &error,
            )
        })?;
        let mut commits = commits.ok_or_else(|| {
            LogError::new(format!("a newer Leat has used the group {}; run that one", self.group))
        })?;
        let external = commits
            .iter_mut()
            .filter(|(_, commit)| commit.location == FilterHistoryLocation::StateTopic);
        let (keys, external): (Vec<_>, Vec<_>) =
            external.map(|(partition, commit)| (self.key("rules", *partition), commit)).unzip();
        for (commit, filter_history) in external.into_iter().zip(self.state_topic.get(&keys).await?)
        {
            if filter_history.is_none() {
                tracing::error!(
                    group = self.group,
                    topic = self.state_topic.name,
                    "its filter history is gone from the topic, so its backlog is judged by its present filter"
                );
                commit.location = FilterHistoryLocation::Commit;
            }
            commit.state.filter_history = filter_history;
        }
        for (partition, commit) in commits.iter_mut().filter(|(_, commit)| commit.is_spilled) {
            let spill = self.state_topic.get(&[self.key("retries", *partition)]).await?.pop();
            let (mut whole, group) = (commit.clone(), self.group.clone());
            let restore = move || {
                if spill
                    .flatten()
                    .and_then(|spill| commit::restore_spill(&mut whole, &spill))
                    .is_none()
                {
                    tracing::warn!(
                        group,
                        "its retries are gone from the state topic, so some events are repeated"
                    );
                }
                whole
            };
            *commit = unblock(restore).await?;
        }
        Ok(commits)
    }

    /// This blocks. Returns `None` if a newer Leat has written one of the commits.
    fn fetch(&self, partitions: &[Partition]) -> KafkaResult<Option<BTreeMap<Partition, Commit>>> {
        let wanted = self.topics.list(partitions.iter().map(|p| (*p, KafkaOffset::Invalid)))?;
        let mut commits = BTreeMap::new();
        for entry in self.consumer.committed_offsets(wanted, 2 * REQUEST_TIMEOUT)?.elements() {
            entry.error()?;
            if commit::is_too_new(entry.metadata()) {
                return Ok(None);
            }
            if let Some(partition) = self.topics.partition(entry.topic(), entry.partition())
                && let KafkaOffset::Offset(offset) = entry.offset()
            {
                commits.insert(
                    partition,
                    commit::decode(Offset::new(offset as u64), entry.metadata()),
                );
            }
        }
        Ok(Some(commits))
    }

    fn key(&self, kind: &str, partition: Partition) -> String {
        let (topic, number) = self.topics.locate(partition);
        format!("{kind} {} {topic} {number}", self.group)
    }
}
