//! Plans the resources that are on Kafka.

mod security;
mod topics;

use leat_channel::backends::kafka::{Cluster, topic_name};
use leat_channel::{ChannelSpec, LeaseSpec};
use leat_resources::kinds::kafka::names::{
    EXTERNAL_TOPIC, GROUP, GROUP_IN_USE, TOPIC, TOPIC_IN_USE, group_of, topic_of,
};
use leat_resources::kinds::kafka::{KAFKA, KafkaSourceSpec, usual_group};
use leat_resources::kinds::{BROKER, KAFKA_SINK, KAFKA_SOURCE, TRIGGER};
use leat_resources::{Admitted, Backend, ConditionState, Object, Status};

use self::topics::{default_cluster, leader_topic, outbox_topic, spec_of};
use super::BackendPlan;
use crate::{ChosenName, PlanError, Resolver};

/// The topics and consumer groups that Leat and Knative name begin so.
const RESERVED: [&str; 5] =
    ["knative-broker", "knative-messaging-kafka.", "knative-trigger", "kafka.", "leat-"];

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

    fn chosen_names(&self, object: &Admitted) -> Vec<ChosenName> {
        let annotated = [("topic", &TOPIC), ("topic", &EXTERNAL_TOPIC), ("consumer group", &GROUP)];
        let mut names = Vec::from_iter(
            annotated
                .into_iter()
                .filter_map(|(what, setting)| Some((what, object.setting(setting)?))),
        );
        // An author may be able to write the status too, so the names that are taken over from there count as chosen,
        // unless no resource of another namespace could have been given them.
        let mut bare = Object::clone(object);
        bare.metadata.annotations.clear();
        let exclusive = self.exclusive_name(&bare).map(|(_, name)| name);
        let has_hyphen =
            [&bare.metadata.namespace, &bare.metadata.name].iter().any(|part| part.contains('-'));
        let knatives = [topic_name(&topic_of(&bare)), group_of(&bare)];
        let is_own = |name: &String| {
            exclusive.as_ref() == Some(name)
                || (knatives.contains(name) && !(exclusive.is_some() && has_hyphen))
                || name.ends_with(&format!(".{}", object.metadata.uid))
        };
        names.retain(|(_, name)| !is_own(name));
        if object.kind == &KAFKA_SINK {
            names.push(("topic", object.text("spec.topic").to_owned()));
        } else if object.kind == &KAFKA_SOURCE {
            let spec: KafkaSourceSpec = object.spec();
            names.extend(spec.topics().into_iter().map(|topic| ("topic", topic)));
            names.extend(
                (spec.consumer_group != usual_group(object))
                    .then_some(("consumer group", spec.consumer_group)),
            );
        }
        // With servers of its own a resource has its own credentials, but they may be the same servers.
        let is_on_leats =
            object.get("spec.bootstrapServers").and_then(|servers| servers.get(0)).is_none();
        let chosen = |(what, name): (_, String)| {
            let is_reserved =
                RESERVED.iter().any(|start| name.starts_with(start)) || name.contains(".leat-");
            ChosenName { what, needs_grant: is_on_leats || is_reserved, name }
        };
        names.into_iter().map(chosen).collect()
    }

    /// Knative joins a namespace and a name with `-`, which either may contain.
    fn exclusive_name(&self, object: &Object) -> Option<(&'static str, String)> {
        let (annotation, start) = match object.kind {
            kind if kind == &BROKER => (TOPIC.name, "knative-broker"),
            kind if kind == &TRIGGER => (GROUP.name, "knative-trigger"),
            _ => return None,
        };
        Some((
            annotation,
            topic_name(&format!("{start}.{}.{}", object.metadata.namespace, object.metadata.name)),
        ))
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
