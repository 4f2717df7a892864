//! Creates topics, reads their settings, and deletes consumer groups.

use std::sync::Arc;
use std::time::Duration;

use leat_platform::unblock;
use rdkafka::admin::{
    AdminClient, AdminOptions, ConfigResource, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use super::client::{Client, ClientErrors, PROBE_TIMEOUT, REQUEST_TIMEOUT};
use super::errors::cause_of;
use super::topics::{Found, OWN_TOPIC_RIGHTS, Topics};
use crate::backends::kafka::TopicConfig;
use crate::{LogError, Retention};

const MAX_MESSAGE_BYTES: &str = "max.message.bytes";
const CLEANUP_POLICY: &str = "cleanup.policy";
const USUAL_REPLICATION: u32 = 3;

/// The settings of a topic that decide which records it takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct TopicSettings {
    pub size_limit: Option<usize>,
    pub is_compacted: bool,
}

impl Topics {
    /// Creates a compacted topic of one partition, unless it exists.
    pub async fn ensure_compacted(
        self: &Arc<Self>,
        topic: &str,
        settings: &[(&str, String)],
    ) -> Result<(), LogError> {
        match self.find_own(topic).await? {
            Found::Partitions(_) => return Ok(()),
            Found::Denied => return Err(self.denied(topic, OWN_TOPIC_RIGHTS)),
            Found::Missing => {}
        }
        let compact = [(CLEANUP_POLICY, "compact".to_owned())];
        let config =
            compact.iter().chain(settings).map(|(name, value)| (name.to_string(), value.clone()));
        let config = config.collect();
        let replication = self.spec.topic_config.as_ref().and_then(|config| config.replication);
        self.create(topic, &TopicConfig { partitions: 1, replication, config }).await?;
        // Writes that reach a leader as it starts can be taken out of order, which stalls the producer.
        self.bounds(topic, 0).await.map(drop)
    }

    /// Creates a topic. It also succeeds if another replica has created it first.
    ///
    /// Metadata lists only the brokers that are up, while Kafka also places replicas on those that
    /// are down. So the usual number of replicas is tried first, and lowered only if Kafka refuses.
    pub async fn create(
        self: &Arc<Self>,
        topic: &str,
        topic_config: &TopicConfig,
    ) -> Result<(), LogError> {
        let mut config = topic_config.config.clone();
        config.entry(MAX_MESSAGE_BYTES.into()).or_insert(self.max_record_bytes().to_string());
        let (admin, partitions) = (self.admin().await?, topic_config.partitions);
        let mut replication = topic_config.replication.unwrap_or(USUAL_REPLICATION);
        let cause = loop {
            let mut new = NewTopic::new(
                topic,
                partitions as i32,
                TopicReplication::Fixed(replication as i32),
            );
            new.config.extend(config.iter().map(|(name, value)| (name.as_str(), value.as_str())));
            let created = admin.create_topics([&new], &admin_options()).await;
            match created
                .map(|results| results.into_iter().find_map(Result::err).map(|(_, code)| code))
            {
                Ok(None) => {
                    tracing::info!(topic, partitions, replication, "created a Kafka topic");
                    return Ok(());
                }
                Ok(Some(Code::TopicAlreadyExists)) => return Ok(()),
                Ok(Some(Code::InvalidReplicationFactor | Code::PolicyViolation))
                    if topic_config.replication.is_none()
                        && replication > self.known_brokers().await? =>
                {
                    replication -= 1;
                }
                Ok(Some(Code::InvalidReplicationFactor)) => {
                    break format!(
                        "it asks for {replication} copies, and there are too few brokers"
                    );
                }
                Ok(Some(code)) => {
                    let cause = cause_of(&KafkaError::AdminOp(code), "Create on it");
                    break format!("{cause}; mend its settings, or create it beforehand");
                }
                Err(error) => break error.to_string(),
            }
        };
        Err(LogError::new(format!("cannot create the topic {topic}: {cause}")))
    }

    /// The least number of brokers that the cluster has. One on ZooKeeper refuses replicas on a
    /// broker that is down, and that broker then shows only among the replicas of older topics.
    async fn known_brokers(self: &Arc<Self>) -> Result<u32, LogError> {
        let count = |topics: &Self| {
            let metadata =
                topics.metadata_client.fetch_metadata(Some("__consumer_offsets"), PROBE_TIMEOUT)?;
            let partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
            let mut ids: Vec<_> =
                partitions.flat_map(|partition| partition.replicas()).copied().collect();
            ids.extend(metadata.brokers().iter().map(|broker| broker.id()));
            ids.sort_unstable();
            ids.dedup();
            Ok(ids.len().max(1) as u32)
        };
        self.ask(count).await?.map_err(|error| self.failed("count the brokers", "", &error))
    }

    /// Deletes a consumer group. Kafka refuses while it has members, so only the last replica to
    /// leave succeeds.
    pub async fn delete_group(self: &Arc<Self>, group: &str) {
        let error = match self.admin().await {
            Err(error) => error.to_string(),
            Ok(admin) => {
                let deleted = admin.delete_groups(&[group], &admin_options()).await;
                match deleted.map(|results| results.into_iter().find_map(Result::err)) {
                    Ok(None) => return tracing::info!(group, "deleted a consumer group"),
                    Ok(Some((_, Code::NonEmptyGroup | Code::GroupIdNotFound))) => return,
                    Ok(Some((_, code))) => cause_of(&KafkaError::AdminOp(code), "Delete on it"),
                    Err(error) => cause_of(&error, "Delete on it"),
                }
            }
        };
        tracing::warn!(
            group,
            error,
            "cannot delete a consumer group, so a new subscriber of its name would take over its \
             backlog; delete it with Kafka's own tools"
        );
    }

    /// Returns `None` if Kafka does not tell, as when Leat lacks DescribeConfigs. The broker then
    /// still refuses what the topic does not take.
    pub async fn settings(self: &Arc<Self>, topic: &str) -> Option<TopicSettings> {
        let described = self.describe(topic).await?;
        let value = |name: &str| described.get(name)?.value.as_deref();
        (!described.entries.is_empty()).then(|| TopicSettings {
            size_limit: value(MAX_MESSAGE_BYTES).and_then(|limit| limit.parse().ok()),
            is_compacted: value(CLEANUP_POLICY).is_some_and(|policy| policy.contains("compact")),
        })
    }

    pub async fn retention(self: &Arc<Self>) -> Retention {
        let (topics, mut longest) = (&self.spec.topics, Some([Duration::ZERO; 2]));
        for topic in topics {
            let described = self.describe(topic).await;
            let value = |name: &str| described.as_ref()?.get(name)?.value.as_deref();
            let time = |name: &str| value(name)?.parse().ok().map(Duration::from_millis);
            let deletes = value(CLEANUP_POLICY).is_some_and(|policy| policy.contains("delete"));
            let own = time("retention.ms").zip(time("segment.ms")).filter(|_| deletes);
            longest =
                longest.zip(own).map(|([time, roll], own)| [time.max(own.0), roll.max(own.1)]);
        }
        let condition = match longest {
            Some([_, roll]) => format!(
                "Kafka deletes whole segments, which can add {} hours (segment.ms)",
                roll.as_secs().div_ceil(3600)
            ),
            None => "its retention.ms sets no limit, or Leat may not read its settings".into(),
        };
        Retention {
            place: format!("the Kafka topic {}", topics.join(", ")),
            time: longest.map(|[time, _]| time),
            condition,
            of_dead_letters: "Kafka has compacted their topic, usually within a minute",
        }
    }

    async fn describe(self: &Arc<Self>, topic: &str) -> Option<ConfigResource> {
        let (admin, wanted) = (self.admin().await.ok()?, ResourceSpecifier::Topic(topic));
        admin.describe_configs([&wanted], &admin_options()).await.ok()?.pop()?.ok()
    }

    async fn admin(self: &Arc<Self>) -> Result<Client<AdminClient<ClientErrors>>, LogError> {
        let topics = self.clone();
        unblock(move || topics.clients.create(&[])).await?
    }
}

fn admin_options() -> AdminOptions {
    AdminOptions::new()
        .request_timeout(Some(REQUEST_TIMEOUT))
        .operation_timeout(Some(REQUEST_TIMEOUT))
}
