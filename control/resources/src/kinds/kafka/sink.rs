use schemars::JsonSchema;
use serde::Deserialize;

use super::backend::KAFKA;
use super::channel::TopicSize;
use super::names::check_topic;
use super::servers::check_servers;
use crate::fields::names::check_name;
use crate::schema::Content;
use crate::{Context, Kind, Object, Report, Role};

pub static KAFKA_SINK: Kind = Kind {
    group: "eventing.knative.dev",
    versions: &["v1alpha1", "v1"],
    name: "KafkaSink",
    plural: "kafkasinks",
    roles: &[Role::Addressable, Role::Endpoint, Role::Ingress],
    backend: Some(&KAFKA),
    immutable: &["spec.topic", "spec.numPartitions", "spec.replicationFactor"],
    content: Content::spec::<KafkaSinkSpec>(),
    admit: admit_sink,
    ..Kind::USUAL
};

/// Writes the events that it is sent to a Kafka topic. The topic is created if numPartitions or
/// replicationFactor is given, and must exist otherwise.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KafkaSinkSpec {
    pub topic: String,
    /// HOST:PORT of some of the brokers; the server's Kafka unless given.
    pub bootstrap_servers: Vec<String>,
    /// binary (the default) puts attributes into headers; structured writes JSON.
    pub content_mode: ContentMode,
    #[serde(flatten)]
    pub size: TopicSize,
    auth: Auth,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ContentMode {
    #[default]
    Binary,
    Structured,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Auth {
    secret: AuthSecret,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
struct AuthSecret {
    /// A Secret in the same namespace, with protocol and what that needs.
    #[serde(rename = "ref")]
    reference: Option<Named>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Named {
    name: String,
}

impl KafkaSinkSpec {
    pub fn secret(&self) -> Option<&str> {
        self.auth.secret.reference.as_ref().map(|secret| secret.name.as_str())
    }
}

fn admit_sink(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    object.default_spec("contentMode", "binary");
    let spec: KafkaSinkSpec = object.spec_if_valid();
    check_topic(&spec.topic, "spec.topic".into(), report);
    check_servers(&spec.bootstrap_servers, report);
    if let Some(name) = spec.secret() {
        check_name(name, "spec.auth.secret.ref.name".into(), report);
    }
}
