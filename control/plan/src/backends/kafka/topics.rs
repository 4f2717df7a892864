//! Works out the Kafka cluster and the topics that a resource uses.

use std::collections::BTreeMap;

use leat_channel::backends::kafka::{
    Cluster, KeyType, RecordDecoder, Role, Spec, TopicConfig, topic_name,
};
use leat_event::http::Format;
use leat_resources::kinds::eventing::backend_by_class;
use leat_resources::kinds::kafka::names::{
    CLIENT_SETTINGS, DETECT_EVENTS, EXTERNAL_TOPIC, topic_of,
};
use leat_resources::kinds::kafka::{
    BROKER_CONFIG, CHANNEL_CONFIG, ContentMode, InitialOffset, KAFKA, KEY_TYPE, KafkaChannelSpec,
    KafkaSinkSpec, KafkaSourceSpec, check_client_setting, parse_servers,
};
use leat_resources::kinds::{
    BROKER, IN_MEMORY_CHANNEL, KAFKA_CHANNEL, KAFKA_SINK, KAFKA_SOURCE, SECRET,
};
use leat_resources::{Admitted, Key, Object, knative_config};
use serde::Deserialize;

use super::security;
use crate::channels::broker_config;
use crate::{PlanError, Resolver};

const SECRET_NAME: &str = "auth.secret.ref.name";
const BOOTSTRAP: &str = "bootstrap.servers";
/// This is the number in the ConfigMap that Knative ships.
const BROKER_PARTITIONS: u32 = 10;
const LEADER_TOPIC: &str = "leat-leader";

/// Plans a Broker that is on Kafka, a KafkaChannel, a KafkaSink or a KafkaSource.
pub(super) fn spec_of(object: &Admitted, resolver: Resolver<'_>) -> Result<Spec, PlanError> {
    let mut spec = match object.kind {
        kind if kind == &BROKER => broker(object, resolver),
        kind if kind == &KAFKA_CHANNEL => channel(object, &object.spec(), resolver),
        kind if kind == &IN_MEMORY_CHANNEL => {
            channel(object, &KafkaChannelSpec::default(), resolver)
        }
        kind if kind == &KAFKA_SINK => sink(object, resolver),
        kind if kind == &KAFKA_SOURCE => source(object, resolver),
        kind => Err(PlanError::Invalid(format!("a {} has no topic", kind.name))),
    }?;
    spec.cluster.settings.extend(object.setting(&CLIENT_SETTINGS).unwrap_or_default());
    Ok(spec)
}

/// Describes a topic that Leat writes.
fn written(
    cluster: Cluster,
    topic: &str,
    topic_config: Option<TopicConfig>,
    format: Format,
) -> Spec {
    let topic = topic_name(topic);
    Spec {
        cluster,
        owner: String::new(),
        dead_letter_topic: dead_letter_topic(&topic),
        topics: vec![topic],
        topic_config,
        role: Role::Writer(format),
        max_event_bytes: 0,
        source: None,
    }
}

/// The topic whose consumer groups serve as leases.
pub(super) fn leader_topic(cluster: Cluster) -> Spec {
    let topic_config = TopicConfig { partitions: 1, ..TopicConfig::default() };
    let spec = written(cluster, LEADER_TOPIC, Some(topic_config), Format::Binary);
    Spec { role: Role::Reader { from_earliest: false }, ..spec }
}

pub(super) fn outbox_topic(cluster: Cluster, name: &str) -> Spec {
    written(
        cluster,
        name,
        Some(TopicConfig { partitions: 1, ..TopicConfig::default() }),
        Format::Binary,
    )
}

/// The Kafka cluster for a resource that names none.
pub(super) fn default_cluster(resolver: Resolver<'_>) -> Result<Cluster, PlanError> {
    default_cluster_from(resolver, [BROKER_CONFIG, CHANNEL_CONFIG])
}

fn dead_letter_topic(of: &str) -> String {
    topic_name(&format!("{of}.leat-dead-letters"))
}

fn broker(broker: &Admitted, resolver: Resolver<'_>) -> Result<Spec, PlanError> {
    let named = broker_config(broker, resolver.lookup)?;
    if let Some(Ok(template)) = named.as_deref().map(knative_config::broker_channel)
        && template.kind() == Some(&KAFKA_CHANNEL)
    {
        let spec =
            KafkaChannelSpec::deserialize(&template.spec).map_err(|error| error.to_string())?;
        return channel(broker, &spec, resolver);
    }
    let config = named
        .filter(|named| {
            backend_by_class(broker) == Some(&KAFKA) || named.entry(BOOTSTRAP).is_some()
        })
        .or_else(|| resolver.lookup.get(&knative_config::key(BROKER_CONFIG)));
    let is_foreign = |config: &&Object| {
        ![&broker.metadata.namespace, &knative_config::key(BROKER_CONFIG).namespace]
            .contains(&&config.metadata.namespace)
    };
    if let Some(config) =
        config.as_deref().filter(is_foreign).filter(|config| config.entry(SECRET_NAME).is_some())
    {
        return Err(PlanError::Invalid(format!(
            "{} names a Secret of its own namespace; copy both to the Broker's",
            config.key()
        )));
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
    let topic_config = broker.setting(&EXTERNAL_TOPIC).is_none().then_some(topic_config);
    Ok(written(cluster, &topic_of(broker), topic_config, Format::Binary))
}

fn count(config: &Object, name: &str) -> Result<Option<u32>, PlanError> {
    let parse = |text: String| {
        let number = text.trim().parse().ok().filter(|number| (1..=32_767).contains(number));
        let why = || format!("{name} in {} is {text:?}; expected 1 to 32767", config.key());
        number.ok_or_else(|| why().into())
    };
    config.entry(name).map(parse).transpose()
}

fn channel(
    owner: &Admitted,
    spec: &KafkaChannelSpec,
    resolver: Resolver<'_>,
) -> Result<Spec, PlanError> {
    let retention = spec.retention_duration.as_ref().and_then(|time| time.get());
    let topic_config = TopicConfig {
        partitions: spec.size.num_partitions.unwrap_or(1),
        replication: spec.size.replication_factor,
        config: retention
            .map(|time| ("retention.ms".into(), time.as_millis().to_string()))
            .into_iter()
            .collect(),
    };
    let topic_config = owner.setting(&EXTERNAL_TOPIC).is_none().then_some(topic_config);
    let cluster = default_cluster_from(resolver, [CHANNEL_CONFIG, BROKER_CONFIG])?;
    Ok(written(cluster, &topic_of(owner), topic_config, Format::Binary))
}

fn sink(sink: &Admitted, resolver: Resolver<'_>) -> Result<Spec, PlanError> {
    let spec: KafkaSinkSpec = sink.spec();
    let mut cluster = named_or_default(&spec.bootstrap_servers, resolver)?;
    if let Some(name) = spec.secret() {
        let secret = Key::new(&SECRET, &sink.metadata.namespace, name);
        (cluster.tls, cluster.sasl) = security::from_secret(&secret, resolver.lookup)?;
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
    Ok(written(cluster, &spec.topic, partitions.or(replication).map(|_| topic_config), format))
}

fn source(source: &Admitted, resolver: Resolver<'_>) -> Result<Spec, PlanError> {
    let (spec, metadata): (KafkaSourceSpec, _) = (source.spec(), &source.metadata);
    let mut cluster = named_or_default(&spec.bootstrap_servers, resolver)?;
    if spec.net.tls.enable || spec.net.sasl.enable {
        (cluster.tls, cluster.sasl) =
            security::from_net(&spec.net, &metadata.namespace, resolver.lookup)?;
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
        detects_events: source.setting(&DETECT_EVENTS).unwrap_or(false),
    };
    Ok(Spec {
        cluster,
        topics: spec.topics(),
        topic_config: None,
        role: Role::Reader { from_earliest: spec.initial_offset == InitialOffset::Earliest },
        owner: String::new(),
        dead_letter_topic: dead_letter_topic(&spec.consumer_group),
        max_event_bytes: 0,
        source: Some(reading),
    })
}

/// Returns the cluster at `servers`, or the default one if there are none. The server's own
/// credentials are never sent to Kafka brokers that a resource names.
fn named_or_default(servers: &[String], resolver: Resolver<'_>) -> Result<Cluster, PlanError> {
    if servers.is_empty() {
        return default_cluster(resolver);
    }
    Ok(Cluster { bootstrap: parse_servers(&servers.join(","))?, ..Cluster::default() })
}

/// Returns the cluster in the first of these Knative ConfigMaps that exists, or else the one that
/// `--kafka-bootstrap` names.
fn default_cluster_from(resolver: Resolver<'_>, names: [&str; 2]) -> Result<Cluster, PlanError> {
    let config = names.into_iter().find_map(|name| resolver.lookup.get(&knative_config::key(name)));
    configured(config.as_deref(), resolver)
}

fn configured(config: Option<&Object>, resolver: Resolver<'_>) -> Result<Cluster, PlanError> {
    let config_key = config.map_or(knative_config::key(BROKER_CONFIG), Object::key);
    let entry = |name: &str| config?.entry(name).filter(|text| !text.trim().is_empty());
    let bootstrap = match (entry(BOOTSTRAP), resolver.addresses.servers.get(KAFKA.name)) {
        (Some(text), _) => {
            parse_servers(&text).map_err(|why| format!("{BOOTSTRAP} in {config_key}: {why}"))?
        }
        (None, Some(flag)) => flag.clone(),
        (None, None) => {
            return Err(PlanError::Invalid(format!(
                "no Kafka is named; pass --kafka-bootstrap, or set {BOOTSTRAP} in {config_key}"
            )));
        }
    };
    let mut settings = BTreeMap::new();
    for (key, value) in config.into_iter().flat_map(Object::entries) {
        if let Some(name) = key.strip_prefix("librdkafka.") {
            check_client_setting(name, &value).map_err(|why| format!("{config_key}: {why}"))?;
            settings.insert(name.to_owned(), value.trim().to_owned());
        }
    }
    let Some(name) = entry(SECRET_NAME) else {
        return Ok(Cluster { bootstrap, settings, ..Cluster::default() });
    };
    if entry("auth.secret.ref.namespace").is_some_and(|other| other.trim() != config_key.namespace)
    {
        return Err(PlanError::Invalid(format!(
            "{config_key} names a Secret in another namespace; move it to its own"
        )));
    }
    let secret = Key::new(&SECRET, &config_key.namespace, name.trim());
    let (tls, sasl) = security::from_secret(&secret, resolver.lookup)?;
    Ok(Cluster { bootstrap, tls, sasl, settings })
}
