use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::backend::KAFKA;
use super::names::{check_topic, group_name};
use super::servers::check_servers;
use crate::fields::Delivery;
use crate::kinds::core::KeySelector;
use crate::kinds::sources::SourceSpec;
use crate::schema::Content;
use crate::{Column, Context, FieldPath, Kind, Object, Report, Role, did_you_mean};

pub const KEY_TYPE: &str = "kafkasources.sources.knative.dev/key-type";
const KEY_TYPES: [&str; 4] = ["string", "int", "float", "byte-array"];
const MAX_TOPICS: usize = 1000;

pub static KAFKA_SOURCE: Kind = Kind {
    group: "sources.knative.dev",
    versions: &["v1", "v1beta1"],
    name: "KafkaSource",
    plural: "kafkasources",
    roles: &[Role::HoldsEvents, Role::Source, Role::Consumer],
    backend: Some(&KAFKA),
    columns: &[
        Column::new("Topics", |o| o.get("spec.topics").map(Value::to_string).unwrap_or_default())
            .at(".spec.topics"),
        Column::new("BootstrapServers", |o| {
            o.get("spec.bootstrapServers").map(Value::to_string).unwrap_or_default()
        })
        .at(".spec.bootstrapServers"),
        Column::READY,
        Column::REASON,
        Column::AGE,
    ],
    immutable: &["spec.consumerGroup"],
    content: Content::spec::<KafkaSourceSpec>(),
    admit: admit_source,
    ..Kind::USUAL
};

/// Sends each record of some Kafka topics as an event.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KafkaSourceSpec {
    /// HOST:PORT of some of the brokers; the server's Kafka unless given.
    pub bootstrap_servers: Vec<String>,
    /// An item may name several, with commas between them.
    topics: Vec<String>,
    /// Follows from the source's namespace and name unless given.
    pub consumer_group: String,
    /// Where a new group starts: latest (the default) or earliest.
    pub initial_offset: InitialOffset,
    /// Each allows 64 deliveries at once; 0 stops the source. 1 unless given.
    pub consumers: u32,
    /// ordered (the default) delivers one record of a partition at a time; unordered does not wait.
    pub ordering: Ordering,
    pub delivery: Option<Delivery>,
    pub net: Net,
    #[serde(flatten)]
    pub source: SourceSpec,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum InitialOffset {
    #[default]
    Latest,
    Earliest,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Ordering {
    #[default]
    Ordered,
    Unordered,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Net {
    pub sasl: NetSasl,
    pub tls: NetTls,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NetSasl {
    pub enable: bool,
    pub user: FromSecret,
    pub password: FromSecret,
    /// PLAIN (the default), SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER.
    #[serde(rename = "type")]
    pub mechanism: FromSecret,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NetTls {
    pub enable: bool,
    /// The client's certificate, for mutual TLS.
    pub cert: FromSecret,
    pub key: FromSecret,
    /// The authority to trust; the system's unless given.
    pub ca_cert: FromSecret,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct FromSecret {
    pub secret_key_ref: Option<KeySelector>,
}

impl KafkaSourceSpec {
    /// Returns the topics' names, sorted and without duplicates.
    pub fn topics(&self) -> Vec<String> {
        let names = self.topics.iter().flat_map(|item| item.split(',')).map(str::trim);
        let names: std::collections::BTreeSet<_> = names.filter(|name| !name.is_empty()).collect();
        names.into_iter().map(str::to_owned).collect()
    }
}

/// Knative picks a random consumer group. Leat derives it from the source's key, since every replica must use the
/// same one.
pub fn usual_group(source: &Object) -> String {
    format!(
        "knative-kafka-source-{}",
        Uuid::new_v5(&Uuid::NAMESPACE_URL, source.key().to_string().as_bytes())
    )
}

fn admit_source(object: &mut Object, context: &Context<'_>, report: &mut Report) {
    let group = context.previous.and_then(|previous| previous.get("spec.consumerGroup")).cloned();
    let delivery = json!({"retry": 10, "backoffPolicy": "exponential", "backoffDelay": "PT0.3S"});
    object.default_spec("consumerGroup", group.unwrap_or(usual_group(object).into()));
    object.default_spec("consumers", 1);
    object.default_spec("initialOffset", "latest");
    object.default_spec("ordering", "ordered");
    object.default_spec("delivery", delivery);

    let (spec, path): (KafkaSourceSpec, _) = (object.spec_if_valid(), FieldPath::spec());
    spec.source.check(report);
    Delivery::check(spec.delivery.as_ref(), &path, report);
    check_servers(&spec.bootstrap_servers, report);
    let topics = spec.topics();
    if !(1..=MAX_TOPICS).contains(&topics.len()) {
        let message = format!("expected 1 to {MAX_TOPICS} topics, found {}", topics.len());
        report.incomplete(path.field("topics"), message);
    }
    topics.iter().for_each(|topic| check_topic(topic, path.field("topics"), report));
    if let Err(why) = group_name(&spec.consumer_group) {
        report.error(path.field("consumerGroup"), why);
    }
    if let Some(given) = object.metadata.labels.get(KEY_TYPE)
        && !KEY_TYPES.contains(&given.as_str())
    {
        let message = format!("unknown value {given:?}; {}", did_you_mean(given, KEY_TYPES));
        report.error(FieldPath::from("metadata.labels").field(KEY_TYPE), message);
    }
    let NetSasl { enable, user, password, .. } = &spec.net.sasl;
    for (field, value) in [("user", user), ("password", password)] {
        if *enable && value.secret_key_ref.is_none() {
            report
                .incomplete(FieldPath::from("spec.net.sasl").field(field), "is required for SASL");
        }
    }
}
