use schemars::JsonSchema;
use serde::Deserialize;

use super::ClusterReference;
use crate::kinds::messaging::{BackingSpec, admit_channel};
use crate::kinds::{eventing, leat, streams};
use crate::schema::Content;
use crate::setting::settings;
use crate::settings::number_up_to;
use crate::{Backend, Column, Kind, Role, Setting};

pub const BROKER_CLASS: &str = "RabbitMQBroker";

settings! {
    /// How many deliveries a Trigger has at once. With one, they are in order. This is Knative's
    /// annotation.
    PARALLELISM: usize = Setting {
        name: "rabbitmq.eventing.knative.dev/parallelism",
        roles: &[],
        kinds: &["Trigger"],
        parse: |text| number_up_to(1000, text),
    };
}

pub static RABBITMQ: Backend = Backend {
    name: "rabbitmq",
    is_shared: true,
    broker_classes: &[BROKER_CLASS],
    settings: SETTINGS,
    check: |object, previous, report| streams::check(&RABBITMQ, object, previous, report),
    ..Backend::LOCAL
};

pub static RABBITMQ_CHANNEL: Kind = Kind {
    group: leat::GROUP,
    name: "RabbitmqChannel",
    plural: "rabbitmqchannels",
    roles: &[Role::Addressable, Role::Endpoint, Role::Ingress, Role::HoldsEvents, Role::Channel],
    backend: Some(&RABBITMQ),
    content: Content::spec::<BackingSpec>(),
    admit: admit_channel,
    ..Kind::USUAL
};

pub static RABBITMQ_BROKER_CONFIG: Kind = Kind {
    group: eventing::GROUP,
    versions: &["v1alpha1"],
    name: "RabbitmqBrokerConfig",
    plural: "rabbitmqbrokerconfigs",
    roles: &[Role::Configuration],
    columns: &[Column::AGE],
    immutable: &["spec"],
    content: Content::spec::<BrokerConfigSpec>(),
    admit: |object, _, report| {
        let spec: BrokerConfigSpec = object.spec_if_valid();
        spec.rabbitmq_cluster_reference.iter().for_each(|cluster| cluster.check(report));
    },
    ..Kind::USUAL
};

/// Says where the Brokers that name it in spec.config keep their events.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BrokerConfigSpec {
    pub rabbitmq_cluster_reference: Option<ClusterReference>,
    /// The virtual host; / unless given.
    pub vhost: String,
    /// Ignored: Leat keeps events in streams.
    queue_type: Option<QueueType>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum QueueType {
    Quorum,
    Classic,
}
