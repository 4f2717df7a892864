//! One subscriber's consumer group: where it starts, and the accounts of the partitions it holds.
//!
//! Its consumer fetches nothing. So no sink, however slow, can make it miss a poll.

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
use super::commit::{self, LONGEST_RULES, PARKED_LIMIT, RulesIn, SHORT_RULES};
use super::membership::Rebalances;
use super::state_topic::StateTopic;
use super::topics::{Topics, patiently};
use crate::kafka::Role;
use crate::subscriber_state::SubscriberState;
use crate::{LogError, Offset, Partition, Position, ResumeState, Start, SubscriberSpec};

/// A crash repeats the deliveries of about this long.
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Group {
    pub name: String,
    pub topics: Arc<Topics>,
    pub consumer: Client<BaseConsumer<Rebalances>>,
    /// The consumer has something to be polled for.
    pub stirred: Arc<Notify>,
    state: Arc<StateTopic>,
    held: Mutex<Held>,
    changed: Notify,
    /// Keeps commits in order, and holds the count of changes that are committed.
    committing: Arc<tokio::sync::Mutex<u64>>,
}

#[derive(Default)]
struct Held {
    accounts: BTreeMap<Partition, (SubscriberState, RulesIn)>,
    uncommitted: BTreeSet<Partition>,
    /// Counts them.
    changes: u64,
}

impl Group {
    /// Returns once the group has a place in every topic. It has not joined yet.
    pub async fn open(
        topics: Arc<Topics>,
        state: Arc<StateTopic>,
        who: &SubscriberSpec,
    ) -> Result<Arc<Self>, LogError> {
        let name = who.group.clone();
        let config = topics.config(&[
            ("group.id", &name),
            ("enable.auto.commit", "false"),
            ("partition.assignment.strategy", "range"),
            // How long a replica that died keeps its partitions.
            ("session.timeout.ms", "8000"),
            ("heartbeat.interval.ms", "1000"),
            ("max.poll.interval.ms", "60000"),
        ]);
        let (context, stirred) = (Rebalances::new(topics.news.clone()), Arc::new(Notify::new()));
        let stir = stirred.clone();
        let consumer: Client<BaseConsumer<Rebalances>> =
            unblock(move || Client::create(&config, context)).await??;
        let consumer = consumer.configured(|consumer| {
            consumer.set_nonempty_callback(move || stir.notify_one());
        });
        let (held, changed, committing) = Default::default();
        let group =
            Arc::new(Self { name, topics, consumer, stirred, state, held, changed, committing });
        // Only an empty group takes a commit from outside, and one with members has its places.
        if group.take_places(who).await.is_err() {
            group.take_places(who).await?;
        }
        Ok(group)
    }

    /// Commits the start of each topic in which the group has no offset at all.
    ///
    /// The starts are fetched before the commits are. They are then older than any other replica's
    /// being ready, so even if they overwrite its commit they pass nothing that it was promised.
    async fn take_places(self: &Arc<Self>, who: &SubscriberSpec) -> Result<(), LogError> {
        let from_earliest = self.topics.spec.role == Role::Reader { from_earliest: true };
        let usual = if from_earliest { KafkaOffset::Beginning } else { KafkaOffset::End };
        let mut starts = match &who.start {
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
            let (mut account, mut rules_in) =
                (SubscriberState::starting_at(offset), RulesIn::Commit);
            // Rules that find no room are reported when the subscriber saves them itself.
            if let Some(rules) = &who.rules
                && let Ok(place) = self.make_room(partition, rules).await
            {
                (account.rules, rules_in) = (Some(rules.clone()), place);
            }
            commits.push((partition, commit::encode(&account, rules_in)));
        }
        let group = self.clone();
        self.in_time(async { unblock(move || group.write(commits)).await? }).await
    }

    /// Takes up the accounts of these partitions.
    pub async fn load(self: &Arc<Self>, partitions: &[Partition]) -> Result<(), LogError> {
        let mut accounts = self.committed(partitions.to_vec()).await?;
        let ends = self.topics.offsets(partitions.to_vec(), KafkaOffset::End).await?;
        for end in ends {
            if accounts
                .get(&end.partition)
                .is_some_and(|(account, _)| account.progress.next > end.offset)
            {
                let (topic, partition) = self.topics.locate(end.partition);
                tracing::warn!(
                    group = self.name,
                    topic,
                    partition,
                    "the commit lies beyond the partition's end, so it is read from the start"
                );
                accounts.remove(&end.partition);
            }
        }
        // A partition that was added after the group began is its own from the first record on.
        let new = partitions.iter().filter(|partition| !accounts.contains_key(partition));
        for first in self.topics.offsets(new.copied().collect(), KafkaOffset::Beginning).await? {
            accounts.insert(first.partition, commit::decode(first.offset, ""));
        }
        self.held.lock().accounts = accounts;
        Ok(())
    }

    /// Lets go of every account, after a last try at committing.
    pub async fn unload(self: &Arc<Self>) -> Result<(), LogError> {
        let committed = if self.consumer.assignment_lost() { Ok(()) } else { self.commit().await };
        self.held.lock().accounts.clear();
        committed
    }

    pub fn resumes(&self) -> Vec<(Partition, ResumeState)> {
        let held = self.held.lock();
        held.accounts
            .iter()
            .map(|(partition, (own, _))| (*partition, own.resume(PARKED_LIMIT)))
            .collect()
    }

    /// Also of the partitions that it does not hold, as they were last committed.
    pub async fn all_resumes(self: &Arc<Self>) -> Result<Vec<(Partition, ResumeState)>, LogError> {
        let (mut all, mut others) = (self.resumes(), self.topics.partitions());
        others.retain(|partition| all.iter().all(|(held, _)| held != partition));
        let committed = self.committed(others).await?.into_iter();
        all.extend(committed.map(|(partition, (own, _))| (partition, own.resume(PARKED_LIMIT))));
        Ok(all)
    }

    /// Says whether the partition is held. `change` says whether it changed anything.
    pub fn update(
        &self,
        partition: Partition,
        change: impl FnOnce(&mut SubscriberState) -> bool,
    ) -> bool {
        let Held { accounts, uncommitted, changes } = &mut *self.held.lock();
        let Some((account, _)) = accounts.get_mut(&partition) else { return false };
        if change(account) {
            *changes += 1;
            uncommitted.insert(partition);
            self.changed.notify_one();
        }
        true
    }

    /// Changes an account durably.
    pub async fn save(
        self: &Arc<Self>,
        partition: Partition,
        change: impl FnOnce(&mut SubscriberState),
    ) -> Result<(), LogError> {
        let change = |account: &mut SubscriberState| {
            change(account);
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
        rules: String,
    ) -> Result<(), LogError> {
        if commit::room_for(&rules) > SHORT_RULES {
            // Rules leave out what progress has passed, so that progress has to be stored first.
            self.save(partition, |_| ()).await?;
        }
        let place = self.make_room(partition, &rules).await?;
        if let Some((account, rules_in)) = self.held.lock().accounts.get_mut(&partition) {
            (account.rules, *rules_in) = (Some(rules), place);
        }
        self.save(partition, |_| ()).await
    }

    /// Writes long rules to the state topic. Without that topic they take the room in the commit
    /// that retries would have, and are refused if that is too little.
    async fn make_room(&self, partition: Partition, rules: &str) -> Result<RulesIn, LogError> {
        let bytes = commit::room_for(rules);
        if bytes <= SHORT_RULES {
            return Ok(RulesIn::Commit);
        }
        match self.state.put(&self.rules_key(partition), Some(rules)).await {
            Ok(()) => Ok(RulesIn::StateTopic),
            Err(_) if bytes <= LONGEST_RULES => Ok(RulesIn::Commit),
            Err(error) => Err(LogError::new(format!(
                "its filters take {bytes} bytes, which is more than a Kafka commit holds, and {error}"
            ))),
        }
    }

    fn rules_key(&self, partition: Partition) -> String {
        let (topic, number) = self.topics.locate(partition);
        format!("rules {} {topic} {number}", self.name)
    }

    /// Commits, at most once in an interval, what nobody waits for.
    pub async fn keep_committing(self: &Arc<Self>) {
        loop {
            self.changed.notified().await;
            tokio::time::sleep(COMMIT_INTERVAL).await;
            if let Err(error) = self.commit().await {
                tracing::debug!(group = self.name, %error, "will commit again");
            }
        }
    }

    /// librdkafka holds a commit that was on its way when Kafka went until Kafka is back.
    async fn in_time(
        &self,
        commit: impl Future<Output = Result<(), LogError>>,
    ) -> Result<(), LogError> {
        timeout(COMMIT_TIMEOUT, commit).await.unwrap_or_else(|_| {
            let (bootstrap, group) = (&self.topics.spec.cluster.bootstrap, &self.name);
            Err(LogError::new(format!("cannot reach Kafka at {bootstrap}: a commit for {group} got no answer; Leat keeps trying")))
        })
    }

    async fn commit(self: &Arc<Self>) -> Result<(), LogError> {
        self.in_time(self.commit_in_turn()).await
    }

    /// One commit serves all who wait for it.
    async fn commit_in_turn(self: &Arc<Self>) -> Result<(), LogError> {
        let needed = self.held.lock().changes;
        let (mut turn, group) = (self.committing.clone().lock_owned().await, self.clone());
        if *turn >= needed {
            return Ok(());
        }
        // All in the thread, so that it ends in order also if the caller goes away.
        let commit = move || {
            let mut held = group.held.lock();
            let (partitions, changes) = (std::mem::take(&mut held.uncommitted), held.changes);
            let encode = |partition: &Partition| {
                let (account, rules_in) = held.accounts.get(partition)?;
                Some((*partition, commit::encode(account, *rules_in)))
            };
            let commits = partitions.iter().filter_map(encode).collect();
            drop(held);
            group.write(commits).inspect(|()| *turn = changes).inspect_err(|_| {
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
                entry.set_offset(KafkaOffset::Offset(*offset as i64))?;
                entry.set_metadata(metadata);
            }
            self.consumer.commit(&list, CommitMode::Sync)
        };
        let action = || format!("commit for the group {}", self.name);
        if commits.is_empty() {
            Ok(())
        } else {
            patiently(write).map_err(|e| self.topics.failed(&action(), &e))
        }
    }

    async fn committed(
        self: &Arc<Self>,
        partitions: Vec<Partition>,
    ) -> Result<BTreeMap<Partition, (SubscriberState, RulesIn)>, LogError> {
        if partitions.is_empty() {
            return Ok(BTreeMap::new());
        }
        let group = self.clone();
        let fetch = move |topics: &Topics| {
            let wanted = topics.list(partitions.iter().map(|p| (*p, KafkaOffset::Invalid)))?;
            let mut accounts = BTreeMap::new();
            for entry in group.consumer.committed_offsets(wanted, 2 * REQUEST_TIMEOUT)?.elements() {
                entry.error()?;
                if commit::is_too_new(entry.metadata()) {
                    return Ok(None);
                }
                if let Some(partition) = topics.partition(entry.topic(), entry.partition())
                    && let KafkaOffset::Offset(offset) = entry.offset()
                {
                    accounts.insert(partition, commit::decode(offset as Offset, entry.metadata()));
                }
            }
            Ok(Some(accounts))
        };
        let accounts =
            self.topics.ask(&format!("read the offsets of the group {}", self.name), fetch).await?;
        let mut accounts = accounts.ok_or_else(|| {
            LogError::new(format!("a newer Leat has used the group {}; run that one", self.name))
        })?;
        let external = accounts.iter_mut().filter(|(_, (_, place))| *place == RulesIn::StateTopic);
        let (keys, external): (Vec<_>, Vec<_>) =
            external.map(|(partition, own)| (self.rules_key(*partition), own)).unzip();
        for ((account, rules_in), rules) in external.into_iter().zip(self.state.get(&keys).await?) {
            if rules.is_none() {
                tracing::error!(
                    group = self.name,
                    topic = self.state.name,
                    "its filter history is gone from the topic, so its backlog is judged by its present filter"
                );
                *rules_in = RulesIn::Commit;
            }
            account.rules = rules;
        }
        Ok(accounts)
    }
}
