//! Which replicas share a PingSource, so that only one of them fires it.

use leat_channel::kafka::Cluster;
use leat_resources::Object;
use leat_resources::fields::{Backend, Destination};
use leat_resources::kinds::{BROKER, KAFKA_CHANNEL, KAFKA_SINK, KAFKA_SOURCE};
use leat_sources::ElectionSpec;

use super::kafka::{default_cluster, leader_topic};
use super::{Address, KafkaPlan, Resolver};

/// Returns the group in which replicas elect the one that fires the source. Replicas with the same
/// `installation` share a source. Without that name, they share it if its sink is the same topic;
/// merely using the same Kafka cluster is not enough. An error says why the group cannot be
/// determined yet.
pub(crate) fn lead_of(
    source: &Object,
    sink: &Destination,
    installation: Option<&str>,
    resolver: Resolver<'_>,
) -> Result<Option<ElectionSpec>, String> {
    // No topic or resource name contains `@` or `:`, so two different groups cannot get the same
    // name.
    let group = format!("leat-ping.{}.{}", source.metadata.namespace, source.metadata.name);
    if let Some(name) = installation {
        let cluster = default_cluster(resolver).or_else(|why| any_kafka(resolver).ok_or(why));
        let cluster = cluster.map_err(|why| format!("each replica fires it, since {why}"))?;
        return Ok(Some(ElectionSpec {
            topic: leader_topic(cluster),
            group: format!("{group}@{name}"),
        }));
    }
    let Address::Internal { endpoint, .. } = resolver.resolve(sink, source)? else {
        return Ok(None);
    };
    let channel = resolver.lookup.get(&endpoint).ok_or(format!("{endpoint} does not exist"))?;
    if !is_on_kafka(&channel) {
        return Ok(None);
    }
    let spec = KafkaPlan::of(&channel, resolver)?.spec;
    let group = format!("{group}:{}", spec.topics.concat());
    Ok(Some(ElectionSpec { topic: leader_topic(spec.cluster), group }))
}

fn is_on_kafka(channel: &Object) -> bool {
    [&KAFKA_CHANNEL, &KAFKA_SINK, &KAFKA_SOURCE].contains(&channel.kind)
        || channel.backend_in_use() == Some(Backend::Kafka)
}

/// Returns the Kafka cluster of the first resource that has one.
fn any_kafka(resolver: Resolver<'_>) -> Option<Cluster> {
    let kinds = [&BROKER, &KAFKA_SINK, &KAFKA_SOURCE].into_iter();
    let users = kinds.flat_map(|kind| resolver.lookup.list(kind, None));
    let mut users = users.filter(|user| is_on_kafka(user));
    users.find_map(|user| Some(KafkaPlan::of(&user, resolver).ok()?.spec.cluster))
}
