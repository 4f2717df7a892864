use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use leat_channel::{Log, Offset, Partition, Position};
use leat_dispatcher::Lane;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::feed::Feed;

/// The feeds of one channel. Each starts when a subscriber first gains its partition.
#[derive(Debug)]
pub(crate) struct Feeds {
    pub(super) log: Arc<dyn Log>,
    channel: String,
    feeds: Mutex<BTreeMap<Partition, Arc<Feed>>>,
    halted: CancellationToken,
}

impl Feeds {
    pub fn new(log: Arc<dyn Log>, channel: String) -> Self {
        Self { log, channel, feeds: Mutex::default(), halted: CancellationToken::new() }
    }

    pub fn all(&self) -> Vec<Arc<Feed>> {
        self.feeds.lock().values().cloned().collect()
    }

    /// Ends every task. What they had reached can still be checkpointed.
    pub async fn halt(&self) {
        self.halted.cancel();
        join_all(self.all().iter().map(|feed| feed.end_lanes(Lane::abandon))).await;
    }

    pub(super) fn get(&self, partition: Partition) -> Option<Arc<Feed>> {
        self.feeds.lock().get(&partition).cloned()
    }

    /// A new feed starts at the end of the log, so that nobody waits behind an old backlog. Any
    /// other start is correct too, so `fallback` serves if the end is not known.
    pub(super) async fn get_or_start(&self, partition: Partition, fallback: Offset) -> Arc<Feed> {
        if let Some(feed) = self.get(partition) {
            return feed;
        }
        let start =
            Position { partition, offset: self.log.end(partition).await.unwrap_or(fallback) };
        let new = || {
            Feed::start(self.log.clone(), self.channel.clone(), start, self.halted.child_token())
        };
        self.feeds.lock().entry(partition).or_insert_with(new).clone()
    }
}

impl Drop for Feeds {
    fn drop(&mut self) {
        self.halted.cancel();
    }
}
