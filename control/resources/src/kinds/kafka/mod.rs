//! The Kafka backend, and the kinds of Knative's Kafka extension.

mod backend;
mod channel;
mod client_settings;
pub mod names;
mod servers;
mod sink;
mod source;

pub use self::backend::{BROKER_CONFIG, CHANNEL_CONFIG, KAFKA};
pub use self::channel::{KAFKA_CHANNEL, KafkaChannelSpec};
pub use self::client_settings::check_client_setting;
pub use self::servers::parse_servers;
pub use self::sink::{ContentMode, KAFKA_SINK, KafkaSinkSpec};
pub use self::source::{
    FromSecret, InitialOffset, KAFKA_SOURCE, KEY_TYPE, KafkaSourceSpec, Net, Ordering, usual_group,
};
