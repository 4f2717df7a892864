use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use leat_channel::{Log, LogError};
use leat_dispatcher::Target;

use crate::access::Issuers;
use crate::endpoint::{Endpoint, Endpoints, LocalTarget};
use crate::ingress::ResponseMetrics;
use crate::inspect::Effort;
use crate::processors::Processor;
use crate::waits::Waits;
use crate::{Channel, ChannelOptions};

/// How long the deliveries under way may take to finish when a single channel is closed.
const CLOSING_GRACE: Duration = Duration::from_secs(2);

/// Every live endpoint, by its path on the main listener. Clones share them.
#[derive(Debug, Clone, Default)]
pub struct DataPlane {
    endpoints: Arc<Endpoints>,
    waits: Arc<Waits>,
    pub issuers: Arc<Issuers>,
    pub answers: Arc<ResponseMetrics>,
}

impl DataPlane {
    pub fn new(issuers: Issuers) -> Self {
        Self { issuers: issuers.into(), ..Self::default() }
    }

    /// Starts taking events at `path`, where there must be no channel yet.
    pub fn add_channel(
        &self,
        path: &str,
        log: Arc<dyn Log>,
        options: ChannelOptions,
    ) -> Arc<Channel> {
        let channel = Channel::start(log, options);
        self.expose(path, channel.clone());
        channel
    }

    /// Starts taking events at `path` for a channel that is already started, so that its
    /// subscribers can be added first.
    pub fn expose(&self, path: &str, channel: Arc<Channel>) {
        channel.watch_for_stalls();
        self.endpoints.insert(path.to_owned(), Endpoint::Channel(channel));
    }

    pub fn add_processor(&self, path: &str, processor: Processor) {
        self.endpoints.insert(path.to_owned(), Endpoint::Processor(processor.into()));
    }

    pub fn processor(&self, path: &str) -> Option<Arc<Processor>> {
        if let Endpoint::Processor(processor) = self.endpoint(path)? {
            Some(processor)
        } else {
            None
        }
    }

    /// Whether the endpoint enforces that version of an EventPolicy. One that is closed does.
    pub fn enforces(&self, path: &str, version: &(String, Option<u64>)) -> bool {
        match self.endpoint(path) {
            Some(Endpoint::Broken(_)) | None => true,
            Some(open) => open.guard().is_some_and(|guard| {
                guard.policies.iter().any(|all| all.versions.contains(version))
            }),
        }
    }

    /// Tells producers at `path` to try again later, until another endpoint is added there.
    pub fn add_broken(&self, path: &str, why: String) {
        self.endpoints.insert(path.to_owned(), Endpoint::Broken(LogError::new(why)));
    }

    pub fn channel(&self, path: &str) -> Option<Arc<Channel>> {
        match self.endpoint(path)? {
            Endpoint::Channel(channel) => Some(channel),
            Endpoint::Processor(_) | Endpoint::Broken(_) => None,
        }
    }

    /// Removes an endpoint. A channel's events and subscribers are deleted with it.
    pub async fn remove(&self, path: &str) -> Result<(), LogError> {
        match self.endpoints.remove(path) {
            Some((_, Endpoint::Channel(channel))) => channel.destroy().await,
            _ => Ok(()),
        }
    }

    /// Closes a channel and keeps what it holds. Producers are told `why` until another is added.
    pub async fn close(&self, path: &str, why: String) -> Result<(), LogError> {
        let Some(channel) = self.channel(path) else { return Ok(()) };
        let _ = tokio::time::timeout(CLOSING_GRACE, channel.finish_deliveries()).await;
        self.add_broken(path, why);
        close_channel(&channel).await
    }

    /// A target that delivers to `path` by a function call. `url` names it in messages.
    pub fn target(&self, path: &str, url: &str) -> Arc<dyn Target> {
        let endpoints = Arc::downgrade(&self.endpoints);
        Arc::new(LocalTarget {
            endpoints,
            waits: self.waits.clone(),
            issuers: self.issuers.clone(),
            path: path.to_owned(),
            url: url.to_owned(),
        })
    }

    /// Lets deliveries finish until `give_up` returns, then saves progress and closes every log.
    pub async fn shut_down(&self, give_up: impl Future<Output = ()>) -> Result<(), LogError> {
        let paths: Vec<String> = self.endpoints.iter().map(|entry| entry.key().clone()).collect();
        let channels: Vec<_> = paths.iter().filter_map(|path| self.channel(path)).collect();
        // Every log stays open meanwhile, since a reply may be bound for any of them.
        tokio::select! {
            _ = join_all(channels.iter().map(|channel| channel.finish_deliveries())) => {}
            () = give_up => tracing::warn!("gave up on the deliveries that were under way"),
        }
        join_all(channels.iter().map(|channel| close_channel(channel))).await.into_iter().collect()
    }

    pub(crate) fn endpoint(&self, path: &str) -> Option<Endpoint> {
        Some(self.endpoints.get(path)?.clone())
    }
}

/// Halts and closes a channel, and reports the undelivered events that are lost with it.
async fn close_channel(channel: &Channel) -> Result<(), LogError> {
    channel.halt().await;
    if channel.is_volatile() {
        for id in channel.subscribers() {
            if let events @ 1.. = channel.backlog(&id, Effort::Thorough).await?.events {
                let channel = channel.label();
                tracing::warn!(channel, subscriber = &*id, events, "in-memory events are lost");
            }
        }
    }
    channel.close().await
}
