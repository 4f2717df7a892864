//! A KafkaSource is a channel over someone else's topics, whose one subscriber is its sink.

use std::sync::Arc;

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use leat_broker::Channel;
use leat_broker::inspect::Effort;
use leat_channel::{Start, SubscriberSpec};
use leat_dispatcher::{DEFAULT_CONCURRENCY, Order, Route};
use leat_filter::Filter;
use leat_resources::fields::Backend;
use leat_resources::fields::settings::HIGHEST_CONCURRENCY;
use leat_resources::kinds::KAFKA_SOURCE;
use leat_resources::kinds::kafka::{InitialOffset, KafkaSourceSpec, Ordering};
use leat_resources::{ConditionState, Kind, Object, Status, Truth};
use leat_sources::kafka::{EVENT_TYPE, RecordDecoder};
use leat_sources::{SINK, Spool};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::report_dead_letter_sink;
use super::source::{delivery_status, is_stale};
use crate::plan::{controls, policy};
use crate::reconcile::{Cluster, ReconcileContext, Reconciler, Runtime};

const CONSUMER_GROUP: &str = "ConsumerGroup";
/// How often the bookmark is moved. It also stays this far behind the oldest undelivered event, to
/// allow for producers' clocks.
const BOOKMARK_INTERVAL: SignedDuration = SignedDuration::from_hours(1);

/// The time from which to resume if the consumer group has no offsets. Kafka deletes the offsets of
/// an idle group, and a topic can get records before Leat first reaches it. This is a stored
/// format.
#[derive(Serialize, Deserialize)]
struct Bookmark {
    group: String,
    topics: Vec<String>,
    unread_since: Timestamp,
    noted: Timestamp,
}

pub(super) struct KafkaSource(pub Arc<Runtime>);

#[async_trait]
impl Reconciler for KafkaSource {
    fn kind(&self) -> &'static Kind {
        &KAFKA_SOURCE
    }

    async fn reconcile(&self, object: &Arc<Object>, context: &ReconcileContext) -> Status {
        let (runtime, metadata, spec): (_, _, KafkaSourceSpec) =
            (&self.0, &object.metadata, object.spec());
        let sink = runtime.resolver(context).resolve(&spec.source.sink, object);
        let delivery = spec.delivery.clone().unwrap_or_default();
        let dead_letter_sink = delivery
            .dead_letter_sink
            .as_ref()
            .map(|sink| runtime.resolver(context).resolve(sink, object));
        let window = (DEFAULT_CONCURRENCY * spec.consumers as usize).min(HIGHEST_CONCURRENCY);
        let route = Route {
            dead_letter_sink: dead_letter_sink.as_ref().map(|sink| runtime.target(sink)),
            policy: policy(spec.delivery.as_ref()),
            concurrency: object.max_concurrency().unwrap_or(window),
            controls: controls(object),
            order: if spec.ordering == Ordering::Ordered {
                Order::Strict
            } else {
                Order::Unordered
            },
            ..runtime.route(&sink, &metadata.namespace)
        };
        // Undelivered events stay in the topics, so a KafkaSource has nothing to drain.
        let consuming = if spec.consumers == 0 || object.is_retiring() {
            runtime.close_kafka(&object.key(), "it is stopped").await;
            ConditionState::new(Truth::True, "Stopped", "it reads nothing")
        } else {
            let spool = context.cluster.spool(object.clone());
            let joined = async {
                let start = Bookmark::start(&*spool, &spec).await;
                let subscriber = SubscriberSpec {
                    start,
                    ..SubscriberSpec::in_group(SINK, spec.consumer_group.clone())
                };
                let channel = runtime.open_channel(object, Ok(Backend::Kafka), context).await?;
                channel
                    .subscribe(&subscriber, Filter::EVERYTHING, route)
                    .await
                    .map_err(|e| e.to_string())?;
                Bookmark::advance(&*spool, &channel).await
            };
            context.condition_or_retry(&joined.await, "KafkaUnavailable")
        };

        let mut status = delivery_status(object, &sink, runtime);
        status.mark(CONSUMER_GROUP, consuming);
        report_dead_letter_sink(&mut status, dead_letter_sink.as_ref());
        status.set("consumers", spec.consumers);
        let source = RecordDecoder::source_of(&metadata.namespace, &metadata.name);
        let attributes = |topic| json!({"type": EVENT_TYPE, "source": format!("{source}#{topic}")});
        status.set("ceAttributes", spec.topics().into_iter().map(attributes).collect::<Value>());
        status
    }

    fn is_stale(&self, object: &Object, cluster: &dyn Cluster) -> bool {
        let is_reading =
            object.status.condition_state(CONSUMER_GROUP) == Some(&ConditionState::TRUE);
        let spool =
            cluster.get(&object.key()).filter(|_| is_reading).map(|source| cluster.spool(source));
        is_stale(object, &self.0)
            || self.0.kafka_health_changed(object, CONSUMER_GROUP)
            || spool
                .and_then(|spool| Bookmark::read(&*spool))
                .is_some_and(|bookmark| bookmark.is_old())
    }

    async fn clean_up(&self, deleted: &Object, _: &ReconcileContext) -> Result<(), String> {
        self.0.destroy_channel(&deleted.key()).await.map_err(|error| error.to_string())
    }
}

impl Bookmark {
    /// Returns where to start reading if the group has no offsets. A source with a new group or new
    /// topics starts where its spec says, and stores the current time as its bookmark.
    async fn start(spool: &dyn Spool, spec: &KafkaSourceSpec) -> Start {
        let (group, topics) = (spec.consumer_group.clone(), spec.topics());
        match Self::read(spool)
            .filter(|bookmark| bookmark.group == group && bookmark.topics == topics)
        {
            _ if spec.initial_offset == InitialOffset::Earliest => Start::default(),
            Some(bookmark) => Start::Time(bookmark.unread_since),
            None => {
                let now = Timestamp::now();
                Self { group, topics, unread_since: now, noted: now }.save(spool).await;
                Start::default()
            }
        }
    }

    async fn advance(spool: &dyn Spool, channel: &Channel) -> Result<(), String> {
        let Some(old) = Self::read(spool).filter(Self::is_old) else { return Ok(()) };
        let noted = Timestamp::now();
        let backlog = channel.backlog(&SINK.into(), Effort::Quick).await;
        let oldest = backlog.map_err(|error| error.to_string())?.oldest.unwrap_or(noted).min(noted);
        let unread_since = oldest.checked_sub(BOOKMARK_INTERVAL).unwrap_or(oldest);
        Self { unread_since: unread_since.max(old.unread_since), noted, ..old }.save(spool).await;
        Ok(())
    }

    fn read(spool: &dyn Spool) -> Option<Self> {
        serde_json::from_str(&spool.state().borrow().bookmark).ok()
    }

    /// A failure is only logged, since it must not stop the source. The next reconciliation tries
    /// again.
    async fn save(&self, spool: &dyn Spool) {
        if let Err(error) = spool.push(Vec::new(), json!(self).to_string()).await {
            tracing::warn!(group = self.group, error, "cannot note how far a KafkaSource has read");
        }
    }

    fn is_old(&self) -> bool {
        Timestamp::now().duration_since(self.noted).abs() > BOOKMARK_INTERVAL
    }
}
