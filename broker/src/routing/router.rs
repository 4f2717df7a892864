use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures_util::future::join_all;
use leat_channel::{Checkpoint, Log, Offset, Partition, Position, ResumeState, SubscriberId};
use leat_dispatcher::PartitionDispatcher;
use leat_platform::metrics::Counter;
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

use super::Subscription;
use super::partition_reader::PartitionReader;
use super::succession::Successions;
use super::takeover::Takeovers;

/// The feeds of one channel, and its subscribers. A feed runs while one of them has its partition.
#[derive(Debug)]
pub(crate) struct Router {
    pub(super) log: Arc<dyn Log>,
    pub(super) channel: String,
    pub unmatched: Arc<Counter>,
    /// They refer back to this, so the channel clears them when it ends.
    pub members: Mutex<HashMap<SubscriberId, Arc<Subscription>>>,
    /// Readers hold it while they judge a page, and an edit holds it to stop them.
    pub(super) judging: Arc<RwLock<()>>,
    feeds: Mutex<BTreeMap<Partition, Arc<PartitionReader>>>,
    pub(super) successions: Arc<Successions>,
    takeovers: Takeovers,
    halted: CancellationToken,
}

impl Router {
    pub fn new(log: Arc<dyn Log>, channel: String) -> Self {
        let (unmatched, members, judging, feeds, successions, takeovers, halted) =
            Default::default();
        Self { log, channel, unmatched, members, judging, feeds, successions, takeovers, halted }
    }

    pub fn member(&self, id: &SubscriberId) -> Option<Arc<Subscription>> {
        self.members.lock().get(id).cloned()
    }

    /// Ends a subscriber's deliveries, and tells the log how far they came.
    pub async fn remove(&self, id: &SubscriberId) {
        let member = self.members.lock().remove(id);
        if let Some(member) = member {
            member.leave().await;
            self.successions.forget(id);
        }
    }

    pub fn all(&self) -> Vec<Arc<PartitionReader>> {
        self.feeds.lock().values().cloned().collect()
    }

    /// Ends every task. What they had reached can still be checkpointed.
    pub async fn halt(&self) {
        self.halted.cancel();
        join_all(self.all().iter().map(|feed| feed.end_lanes(PartitionDispatcher::abandon))).await;
    }

    /// `None` once the channel is halted.
    pub(super) async fn seat(
        &self,
        partition: Partition,
        member: &Subscription,
        resume: ResumeState,
    ) -> Option<Arc<PartitionReader>> {
        while !self.halted.is_cancelled() {
            let feed = self.get_or_start(partition, resume.progress.next).await;
            // Without an answer, each subscriber changes over where it stands.
            let floor = self.takeovers.floor(self, member, partition, &resume).await.unwrap_or(0);
            if feed.seat(&member.subscriber, resume.clone(), &member.choice.lock(), floor) {
                return Some(feed);
            }
        }
        None
    }

    pub(super) async fn unseat(
        &self,
        partition: Partition,
        id: &SubscriberId,
    ) -> Option<Checkpoint> {
        let last = self.get(partition)?.unseat(id).await;
        let mut feeds = self.feeds.lock();
        if feeds.get(&partition).is_some_and(|feed| feed.end_if_idle()) {
            feeds.remove(&partition);
        }
        last
    }

    fn get(&self, partition: Partition) -> Option<Arc<PartitionReader>> {
        self.feeds.lock().get(&partition).cloned()
    }

    /// A new feed starts at the end of the log, so that nobody waits behind an old backlog. Any
    /// other start is correct too, so `fallback` serves if the end is not known.
    async fn get_or_start(&self, partition: Partition, fallback: Offset) -> Arc<PartitionReader> {
        if let Some(feed) = self.get(partition) {
            return feed;
        }
        let start =
            Position { partition, offset: self.log.end(partition).await.unwrap_or(fallback) };
        let new = || {
            PartitionReader::start(
                self.log.clone(),
                self.channel.clone(),
                start,
                self.unmatched.clone(),
                self.judging.clone(),
                self.successions.clone(),
                self.halted.child_token(),
            )
        };
        self.feeds.lock().entry(partition).or_insert_with(new).clone()
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        self.halted.cancel();
    }
}
