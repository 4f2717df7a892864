//! One subscriber's state in the partitions that its consumer group assigns to this process.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use leat_platform::{Stopped, unblock, vital};
use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::commit::{self, Commit, FilterHistoryLocation, PARKED_LIMIT};
use super::commit_store::{CommitError, CommitStore};
use super::start::{self, Commits};
use super::warnings::{RETRYING, Warnings};
use crate::subscriber_state::SubscriberState;
use crate::{
    LogError, Offset, Parked, ParkedFrom, Partition, Position, ResumeState, Warning, WarningKind,
};

/// The delay before progress is committed. A crash repeats about this much of the deliveries.
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
/// Beyond this many parked deliveries in a partition, retries do not keep their sinks' responses.
const PARKED_WITH_RESPONSES: usize = 1000;
const COMMITTING: &str = "commit";
const SPILLING: &str = "retries";
const MOVING: &str = "the partition is moving to another replica";

pub(super) struct Group {
    pub store: Arc<CommitStore>,
    pub warnings: Warnings,
    /// The starts of a new group that are not committed yet.
    pub starts: Mutex<Commits>,
    held: Mutex<Held>,
    changed: Notify,
    /// This lock keeps commits in order. It holds the value of `Held::changes` that was last
    /// committed.
    committing: Arc<tokio::sync::Mutex<u64>>,
}

#[derive(Default)]
struct Held {
    commits: Commits,
    uncommitted: BTreeSet<Partition>,
    /// Counts the changes to `commits`.
    changes: u64,
}

impl Group {
    pub fn new(store: CommitStore) -> Arc<Self> {
        let (starts, held, changed, committing) = Default::default();
        let warnings = Warnings::new(store.group.clone());
        Arc::new(Self { store: Arc::new(store), warnings, starts, held, changed, committing })
    }

    /// Loads the subscriber's state in those of the partitions that can be reached, and returns
    /// which they are.
    pub async fn load(&self, partitions: &[Partition]) -> Result<Vec<Partition>, LogError> {
        let topics = &self.store.topics;
        let reachable: Vec<_> =
            partitions.iter().copied().filter(|p| topics.is_reachable(*p)).collect();
        // The ends are read last, so that no commit is newer than its partition's end.
        let mut committed = self.store.read(reachable.clone()).await?;
        let ends = topics.offsets(&reachable, rdkafka::Offset::End).await?;
        let names: BTreeSet<_> = reachable.iter().map(|at| topics.locate(*at).0).collect();
        join_all(names.into_iter().map(|topic| topics.topic_id(topic))).await;
        let resumed = ends.into_iter().map(|end| {
            let stored = committed.remove(&end.partition);
            let start = stored.clone().or_else(|| self.starts.lock().get(&end.partition).cloned());
            async move {
                let resumed = start::resume(&self.store, end, start).await?;
                Ok::<_, LogError>(
                    resumed.map(|commit| (end.partition, stored.as_ref() != Some(&commit), commit)),
                )
            }
        });
        let mut loaded = Vec::new();
        for (partition, is_new, commit) in try_join_all(resumed).await?.into_iter().flatten() {
            self.held.lock().commits.insert(partition, commit);
            self.update(partition, |_| is_new);
            loaded.push(partition);
        }
        loaded.sort_unstable();
        Ok(loaded)
    }

    /// Drops the state of every partition, after a last try at committing it.
    pub async fn unload(self: &Arc<Self>) -> Result<(), LogError> {
        if self.store.topics.clients.errors.needs_reopen().is_some() {
            // Kafka deletes a topic's commits with it. Without them the group would count as new,
            // and start at the end of the topic that took its place.
            for (partition, _) in self.resume_states() {
                self.update(partition, |_| true);
            }
        }
        let committed =
            if self.store.consumer.assignment_lost() { Ok(()) } else { self.commit().await };
        self.held.lock().commits.clear();
        self.warnings.set(COMMITTING, None);
        self.warnings.set(SPILLING, None);
        committed
    }

    pub fn resume_states(&self) -> Vec<(Partition, ResumeState)> {
        let held = self.held.lock();
        held.commits
            .iter()
            .map(|(partition, commit)| (*partition, commit.state.resume(PARKED_LIMIT)))
            .collect()
    }

    pub fn state(&self, partition: Partition) -> Option<SubscriberState> {
        Some(self.held.lock().commits.get(&partition)?.state.clone())
    }

    /// Reads parked deliveries, as last committed if this process does not hold the partition.
    pub async fn parked(
        &self,
        partition: Partition,
        from: ParkedFrom,
        max: usize,
    ) -> Result<Vec<(Offset, Parked)>, LogError> {
        if let Some(commit) = self.held.lock().commits.get(&partition) {
            return Ok(commit.state.parked.page(from, max));
        }
        let committed = self.store.read(vec![partition]).await?.remove(&partition);
        Ok(committed.unwrap_or_default().state.parked.page(from, max))
    }

    /// Parks a delivery. Once they are too many for a commit, each write holds them all, so it is left
    /// to the next periodic commit. A crash before that repeats the attempt.
    pub async fn park(self: &Arc<Self>, at: Position, mut parked: Parked) -> Result<(), LogError> {
        let mut count = 0;
        let insert = |state: &mut SubscriberState| {
            let last = state.parked.values().next_back().map(|last| &last.failure);
            if state.parked.len() > PARKED_WITH_RESPONSES
                && !parked.is_given_up()
                && last != Some(&parked.failure)
            {
                Arc::make_mut(&mut parked.failure).response = String::new();
            }
            if let Some(same) = last.filter(|last| **last == parked.failure) {
                parked.failure = same.clone();
            }
            state.parked.insert(at.offset, parked);
            count = state.parked.len();
            true
        };
        if !self.update(at.partition, insert) {
            return Err(LogError::new(MOVING));
        }
        if commit::spills(count, self.store.limit()) { Ok(()) } else { self.commit().await }
    }

    /// Returns the state in every partition. Those that this process does not hold are as last
    /// committed.
    pub async fn all_resume_states(&self) -> Result<Vec<(Partition, ResumeState)>, LogError> {
        let (mut all, mut others) = (self.resume_states(), self.store.topics.partitions());
        others.retain(|partition| all.iter().all(|(held, _)| held != partition));
        let committed = self.store.read(others).await?.into_iter();
        all.extend(
            committed.map(|(partition, commit)| (partition, commit.state.resume(PARKED_LIMIT))),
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
        let Held { commits, uncommitted, changes } = &mut *self.held.lock();
        let Some(commit) = commits.get_mut(&partition) else { return false };
        if change(&mut commit.state) {
            *changes += 1;
            uncommitted.insert(partition);
            self.changed.notify_one();
        }
        true
    }

    /// Changes a partition's state and commits it.
    async fn save(
        self: &Arc<Self>,
        partition: Partition,
        change: impl FnOnce(&mut SubscriberState),
    ) -> Result<(), LogError> {
        let change = |state: &mut SubscriberState| {
            change(state);
            true
        };
        if !self.update(partition, change) {
            return Err(LogError::new(MOVING));
        }
        self.commit().await
    }

    pub async fn save_filter_history(
        self: &Arc<Self>,
        partition: Partition,
        filter_history: String,
    ) -> Result<(), LogError> {
        if !commit::is_short(&filter_history, self.store.limit()) {
            // A filter history omits the filters that progress has passed, so that progress has to
            // be stored first.
            self.save(partition, |_| ()).await?;
        }
        let location = self.store.place(partition, &filter_history).await?;
        if let Some(commit) = self.held.lock().commits.get_mut(&partition) {
            (commit.state.filter_history, commit.location) = (Some(filter_history), location);
        }
        self.save(partition, |_| ()).await
    }

    /// Commits in the background the changes that no caller waits for, at most once per interval.
    pub async fn keep_committing(self: &Arc<Self>) {
        loop {
            self.changed.notified().await;
            tokio::time::sleep(COMMIT_INTERVAL).await;
            let committed = self.commit().await;
            let committed = committed.map_err(|error| {
                LogError::new(format!("{error}, so a restart would repeat events"))
            });
            self.warnings.note(COMMITTING, WarningKind::Degraded, &committed);
        }
    }

    /// The wait is limited, since librdkafka holds a commit until Kafka is back if that goes down
    /// meanwhile.
    async fn commit(self: &Arc<Self>) -> Result<(), LogError> {
        let commit = async {
            loop {
                match self.commit_serially().await? {
                    Err(CommitError::TooLarge) => self.move_long_histories().await?,
                    result => return Ok(result?),
                }
            }
        };
        timeout(COMMIT_TIMEOUT, commit).await.unwrap_or_else(|_| {
            let (bootstrap, group) = (&self.store.topics.spec.cluster.bootstrap, &self.store.group);
            Err(LogError::new(format!(
                "cannot reach Kafka at {bootstrap}: a commit for {group} got no answer"
            )))
        })
    }

    /// Places the filter histories anew, after the limit on metadata has turned out lower.
    async fn move_long_histories(&self) -> Result<(), LogError> {
        let commits = self.held.lock().commits.clone();
        for (partition, commit) in commits {
            let (FilterHistoryLocation::Commit, Some(history)) =
                (commit.location, commit.state.filter_history)
            else {
                continue;
            };
            let location = self.store.place(partition, &history).await?;
            if let Some(commit) = self.held.lock().commits.get_mut(&partition)
                && commit.state.filter_history == Some(history)
            {
                commit.location = location;
            }
        }
        Ok(())
    }

    /// Waits for any earlier commit, and commits what that left out. One commit thus serves all who
    /// wait for it.
    async fn commit_serially(self: &Arc<Self>) -> Result<Result<(), CommitError>, LogError> {
        let needed = self.held.lock().changes;
        let (mut committed_changes, group) =
            (self.committing.clone().lock_owned().await, self.clone());
        if *committed_changes >= needed {
            return Ok(Ok(()));
        }
        // A task does this, so that it finishes in order even if the caller is cancelled.
        let commit = async move {
            let (partitions, changes, commits) = {
                let Held { commits, uncommitted, changes } = &mut *group.held.lock();
                let held =
                    |partition: &Partition| Some((*partition, commits.get(partition)?.clone()));
                let commits = uncommitted.iter().filter_map(held).collect();
                (std::mem::take(uncommitted), *changes, commits)
            };
            let written = group.write(commits).await?;
            match &written {
                Ok(()) => *committed_changes = changes,
                Err(_) => {
                    group.held.lock().uncommitted.extend(partitions);
                    group.changed.notify_one();
                }
            }
            Ok(written)
        };
        vital::spawn(commit).await.map_err(|_| Stopped)?
    }

    /// Writes the commits, each after the parked deliveries that it has no room for.
    async fn write(&self, mut commits: Commits) -> Result<Result<(), CommitError>, LogError> {
        let (mut unspilled, mut refusal) = (Vec::new(), None);
        for (partition, commit) in &mut commits {
            let was_spilled = std::mem::take(&mut commit.is_spilled);
            if !commit::spills(commit.state.parked.len(), self.store.limit()) {
                unspilled.extend(was_spilled.then_some(*partition));
            } else if refusal.is_none() {
                refusal = self.store.spill(*partition, Some(commit.clone())).await.err();
                commit.is_spilled = refusal.is_none();
            }
            if let Some(held) = self.held.lock().commits.get_mut(partition) {
                held.is_spilled = commit.is_spilled;
            }
        }
        self.note_spilling(refusal, commits.values().any(|commit| commit.is_spilled));
        let store = self.store.clone();
        let write = move || {
            let encode = |(partition, commit)| (partition, commit::encode(&commit, store.limit()));
            store.write(commits.into_iter().map(encode).collect())
        };
        let written = unblock(write).await?;
        for partition in unspilled.into_iter().filter(|_| written.is_ok()) {
            // A record that is left behind is never read.
            let _ = self.store.spill(partition, None).await;
        }
        Ok(written)
    }

    fn note_spilling(&self, refusal: Option<LogError>, has_spilled: bool) {
        let is_large =
            |commit: &Commit| commit::spills(commit.state.parked.len(), self.store.limit());
        if let Some(error) = refusal {
            let cause = format!(
                "its retries do not fit in a commit, so a restart would repeat events and attempts: {error}"
            );
            self.warnings.set(SPILLING, Some(Warning::new(WarningKind::Degraded, cause, RETRYING)));
        } else if has_spilled || !self.held.lock().commits.values().any(is_large) {
            self.warnings.set(SPILLING, None);
        }
    }
}
