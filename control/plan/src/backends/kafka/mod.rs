//! Plans the resources that are on Kafka.

mod security;
mod topics;

use leat_channel::backends::kafka::Cluster;
use leat_channel::{ChannelSpec, LeaseSpec};
use leat_resources::kinds::kafka::KAFKA;
use leat_resources::kinds::kafka::names::{GROUP_IN_USE, TOPIC_IN_USE, group_of};
use leat_resources::kinds::{BROKER, KAFKA_SINK, KAFKA_SOURCE};
use leat_resources::{Admitted, Backend, ConditionState, Object, Status};

use self::topics::{default_cluster, leader_topic, outbox_topic, spec_of};
use super::BackendPlan;
use crate::{PlanError, Resolver};

pub(super) struct Kafka;

impl BackendPlan for Kafka {
    fn backend(&self) -> &'static Backend {
        &KAFKA
    }

    fn channel(&self, owner: &Admitted, resolver: Resolver<'_>) -> Result<ChannelSpec, PlanError> {
        Ok(ChannelSpec::Kafka(spec_of(owner, resolver)?.into()))
    }

    fn outbox(
        &self,
        name: &str,
        _: &Admitted,
        resolver: Resolver<'_>,
    ) -> Result<ChannelSpec, PlanError> {
        Ok(ChannelSpec::Kafka(outbox_topic(default_cluster(resolver)?, name).into()))
    }

    fn group(&self, subscriber: &Object) -> Option<String> {
        Some(group_of(subscriber))
    }

    fn lease(
        &self,
        name: &str,
        channel: Option<&Admitted>,
        resolver: Resolver<'_>,
    ) -> Option<Result<LeaseSpec, PlanError>> {
        let place = match channel {
            // No topic or resource name contains `:`, so two leases cannot get the same name.
            Some(channel) => spec_of(channel, resolver)
                .map(|spec| (format!("{name}:{}", spec.topics.concat()), spec.cluster)),
            None => default_cluster(resolver)
                .or_else(|why| any_cluster(resolver).ok_or(why))
                .map(|cluster| (name.to_owned(), cluster)),
        };
        Some(place.map(|(name, cluster)| LeaseSpec {
            name,
            channel: ChannelSpec::Kafka(leader_topic(cluster).into()),
        }))
    }

    fn ingress_hosts(&self) -> &'static [(&'static str, &'static str)] {
        &[("kafka-broker-ingress", ""), ("kafka-sink-ingress", "/kafkasinks")]
    }

    fn failure_reason(&self) -> &'static str {
        "KafkaUnavailable"
    }

    /// Also records the topic in use.
    fn report_channel(
        &self,
        status: &mut Status,
        owner: &Admitted,
        open: &ConditionState,
        resolver: Resolver<'_>,
    ) {
        let spec = spec_of(owner, resolver);
        status.mark("ConfigParsed", ConditionState::of(&spec, "InvalidConfiguration"));
        for condition in ["TopicReady", "ConfigMapUpdated", "DataPlaneAvailable", "ProbeSucceeded"]
        {
            status.mark(condition, open.clone());
        }
        let earlier = owner.status.annotation(TOPIC_IN_USE).map(str::to_owned);
        let topic = spec.ok().filter(|_| open.is_true()).and_then(|mut spec| spec.topics.pop());
        if let Some(topic) = topic.or(earlier) {
            status.annotate(TOPIC_IN_USE, topic);
        }
    }

    fn report_subscriber(&self, status: &mut Status, subscriber: &Admitted) {
        status.annotate(GROUP_IN_USE, group_of(subscriber));
    }
}

/// Returns the Kafka cluster of the first resource that has one.
fn any_cluster(resolver: Resolver<'_>) -> Option<Cluster> {
    let kinds = [&BROKER, &KAFKA_SINK, &KAFKA_SOURCE].into_iter();
    let users = kinds.flat_map(|kind| resolver.lookup.list(kind, None));
    let mut users = users.filter(|user| user.backend() == Some(&KAFKA));
    users.find_map(|user| Some(spec_of(&user, resolver).ok()?.cluster))
}
