//! The task that takes part in a consumer group for one subscriber, and says why if it cannot.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_platform::{Backoff, unblock};
use rdkafka::TopicPartitionList;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::client::{PROBE_TIMEOUT, REQUEST_TIMEOUT};
use super::clients::CLIENT_ID_PREFIX;
use super::commit_store::{GROUP_RIGHTS, session_timeout};
use super::errors::is_denial;
use super::expired::Expired;
use super::group::Group;
use super::rebalances::{Rebalance, Rebalances};
use super::start;
use super::warnings::RETRYING;
use crate::WarningKind::{Blocking, Degraded};
use crate::backends::kafka::Role;
use crate::{Ownership, Partition, Start, SubscriberSpec, Warning};

/// librdkafka leaves a group when it is not polled, whether or not there is anything to take.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A rebalance that takes this much longer than a session is reported.
const REBALANCE_PATIENCE: Duration = Duration::from_secs(22);
const REBALANCE_WARNING_LIFETIME: Duration = Duration::from_secs(60);
const STRANGERS_RETRY_DELAY: Duration = Duration::from_secs(10);
pub(super) const STARTING: &str = "a start";
const JOINING: &str = "join";
const LOADING: &str = "load";
const STRANGERS: &str = "strangers";

pub(super) struct GroupMember {
    group: Arc<Group>,
    expired: Arc<Expired>,
    listeners: watch::Receiver<Option<mpsc::Sender<Ownership>>>,
    /// The assigned partitions that are not loaded yet, or `None` during a rebalance.
    waiting: Option<Vec<Partition>>,
    /// When to ask who has the partitions that this process lacks, until Kafka has said so.
    strangers_due: Option<Instant>,
}

impl GroupMember {
    pub fn new(
        group: Arc<Group>,
        listeners: watch::Receiver<Option<mpsc::Sender<Ownership>>>,
        expired: Arc<Expired>,
    ) -> Self {
        Self { group, expired, listeners, waiting: None, strangers_due: None }
    }

    /// `tried` is dropped after the first try at storing the subscriber's start.
    pub async fn run(mut self, subscriber: SubscriberSpec, tried: oneshot::Sender<()>) {
        let id = subscriber.id.clone();
        self.begin(subscriber, tried).await;
        self.expect_assignment();
        loop {
            self.poll();
            match self.context().take_pending() {
                Some(Rebalance::Assign(partitions)) => self.on_assign(&partitions).await,
                Some(Rebalance::Revoke) => self.on_revoke().await,
                None => tokio::select! {
                    () = self.group.store.poll_needed.notified() => {}
                    () = sleep(POLL_INTERVAL) => {}
                    Ok(()) = self.listeners.changed() => self.announce(None).await,
                },
            }
            if self.waiting.as_ref().is_some_and(|waiting| !waiting.is_empty())
                && !self.context().has_pending()
            {
                self.take_up().await;
            }
            if self.strangers_due.is_some_and(|due| due <= Instant::now()) {
                let found = self.strangers().await;
                self.strangers_due =
                    found.is_none().then(|| Instant::now() + STRANGERS_RETRY_DELAY);
                self.group.warnings.set(STRANGERS, found.clone().flatten());
                if let Some(Some(_)) = found {
                    self.expired.note_stranger(&id).await;
                }
            }
        }
    }

    /// Stores the subscriber's start and asks to join, trying for as long as that takes.
    async fn begin(&self, mut subscriber: SubscriberSpec, tried: oneshot::Sender<()>) {
        let (store, subscribed_at) = (&self.group.store, Timestamp::now());
        let (topics, mut tried, mut backoff) = (&store.topics, Some(tried), Backoff::default());
        loop {
            let begun = async {
                let starts = start::choose(topics, &subscriber.start, subscribed_at).await?;
                *self.group.starts.lock() = start::store(store, &subscriber, starts).await?;
                let names = topics.spec.topics.iter().map(String::as_str);
                let names: Vec<_> =
                    names.filter(|topic| topics.partition_count(topic) > 0).collect();
                store
                    .consumer
                    .subscribe(&names)
                    .map_err(|e| topics.failed("join a group", GROUP_RIGHTS, &e))
            };
            // A request in a group that Leat may not use only times out, so a refusal says more.
            let warning = begun.await.err().map(|error| {
                self.poll();
                let refusal = self.group.warnings.get(JOINING);
                refusal.unwrap_or_else(|| Warning::new(Blocking, error.to_string(), RETRYING))
            });
            self.group.warnings.set(STARTING, warning.clone());
            tried.take();
            if warning.is_none() {
                return;
            }
            // The end moves on meanwhile, and the subscriber is owed what comes until then.
            if subscriber.start == Start::End
                && topics.spec.role != (Role::Reader { from_earliest: true })
            {
                subscriber.start = Start::Time(subscribed_at);
            }
            backoff.wait().await;
        }
    }

    fn context(&self) -> &Rebalances {
        self.group.store.consumer.context()
    }

    /// Polling passes rebalances and errors to the context.
    fn poll(&self) {
        while self.group.store.consumer.poll(Duration::ZERO).is_some() {}
        if let Some((error, reason)) = self.context().take_refusal() {
            let cause =
                format!("Kafka refuses Leat in the group {}: {reason}", self.group.store.group);
            match self.waiting {
                None => self
                    .group
                    .warnings
                    .set(JOINING, Some(Warning::new(Blocking, cause, remedy(&error)))),
                Some(_) => self.group.warnings.set_for(
                    REBALANCE_WARNING_LIFETIME,
                    "member",
                    Warning::new(Degraded, cause, remedy(&error)),
                ),
            }
        }
    }

    fn expect_assignment(&self) {
        let store = &self.group.store;
        let cause = format!("the group {} does not finish its rebalance", store.group);
        let warning =
            Warning::new(Blocking, cause, "see to its coordinator, and to its other members");
        let patience = Duration::from_millis(session_timeout(&store.topics)) + REBALANCE_PATIENCE;
        self.group.warnings.set_after(patience, JOINING, warning);
    }

    async fn on_assign(&mut self, named: &[(String, i32)]) {
        let topics = self.group.store.topics.clone();
        let partitions: Vec<Partition> =
            named.iter().filter_map(|(topic, number)| topics.partition(topic, *number)).collect();
        tracing::debug!(group = self.group.store.group, partitions = ?named, "was assigned");
        // No partition is assigned to the consumer itself, so that it fetches nothing.
        call_consumer(&self.group, |consumer| consumer.assign(&TopicPartitionList::new())).await;
        self.group.warnings.set(JOINING, None);
        let has_all = partitions.len() >= topics.partitions().len();
        self.waiting = Some(partitions);
        self.take_up().await;
        self.strangers_due = (!has_all).then(Instant::now);
        if has_all {
            self.group.warnings.set(STRANGERS, None);
        }
    }

    /// Loads and announces the waiting partitions that can be reached.
    async fn take_up(&mut self) {
        let Some(waiting) = &mut self.waiting else { return };
        let loaded = self.group.load(waiting).await;
        self.group.warnings.note(LOADING, Blocking, &loaded);
        if let Ok(loaded) = loaded {
            waiting.retain(|partition| !loaded.contains(partition));
            self.announce(Some(&loaded)).await;
        }
    }

    /// Tells the listener of the `new` partitions. A new listener is told of all that are held.
    async fn announce(&mut self, new: Option<&[Partition]>) {
        let new = new.filter(|_| !self.listeners.has_changed().unwrap_or(false));
        let listener = self.listeners.borrow_and_update().clone();
        let (Some(listener), Some(waiting)) = (listener, &self.waiting) else { return };
        let mut gained = self.group.resume_states();
        gained.retain(|(partition, _)| new.is_none_or(|new| new.contains(partition)));
        let gained =
            gained.into_iter().map(|(partition, resume)| Ownership::Gained(partition, resume));
        for change in gained.chain(waiting.is_empty().then_some(Ownership::Complete)) {
            let _ = listener.send(change).await;
        }
    }

    async fn on_revoke(&mut self) {
        let listener = self.listeners.borrow().clone();
        if let Some(listener) = listener.filter(|_| self.waiting.is_some()) {
            let _ = listener.send(Ownership::Incomplete).await;
            for (partition, _) in self.group.resume_states() {
                let (last, checkpoint) = oneshot::channel();
                let _ = listener.send(Ownership::Lost(partition, last)).await;
                if let Ok(Ok(checkpoint)) = timeout(REQUEST_TIMEOUT, checkpoint).await {
                    self.group.update(partition, |state| state.advance(checkpoint));
                }
            }
        }
        self.waiting = None;
        if let Err(error) = self.group.unload().await {
            let group = &self.group.store.group;
            tracing::warn!(group, %error, "cannot save progress before a rebalance, so some events are repeated");
        }
        self.group.warnings.set(LOADING, None);
        self.expect_assignment();
        call_consumer(&self.group, BaseConsumer::unassign).await;
    }

    /// Looks for members that are not Leat. The events of their partitions would reach no sink. The
    /// outer `None` means that Kafka has not listed the group, which not every server does.
    async fn strangers(&self) -> Option<Option<Warning>> {
        let store = self.group.store.clone();
        let find = move || {
            let (topics, name) = (&store.topics, &store.group);
            let own = topics.spec.cluster.settings.get("client.id");
            let listed = topics.metadata_client.fetch_group_list(Some(name), PROBE_TIMEOUT).ok()?;
            let mut members = listed.groups().iter().flat_map(|group| group.members());
            let stranger = members.find(|member| {
                !member.client_id().starts_with(CLIENT_ID_PREFIX)
                    && own.is_none_or(|own| own != member.client_id())
            });
            let Some(stranger) = stranger else { return Some(None) };
            let cause = format!(
                "another consumer, {:.80} at {}, takes partitions of the group {name}",
                stranger.client_id(),
                stranger.client_host()
            );
            Some(Some(Warning::new(Blocking, cause, OTHER_CONSUMER)))
        };
        unblock(find).await.ok()?
    }
}

const OTHER_CONSUMER: &str = "stop the other consumer, or give Leat a group of its own";

fn remedy(error: &KafkaError) -> String {
    match error.rdkafka_error_code() {
        Some(Code::InconsistentGroupProtocol) => OTHER_CONSUMER.into(),
        Some(Code::InvalidSessionTimeout) => {
            "set librdkafka's session.timeout.ms within the brokers' group.min.session.timeout.ms and group.max.session.timeout.ms".into()
        }
        _ if is_denial(error) => format!("grant Leat {GROUP_RIGHTS}"),
        _ => RETRYING.into(),
    }
}

/// Makes a call on a blocking thread, since these calls wait for librdkafka's main thread. A failure
/// is logged; librdkafka then ends the membership, which is reported in its turn.
pub(super) async fn call_consumer(
    group: &Group,
    call: fn(&BaseConsumer<Rebalances>) -> KafkaResult<()>,
) {
    let store = group.store.clone();
    let called = unblock(move || call(&store.consumer)).await;
    if let Ok(Err(error)) = called {
        tracing::warn!(group = group.store.group, %error, "a call to a Kafka consumer has failed");
    }
}
