//! The only user of rdkafka.
//!
//! Reading is separate from group membership. Each subscriber's consumer group only hands out
//! partitions and holds commits, while one consumer follows the ends for them all and another
//! fetches what is older.

mod admin;
mod client;
mod clients;
mod commit;
mod commit_store;
mod dead_letters;
mod errors;
mod expired;
mod fetch;
mod group;
mod history;
mod layout;
mod letter_parts;
mod letter_topic;
mod member;
mod membership;
mod offsets;
mod rebalances;
mod start;
mod state_topic;
mod tail;
mod tokens;
mod topic_ids;
mod topics;
mod warnings;
mod watch;
mod writer;

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use jiff::Timestamp;
use leat_event::Event;
use leat_platform::{unblock, vital};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use self::commit_store::{CommitStore, session_timeout};
use self::dead_letters::DeadLetters;
use self::expired::Expired;
use self::group::Group;
use self::history::History;
use self::membership::Membership;
use self::state_topic::StateTopic;
use self::tail::Tail;
use self::topics::Topics;
use self::writer::Writer;
use super::{Decoder, Role, Spec};
use crate::{
    AppendError, Checkpoint, DeadLetter, DeadLetterStore, EventStore, Fate, FateLookup, Health,
    Log, LogError, Loss, Offset, Origin, Ownership, Page, Parked, ParkedFrom, Partition, Position,
    ResumeState, Retention, SubscriberId, SubscriberSpec, SubscriberStore, Warning,
};

/// Once a session has ended, its partitions have moved within this time.
const REBALANCE_TIME: Duration = Duration::from_secs(12);

pub(super) struct KafkaLog {
    topics: Arc<Topics>,
    writer: Arc<Writer>,
    tail: Arc<Tail>,
    history: Arc<History>,
    state_topic: Arc<StateTopic>,
    dead_letters: DeadLetters,
    expired: Arc<Expired>,
    /// Each subscriber's group membership. It is `None` once the log is closed.
    memberships: Mutex<Option<HashMap<SubscriberId, Arc<Membership>>>>,
    probe_result: tokio::sync::watch::Receiver<watch::ProbeResult>,
    watcher: AbortOnDropHandle<()>,
}

impl KafkaLog {
    pub async fn open(spec: Spec, decoder: Decoder) -> Result<Self, LogError> {
        let topics = Arc::new(unblock(|| Topics::new(spec)).await??);
        let writer = Arc::new(Writer::new(topics.clone()));
        let (probe_sender, mut probe_result) = tokio::sync::watch::channel(None);
        let watcher = vital::spawn(watch::run(topics.clone(), writer.clone(), probe_sender));
        let watcher = AbortOnDropHandle::new(watcher);
        let _ = probe_result.wait_for(Option::is_some).await;
        let history = Arc::new(History::new(topics.clone(), decoder.clone()));
        let state_topic =
            Arc::new(StateTopic::new(topics.clone(), writer.clone(), history.clone()));
        Ok(Self {
            tail: Tail::new(topics.clone(), decoder),
            expired: Expired::new(state_topic.clone()).into(),
            state_topic,
            history,
            dead_letters: DeadLetters::new(topics.clone()),
            memberships: Mutex::new(Some(HashMap::new())),
            topics,
            writer,
            probe_result,
            watcher,
        })
    }

    fn membership(&self, id: &SubscriberId) -> Option<Arc<Membership>> {
        self.memberships.lock().as_ref()?.get(id).cloned()
    }

    fn group(&self, id: &SubscriberId) -> Result<Arc<Group>, LogError> {
        let gone = || LogError::new(format!("{id} has left its group"));
        Ok(self.membership(id).ok_or_else(gone)?.group.clone())
    }

    async fn note_expiry(&self, partition: Partition, kept: Range<Offset>) {
        let memberships = self.memberships.lock().clone().unwrap_or_default();
        let held = |(id, membership): (SubscriberId, Arc<Membership>)| {
            Some((id, membership.group.state(partition)?))
        };
        let subscribers = memberships.into_iter().filter_map(held).collect();
        self.expired.note(self.topics.locate(partition).0, partition, kept, subscribers).await;
    }

    /// Ends a membership, after counting what the subscriber has lost with a deleted topic.
    async fn leave(&self, id: &SubscriberId, membership: &Membership) {
        for (partition, _) in membership.group.resume_states() {
            if self.topics.layout.lock().deleted.contains(self.topics.locate(partition).0)
                && let Some(resume) = membership.group.state(partition)
            {
                let offset =
                    self.last_seen_end(partition).unwrap_or_default().max(resume.progress.next);
                self.expired.note_deletion(id, Position { partition, offset }, &resume).await;
            }
        }
        membership.leave().await;
    }

    fn last_seen_end(&self, partition: Partition) -> Option<Offset> {
        self.tail.end(partition).max(self.topics.layout.lock().ends.get(&partition).copied())
    }

    /// Fails at once while Kafka is known to be unavailable, which spares callers a timeout.
    fn check(&self) -> Result<(), LogError> {
        self.health().into_result()
    }
}

#[async_trait]
impl EventStore for KafkaLog {
    async fn append(&self, events: Vec<Event>, _: Origin) -> Result<(), AppendError> {
        let Role::Writer(format) = self.topics.spec.role else { return Err(AppendError::Closed) };
        self.check()?;
        self.writer.append(&events, format).await
    }

    async fn end(&self, partition: Partition) -> Result<Offset, LogError> {
        self.check()?;
        let (topic, number) = self.topics.locate(partition);
        Ok(self.topics.bounds(topic, number).await?.1)
    }

    async fn ends(&self) -> Result<Vec<Position>, LogError> {
        self.check()?;
        let all = self.topics.partitions();
        let mut ends = self
            .topics
            .require_all(&all, self.topics.offsets(&all, rdkafka::Offset::End).await?)?;
        ends.sort_by_key(|end| end.partition);
        Ok(ends)
    }

    async fn known_ends(&self) -> Result<Vec<Position>, LogError> {
        self.check()?;
        let all = self.topics.partitions();
        let found = self.topics.offsets(&all, rdkafka::Offset::End).await?;
        let found: HashMap<_, _> =
            found.into_iter().map(|end| (end.partition, end.offset)).collect();
        let end = |partition: Partition| {
            let last_seen = || self.last_seen_end(partition);
            Position {
                partition,
                offset: found.get(&partition).copied().or_else(last_seen).unwrap_or(Offset::MAX),
            }
        };
        Ok(all.into_iter().map(end).collect())
    }

    fn is_reachable(&self, partition: Partition) -> bool {
        self.topics.is_reachable(partition)
    }

    async fn offset_at(&self, partition: Partition, time: Timestamp) -> Result<Offset, LogError> {
        let found = self.topics.offsets_at(&[partition], time).await?;
        Ok(self.topics.require_all(&[partition], found)?.pop().map_or(Offset::ZERO, |at| at.offset))
    }

    async fn positions_at(&self, time: Timestamp) -> Result<Vec<Position>, LogError> {
        self.check()?;
        let all = self.topics.partitions();
        self.topics.require_all(&all, self.topics.offsets_at(&all, time).await?)
    }

    async fn wait_for(&self, position: Position) {
        self.tail.wait_for(position).await;
    }

    async fn read(&self, from: Position, max_records: usize) -> Result<Page, LogError> {
        if let Some(page) = self.tail.page(from, max_records) {
            return Ok(page);
        }
        self.check()?;
        let mut kept = None;
        let page =
            Box::pin(self.history.page(from, max_records, |offsets| kept = Some(offsets))).await?;
        if let Some(kept) = kept {
            // The loss is stored before the reader can move past the deleted records.
            Box::pin(self.note_expiry(from.partition, kept)).await;
        }
        Ok(page)
    }

    async fn trim(&self) -> Result<(), LogError> {
        self.tail.trim();
        self.history.trim();
        if self.check().is_ok() { self.dead_letters.trim(&self.writer).await } else { Ok(()) }
    }
}

#[async_trait]
impl SubscriberStore for KafkaLog {
    async fn subscribe(
        &self,
        subscriber: &SubscriberSpec,
    ) -> Result<mpsc::Receiver<Ownership>, LogError> {
        if let Some(membership) = self
            .membership(&subscriber.id)
            .filter(|membership| membership.group.store.group == subscriber.group)
        {
            return Ok(membership.listen());
        }
        self.check()?;
        let name = subscriber.group.clone();
        self.topics.group.get_or_init(|| name.clone());
        let store = CommitStore::new(self.topics.clone(), self.state_topic.clone(), name).await?;
        let membership =
            Membership::join(Group::new(store), subscriber, self.expired.clone()).await;
        let (ownership, mut memberships) = (membership.listen(), self.memberships.lock());
        memberships
            .as_mut()
            .ok_or(leat_platform::Stopped)?
            .insert(subscriber.id.clone(), Arc::new(membership));
        Ok(ownership)
    }

    async fn unsubscribe(&self, id: &SubscriberId) -> Result<(), LogError> {
        let membership =
            self.memberships.lock().as_mut().and_then(|memberships| memberships.remove(id));
        if let Some(membership) = membership {
            self.leave(id, &membership).await;
        }
        Ok(())
    }

    async fn delete_subscriber(&self, subscriber: &SubscriberSpec) -> Result<(), LogError> {
        self.unsubscribe(&subscriber.id).await?;
        self.topics.delete_group(&subscriber.group).await;
        Ok(())
    }

    async fn subscriber_states(
        &self,
        id: &SubscriberId,
    ) -> Result<Vec<(Partition, ResumeState)>, LogError> {
        self.check()?;
        let group = self.group(id)?;
        // While its start cannot be read or stored, this request would only wait as well.
        match group.warnings.get(member::STARTING) {
            Some(warning) => Err(LogError::new(warning.cause)),
            None => group.all_resume_states().await,
        }
    }

    fn subscriber_warning(&self, id: &SubscriberId) -> Option<Warning> {
        let own = self.membership(id)?.group.warnings.list().into_iter().next();
        own.or_else(|| self.topics.warnings.get(watch::MISSING_TOPIC))
    }

    async fn checkpoint(&self, partition: Partition, all: Vec<Checkpoint>) -> Result<(), LogError> {
        for checkpoint in all {
            if let Some(membership) = self.membership(&checkpoint.subscriber) {
                membership.group.update(partition, |state| state.advance(checkpoint));
            }
        }
        Ok(())
    }

    async fn save_filter_history(
        &self,
        id: &SubscriberId,
        partition: Partition,
        filter_history: String,
    ) -> Result<(), LogError> {
        self.check()?;
        self.group(id)?.save_filter_history(partition, filter_history).await
    }

    async fn park(&self, id: &SubscriberId, at: Position, parked: Parked) -> Result<(), LogError> {
        self.check()?;
        self.group(id)?.park(at, parked).await
    }

    async fn parked(
        &self,
        id: &SubscriberId,
        partition: Partition,
        from: ParkedFrom,
        max: usize,
    ) -> Result<Vec<(Offset, Parked)>, LogError> {
        self.group(id)?.parked(partition, from, max).await
    }
}

#[async_trait]
impl DeadLetterStore for KafkaLog {
    async fn dead_letter(&self, letter: DeadLetter) -> Result<(), AppendError> {
        self.check()?;
        self.dead_letters.dead_letter(letter, &self.writer).await
    }

    async fn dead_letters(
        &self,
        after: Option<u64>,
        max: usize,
    ) -> Result<Vec<(u64, DeadLetter)>, LogError> {
        self.check()?;
        // A letter's number is its offset in the dead-letter topic.
        let letters = self.dead_letters.list(after.map(Offset::new), max, &self.history).await?;
        Ok(letters.into_iter().map(|(offset, letter)| (offset.get(), letter)).collect())
    }

    async fn dead_letter_counts(&self) -> Result<HashMap<SubscriberId, u64>, LogError> {
        self.check()?;
        self.dead_letters.counts(&self.history).await
    }

    async fn record_fates(&self, fates: Vec<(Option<u64>, Fate)>) -> Result<(), LogError> {
        self.check()?;
        self.dead_letters.record_fates(fates, &self.writer, &self.history).await
    }

    async fn fate(
        &self,
        id: &SubscriberId,
        at: Position,
        stored_at: Timestamp,
    ) -> Result<FateLookup, LogError> {
        self.check()?;
        self.dead_letters.fate(id, at, stored_at, &self.history).await
    }
}

#[async_trait]
impl Log for KafkaLog {
    async fn retention(&self) -> Option<Retention> {
        Some(self.topics.retention().await)
    }

    async fn metadata(&self, key: &str) -> Result<Option<String>, LogError> {
        self.check()?;
        Ok(self.state_topic.get(&[format!("metadata {key}")]).await?.pop().flatten())
    }

    async fn save_metadata(&self, key: &str, text: Option<String>) -> Result<(), LogError> {
        self.check()?;
        self.state_topic.put(&format!("metadata {key}"), text.as_deref()).await
    }

    async fn losses(&self) -> Vec<Loss> {
        self.expired.losses(self.check().is_ok()).await
    }

    async fn acknowledge_losses(&self) -> Result<Vec<Loss>, LogError> {
        self.check()?;
        self.expired.acknowledge().await
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn health(&self) -> Health {
        match (self.topics.clients.errors.needs_reopen(), &*self.probe_result.borrow()) {
            (Some(why), _) => Health::NeedsReopen(why),
            (None, Some(Err(why))) => Health::Unavailable(why.clone()),
            (None, _) => Health::Good,
        }
    }

    fn warnings(&self) -> Vec<Warning> {
        self.topics.warnings.list()
    }

    fn takeover_time(&self) -> Duration {
        Duration::from_millis(session_timeout(&self.topics)) + REBALANCE_TIME
    }

    async fn close(&self) {
        self.watcher.abort();
        let memberships = self.memberships.lock().take().unwrap_or_default();
        join_all(memberships.iter().map(|(id, membership)| self.leave(id, membership))).await;
        self.tail.stop();
    }

    /// Topics are never deleted: other replicas, or Knative, may still use them.
    async fn destroy(&self) -> Result<(), LogError> {
        self.close().await;
        Ok(())
    }
}

impl fmt::Debug for KafkaLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KafkaLog").field(&self.topics.spec).finish()
    }
}
