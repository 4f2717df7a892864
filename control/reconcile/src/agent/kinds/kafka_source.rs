//! A KafkaSource is a channel over someone else's topics, whose one subscriber is its sink.

use std::sync::Arc;

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use leat_broker::Channel;
use leat_broker::inspect::Effort;
use leat_channel::backends::kafka::{EVENT_TYPE, RecordDecoder};
use leat_channel::{LogError, Start, SubscriberSpec};
use leat_dispatcher::{DEFAULT_CONCURRENCY, Order, Route};
use leat_filter::Filter;
use leat_plan::identity_of;
use leat_plan::{controls, policy};
use leat_resources::kinds::kafka::{InitialOffset, KAFKA, KafkaSourceSpec, Ordering};
use leat_resources::settings::{HIGHEST_CONCURRENCY, MAX_CONCURRENCY};
use leat_resources::{Admitted, ConditionState, Object, Status, Truth};
use leat_sources::{SINK, Spool};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::agent::Runtime;
use crate::agent::error::ApplyError;
use crate::agent::sources::delivery_status;
use crate::conditions::report_dead_letter_sink;
use crate::context::Context;
use crate::reconciler::Agent;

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

pub(crate) struct KafkaSource(pub Arc<Runtime>);

#[async_trait]
impl Agent for KafkaSource {
    type Report = Status;

    async fn apply(&self, object: &Admitted, context: &Context) -> Status {
        let (runtime, metadata, spec): (_, _, KafkaSourceSpec) =
            (&self.0, &object.metadata, object.spec());
        let sink = context.resolver().resolve(&spec.source.sink, object);
        let delivery = spec.delivery.clone().unwrap_or_default();
        let dead_letter_sink =
            delivery.dead_letter_sink.as_ref().map(|sink| context.resolver().resolve(sink, object));
        let window = (DEFAULT_CONCURRENCY * spec.consumers as usize).min(HIGHEST_CONCURRENCY);
        let identity = identity_of(&object.key());
        let route = Route {
            dead_letter_sink: dead_letter_sink.as_ref().map(|sink| runtime.target(sink, &identity)),
            has_no_path: spec.source.sink.has_no_path(),
            policy: policy(spec.delivery.as_ref()),
            concurrency: object.setting(&MAX_CONCURRENCY).unwrap_or(window),
            controls: controls(object),
            order: if spec.ordering == Ordering::Ordered {
                Order::Strict
            } else {
                Order::Unordered
            },
            ..runtime.route(runtime.target(&sink, &identity), &object.key())
        };
        // Undelivered events stay in the topics, so a KafkaSource has nothing to drain.
        let consuming = if spec.consumers == 0 || object.is_draining() {
            runtime.disconnect(&object.key(), "it is stopped").await;
            ConditionState::new(Truth::True, "Stopped", "it reads nothing")
        } else {
            let spool = runtime.local.spool(object.object());
            let joined = async {
                let start = Bookmark::start(&*spool, &spec).await;
                let subscriber = SubscriberSpec {
                    start,
                    ..SubscriberSpec::in_group(SINK, spec.consumer_group.clone())
                };
                let channel = runtime.open_channel(object, Ok(&KAFKA), context).await?;
                channel.subscribe(&subscriber, Filter::EVERYTHING, route).await?;
                Bookmark::advance(&*spool, &channel).await
            };
            let joined = context.condition_or_retry(&joined.await, "KafkaUnavailable");
            runtime.watch_health(&object.key(), joined.is_true(), context);
            if joined.is_true() {
                context.recheck_when(move || {
                    Bookmark::read(&*spool).is_some_and(|mark| mark.is_old())
                });
            }
            joined
        };

        let mut status = delivery_status(object, &sink, runtime, context);
        let observed = runtime.observe_subscriber(Some(object.key()), SINK.into(), context);
        status.mark(CONSUMER_GROUP, observed.unless_blocked(consuming, "KafkaUnavailable"));
        runtime.report_warnings(&mut status, &object.key(), context);
        report_dead_letter_sink(&mut status, dead_letter_sink.as_ref());
        status.set("consumers", spec.consumers);
        let source = RecordDecoder::source_of(&metadata.namespace, &metadata.name);
        let attributes = |topic| json!({"type": EVENT_TYPE, "source": format!("{source}#{topic}")});
        status.set("ceAttributes", spec.topics().into_iter().map(attributes).collect::<Value>());
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.destroy_channel(&deleted.key()).await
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

    async fn advance(spool: &dyn Spool, channel: &Channel) -> Result<(), ApplyError> {
        let Some(old) = Self::read(spool).filter(Self::is_old) else { return Ok(()) };
        let noted = Timestamp::now();
        let backlog = channel.backlog(&SINK.into(), Effort::Quick).await;
        let oldest = backlog?.oldest.unwrap_or(noted).min(noted);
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
            tracing::warn!(group = self.group, %error, "cannot note how far a KafkaSource has read");
        }
    }

    fn is_old(&self) -> bool {
        Timestamp::now().duration_since(self.noted).abs() > BOOKMARK_INTERVAL
    }
}
