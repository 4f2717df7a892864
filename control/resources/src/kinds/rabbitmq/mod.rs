//! The RabbitMQ backend, its channel, and the kinds of Knative's RabbitMQ extension.

mod broker;
mod cluster;
mod source;

pub use self::broker::{
    BROKER_CLASS, BrokerConfigSpec, PARALLELISM, RABBITMQ, RABBITMQ_BROKER_CONFIG, RABBITMQ_CHANNEL,
};
pub use self::cluster::{ClusterReference, parse_urls};
pub use self::source::{RABBITMQ_SOURCE, RabbitmqSourceSpec};
