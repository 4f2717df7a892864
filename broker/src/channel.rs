//! A log with its subscribers: the one mechanism behind Brokers and Channels.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use jiff::Timestamp;
use leat_channel::{
    AppendError, Health, Log, LogError, Offset, SubscriberId, SubscriberSpec, Warning, WarningKind,
};
use leat_dispatcher::{PartitionDispatcher, Reachability, Route, Subscriber};
use leat_event::Event;
use leat_filter::Filter;
use leat_platform::vital;
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio_util::task::AbortOnDropHandle;

use crate::access::Guard;
use crate::dedup::Dedup;
use crate::ingress::Wrapper;
use crate::routing::{EditState, Editor, FilterHistory, Router, Subscription, SubscriptionConfig};
use crate::seen_types::{EventType, SeenTypes};
use crate::stall::Stalls;
use crate::{Arrival, History, IngressStats, Place, SubscribeError};

const TRIM_INTERVAL: Duration = Duration::from_secs(10);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Debug, Clone)]
pub struct ChannelOptions {
    /// Names the channel in messages.
    pub label: String,
    /// Whether the channel is a Broker, which stamps events with `knativearrivaltime` and
    /// decrements their `knativebrokerttl`.
    pub is_broker: bool,
    /// Whether the channel's events are lost when the process ends.
    pub volatile: bool,
    /// Whether all replicas follow one set of resources. Otherwise a subscriber that drains here may be wanted there.
    pub has_common_rules: bool,
    /// Without this, the channel keeps no history.
    pub place: Option<Place>,
    /// This field and the next two are initial values, which can be changed while the channel runs.
    pub admits_producers: bool,
    pub dedup_window: Option<Duration>,
    pub guard: Option<Arc<Guard>>,
}

#[derive(Debug)]
pub struct Channel {
    pub ingress_stats: IngressStats,
    pub(crate) log: Arc<dyn Log>,
    options: ChannelOptions,
    admits_producers: AtomicBool,
    pub(crate) ingress_policy: Mutex<IngressPolicy>,
    /// Every append holds this lock for reading, so that a change waits for the appends under way.
    gate: RwLock<Gate>,
    pub(crate) router: Arc<Router>,
    editing: tokio::sync::Mutex<EditState>,
    trimmer: AbortOnDropHandle<()>,
    pub(crate) stall_watch: Mutex<Option<AbortOnDropHandle<()>>>,
    pub(crate) stalls: Mutex<Stalls>,
}

/// Knows the Jobs of a JobSink.
pub trait JobTracker: std::fmt::Debug + Send + Sync {
    /// The JobSink's namespace and name.
    fn sink(&self) -> (&str, &str);

    /// Returns `None` if the event has no Job.
    fn state(&self, source: &str, id: &str) -> Option<JobState>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobState {
    Running,
    Complete,
    Failed,
}

/// How a channel authenticates HTTP requests and turns them into events.
#[derive(Debug, Clone, Default)]
pub(crate) struct IngressPolicy {
    pub guard: Option<Arc<Guard>>,
    pub wrapper: Option<Arc<dyn Wrapper>>,
    pub jobs: Option<Arc<dyn JobTracker>>,
}

#[derive(Debug)]
struct Gate {
    is_sealed: bool,
    dedup: Option<Arc<Dedup>>,
    /// Types are noted only while this is set.
    seen_types: Option<Arc<Mutex<SeenTypes>>>,
}

impl Channel {
    /// Starts the channel. It receives no events until it is added to a
    /// [`DataPlane`](crate::DataPlane).
    pub fn start(log: Arc<dyn Log>, options: ChannelOptions) -> Arc<Self> {
        let history = options.place.clone().map(|place| History::new(place, log.clone()));
        let router = Arc::new(Router::new(
            log.clone(),
            history,
            options.label.clone(),
            options.has_common_rules,
        ));
        Arc::new(Self {
            trimmer: AbortOnDropHandle::new(vital::spawn(trim(
                log.clone(),
                router.clone(),
                options.label.clone(),
            ))),
            stall_watch: Mutex::default(),
            stalls: Mutex::default(),
            router,
            ingress_stats: IngressStats::new(),
            admits_producers: options.admits_producers.into(),
            ingress_policy: Mutex::new(IngressPolicy {
                jobs: None,
                guard: options.guard.clone(),
                wrapper: None,
            }),
            gate: RwLock::new(Gate {
                is_sealed: false,
                seen_types: None,
                dedup: options
                    .dedup_window
                    .map(|window| Dedup::start(window, log.clone(), options.volatile)),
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

    pub fn history(&self) -> Option<&History> {
        self.router.history.as_ref()
    }

    /// How many events have matched no subscriber.
    pub fn unmatched(&self) -> u64 {
        self.router.unmatched.get()
    }

    pub fn health(&self) -> Health {
        self.log.health()
    }

    /// Whether some partition is with another replica.
    pub async fn is_served_elsewhere(&self) -> bool {
        let is_assigned = self
            .router
            .subscriptions
            .lock()
            .values()
            .any(|subscription| subscription.is_assigned());
        is_assigned
            && self
                .log
                .known_ends()
                .await
                .is_ok_and(|ends| ends.len() > self.router.readers().len())
    }

    /// The log's warnings, without those about order if no subscriber keeps one, and without advice.
    pub fn warnings(&self) -> Vec<Warning> {
        let is_ordered =
            |subscription: &Arc<Subscription>| subscription.subscriber.ordered_address().is_some();
        let mut warnings = self.log.warnings();
        warnings.retain(|warning| match warning.kind {
            WarningKind::Blocking | WarningKind::Degraded => true,
            WarningKind::Order => self.router.subscriptions.lock().values().any(is_ordered),
            WarningKind::Fragile => false,
        });
        warnings
    }

    pub fn admits_producers(&self) -> bool {
        self.admits_producers.load(Ordering::Relaxed)
    }

    /// While producers are turned away, replies and internal hops still enter.
    pub fn admit_producers(&self, admit: bool) {
        self.admits_producers.store(admit, Ordering::Relaxed);
    }

    /// Seals or unseals the channel. A sealed channel takes no events, so once it is drained it
    /// stays drained.
    pub async fn seal(&self, sealed: bool) {
        self.gate.write().await.is_sealed = sealed;
    }

    pub async fn is_sealed(&self) -> bool {
        self.gate.read().await.is_sealed
    }

    /// With a wrapper, the channel takes any request that the wrapper turns into an event, even
    /// while it does not admit producers.
    pub fn set_wrapper(&self, wrapper: Option<Arc<dyn Wrapper>>) {
        self.ingress_policy.lock().wrapper = wrapper;
    }

    pub fn set_job_tracker(&self, jobs: Arc<dyn JobTracker>) {
        self.ingress_policy.lock().jobs = Some(jobs);
    }

    /// Replaces the guard, and returns the previous one.
    pub fn set_guard(&self, guard: Option<Arc<Guard>>) -> Option<Arc<Guard>> {
        std::mem::replace(&mut self.ingress_policy.lock().guard, guard)
    }

    pub async fn set_dedup_window(&self, window: Option<Duration>) {
        if self.dedup_window().await != window {
            let mut gate = self.gate.write().await;
            let new =
                window.map(|window| Dedup::start(window, self.log.clone(), self.is_volatile()));
            let old = std::mem::replace(&mut gate.dedup, new);
            drop(gate);
            if let (Some(old), None) = (old, window) {
                old.discard().await;
            }
        }
    }

    /// Starts or stops noting the types of the events that are stored. Returns a function that lists
    /// those so far.
    pub async fn note_types(&self, is_on: bool) -> impl Fn() -> Vec<EventType> + use<> {
        if self.gate.read().await.seen_types.is_some() != is_on {
            self.gate.write().await.seen_types = is_on.then(Arc::default);
        }
        let seen = self.gate.read().await.seen_types.clone();
        move || seen.as_ref().map(|seen| seen.lock().all().cloned().collect()).unwrap_or_default()
    }

    /// Reads the ids of the dedup window again, if the log has lost events.
    pub(crate) async fn refresh_dedup(&self) {
        if let Some(old) = self.dedup().await
            && old.is_outdated().await
            && let Some(current) = &mut self.gate.write().await.dedup
        {
            current.discard().await;
            *current = Dedup::start(current.window, self.log.clone(), self.is_volatile());
        }
    }

    pub async fn dedup_window(&self) -> Option<Duration> {
        self.dedup().await.map(|dedup| dedup.window)
    }

    pub(crate) async fn dedup(&self) -> Option<Arc<Dedup>> {
        self.gate.read().await.dedup.clone()
    }

    pub async fn append(&self, events: Vec<Event>, arrival: Arrival) -> Result<(), AppendError> {
        self.append_new(events, arrival).await.map(drop)
    }

    /// Works like [`append`](Self::append), and returns how many of the events were dropped as repeats.
    pub async fn append_new(
        &self,
        mut events: Vec<Event>,
        arrival: Arrival,
    ) -> Result<usize, AppendError> {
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
        let dropped = loop {
            let dropped = match gate.dedup.clone() {
                None => self.log.append(events.clone(), origin).await.map(|()| 0),
                Some(dedup) => {
                    let may_drop = !matches!(arrival, Arrival::ReplyOrDeadLetter { .. });
                    dedup.append(events.clone(), origin, may_drop).await
                }
            };
            let is_held = matches!(dropped, Err(AppendError::Full { holder: Some(_), .. }));
            if !is_held || !Box::pin(self.make_room()).await {
                break dropped;
            }
        };
        self.ingress_stats.note(count, origin, now, &dropped);
        if let (Some(seen), Ok(_)) = (&gate.seen_types, &dropped) {
            events.iter().for_each(|event| seen.lock().note(event));
        }
        dropped
    }

    /// Thins the log, and returns whether that has made room. A task does it, so that a producer who
    /// disconnects leaves nothing half done.
    async fn make_room(&self) -> bool {
        let router = self.router.clone();
        matches!(vital::spawn(async move { router.thin(true).await }).await, Ok(Ok(true)))
    }

    /// Erases the records at those offsets of a log that can do so. No subscriber gets one of them afterwards.
    pub async fn erase(&self, offsets: BTreeSet<Offset>) -> Result<(), LogError> {
        let _no_edit = self.editing.lock().await;
        self.router.erase(offsets).await
    }

    /// Waits for the exclusive right to change the channel's subscribers.
    pub async fn editor(&self) -> Editor<'_> {
        Editor { router: &self.router, state: self.editing.lock().await }
    }

    /// Adds or updates a channel's only subscriber; see [`Editor::apply`].
    pub async fn subscribe(
        &self,
        spec: &SubscriberSpec,
        filter: Filter,
        route: Route,
    ) -> Result<(), SubscribeError> {
        let only = SubscriptionConfig {
            spec: spec.clone(),
            filter,
            is_closed: false,
            created_if_leaving: None,
            route,
            version: 0,
        };
        self.editor().await.apply_alone(only).await
    }

    /// Works like [`subscribe`](Self::subscribe), but the subscriber gets no later events. `filter`
    /// selects its backlog if the log has no filter history for it.
    pub async fn drain(
        &self,
        spec: &SubscriberSpec,
        filter: Filter,
        route: Route,
    ) -> Result<(), SubscribeError> {
        let only = SubscriptionConfig {
            spec: spec.clone(),
            filter,
            is_closed: true,
            created_if_leaving: None,
            route,
            version: 0,
        };
        self.editor().await.apply_alone(only).await
    }

    /// Stops serving a subscriber. Its backlog is discarded, unless other processes may share it.
    pub async fn unsubscribe(&self, id: &SubscriberId) -> Result<(), LogError> {
        self.router.unsubscribe(id).await
    }

    /// Ends a channel that could not be started in full. Its log stays open and loses nothing.
    pub async fn abandon(&self) {
        if self.log.is_shared() {
            // A group membership that serves no subscriber would keep partitions from other
            // replicas.
            join_all(self.subscribers().iter().map(|id| self.unsubscribe(id))).await;
        }
        self.halt().await;
    }

    pub fn subscribers(&self) -> Vec<SubscriberId> {
        self.router.subscriptions.lock().keys().cloned().collect()
    }

    pub fn subscriber_specs(&self) -> Vec<SubscriberSpec> {
        self.router
            .subscriptions
            .lock()
            .values()
            .map(|subscription| subscription.spec.clone())
            .collect()
    }

    pub fn subscriber(&self, id: &SubscriberId) -> Option<Arc<Subscriber>> {
        Some(self.subscription(id)?.subscriber.clone())
    }

    pub fn filter(&self, id: &SubscriberId) -> Option<Arc<Filter>> {
        Some(self.subscription(id)?.filter())
    }

    /// The [`SubscriptionConfig::version`] that was last applied in full. It need not be applied again.
    pub fn version(&self, id: &SubscriberId) -> Option<u64> {
        *self.subscription(id)?.version.lock()
    }

    /// Returns the subscriber's former name, while that one still has earlier events to deliver
    /// which must not be overtaken.
    pub fn predecessor(&self, id: &SubscriberId) -> Option<SubscriberId> {
        self.router.readers().iter().find_map(|reader| reader.predecessor(id))
    }

    pub fn has_subscriber(&self, id: &SubscriberId) -> bool {
        self.subscription(id).is_some()
    }

    pub fn reachability(&self, id: &SubscriberId) -> Reachability {
        self.subscription(id)
            .map(|subscription| subscription.subscriber.reachability())
            .unwrap_or_default()
    }

    /// Whether the subscriber has settled every event that has matched it so far.
    pub async fn is_drained(&self, id: &SubscriberId) -> Result<bool, LogError> {
        let Some(subscription) = self.subscription(id) else { return Ok(false) };
        // Checked on both sides, since a partition may move to or from this process meanwhile.
        let is_done_here = || self.has_nothing_left(id, PartitionDispatcher::unsettled);
        let is_drained = is_done_here().await?
            && self.router.others_are_done(&subscription).await?
            && is_done_here().await?;
        subscription.note_drained(is_drained);
        Ok(is_drained)
    }

    /// Whether the subscriber's filter is in force in every partition, whichever replica serves that.
    pub async fn has_stored_filter(&self, id: &SubscriberId) -> Result<bool, LogError> {
        let Some(subscription) = self.subscription(id) else { return Ok(false) };
        let (filter, states) = (subscription.filter(), self.log().subscriber_states(id).await?);
        Ok(states.iter().all(|(_, state)| *FilterHistory::read(state, &filter).current() == filter))
    }

    async fn has_nothing_left(
        &self,
        id: &SubscriberId,
        left: fn(&PartitionDispatcher) -> usize,
    ) -> Result<bool, LogError> {
        let is_assigned =
            || self.subscription(id).is_some_and(|subscription| subscription.is_assigned());
        let (was_assigned, readers) = (is_assigned(), self.router.readers());
        let parts = try_join_all(readers.iter().map(|reader| reader.is_drained(id, left))).await?;
        Ok(was_assigned && is_assigned() && parts.into_iter().all(|drained| drained))
    }

    pub(crate) async fn finish_deliveries(&self) {
        if self.options.volatile {
            for id in self.subscribers() {
                // The events that are left will be lost, so delivery goes on for as long as the
                // subscriber accepts them.
                let is_paused = self
                    .subscriber(&id)
                    .is_some_and(|subscriber| subscriber.route().controls.is_paused);
                while !is_paused
                    && !matches!(self.reachability(&id), Reachability::Failing(_))
                    && !self
                        .has_nothing_left(&id, PartitionDispatcher::unparked)
                        .await
                        .unwrap_or(true)
                {
                    tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
                }
            }
        }
        if self.log.is_shared() {
            // Each subscriber hands its partitions over when it is done, so that a slow sink holds
            // up no other.
            let hand_over = async |id: SubscriberId| {
                join_all(
                    self.router.readers().iter().map(|reader| reader.finish_deliveries_of(&id)),
                )
                .await;
                self.unsubscribe(&id).await
            };
            join_all(self.subscribers().into_iter().map(hand_over)).await;
        }
        join_all(self.router.readers().iter().map(|reader| reader.finish_deliveries())).await;
    }

    /// Saves progress and closes the log. The channel must be [halted](Self::halt) first.
    pub(crate) async fn close(&self) -> Result<(), LogError> {
        let saved = join_all(self.router.readers().iter().map(|reader| reader.checkpoint())).await;
        self.router.subscriptions.lock().clear();
        self.log.close().await;
        saved.into_iter().collect()
    }

    pub(crate) async fn destroy(&self) -> Result<(), LogError> {
        self.halt().await;
        self.router.subscriptions.lock().clear();
        self.log.destroy().await
    }

    /// Takes no more events, and ends every task.
    pub(crate) async fn halt(&self) {
        self.seal(true).await;
        self.trimmer.abort();
        self.stall_watch.lock().take();
        self.router.halt().await;
        if let Some(history) = self.history() {
            history.close().await;
        }
    }

    fn subscription(&self, id: &SubscriberId) -> Option<Arc<Subscription>> {
        self.router.subscription(id)
    }
}

async fn trim(log: Arc<dyn Log>, router: Arc<Router>, channel: String) {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        router.readers().iter().for_each(|reader| reader.trim_queues());
        router.lift_old_ceilings();
        let thin = async {
            while log.wants_thinning() && router.thin(false).await? {}
            Ok(())
        };
        if let Err(error) = log.trim().await.and(Box::pin(thin).await) {
            tracing::warn!(channel, %error, "cannot drop expired events");
        }
        if let Some(history) = &router.history
            && let Err(error) = Box::pin(history.trim()).await
        {
            tracing::warn!(channel, %error, "cannot drop its expired history");
        }
    }
}
