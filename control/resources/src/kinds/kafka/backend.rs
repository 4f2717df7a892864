use super::names;
use crate::Backend;

/// The ConfigMaps in which Knative says where Kafka is, for Brokers and for channels.
pub const BROKER_CONFIG: &str = "kafka-broker-config";
pub const CHANNEL_CONFIG: &str = "kafka-channel-config";

pub static KAFKA: Backend = Backend {
    name: "kafka",
    is_shared: true,

    broker_classes: &["Kafka", "KafkaNamespaced"],
    config_maps: &[BROKER_CONFIG],
    settings: names::SETTINGS,
    check: names::check,
    adopt_export: names::adopt_export,
    ..Backend::LOCAL
};
