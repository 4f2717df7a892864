//! One subscriber's consumer group: its start offsets, and its state in the partitions that are
//! assigned to this process.
//!
//! The group's consumer fetches no records, so no sink, however slow, can make it miss a poll.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use leat_platform::unblock;
use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{Offset as KafkaOffset, TopicPartitionList};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::client::{Client, REQUEST_TIMEOUT};
use super::commit::{
    self, FilterHistoryLocation, MAX_FILTER_HISTORY, PARKED_LIMIT, SHORT_FILTER_HISTORY,
};
use super::rebalances::Rebalances;
use super::state_topic::StateTopic;
use super::topics::{Topics, with_retries};
use crate::backends::kafka::Role;
use crate::subscriber_state::SubscriberState;
use crate::{LogError, Offset, Partition, Position, ResumeState, Start, SubscriberSpec};

/// The delay before progress is committed. A crash repeats about this much of the deliveries.
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Group {
    pub name: String,
    pub topics: Arc<Topics>,
    pub consumer: Client<BaseConsumer<Rebalances>>,
    /// Notified when the consumer has something to be polled for.
    pub poll_needed: Arc<Notify>,
    state_topic: Arc<StateTopic>,
    held: Mutex<Held>,
    changed: Notify,
    /// This lock keeps commits in order. It holds the value of `Held::changes` that was last
    /// committed.
    committing: Arc<tokio::sync::Mutex<u64>>,
}

#[derive(Default)]
struct Held {
    states: BTreeMap<Partition, (SubscriberState, FilterHistoryLocation)>,
    uncommitted: BTreeSet<Partition>,
    /// Counts the changes to `states`.
    changes: u64,
}

impl Group {
    /// Returns once the group has a committed offset in every topic. It has not joined yet.
    pub async fn open(
        topics: Arc<Topics>,
        state_topic: Arc<StateTopic>,
        subscriber: &SubscriberSpec,
    ) -> Result<Arc<Self>, LogError> {
        let name = subscriber.group.clone();
        let config = topics.config(&[
            ("group.id", &name),
            ("enable.auto.commit", "false"),
            ("partition.assignment.strategy", "range"),
            // A replica that died keeps its partitions for this long.
            ("session.timeout.ms", "8000"),
            ("heartbeat.interval.ms", "1000"),
            ("max.poll.interval.ms", "60000"),
        ]);
        let (context, poll_needed) =
            (Rebalances::new(topics.errors.clone()), Arc::new(Notify::new()));
        let notify = poll_needed.clone();
        let consumer: Client<BaseConsumer<Rebalances>> =
            unblock(move || Client::create(&config, context)).await??;
        let consumer = consumer.configured(|consumer| {
            consumer.set_nonempty_callback(move || notify.notify_one());
        });
        let (held, changed, committing) = Default::default();
        let group = Arc::new(Self {
            name,
            topics,
            consumer,
            poll_needed,
            state_topic,
            held,
            changed,
            committing,
        });
        // Kafka refuses a non-member's commit once the group has members. Such a group has its
        // start offsets already, so the second try has nothing to commit.
        if group.commit_start_offsets(subscriber).await.is_err() {
            group.commit_start_offsets(subscriber).await?;
        }
        Ok(group)
    }

    /// Commits start offsets for each topic in which the group has no offset at all.
    ///
    /// The start offsets are fetched before the committed ones, so they date from before any other
    /// replica became ready. Even if they overwrite that replica's commit, they skip no event that
    /// it has to deliver.
    async fn commit_start_offsets(
        self: &Arc<Self>,
        subscriber: &SubscriberSpec,
    ) -> Result<(), LogError> {
        let from_earliest = self.topics.spec.role == Role::Reader { from_earliest: true };
        let usual = if from_earliest { KafkaOffset::Beginning } else { KafkaOffset::End };
        let mut starts = match &subscriber.start {
            Start::Time(time) => self.topics.offsets_at(*time).await?,
            Start::At(positions) => positions.to_vec(),
            Start::End => Vec::new(),
        };
        let mut others = self.topics.partitions();
        others.retain(|partition| starts.iter().all(|start| start.partition != *partition));
        starts.extend(self.topics.offsets(others, usual).await?);
        let committed = self.committed(self.topics.partitions()).await?;
        let known: BTreeSet<_> = committed.keys().map(|p| self.topics.locate(*p).0).collect();
        starts.retain(|start| !known.contains(self.topics.locate(start.partition).0));
        let mut commits = Vec::new();
        for Position { partition, offset } in starts {
            let (mut state, mut location) =
                (SubscriberState::starting_at(offset), FilterHistoryLocation::Commit);
            // A filter history that does not fit is reported later, when the subscriber saves it.
            if let Some(filter_history) = &subscriber.filter_history
                && let Ok(stored_in) = self.place_filter_history(partition, filter_history).await
            {
                (state.filter_history, location) = (Some(filter_history.clone()), stored_in);
            }
            commits.push((partition, commit::encode(&state, location)));
        }
        let group = self.clone();
        self.with_commit_timeout(async { unblock(move || group.write(commits)).await? }).await
    }

    /// Loads the subscriber's committed state for these partitions.
    pub async fn load(self: &Arc<Self>, partitions: &[Partition]) -> Result<(), LogError> {
        let mut states = self.committed(partitions.to_vec()).await?;
        let ends = self.topics.offsets(partitions.to_vec(), KafkaOffset::End).await?;
        for end in ends {
            if states.get(&end.partition).is_some_and(|(state, _)| state.progress.next > end.offset)
            {
                let (topic, partition) = self.topics.locate(end.partition);
                tracing::warn!(
                    group = self.name,
                    topic,
                    partition,
                    "the commit lies beyond the partition's end, so it is read from the start"
                );
                states.remove(&end.partition);
            }
        }
        // A partition that was added after the group began is read from its first record.
        let new = partitions.iter().filter(|partition| !states.contains_key(partition));
        for first in self.topics.offsets(new.copied().collect(), KafkaOffset::Beginning).await? {
            states.insert(first.partition, commit::decode(first.offset, ""));
        }
        self.held.lock().states = states;
        Ok(())
    }

    /// Drops the state of every partition, after a last try at committing it.
    pub async fn unload(self: &Arc<Self>) -> Result<(), LogError> {
        let committed = if self.consumer.assignment_lost() { Ok(()) } else { self.commit().await };
        self.held.lock().states.clear();
        committed
    }

    pub fn resume_states(&self) -> Vec<(Partition, ResumeState)> {
        let held = self.held.lock();
        held.states
            .iter()
            .map(|(partition, (state, _))| (*partition, state.resume(PARKED_LIMIT)))
            .collect()
    }

    /// Returns the state in every partition. Those that this process does not hold are as last
    /// committed.
    pub async fn all_resume_states(
        self: &Arc<Self>,
    ) -> Result<Vec<(Partition, ResumeState)>, LogError> {
        let (mut all, mut others) = (self.resume_states(), self.topics.partitions());
        others.retain(|partition| all.iter().all(|(held, _)| held != partition));
        let committed = self.committed(others).await?.into_iter();
        all.extend(
            committed.map(|(partition, (state, _))| (partition, state.resume(PARKED_LIMIT))),
        );
        Ok(all)
    }

    /// Applies `change` to a partition's state, and returns whether this process holds the
    /// partition. `change` returns whether it changed anything.
    pub fn update(
        &self,
        partition: Partition,
        change: impl FnOnce(&mut SubscriberState) -> bool,
    ) -> bool {
        let Held { states, uncommitted, changes } = &mut *self.held.lock();
        let Some((state, _)) = states.get_mut(&partition) else { return false };
        if change(state) {
            *changes += 1;
            uncommitted.insert(partition);
            self.changed.notify_one();
        }
        true
    }

    /// Changes a partition's state and commits it.
    pub async fn save(
        self: &Arc<Self>,
        partition: Partition,
        change: impl FnOnce(&mut SubscriberState),
    ) -> Result<(), LogError> {
        let change = |state: &mut SubscriberState| {
            change(state);
            true
        };
        if !self.update(partition, change) {
            return Err(LogError::new("the partition is moving to another replica"));
        }
        self.commit().await
    }

    pub async fn save_filter_history(
        self: &Arc<Self>,
        partition: Partition,
        filter_history: String,
    ) -> Result<(), LogError> {
        if commit::room_for(&filter_history) > SHORT_FILTER_HISTORY {
            // A filter history omits the filters that progress has passed, so that progress has to
            // be stored first.
            self.save(partition, |_| ()).await?;
        }
        let stored_in = self.place_filter_history(partition, &filter_history).await?;
        if let Some((state, location)) = self.held.lock().states.get_mut(&partition) {
            (state.filter_history, *location) = (Some(filter_history), stored_in);
        }
        self.save(partition, |_| ()).await
    }

    /// Decides where a filter history is stored, and writes a long one to the state topic. If that
    /// fails, it takes the room in the commit that retries would have, and is refused if that is
    /// too little.
    async fn place_filter_history(
        &self,
        partition: Partition,
        filter_history: &str,
    ) -> Result<FilterHistoryLocation, LogError> {
        let bytes = commit::room_for(filter_history);
        if bytes <= SHORT_FILTER_HISTORY {
            return Ok(FilterHistoryLocation::Commit);
        }
        match self.state_topic.put(&self.filter_history_key(partition), Some(filter_history)).await
        {
            Ok(()) => Ok(FilterHistoryLocation::StateTopic),
            Err(_) if bytes <= MAX_FILTER_HISTORY => Ok(FilterHistoryLocation::Commit),
            Err(error) => Err(LogError::new(format!(
                "its filters take {bytes} bytes, which is more than a Kafka commit holds, and {error}"
            ))),
        }
    }

    fn filter_history_key(&self, partition: Partition) -> String {
        let (topic, number) = self.topics.locate(partition);
        format!("rules {} {topic} {number}", self.name)
    }

    /// Commits in the background the changes that no caller waits for, at most once per interval.
    pub async fn keep_committing(self: &Arc<Self>) {
        loop {
            self.changed.notified().await;
            tokio::time::sleep(COMMIT_INTERVAL).await;
            if let Err(error) = self.commit().await {
                tracing::debug!(group = self.name, %error, "will commit again");
            }
        }
    }

    /// Limits the wait for a commit. If Kafka goes down while one is under way, librdkafka holds it
    /// until Kafka is back.
    async fn with_commit_timeout(
        &self,
        commit: impl Future<Output = Result<(), LogError>>,
    ) -> Result<(), LogError> {
        timeout(COMMIT_TIMEOUT, commit).await.unwrap_or_else(|_| {
            let (bootstrap, group) = (&self.topics.spec.cluster.bootstrap, &self.name);
            Err(LogError::new(format!("cannot reach Kafka at {bootstrap}: a commit for {group} got no answer; Leat keeps trying")))
        })
    }

    async fn commit(self: &Arc<Self>) -> Result<(), LogError> {
        self.with_commit_timeout(self.commit_serially()).await
    }

    /// Waits for any earlier commit, and commits what that left out. One commit thus serves all who
    /// wait for it.
    async fn commit_serially(self: &Arc<Self>) -> Result<(), LogError> {
        let needed = self.held.lock().changes;
        let (mut committed_changes, group) =
            (self.committing.clone().lock_owned().await, self.clone());
        if *committed_changes >= needed {
            return Ok(());
        }
        // All of this runs on the blocking thread, so that it finishes in order even if the caller
        // is cancelled.
        let commit = move || {
            let mut held = group.held.lock();
            let (partitions, changes) = (std::mem::take(&mut held.uncommitted), held.changes);
            let encode = |partition: &Partition| {
                let (state, location) = held.states.get(partition)?;
                Some((*partition, commit::encode(state, *location)))
            };
            let commits = partitions.iter().filter_map(encode).collect();
            drop(held);
            group.write(commits).inspect(|()| *committed_changes = changes).inspect_err(|_| {
                group.held.lock().uncommitted.extend(partitions);
                group.changed.notify_one();
            })
        };
        unblock(commit).await?
    }

    /// This blocks.
    fn write(&self, commits: Vec<(Partition, (Offset, String))>) -> Result<(), LogError> {
        let write = || {
            let mut list = TopicPartitionList::new();
            for (partition, (offset, metadata)) in &commits {
                let (topic, number) = self.topics.locate(*partition);
                let mut entry = list.add_partition(topic, number);
                entry.set_offset(KafkaOffset::Offset(offset.get() as i64))?;
                entry.set_metadata(metadata);
            }
            self.consumer.commit(&list, CommitMode::Sync)
        };
        let action = || format!("commit for the group {}", self.name);
        if commits.is_empty() {
            Ok(())
        } else {
            with_retries(write).map_err(|e| self.topics.failed(&action(), &e))
        }
    }

    async fn committed(
        self: &Arc<Self>,
        partitions: Vec<Partition>,
    ) -> Result<BTreeMap<Partition, (SubscriberState, FilterHistoryLocation)>, LogError> {
        if partitions.is_empty() {
            return Ok(BTreeMap::new());
        }
        let group = self.clone();
        let fetch = move |topics: &Topics| {
            let wanted = topics.list(partitions.iter().map(|p| (*p, KafkaOffset::Invalid)))?;
            let mut states = BTreeMap::new();
            for entry in group.consumer.committed_offsets(wanted, 2 * REQUEST_TIMEOUT)?.elements() {
                entry.error()?;
                if commit::is_too_new(entry.metadata()) {
                    return Ok(None);
                }
                if let Some(partition) = topics.partition(entry.topic(), entry.partition())
                    && let KafkaOffset::Offset(offset) = entry.offset()
                {
                    states.insert(
                        partition,
                        commit::decode(Offset::new(offset as u64), entry.metadata()),
                    );
                }
            }
            Ok(Some(states))
        };
        let states =
            self.topics.ask(&format!("read the offsets of the group {}", self.name), fetch).await?;
        let mut states = states.ok_or_else(|| {
            LogError::new(format!("a newer Leat has used the group {}; run that one", self.name))
        })?;
        let external = states
            .iter_mut()
            .filter(|(_, (_, location))| *location == FilterHistoryLocation::StateTopic);
        let (keys, external): (Vec<_>, Vec<_>) =
            external.map(|(partition, entry)| (self.filter_history_key(*partition), entry)).unzip();
        for ((state, location), filter_history) in
            external.into_iter().zip(self.state_topic.get(&keys).await?)
        {
            if filter_history.is_none() {
                tracing::error!(
                    group = self.name,
                    topic = self.state_topic.name,
                    "its filter history is gone from the topic, so its backlog is judged by its present filter"
                );
                *location = FilterHistoryLocation::Commit;
            }
            state.filter_history = filter_history;
        }
        Ok(states)
    }
}
