mod api_server_source;
mod backing_channel;
mod broker;
mod channel;
mod event_type;
mod flow;
mod kafka_source;
mod log_sink;
mod ping_source;
mod serving;
mod source;
mod subscriber;
mod webhook_source;

use std::sync::Arc;

use leat_broker::Channel;
use leat_channel::SubscriberId;
use leat_dispatcher::Reachability;
use leat_resources::fields::Backend;
use leat_resources::kafka_names::TOPIC_IN_USE;
use leat_resources::kinds::messaging::{BACKING_KINDS, BackingSpec};
use leat_resources::kinds::{KAFKA_SINK, PARALLEL, SEQUENCE, SUBSCRIPTION, TRIGGER};
use leat_resources::{ConditionState, Object, Status, Truth};
use serde_json::json;

use super::{ReconcileContext, Reconciler, Runtime};
use crate::plan::{KafkaPlan, Resolved, entry_of, tokens};

const ADDRESSABLE: &str = "Addressable";
const DEAD_LETTER_SINK_RESOLVED: &str = "DeadLetterSinkResolved";

/// Every reconciler, in the stages in which they start.
pub(super) fn stages(runtime: &Arc<Runtime>) -> Vec<Vec<Arc<dyn Reconciler>>> {
    let runtime = || runtime.clone();
    let mut endpoints: Vec<Arc<dyn Reconciler>> =
        vec![Arc::new(broker::Broker(runtime())), Arc::new(log_sink::LogSink(runtime()))];
    for (kind, backend) in BACKING_KINDS.into_iter().chain([(&KAFKA_SINK, Backend::Kafka)]) {
        endpoints.push(Arc::new(backing_channel::BackingChannel {
            kind,
            backend,
            runtime: runtime(),
        }));
    }
    vec![
        // Flows start first, so that no event moves along a flow as it was before an edit.
        vec![
            Arc::new(flow::Flow { kind: &SEQUENCE, runtime: runtime() }),
            Arc::new(flow::Flow { kind: &PARALLEL, runtime: runtime() }),
        ],
        endpoints,
        vec![
            Arc::new(channel::Channel(runtime())),
            Arc::new(serving::Revision(runtime())),
            Arc::new(serving::Deployment(runtime())),
        ],
        vec![
            Arc::new(serving::Service),
            Arc::new(serving::Configuration),
            Arc::new(serving::Route(runtime())),
        ],
        vec![
            Arc::new(subscriber::Subscriber { kind: &TRIGGER, runtime: runtime() }),
            Arc::new(subscriber::Subscriber { kind: &SUBSCRIPTION, runtime: runtime() }),
        ],
        vec![Arc::new(event_type::EventType)],
        vec![
            Arc::new(ping_source::PingSource(source::Sources::new(runtime()))),
            Arc::new(api_server_source::ApiServerSource::new(runtime())),
            Arc::new(webhook_source::WebhookSource(source::Sources::new(runtime()))),
            Arc::new(kafka_source::KafkaSource(runtime())),
            Arc::new(serving::SinkBinding(runtime())),
            Arc::new(serving::ContainerSource(runtime())),
        ],
    ]
}

/// The initial status of any addressable resource. `open` says whether it takes events.
fn addressable(object: &Object, runtime: &Runtime, open: &ConditionState) -> Status {
    let mut status = Status::default();
    if let Some(entry) = entry_of(object) {
        let url = runtime.settings.addresses.url_of(&entry);
        let address = json!({"name": url.split(':').next(), "url": url});
        status.set("addresses", json!([address]));
        status.set("address", address);
    }
    status.mark(ADDRESSABLE, open.clone());
    status.mark("EventPoliciesReady", without_oidc());
    status
}

fn report_tokens(status: &mut Status, channel: &Object, context: &ReconcileContext) {
    if let Some(tokens) = tokens(channel, context) {
        status.mark("TokensResolved", ConditionState::of(&tokens, "SecretUnusable"));
    }
}

/// The condition's reason when a channel on this backend cannot be opened.
fn failure_of(backend: Backend) -> &'static str {
    if backend == Backend::Kafka { "KafkaUnavailable" } else { "ChannelFailure" }
}

/// Sets the conditions that Knative's Kafka extension has, and records the topic in use.
fn report_kafka(
    status: &mut Status,
    object: &Object,
    open: &ConditionState,
    runtime: &Runtime,
    context: &ReconcileContext,
) {
    let plan = KafkaPlan::of(object, runtime.resolver(context));
    status.mark("ConfigParsed", ConditionState::of(&plan, "InvalidConfiguration"));
    for condition in ["TopicReady", "ConfigMapUpdated", "DataPlaneAvailable", "ProbeSucceeded"] {
        status.mark(condition, open.clone());
    }
    let earlier = object.status.annotation(TOPIC_IN_USE).map(str::to_owned);
    let topic = plan.ok().filter(|_| open.is_true()).and_then(|mut plan| plan.spec.topics.pop());
    if let Some(topic) = topic.or(earlier) {
        status.annotate(TOPIC_IN_USE, topic);
    }
}

fn reachability(channel: Option<&Channel>, subscriber: &SubscriberId) -> ConditionState {
    match channel.map(|channel| channel.reachability(subscriber)).unwrap_or_default() {
        Reachability::Untried => {
            ConditionState::unknown("NoDeliveryYet", "nothing has been sent to it yet")
        }
        Reachability::Reachable => ConditionState::TRUE,
        Reachability::Failing(why) => ConditionState::failed("DeliveryFailed", why),
    }
}

fn without_oidc() -> ConditionState {
    ConditionState::new(Truth::True, "OIDCDisabled", "")
}

/// Reports the dead-letter sink in a Broker's or a channel's own `delivery`.
fn report_own_dead_letter_sink(
    status: &mut Status,
    object: &Object,
    runtime: &Runtime,
    context: &ReconcileContext,
) {
    let sink = object.spec::<BackingSpec>().delivery.and_then(|delivery| delivery.dead_letter_sink);
    report_dead_letter_sink(
        status,
        sink.map(|sink| runtime.resolver(context).resolve(&sink, object)).as_ref(),
    );
}

fn report_dead_letter_sink(status: &mut Status, sink: Option<&Resolved>) {
    let Some(sink) = sink else {
        let state = ConditionState::new(
            Truth::True,
            "DeadLetterSinkNotConfigured",
            "dead letters go to the built-in queue",
        );
        return status.mark(DEAD_LETTER_SINK_RESOLVED, state);
    };
    status.mark(
        DEAD_LETTER_SINK_RESOLVED,
        ConditionState::of(sink, "Unable to get the dead letter sink's URI"),
    );
    if let Ok(address) = sink {
        status.set("deadLetterSinkUri", address.shown());
    }
}
