//! Gives each kind its agent and its controller.

use std::sync::Arc;

use leat_resources::kinds::{
    API_SERVER_SOURCE, BROKER, CHANNEL, CONFIGURATION, CONTAINER_SOURCE, DEPLOYMENT,
    DOMAIN_MAPPING, EVENT_POLICY, EVENT_TRANSFORM, EVENT_TYPE, JOB, JOB_SINK, KAFKA_SOURCE,
    KNATIVE_SERVICE, LOG_SINK, NATS_SOURCE, PING_SOURCE, PULL_SINK, RABBITMQ_SOURCE, REQUEST_REPLY,
    REVISION, ROUTE, SINK_BINDING, WEBHOOK_SOURCE,
};
use leat_resources::{Kind, Role};

use crate::agent::{Runtime, Sources, kinds as agent};
use crate::controller::kinds as controller;
use crate::reconciler::{AsReported, NoAgent, Reconciler, reconciler};

/// The reconcilers of the kinds that are served, in the stages in which they start.
pub(crate) fn stages(runtime: &Arc<Runtime>) -> Vec<Vec<Arc<dyn Reconciler>>> {
    let mut stages = all_stages(runtime);
    if let Some(cluster) = &runtime.settings.addresses.cluster {
        stages.iter_mut().for_each(|stage| {
            stage.retain(|reconciler| cluster.served.includes(reconciler.kind()))
        });
    }
    stages
}

fn all_stages(runtime: &Arc<Runtime>) -> Vec<Vec<Arc<dyn Reconciler>>> {
    let runtime = || runtime.clone();
    let sources = || Sources::new(runtime());
    let flow = |kind| reconciler(kind, agent::Flow(runtime()), controller::Flow);
    let subscriber = |kind| reconciler(kind, agent::Subscriber(runtime()), controller::Subscriber);
    let on_backend = |kind: &'static Kind| {
        let agent = agent::BackingChannel { backend: kind.backend?, runtime: runtime() };
        Some(reconciler(kind, agent, controller::BackingChannel))
    };
    let mut endpoints = vec![
        reconciler(&BROKER, agent::Broker(runtime()), controller::EventTypes),
        reconciler(&LOG_SINK, agent::LogSink(runtime()), AsReported),
        reconciler(&PULL_SINK, agent::PullSink(runtime()), AsReported),
        reconciler(&JOB_SINK, agent::JobSink(runtime()), controller::JobSink),
    ];
    endpoints.extend(Kind::with(Role::Endpoint).filter_map(on_backend));
    vec![
        // Flows start first, so that no event moves along a flow as it was before an edit.
        Kind::with(Role::Flow).map(flow).collect(),
        endpoints,
        vec![
            reconciler(&CHANNEL, NoAgent, controller::Channel),
            reconciler(&REVISION, agent::Revision::new(runtime()), controller::Workload),
            reconciler(&DEPLOYMENT, agent::Deployment(runtime()), controller::Workload),
            reconciler(&JOB, agent::Job(runtime()), controller::Job),
        ],
        vec![
            reconciler(&KNATIVE_SERVICE, NoAgent, controller::Service),
            reconciler(&CONFIGURATION, NoAgent, controller::Configuration),
            reconciler(&ROUTE, agent::Route(runtime()), AsReported),
            reconciler(&DOMAIN_MAPPING, agent::DomainMapping(runtime()), AsReported),
            reconciler(&EVENT_TRANSFORM, agent::EventTransform(runtime()), AsReported),
            reconciler(&REQUEST_REPLY, agent::RequestReply(runtime()), AsReported),
        ],
        Kind::with(Role::Subscriber).map(subscriber).collect(),
        vec![
            reconciler(&EVENT_TYPE, NoAgent, controller::EventType),
            reconciler(&EVENT_POLICY, agent::EventPolicy(runtime()), AsReported),
        ],
        vec![
            reconciler(&PING_SOURCE, agent::PingSource(sources()), AsReported),
            reconciler(&API_SERVER_SOURCE, agent::ApiServerSource::new(sources()), AsReported),
            reconciler(&WEBHOOK_SOURCE, agent::WebhookSource(sources()), AsReported),
            reconciler(&KAFKA_SOURCE, agent::KafkaSource(runtime()), AsReported),
            reconciler(&NATS_SOURCE, agent::FeedSource::new(runtime()), AsReported),
            reconciler(&RABBITMQ_SOURCE, agent::FeedSource::new(runtime()), AsReported),
            reconciler(&SINK_BINDING, NoAgent, controller::SinkBinding),
            reconciler(&CONTAINER_SOURCE, NoAgent, controller::ContainerSource),
        ],
    ]
}
