//! Works out the Kafka cluster and the topics that a resource uses.

use leat_channel::kafka::{Cluster, Role, Spec, TopicConfig, topic_name};
use leat_event::http::Format;
use leat_resources::kafka_names::{EXTERNAL_TOPIC, topic_of};
use leat_resources::kinds::eventing::is_kafka_class;
use leat_resources::kinds::kafka::{
    ContentMode, InitialOffset, KEY_TYPE, KafkaChannelSpec, KafkaSinkSpec, KafkaSourceSpec,
    parse_servers,
};
use leat_resources::kinds::{BROKER, KAFKA_CHANNEL, KAFKA_SINK, KAFKA_SOURCE, SECRET};
use leat_resources::knative_config::{self, KAFKA_BROKERS, KAFKA_CHANNELS};
use leat_resources::{Key, Object};
use leat_sources::kafka::{KeyType, RecordDecoder};
use serde::Deserialize;

use super::channels::broker_config;
use super::{Resolver, kafka_security};

const SECRET_NAME: &str = "auth.secret.ref.name";
const BOOTSTRAP: &str = "bootstrap.servers";
/// This is the number in the ConfigMap that Knative ships.
const BROKER_PARTITIONS: u32 = 10;
const LEADER_TOPIC: &str = "leat-leader";

/// Everything needed to open a log on Kafka. When it changes, the log is reopened.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct KafkaPlan {
    pub spec: Spec,
    /// How records become events. Only a KafkaSource has this.
    pub reading: Option<RecordDecoder>,
}

impl KafkaPlan {
    /// Plans a Broker that is on Kafka, a KafkaChannel, a KafkaSink or a KafkaSource.
    pub fn of(object: &Object, resolver: Resolver<'_>) -> Result<Self, String> {
        match object.kind {
            kind if kind == &BROKER => broker(object, resolver),
            kind if kind == &KAFKA_CHANNEL => channel(object, &object.spec(), resolver),
            kind if kind == &KAFKA_SINK => sink(object, resolver),
            kind if kind == &KAFKA_SOURCE => source(object, resolver),
            kind => Err(format!("a {} has no topic", kind.name)),
        }
    }

    fn new(
        cluster: Cluster,
        topic: &str,
        topic_config: Option<TopicConfig>,
        format: Format,
    ) -> Self {
        let topic = topic_name(topic);
        let spec = Spec {
            cluster,
            owner: String::new(),
            dead_letter_topic: dead_letter_topic(&topic),
            topics: vec![topic],
            topic_config,
            role: Role::Writer(format),
            max_event_bytes: 0,
        };
        Self { spec, reading: None }
    }
}

/// The topic through which replicas choose who fires a PingSource.
pub(super) fn leader_topic(cluster: Cluster) -> Spec {
    let topic_config = TopicConfig { partitions: 1, ..TopicConfig::default() };
    let spec = KafkaPlan::new(cluster, LEADER_TOPIC, Some(topic_config), Format::Binary).spec;
    Spec { role: Role::Reader { from_earliest: false }, ..spec }
}

/// The Kafka cluster for a resource that names none.
pub(super) fn default_cluster(resolver: Resolver<'_>) -> Result<Cluster, String> {
    default_cluster_from(resolver, [KAFKA_BROKERS, KAFKA_CHANNELS])
}

fn dead_letter_topic(of: &str) -> String {
    topic_name(&format!("{of}.leat-dead-letters"))
}

fn broker(broker: &Object, resolver: Resolver<'_>) -> Result<KafkaPlan, String> {
    let named = broker_config(broker, resolver.lookup)?;
    if let Some(Ok(template)) = named.as_deref().map(knative_config::broker_channel)
        && template.kind() == Some(&KAFKA_CHANNEL)
    {
        let spec = KafkaChannelSpec::deserialize(&template.spec).unwrap_or_default();
        return channel(broker, &spec, resolver);
    }
    let config = named
        .filter(|named| is_kafka_class(broker) || named.entry(BOOTSTRAP).is_some())
        .or_else(|| resolver.lookup.get(&knative_config::key(KAFKA_BROKERS)));
    let is_foreign = |config: &&Object| {
        ![&broker.metadata.namespace, &knative_config::key(KAFKA_BROKERS).namespace]
            .contains(&&config.metadata.namespace)
    };
    if let Some(config) =
        config.as_deref().filter(is_foreign).filter(|config| config.entry(SECRET_NAME).is_some())
    {
        return Err(format!(
            "{} names a Secret of its own namespace; copy both to the Broker's",
            config.key()
        ));
    }
    let cluster = configured(config.as_deref(), resolver)?;
    let mut topic_config = TopicConfig { partitions: BROKER_PARTITIONS, ..TopicConfig::default() };
    if let Some(config) = config {
        topic_config.partitions =
            count(&config, "default.topic.partitions")?.unwrap_or(BROKER_PARTITIONS);
        topic_config.replication = count(&config, "default.topic.replication.factor")?;
        let setting = |(name, value): (&str, String)| {
            Some((name.strip_prefix("default.topic.config.")?.to_owned(), value.trim().to_owned()))
        };
        topic_config.config = config.entries().filter_map(setting).collect();
    }
    let topic_config = broker.annotation(EXTERNAL_TOPIC).is_none().then_some(topic_config);
    Ok(KafkaPlan::new(cluster, &topic_of(broker), topic_config, Format::Binary))
}

fn count(config: &Object, name: &str) -> Result<Option<u32>, String> {
    let parse = |text: String| {
        let number = text.trim().parse().ok().filter(|number| (1..=32_767).contains(number));
        number.ok_or_else(|| format!("{name} in {} is {text:?}; expected 1 to 32767", config.key()))
    };
    config.entry(name).map(parse).transpose()
}

fn channel(
    owner: &Object,
    spec: &KafkaChannelSpec,
    resolver: Resolver<'_>,
) -> Result<KafkaPlan, String> {
    let retention = spec.retention_duration.as_ref().and_then(|time| time.get());
    let topic_config = TopicConfig {
        partitions: spec.size.num_partitions.unwrap_or(1),
        replication: spec.size.replication_factor,
        config: retention
            .map(|time| ("retention.ms".into(), time.as_millis().to_string()))
            .into_iter()
            .collect(),
    };
    let topic_config = owner.annotation(EXTERNAL_TOPIC).is_none().then_some(topic_config);
    let cluster = default_cluster_from(resolver, [KAFKA_CHANNELS, KAFKA_BROKERS])?;
    Ok(KafkaPlan::new(cluster, &topic_of(owner), topic_config, Format::Binary))
}

fn sink(sink: &Object, resolver: Resolver<'_>) -> Result<KafkaPlan, String> {
    let spec: KafkaSinkSpec = sink.spec();
    let mut cluster = named_or_default(&spec.bootstrap_servers, resolver)?;
    if let Some(name) = spec.secret() {
        let secret = Key::new(&SECRET, &sink.metadata.namespace, name);
        (cluster.tls, cluster.sasl) = kafka_security::from_secret(&secret, resolver.lookup)?;
    }
    let (partitions, replication) = (spec.size.num_partitions, spec.size.replication_factor);
    let topic_config = TopicConfig {
        partitions: partitions.unwrap_or(BROKER_PARTITIONS),
        replication,
        ..TopicConfig::default()
    };
    let format = match spec.content_mode {
        ContentMode::Binary => Format::Binary,
        ContentMode::Structured => Format::Structured,
    };
    Ok(KafkaPlan::new(
        cluster,
        &spec.topic,
        partitions.or(replication).map(|_| topic_config),
        format,
    ))
}

fn source(source: &Object, resolver: Resolver<'_>) -> Result<KafkaPlan, String> {
    let (spec, metadata): (KafkaSourceSpec, _) = (source.spec(), &source.metadata);
    let mut cluster = named_or_default(&spec.bootstrap_servers, resolver)?;
    if spec.net.tls.enable || spec.net.sasl.enable {
        (cluster.tls, cluster.sasl) =
            kafka_security::from_net(&spec.net, &metadata.namespace, resolver.lookup)?;
    }
    let reading = RecordDecoder {
        source: RecordDecoder::source_of(&metadata.namespace, &metadata.name),
        key_type: match metadata.labels.get(KEY_TYPE).map(String::as_str) {
            Some("int") => KeyType::Int,
            Some("float") => KeyType::Float,
            Some("byte-array") => KeyType::Bytes,
            _ => KeyType::String,
        },
        extensions: spec.source.ce_overrides.extensions.clone(),
    };
    let spec = Spec {
        cluster,
        topics: spec.topics(),
        topic_config: None,
        role: Role::Reader { from_earliest: spec.initial_offset == InitialOffset::Earliest },
        owner: String::new(),
        dead_letter_topic: dead_letter_topic(&spec.consumer_group),
        max_event_bytes: 0,
    };
    Ok(KafkaPlan { spec, reading: Some(reading) })
}

/// Returns the cluster at `servers`, or the default one if there are none. The server's own
/// credentials are never sent to Kafka brokers that a resource names.
fn named_or_default(servers: &[String], resolver: Resolver<'_>) -> Result<Cluster, String> {
    if servers.is_empty() {
        return default_cluster(resolver);
    }
    Ok(Cluster { bootstrap: parse_servers(&servers.join(","))?, ..Cluster::default() })
}

/// Returns the cluster in the first of these Knative ConfigMaps that exists, or else the one that
/// `--kafka-bootstrap` names.
fn default_cluster_from(resolver: Resolver<'_>, names: [&str; 2]) -> Result<Cluster, String> {
    let config = names.into_iter().find_map(|name| resolver.lookup.get(&knative_config::key(name)));
    configured(config.as_deref(), resolver)
}

fn configured(config: Option<&Object>, resolver: Resolver<'_>) -> Result<Cluster, String> {
    let config_key = config.map_or(knative_config::key(KAFKA_BROKERS), Object::key);
    let entry = |name: &str| config?.entry(name).filter(|text| !text.trim().is_empty());
    let bootstrap = match (entry(BOOTSTRAP), &resolver.addresses.kafka_bootstrap) {
        (Some(text), _) => {
            parse_servers(&text).map_err(|why| format!("{BOOTSTRAP} in {config_key}: {why}"))?
        }
        (None, Some(flag)) => flag.clone(),
        (None, None) => {
            return Err(format!(
                "no Kafka is named; pass --kafka-bootstrap, or set {BOOTSTRAP} in {config_key}"
            ));
        }
    };
    let Some(name) = entry(SECRET_NAME) else {
        return Ok(Cluster { bootstrap, ..Cluster::default() });
    };
    if entry("auth.secret.ref.namespace").is_some_and(|other| other.trim() != config_key.namespace)
    {
        return Err(format!(
            "{config_key} names a Secret in another namespace; move it to its own"
        ));
    }
    let secret = Key::new(&SECRET, &config_key.namespace, name.trim());
    let (tls, sasl) = kafka_security::from_secret(&secret, resolver.lookup)?;
    Ok(Cluster { bootstrap, tls, sasl })
}
