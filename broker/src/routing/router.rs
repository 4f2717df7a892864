use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use leat_channel::{
    Checkpoint, Log, LogError, Offset, Partition, Position, ResumeState, SubscriberId,
};
use leat_dispatcher::{PartitionDispatcher, Storage};
use leat_platform::Backoff;
use leat_platform::metrics::Counter;
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

use super::partition_reader::PartitionReader;
use super::state_writer::StateWriter;
use super::subscription::{Subscription, Subscriptions};
use super::succession::Successions;
use super::takeover::Takeovers;
use crate::History;

/// The partition readers and the subscriptions of one channel. A reader runs while some
/// subscription is assigned its partition.
#[derive(Debug)]
pub(crate) struct Router {
    pub(super) log: Arc<dyn Log>,
    pub(super) state: StateWriter,
    pub history: Option<History>,
    pub(super) channel: String,
    pub(super) has_common_rules: bool,
    pub unmatched: Arc<Counter>,
    pub subscriptions: Subscriptions,
    /// Readers hold this lock while they filter a page, and an edit takes it for writing to pause
    /// them.
    pub(super) filtering: Arc<RwLock<()>>,
    readers: Mutex<BTreeMap<Partition, Arc<PartitionReader>>>,
    pub(super) successions: Arc<Successions>,
    takeovers: Takeovers,
    locating: tokio::sync::Mutex<()>,
    pub(super) halted: CancellationToken,
}

impl Router {
    pub fn new(
        log: Arc<dyn Log>,
        history: Option<History>,
        channel: String,
        has_common_rules: bool,
    ) -> Self {
        let (unmatched, subscriptions, filtering, readers, successions, takeovers, halted) =
            Default::default();
        Self {
            state: StateWriter::new(log.clone()),
            history,
            log,
            channel,
            has_common_rules,
            unmatched,
            subscriptions,
            filtering,
            readers,
            successions,
            takeovers,
            locating: tokio::sync::Mutex::default(),
            halted,
        }
    }

    pub fn subscription(&self, id: &SubscriberId) -> Option<Arc<Subscription>> {
        self.subscriptions.lock().get(id).cloned()
    }

    /// Ends a subscriber's deliveries, and tells the log how far they came.
    pub async fn remove(&self, id: &SubscriberId) {
        let subscription = self.subscriptions.lock().remove(id);
        if let Some(subscription) = subscription {
            self.leave(&subscription).await;
            self.successions.forget(id);
        }
    }

    /// Removes a subscriber, and discards its backlog unless other processes may share it.
    pub async fn unsubscribe(&self, id: &SubscriberId) -> Result<(), LogError> {
        self.remove(id).await;
        self.state.leave(id).await
    }

    /// Returns what a subscriber's dispatchers may use of the log.
    pub(super) fn storage(&self) -> Storage {
        let retries = Arc::new(self.state.clone());
        let attempts = self.history.clone().map(|history| Arc::new(history) as _);
        Storage { events: self.log.clone(), dead_letters: self.log.clone(), retries, attempts }
    }

    async fn leave(&self, subscription: &Subscription) {
        let mut is_present = subscription.is_present.lock().await;
        *is_present = false;
        let (readers, id) = (self.readers(), subscription.subscriber.id());
        join_all(readers.iter().map(async |reader| {
            // A shared log keeps the subscriber's progress for other replicas.
            if let Some(last) = self.remove_cursor(reader.partition, id).await {
                let _ = self.state.checkpoint(reader.partition, vec![last]).await;
            }
        }))
        .await;
    }

    pub fn readers(&self) -> Vec<Arc<PartitionReader>> {
        self.readers.lock().values().cloned().collect()
    }

    /// Ends every task. The progress that they had made can still be checkpointed.
    pub async fn halt(&self) {
        self.halted.cancel();
        join_all(
            self.readers()
                .iter()
                .map(|reader| reader.end_dispatchers(PartitionDispatcher::abandon)),
        )
        .await;
    }

    /// Adds the subscription's cursor to the partition's reader, and returns that reader. Returns
    /// `None` once the channel is halted.
    pub(super) async fn add_cursor(
        &self,
        partition: Partition,
        subscription: &Subscription,
        resume: ResumeState,
    ) -> Option<Arc<PartitionReader>> {
        let mut backoff = Backoff::default();
        while !self.halted.is_cancelled() {
            let reader = self.get_or_start(partition, resume.progress.next).await;
            if let Err(error) = self.locate_edits(partition).await {
                reader.report("find where an edit takes effect", &error);
                backoff.wait().await;
                continue;
            }
            // If the floor cannot be determined, each subscriber changes its filter at its own
            // offset.
            let floor = self
                .takeovers
                .floor(&*self.log, &self.subscriptions, subscription, partition, &resume)
                .await
                .unwrap_or(Offset::ZERO);
            if reader.add_cursor(
                &subscription.subscriber,
                resume.clone(),
                &subscription.wanted_filters.lock(),
                floor,
            ) {
                return Some(reader);
            }
        }
        None
    }

    /// Gives a position to the edits that were made while the partition was out of reach.
    async fn locate_edits(&self, partition: Partition) -> Result<(), LogError> {
        let _one_at_a_time = self.locating.lock().await;
        let subscriptions: Vec<_> = match self.log.is_shared() {
            true => self.subscriptions.lock().values().cloned().collect(),
            false => Vec::new(),
        };
        let unlocated = |subscription: &Arc<Subscription>| {
            subscription
                .wanted_filters
                .lock()
                .unlocated(partition)
                .find_map(|change| change.made_at)
        };
        while let Some(time) = subscriptions.iter().find_map(unlocated) {
            let offset = self.log.offset_at(partition, time).await?;
            for subscription in &subscriptions {
                subscription.wanted_filters.lock().locate(time, Position { partition, offset });
            }
        }
        Ok(())
    }

    pub(super) async fn remove_cursor(
        &self,
        partition: Partition,
        id: &SubscriberId,
    ) -> Option<Checkpoint> {
        let last = self.get(partition)?.remove_cursor(id).await;
        let mut readers = self.readers.lock();
        if readers.get(&partition).is_some_and(|reader| reader.end_if_idle()) {
            readers.remove(&partition);
        }
        last
    }

    fn get(&self, partition: Partition) -> Option<Arc<PartitionReader>> {
        self.readers.lock().get(&partition).cloned()
    }

    /// A new reader starts at the end of the log, so that no subscriber waits behind an old
    /// backlog. Any other start is correct too, so `fallback` is used if the end is not known.
    async fn get_or_start(&self, partition: Partition, fallback: Offset) -> Arc<PartitionReader> {
        if let Some(reader) = self.get(partition) {
            return reader;
        }
        let start =
            Position { partition, offset: self.log.end(partition).await.unwrap_or(fallback) };
        let new = || {
            PartitionReader::start(
                (self.log.clone(), self.state.clone(), self.has_common_rules),
                self.channel.clone(),
                start,
                self.unmatched.clone(),
                self.filtering.clone(),
                self.successions.clone(),
                self.halted.child_token(),
            )
        };
        self.readers.lock().entry(partition).or_insert_with(new).clone()
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        self.halted.cancel();
    }
}
