//! A KafkaSource is a channel over someone else's topics, whose one subscriber is its sink.

use std::sync::Arc;

use async_trait::async_trait;
use leat_channel::Enrolment;
use leat_dispatcher::{DEFAULT_CONCURRENCY, Order, Route};
use leat_filter::Filter;
use leat_resources::fields::Backend;
use leat_resources::fields::settings::HIGHEST_CONCURRENCY;
use leat_resources::kinds::KAFKA_SOURCE;
use leat_resources::kinds::kafka::{KafkaSourceSpec, Ordering};
use leat_resources::{Kind, Object, Status, Truth, Verdict};
use leat_sources::SINK;
use leat_sources::kafka::{EVENT_TYPE, Reading};
use serde_json::{Value, json};

use super::report_dead_letter_sink;
use super::source::{delivery_status, is_stale};
use crate::plan::{controls, policy};
use crate::reconcile::{Cluster, Pass, Reconciler, Runtime};

const CONSUMER_GROUP: &str = "ConsumerGroup";

pub(super) struct KafkaSource(pub Arc<Runtime>);

#[async_trait]
impl Reconciler for KafkaSource {
    fn kind(&self) -> &'static Kind {
        &KAFKA_SOURCE
    }

    async fn reconcile(&self, object: &Arc<Object>, pass: &Pass) -> Status {
        let (runtime, metadata, spec): (_, _, KafkaSourceSpec) =
            (&self.0, &object.metadata, object.spec());
        let sink = runtime.resolver(pass).resolve(&spec.source.sink, object);
        let delivery = spec.delivery.clone().unwrap_or_default();
        let dead_letter_sink = delivery
            .dead_letter_sink
            .as_ref()
            .map(|sink| runtime.resolver(pass).resolve(sink, object));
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
        // What it has not delivered stays in the topics, so it has nothing to drain.
        let consuming = if spec.consumers == 0 || object.is_retiring() {
            runtime.close_kafka(&object.key(), "it is stopped").await;
            Verdict::new(Truth::True, "Stopped", "it reads nothing")
        } else {
            let who = Enrolment::in_group(SINK, spec.consumer_group.clone());
            let joined = async {
                let channel = runtime.open_channel(object, Ok(Backend::Kafka), pass).await?;
                channel.subscribe(&who, Filter::EVERYTHING, route).await.map_err(|e| e.to_string())
            };
            pass.verdict(&joined.await, "KafkaUnavailable")
        };

        let mut status = delivery_status(object, &sink, runtime);
        status.mark(CONSUMER_GROUP, consuming);
        report_dead_letter_sink(&mut status, dead_letter_sink.as_ref());
        status.set("consumers", spec.consumers);
        let source = Reading::source_of(&metadata.namespace, &metadata.name);
        let attributes = |topic| json!({"type": EVENT_TYPE, "source": format!("{source}#{topic}")});
        status.set("ceAttributes", spec.topics().into_iter().map(attributes).collect::<Value>());
        status
    }

    fn is_stale(&self, object: &Object, _: &dyn Cluster) -> bool {
        is_stale(object, &self.0) || self.0.kafka_has_news(object, CONSUMER_GROUP)
    }

    async fn clean_up(&self, deleted: &Object, _: &Pass) -> Result<(), String> {
        self.0.destroy_channel(&deleted.key()).await.map_err(|error| error.to_string())
    }
}
