//! The declarations of the kinds: a file for each API group, and a folder for each backend that has
//! kinds of its own.

pub mod absent;
mod addresses;
pub mod core;
pub mod event_policy;
pub mod event_transform;
pub mod eventing;
pub mod flows;
pub mod foreign;
pub mod inert;
pub mod jobs;
pub mod kafka;
pub mod leat;
pub mod messaging;
pub mod nats;
pub mod rabbitmq;
pub mod request_reply;
pub mod serving;
pub mod sources;
mod streams;
pub mod webhook;
pub mod workloads;

pub use self::core::{CONFIG_MAP, EVENT, NAMESPACE, SECRET, SERVICE};
pub use event_policy::EVENT_POLICY;
pub use event_transform::EVENT_TRANSFORM;
pub use eventing::{BROKER, EVENT_TYPE, TRIGGER};
pub use flows::{PARALLEL, SEQUENCE};
pub use jobs::{JOB, JOB_SINK};
pub use kafka::{KAFKA_CHANNEL, KAFKA_SINK, KAFKA_SOURCE};
pub use leat::{LOG_SINK, PULL_SINK, SLED, SLED_CHANNEL};
pub use messaging::{CHANNEL, IN_MEMORY_CHANNEL, MEMORY, SUBSCRIPTION};
pub use nats::{NATS_CHANNEL, NATS_SOURCE};
pub use rabbitmq::{RABBITMQ_BROKER_CONFIG, RABBITMQ_CHANNEL, RABBITMQ_SOURCE};
pub use request_reply::REQUEST_REPLY;
pub use serving::{CONFIGURATION, DOMAIN_MAPPING, KNATIVE_SERVICE, REVISION, ROUTE};
pub use sources::{API_SERVER_SOURCE, CONTAINER_SOURCE, PING_SOURCE, SINK_BINDING};
pub use webhook::WEBHOOK_SOURCE;
pub use workloads::{DEPLOYMENT, POD};

use crate::Kind;

/// Every kind, in the order in which a set of manifests is applied. Kinds that supply defaults come
/// first.
pub static ALL: &[&Kind] = &[
    &NAMESPACE,
    &CONFIG_MAP,
    &SECRET,
    &SERVICE,
    &EVENT,
    &inert::SERVICE_ACCOUNT,
    &inert::ROLE,
    &inert::ROLE_BINDING,
    &inert::CLUSTER_ROLE,
    &inert::CLUSTER_ROLE_BINDING,
    &inert::DISRUPTION_BUDGET,
    &POD,
    &DEPLOYMENT,
    &JOB,
    &KNATIVE_SERVICE,
    &CONFIGURATION,
    &REVISION,
    &ROUTE,
    &DOMAIN_MAPPING,
    &EVENT_POLICY,
    &JOB_SINK,
    &LOG_SINK,
    &PULL_SINK,
    &EVENT_TRANSFORM,
    &REQUEST_REPLY,
    &KAFKA_SINK,
    &RABBITMQ_BROKER_CONFIG,
    &BROKER,
    &IN_MEMORY_CHANNEL,
    &SLED_CHANNEL,
    &KAFKA_CHANNEL,
    &NATS_CHANNEL,
    &RABBITMQ_CHANNEL,
    &CHANNEL,
    &SEQUENCE,
    &PARALLEL,
    &TRIGGER,
    &SUBSCRIPTION,
    &EVENT_TYPE,
    &PING_SOURCE,
    &API_SERVER_SOURCE,
    &KAFKA_SOURCE,
    &NATS_SOURCE,
    &RABBITMQ_SOURCE,
    &WEBHOOK_SOURCE,
    &CONTAINER_SOURCE,
    &SINK_BINDING,
];
