use schemars::JsonSchema;
use serde::Deserialize;

use super::backend::KAFKA;
use crate::fields::IsoDuration;
use crate::kinds::messaging::{BackingSpec, admit_channel};
use crate::schema::Content;
use crate::{Column, Kind, Role};

pub static KAFKA_CHANNEL: Kind = Kind {
    group: "messaging.knative.dev",
    versions: &["v1beta1", "v1"],
    name: "KafkaChannel",
    plural: "kafkachannels",
    roles: &[
        Role::Addressable,
        Role::Endpoint,
        Role::Ingress,
        Role::HoldsEvents,
        Role::Channel,
        Role::OrderedByDefault,
    ],
    backend: Some(&KAFKA),
    short_names: &["kc"],
    columns: &[Column::READY, Column::REASON, Column::URL, Column::AGE],
    immutable: &["spec.numPartitions", "spec.replicationFactor", "spec.retentionDuration"],
    content: Content::spec::<KafkaChannelSpec>(),
    admit: |object, context, report| {
        object.default_spec("numPartitions", 1);
        object.default_spec("replicationFactor", 1);
        object.default_spec("retentionDuration", "PT168H");
        let retention = object.spec_if_valid::<KafkaChannelSpec>().retention_duration;
        retention.iter().for_each(|time| time.check("spec.retentionDuration".into(), report));
        admit_channel(object, context, report);
    },
    ..Kind::USUAL
};

/// A channel that keeps its events in a Kafka topic. Its Subscriptions are ordered by default.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KafkaChannelSpec {
    #[serde(flatten)]
    pub size: TopicSize,
    /// How long Kafka keeps an event, delivered or not; PT168H unless given.
    pub retention_duration: Option<IsoDuration>,
    #[serde(flatten)]
    pub common: BackingSpec,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TopicSize {
    /// The partitions of the topic, if Leat creates it.
    #[schemars(range(min = 1, max = 100_000))]
    pub num_partitions: Option<u32>,
    /// The copies of each partition, if Leat creates the topic.
    #[schemars(range(min = 1, max = 32_767))]
    pub replication_factor: Option<u32>,
}
