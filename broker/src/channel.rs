//! A log with its subscribers: the one mechanism behind Brokers and Channels.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use jiff::Timestamp;
use leat_channel::{AppendError, Health, Log, LogError, SubscriberId, SubscriberSpec};
use leat_dispatcher::{PartitionDispatcher, Reachability, Route, Subscriber};
use leat_event::Event;
use leat_filter::Filter;
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio_util::task::AbortOnDropHandle;

use crate::dedup::Dedup;
use crate::ingress::{Guard, Wrapper};
use crate::inspect::Effort;
use crate::routing::{EditState, Editor, Router, Subscription, SubscriptionConfig};
use crate::{Arrival, IngressStats};

const TRIM_INTERVAL: Duration = Duration::from_secs(10);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Debug, Clone)]
pub struct ChannelOptions {
    /// Names the channel in messages.
    pub label: String,
    /// A Broker gives events `knativearrivaltime`, and spends their `knativebrokerttl`.
    pub is_broker: bool,
    /// Whether its events end with the process.
    pub volatile: bool,
    /// These three are how it starts, and can change.
    pub admits_producers: bool,
    pub dedup_window: Option<Duration>,
    pub guard: Option<Arc<Guard>>,
}

#[derive(Debug, thiserror::Error)]
pub enum SubscribeError {
    #[error(transparent)]
    Log(#[from] LogError),
    #[error("the backlog already spans {0} earlier filters; this one applies once it has drained")]
    TooManyFilters(usize),
}

#[derive(Debug)]
pub struct Channel {
    pub intake: IngressStats,
    pub(crate) log: Arc<dyn Log>,
    options: ChannelOptions,
    admits_producers: AtomicBool,
    pub(crate) door: Mutex<IngressPolicy>,
    /// Every append holds it for reading, so that a change waits for those under way.
    gate: RwLock<Gate>,
    pub(crate) feeds: Arc<Router>,
    editing: tokio::sync::Mutex<EditState>,
    trimmer: AbortOnDropHandle<()>,
}

/// What a request has to pass.
#[derive(Debug, Clone, Default)]
pub(crate) struct IngressPolicy {
    pub guard: Option<Arc<Guard>>,
    pub wrapper: Option<Arc<dyn Wrapper>>,
}

#[derive(Debug)]
struct Gate {
    is_sealed: bool,
    dedup: Option<Arc<Dedup>>,
}

impl Channel {
    /// It takes no event until a [`DataPlane`](crate::DataPlane) has it.
    pub fn start(log: Arc<dyn Log>, options: ChannelOptions) -> Arc<Self> {
        Arc::new(Self {
            trimmer: AbortOnDropHandle::new(tokio::spawn(trim(log.clone(), options.label.clone()))),
            feeds: Arc::new(Router::new(log.clone(), options.label.clone())),
            intake: IngressStats::new(),
            admits_producers: options.admits_producers.into(),
            door: Mutex::new(IngressPolicy { guard: options.guard.clone(), wrapper: None }),
            gate: RwLock::new(Gate {
                is_sealed: false,
                dedup: options.dedup_window.map(|window| Dedup::new(window, log.clone())),
            }),
            log,
            options,
            editing: tokio::sync::Mutex::default(),
        })
    }

    pub fn label(&self) -> &str {
        &self.options.label
    }

    pub(crate) fn is_broker(&self) -> bool {
        self.options.is_broker
    }

    pub fn is_volatile(&self) -> bool {
        self.options.volatile
    }

    pub fn log(&self) -> &Arc<dyn Log> {
        &self.log
    }

    /// How many events no subscriber has wanted.
    pub fn unmatched(&self) -> u64 {
        self.feeds.unmatched.get()
    }

    pub fn health(&self) -> Health {
        self.log.health()
    }

    pub fn admits_producers(&self) -> bool {
        self.admits_producers.load(Ordering::Relaxed)
    }

    /// While producers are turned away, replies and internal hops still enter.
    pub fn admit_producers(&self, admit: bool) {
        self.admits_producers.store(admit, Ordering::Relaxed);
    }

    /// A sealed channel takes nothing, so once it is drained it stays so.
    pub async fn seal(&self, sealed: bool) {
        self.gate.write().await.is_sealed = sealed;
    }

    pub async fn is_sealed(&self) -> bool {
        self.gate.read().await.is_sealed
    }

    /// With one, it takes any request that the wrapper makes an event of, whatever else it admits.
    pub fn set_wrapper(&self, wrapper: Option<Arc<dyn Wrapper>>) {
        self.door.lock().wrapper = wrapper;
    }

    /// Returns the one before.
    pub fn set_guard(&self, guard: Option<Arc<Guard>>) -> Option<Arc<Guard>> {
        std::mem::replace(&mut self.door.lock().guard, guard)
    }

    pub async fn set_dedup_window(&self, window: Option<Duration>) {
        if self.dedup_window().await != window {
            self.gate.write().await.dedup =
                window.map(|window| Dedup::new(window, self.log.clone()));
        }
    }

    pub async fn dedup_window(&self) -> Option<Duration> {
        self.dedup().await.map(|dedup| dedup.window)
    }

    pub(crate) async fn dedup(&self) -> Option<Arc<Dedup>> {
        self.gate.read().await.dedup.clone()
    }

    pub async fn append(
        &self,
        mut events: Vec<Event>,
        arrival: Arrival,
    ) -> Result<(), AppendError> {
        let (gate, origin) = (self.gate.read().await, arrival.origin());
        if gate.is_sealed {
            return Err(AppendError::Closed);
        }
        let now = Timestamp::now();
        if self.options.is_broker {
            let now = now.to_string();
            let stamp = |event: Event| event.with_extension("knativearrivaltime", &now);
            events = events.into_iter().map(stamp).collect();
        }
        let (count, now) = (events.len(), now.as_millisecond());
        let dropped = match gate.dedup.clone() {
            None => self.log.append(events, origin).await.map(|()| 0),
            Some(dedup) => dedup.append(events, origin, arrival != Arrival::Consequence).await,
        };
        self.intake.note(count, origin, now, &dropped);
        dropped.map(drop)
    }

    /// Waits for the turn to change its subscribers.
    pub async fn editor(&self) -> Editor<'_> {
        Editor { feeds: &self.feeds, state: self.editing.lock().await }
    }

    /// Adds or updates a channel's only subscriber; see [`Editor::apply`].
    pub async fn subscribe(
        &self,
        who: &SubscriberSpec,
        filter: Filter,
        route: Route,
    ) -> Result<(), SubscribeError> {
        let only =
            SubscriptionConfig { who: who.clone(), filter, is_closed: false, route, version: 0 };
        self.editor().await.apply_alone(only).await
    }

    /// As [`subscribe`](Self::subscribe), but no later event is the subscriber's. `filter` picks its
    /// backlog if the log has no record of its filters.
    pub async fn drain(
        &self,
        who: &SubscriberSpec,
        filter: Filter,
        route: Route,
    ) -> Result<(), SubscribeError> {
        let only =
            SubscriptionConfig { who: who.clone(), filter, is_closed: true, route, version: 0 };
        self.editor().await.apply_alone(only).await
    }

    /// Stops serving a subscriber. Its backlog is discarded, unless other processes may share it.
    pub async fn unsubscribe(&self, id: &SubscriberId) -> Result<(), LogError> {
        self.feeds.remove(id).await;
        self.log.unsubscribe(id).await
    }

    /// Ends a channel that could not be started in full. Its log stays open and loses nothing.
    pub async fn abandon(&self) {
        if self.log.is_shared() {
            // A place that is held for nobody would keep partitions from other replicas.
            join_all(self.subscribers().iter().map(|id| self.unsubscribe(id))).await;
        }
        self.halt().await;
    }

    pub fn subscribers(&self) -> Vec<SubscriberId> {
        self.feeds.members.lock().keys().cloned().collect()
    }

    pub fn subscriber_specs(&self) -> Vec<SubscriberSpec> {
        self.feeds.members.lock().values().map(|member| member.who.clone()).collect()
    }

    pub fn subscriber(&self, id: &SubscriberId) -> Option<Arc<Subscriber>> {
        Some(self.member(id)?.subscriber.clone())
    }

    pub fn filter(&self, id: &SubscriberId) -> Option<Arc<Filter>> {
        Some(self.member(id)?.filter())
    }

    /// The [`SubscriptionConfig::version`] that was last applied in full. It need not be applied again.
    pub fn version(&self, id: &SubscriberId) -> Option<u64> {
        *self.member(id)?.version.lock()
    }

    /// Its former name, while that has earlier events to deliver which this one must not overtake.
    pub fn predecessor(&self, id: &SubscriberId) -> Option<SubscriberId> {
        self.feeds.all().iter().find_map(|feed| feed.predecessor(id))
    }

    pub fn has_subscriber(&self, id: &SubscriberId) -> bool {
        self.member(id).is_some()
    }

    pub fn reachability(&self, id: &SubscriberId) -> Reachability {
        self.member(id).map(|member| member.subscriber.reachability()).unwrap_or_default()
    }

    /// Whether the subscriber has settled every event that is its own so far.
    pub async fn is_drained(&self, id: &SubscriberId) -> Result<bool, LogError> {
        self.has_nothing_left(id, PartitionDispatcher::unsettled).await
    }

    async fn has_nothing_left(
        &self,
        id: &SubscriberId,
        left: fn(&PartitionDispatcher) -> usize,
    ) -> Result<bool, LogError> {
        let has_its_share = || self.member(id).is_some_and(|member| member.has_its_share());
        let (had_its_share, feeds) = (has_its_share(), self.feeds.all());
        let parts = try_join_all(feeds.iter().map(|feed| feed.is_drained(id, left))).await?;
        Ok(had_its_share && has_its_share() && parts.into_iter().all(|drained| drained))
    }

    pub(crate) async fn finish_deliveries(&self) {
        if self.options.volatile {
            for id in self.subscribers() {
                // What is left now is lost, so a subscriber gets it for as long as it takes it.
                let is_paused =
                    self.subscriber(&id).is_some_and(|own| own.route().controls.is_paused);
                while !is_paused
                    && !matches!(self.reachability(&id), Reachability::Failing(_))
                    && !self
                        .has_nothing_left(&id, PartitionDispatcher::untried)
                        .await
                        .unwrap_or(true)
                {
                    tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
                }
            }
        }
        if self.log.is_shared() {
            // Each hands its partitions over when it is done, so that a slow sink holds up no other.
            let hand_over = async |id: SubscriberId| {
                join_all(self.feeds.all().iter().map(|feed| feed.finish_deliveries_of(&id))).await;
                self.unsubscribe(&id).await
            };
            join_all(self.subscribers().into_iter().map(hand_over)).await;
        }
        join_all(self.feeds.all().iter().map(|feed| feed.finish_deliveries())).await;
    }

    pub(crate) async fn close(&self) -> Result<(), LogError> {
        self.halt().await;
        if self.options.volatile {
            for id in self.subscribers() {
                if let events @ 1.. = self.backlog(&id, Effort::Thorough).await?.events {
                    let channel = self.label();
                    tracing::warn!(channel, subscriber = &*id, events, "in-memory events are lost");
                }
            }
        }
        let saved = join_all(self.feeds.all().iter().map(|feed| feed.checkpoint())).await;
        self.feeds.members.lock().clear();
        self.log.close().await;
        saved.into_iter().collect()
    }

    pub(crate) async fn destroy(&self) -> Result<(), LogError> {
        self.halt().await;
        self.feeds.members.lock().clear();
        self.log.destroy().await
    }

    async fn halt(&self) {
        self.seal(true).await;
        self.trimmer.abort();
        self.feeds.halt().await;
    }

    fn member(&self, id: &SubscriberId) -> Option<Arc<Subscription>> {
        self.feeds.member(id)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.feeds.members.lock().clear();
    }
}

async fn trim(log: Arc<dyn Log>, channel: String) {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        if let Err(error) = log.trim().await {
            tracing::warn!(channel, %error, "cannot drop expired events");
        }
    }
}
