//! Decides where a consumer group starts in each partition, and stores that for a new group.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use leat_platform::unblock;
use rdkafka::Offset as Which;

use super::commit::{self, Commit};
use super::commit_store::{CommitError, CommitStore};
use super::topics::Topics;
use crate::backends::kafka::Role;
use crate::{LogError, Offset, Partition, Position, Start, SubscriberSpec};

pub(super) type Commits = BTreeMap<Partition, Commit>;

/// Returns the subscriber's start in each partition. One that is out of reach gets a time instead of
/// an offset, which is `subscribed_at` unless the subscriber names one.
pub(super) async fn choose(
    topics: &Arc<Topics>,
    start: &Start,
    subscribed_at: Timestamp,
) -> Result<Commits, LogError> {
    let all = topics.partitions();
    let (time, mut known) = match start {
        Start::Time(time) => (*time, topics.offsets_at(&all, *time).await?),
        _ if topics.spec.role == (Role::Reader { from_earliest: true }) => {
            (Timestamp::UNIX_EPOCH, topics.offsets(&all, Which::Beginning).await?)
        }
        Start::At(positions) => (subscribed_at, positions.to_vec()),
        Start::End => (subscribed_at, topics.offsets(&all, Which::End).await?),
    };
    known.retain(|position| position.offset != Offset::MAX);
    let later = Commit { starts_at: Some(time), ..Commit::default() };
    let mut commits: Commits =
        all.into_iter().map(|partition| (partition, later.clone())).collect();
    commits.extend(known.into_iter().map(|at| (at.partition, Commit::starting_at(at.offset))));
    Ok(commits)
}

/// Commits `starts` in each topic in which the group has no offset at all. Returns those that can be
/// committed only after joining, because the group has members.
///
/// The starts were chosen before the committed offsets are read, so they date from before any other
/// replica became ready. Even if they overwrite that replica's commit, they skip no event that it
/// has to deliver.
pub(super) async fn store(
    store: &Arc<CommitStore>,
    subscriber: &SubscriberSpec,
    mut starts: Commits,
) -> Result<Commits, LogError> {
    let topic = |partition: &Partition| store.topics.locate(*partition).0;
    let committed = store.read(store.topics.partitions()).await?;
    let known: BTreeSet<_> = committed.keys().map(topic).collect();
    starts.retain(|partition, _| !known.contains(topic(partition)));
    loop {
        for (partition, start) in &mut starts {
            start.state.filter_history = None;
            // A filter history that does not fit is reported later, when the subscriber saves it.
            if let Some(filter_history) = &subscriber.filter_history
                && let Ok(location) = store.place(*partition, filter_history).await
            {
                (start.state.filter_history, start.location) =
                    (Some(filter_history.clone()), location);
            }
        }
        let encoded = starts
            .iter()
            .map(|(partition, start)| (*partition, commit::encode(start, store.limit())));
        let (encoded, writer): (Vec<_>, _) = (encoded.collect(), store.clone());
        // A topic with only some of its starts would have the rest read from their first records.
        match unblock(move || writer.write_by_topic(&encoded)).await? {
            Ok(()) => return Ok(Commits::new()),
            Err(CommitError::TooLarge) => {}
            Err(CommitError::NotMember(_)) => return Ok(starts),
            Err(CommitError::Failed(error)) => return Err(error),
        }
    }
}

/// Returns where to resume in a partition that ends at `end`, given what is committed there.
/// Returns `None` if the partition has gone out of reach.
pub(super) async fn resume(
    store: &CommitStore,
    end: Position,
    committed: Option<Commit>,
) -> Result<Option<Commit>, LogError> {
    let (topics, partition) = (&store.topics, end.partition);
    let topic = topics.known_topic_id(topics.locate(partition).0);
    let is_replaced =
        |commit: &Commit| topic.zip(commit.topic).is_some_and(|(now, then)| now.replaces(then));
    let (mut commit, time) = match committed {
        Some(commit @ Commit { starts_at: Some(time), .. }) => (commit, time),
        Some(commit)
            if !is_replaced(&commit)
                && !lies_beyond(topics, end, commit.state.progress.next).await? =>
        {
            return Ok(Some(Commit { topic: topic.or(commit.topic), ..commit }));
        }
        Some(_) => {
            let (topic, partition) = topics.locate(partition);
            tracing::info!(
                group = store.group,
                topic,
                partition,
                "the commit is of records that the partition no longer has, so it is read from the start"
            );
            (Commit::default(), Timestamp::UNIX_EPOCH)
        }
        // A partition that was added after the group began is read from its first record.
        None => (Commit::default(), Timestamp::UNIX_EPOCH),
    };
    Ok(topics.offsets_at(&[partition], time).await?.pop().map(|start| {
        (commit.state.progress.next, commit.starts_at, commit.topic) = (start.offset, None, topic);
        commit
    }))
}

/// `end` stops before an open transaction, which a consumer that reads uncommitted records may have
/// passed.
async fn lies_beyond(
    topics: &Arc<Topics>,
    end: Position,
    offset: Offset,
) -> Result<bool, LogError> {
    Ok(offset > end.offset
        && topics
            .high_watermarks(vec![end.partition])
            .await?
            .iter()
            .all(|high| offset > high.offset))
}
