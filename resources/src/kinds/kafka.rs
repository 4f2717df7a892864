//! The kinds of Knative's Kafka extension, which span three groups.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::messaging::{BackingSpec, admit_channel};
use super::sources::SourceSpec;
use crate::fields::names::check_name;
use crate::fields::settings::{
    DEDUP_WINDOW, HOLD_WHEN_DOWN, KAFKA_TOPIC, MAX_CONCURRENCY, PAUSED, RATE_LIMIT, TOKEN_SECRET,
};
use crate::fields::{Delivery, IsoDuration};
use crate::kafka_names::{self, check_topic};
use crate::kind::spec_schema;
use crate::{Column, Context, FieldPath, Kind, Object, Report, did_you_mean};

pub const KEY_TYPE: &str = "kafkasources.sources.knative.dev/key-type";
const KEY_TYPES: [&str; 4] = ["string", "int", "float", "byte-array"];
const MAX_TOPICS: usize = 1000;

pub static KAFKA_CHANNEL: Kind = Kind {
    group: "messaging.knative.dev",
    versions: &["v1beta1", "v1"],
    name: "KafkaChannel",
    plural: "kafkachannels",
    short_names: &["kc"],
    columns: &[Column::READY, Column::REASON, Column::URL, Column::AGE],
    immutable: &["spec.numPartitions", "spec.replicationFactor", "spec.retentionDuration"],
    settings: &[KAFKA_TOPIC, DEDUP_WINDOW, TOKEN_SECRET],
    content_schema: spec_schema::<KafkaChannelSpec>,
    admit: |object, context, report| {
        object.default_spec("numPartitions", 1);
        object.default_spec("replicationFactor", 1);
        object.default_spec("retentionDuration", "PT168H");
        let retention = object.spec::<KafkaChannelSpec>().retention_duration;
        retention.iter().for_each(|time| time.check("spec.retentionDuration".into(), report));
        admit_channel(object, context, report);
        kafka_names::check_topic_stays(object, context, report);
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

pub static KAFKA_SINK: Kind = Kind {
    group: "eventing.knative.dev",
    versions: &["v1alpha1", "v1"],
    name: "KafkaSink",
    plural: "kafkasinks",
    settings: &[TOKEN_SECRET],
    immutable: &["spec.topic", "spec.numPartitions", "spec.replicationFactor"],
    content_schema: spec_schema::<KafkaSinkSpec>,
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
    let spec: KafkaSinkSpec = object.spec();
    check_topic(&spec.topic, "spec.topic".into(), report);
    check_servers(&spec.bootstrap_servers, report);
    if let Some(name) = spec.secret() {
        check_name(name, "spec.auth.secret.ref.name".into(), report);
    }
}

pub static KAFKA_SOURCE: Kind = Kind {
    group: "sources.knative.dev",
    versions: &["v1", "v1beta1"],
    name: "KafkaSource",
    plural: "kafkasources",
    columns: &[
        Column::new("Topics", |o| o.get("spec.topics").map(Value::to_string).unwrap_or_default()),
        Column::new("BootstrapServers", |o| {
            o.get("spec.bootstrapServers").map(Value::to_string).unwrap_or_default()
        }),
        Column::READY,
        Column::REASON,
        Column::AGE,
    ],
    immutable: &["spec.consumerGroup"],
    settings: &[MAX_CONCURRENCY, RATE_LIMIT, PAUSED, HOLD_WHEN_DOWN],
    content_schema: spec_schema::<KafkaSourceSpec>,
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
    /// PLAIN (the default), SCRAM-SHA-256 or SCRAM-SHA-512.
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
    pub secret_key_ref: Option<super::core::KeySelector>,
}

impl KafkaSourceSpec {
    /// Returns the topics' names, sorted and without duplicates.
    pub fn topics(&self) -> Vec<String> {
        let names = self.topics.iter().flat_map(|item| item.split(',')).map(str::trim);
        let names: std::collections::BTreeSet<_> = names.filter(|name| !name.is_empty()).collect();
        names.into_iter().map(str::to_owned).collect()
    }
}

fn admit_source(object: &mut Object, context: &Context<'_>, report: &mut Report) {
    // Knative picks a random consumer group. Leat derives it from the source's key, since every
    // replica must use the same one.
    let derived = Uuid::new_v5(&Uuid::NAMESPACE_URL, object.key().to_string().as_bytes());
    let group = context.previous.and_then(|previous| previous.get("spec.consumerGroup")).cloned();
    let delivery = json!({"retry": 10, "backoffPolicy": "exponential", "backoffDelay": "PT0.3S"});
    object.default_spec(
        "consumerGroup",
        group.unwrap_or(format!("knative-kafka-source-{derived}").into()),
    );
    object.default_spec("consumers", 1);
    object.default_spec("initialOffset", "latest");
    object.default_spec("ordering", "ordered");
    object.default_spec("delivery", delivery);

    let (spec, path): (KafkaSourceSpec, _) = (object.spec(), FieldPath::spec());
    spec.source.check(report);
    Delivery::check(spec.delivery.as_ref(), &path, report);
    check_servers(&spec.bootstrap_servers, report);
    let topics = spec.topics();
    if !(1..=MAX_TOPICS).contains(&topics.len()) {
        let message = format!("expected 1 to {MAX_TOPICS} topics, found {}", topics.len());
        report.incomplete(path.field("topics"), message);
    }
    topics.iter().for_each(|topic| check_topic(topic, path.field("topics"), report));
    if let Err(why) = kafka_names::check_group(&spec.consumer_group) {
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

fn check_servers(servers: &[String], report: &mut Report) {
    if !servers.is_empty()
        && let Err(why) = parse_servers(&servers.join(","))
    {
        report.error("spec.bootstrapServers".into(), why);
    }
}

/// Normalises bootstrap servers to a comma-separated list of `HOST:PORT`. A scheme is ignored, as
/// in Kafka's own clients.
pub fn parse_servers(text: &str) -> Result<String, String> {
    let items = text.split([',', ' ', '\t', '\r', '\n']).filter(|item| !item.is_empty());
    let items: Vec<_> =
        items.map(|item| item.split_once("://").map_or(item, |(_, rest)| rest)).collect();
    let is_address = |item: &&str| {
        item.rsplit_once(':').is_some_and(|(host, port)| {
            url::Host::parse(host).is_ok() && port.parse::<u16>().is_ok_and(|port| port > 0)
        })
    };
    if items.is_empty() || !items.iter().all(is_address) {
        // The error does not quote the text, since a URL in it may hold a password.
        return Err("expected HOST:PORT, or several with commas between them".into());
    }
    Ok(items.join(","))
}
