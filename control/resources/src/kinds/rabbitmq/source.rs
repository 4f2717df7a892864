use schemars::JsonSchema;
use serde::Deserialize;

use super::ClusterReference;
use crate::fields::Delivery;
use crate::kinds::sources::SourceSpec;
use crate::schema::Content;
use crate::{Column, Context, FieldPath, Kind, Object, Report, Role};

pub static RABBITMQ_SOURCE: Kind = Kind {
    group: "sources.knative.dev",
    versions: &["v1alpha1"],
    name: "RabbitmqSource",
    plural: "rabbitmqsources",
    roles: &[Role::HoldsEvents, Role::Source, Role::Consumer],
    columns: &[
        Column::new("Queue", |o| o.text("spec.rabbitmqResourcesConfig.queueName").into())
            .at(".spec.rabbitmqResourcesConfig.queueName"),
        Column::READY,
        Column::REASON,
        Column::AGE,
    ],
    content: Content::spec::<RabbitmqSourceSpec>(),
    admit: admit_source,
    ..Kind::USUAL
};

/// Sends each message of a RabbitMQ queue as an event.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RabbitmqSourceSpec {
    pub rabbitmq_cluster_reference: Option<ClusterReference>,
    pub rabbitmq_resources_config: Resources,
    pub delivery: Option<Delivery>,
    /// Ignored: there is no adapter to run.
    service_account_name: String,
    /// Ignored: there is no adapter to run.
    adapter_container_name: String,
    #[serde(flatten)]
    pub source: SourceSpec,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Resources {
    pub queue_name: String,
    /// The exchange to bind the queue to, unless it is predeclared.
    pub exchange_name: String,
    /// The virtual host; / unless given.
    pub vhost: String,
    /// How many deliveries there are at once. With 1, the default, they are in order.
    #[schemars(range(min = 1, max = 1000))]
    pub parallelism: Option<usize>,
    /// Whether the queue exists. Otherwise Leat declares it and its exchange where they are missing.
    pub predeclared: bool,
}

fn admit_source(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    let spec: RabbitmqSourceSpec = object.spec_if_valid();
    spec.source.check(report);
    Delivery::check(spec.delivery.as_ref(), &FieldPath::spec(), report);
    spec.rabbitmq_cluster_reference.iter().for_each(|cluster| cluster.check(report));
    let (path, resources) =
        (FieldPath::from("spec.rabbitmqResourcesConfig"), &spec.rabbitmq_resources_config);
    report.require(path.field("queueName"), &resources.queue_name);
    if resources.exchange_name.is_empty() && !resources.predeclared {
        report.incomplete(path.field("exchangeName"), "is required, unless predeclared is true");
    }
    for (field, name) in [
        ("queueName", &resources.queue_name),
        ("exchangeName", &resources.exchange_name),
        ("vhost", &resources.vhost),
    ] {
        if name.len() > 255 || name.contains(char::is_control) {
            report.error(path.field(field), "expected up to 255 bytes of printable characters");
        }
    }
}
