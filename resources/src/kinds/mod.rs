//! One file for each API group, and one for the kinds of the Kafka extension.

pub mod core;
pub mod eventing;
pub mod flows;
pub mod kafka;
pub mod leat;
pub mod messaging;
pub mod sources;

pub use self::core::{CONFIG_MAP, EVENT, NAMESPACE, SECRET, SERVICE};
pub use eventing::{BROKER, EVENT_TYPE, TRIGGER};
pub use flows::{PARALLEL, SEQUENCE};
pub use kafka::{KAFKA_CHANNEL, KAFKA_SINK, KAFKA_SOURCE};
pub use leat::{LOG_SINK, SLED_CHANNEL};
pub use messaging::{CHANNEL, IN_MEMORY_CHANNEL, SUBSCRIPTION};
pub use sources::{API_SERVER_SOURCE, PING_SOURCE};

use crate::Kind;

/// In the order in which a set of manifests is applied: what supplies defaults comes first.
pub static ALL: &[&Kind] = &[
    &NAMESPACE,
    &CONFIG_MAP,
    &SECRET,
    &SERVICE,
    &EVENT,
    &LOG_SINK,
    &KAFKA_SINK,
    &BROKER,
    &IN_MEMORY_CHANNEL,
    &SLED_CHANNEL,
    &KAFKA_CHANNEL,
    &CHANNEL,
    &SEQUENCE,
    &PARALLEL,
    &TRIGGER,
    &SUBSCRIPTION,
    &EVENT_TYPE,
    &PING_SOURCE,
    &API_SERVER_SOURCE,
    &KAFKA_SOURCE,
];
