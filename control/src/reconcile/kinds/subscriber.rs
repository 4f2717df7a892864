//! Reconciles Triggers and Subscriptions. The work is the same, but each kind has its own
//! conditions.

use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::Channel;
use leat_resources::fields::{Backend, settings};
use leat_resources::kafka_names::{GROUP_IN_USE, group_of};
use leat_resources::kinds::TRIGGER;
use leat_resources::kinds::eventing::dependency;
use leat_resources::kinds::messaging::backend_of;
use leat_resources::{ConditionState, Kind, Object, Status};
use serde_json::{Map, Value};

use super::{reachability, report_dead_letter_sink, without_oidc};
use crate::plan::{
    JOINED, Lookup, SubscriptionPlan, channel_of, parent_of, subscriber_id, subscriber_spec,
};
use crate::reconcile::routing::is_routed;
use crate::reconcile::{Cluster, ReconcileContext, Reconciler, Runtime};

const REACHABLE: &str = "SubscriberReachable";

pub(super) struct Subscriber {
    pub kind: &'static Kind,
    pub runtime: Arc<Runtime>,
}

#[async_trait]
impl Reconciler for Subscriber {
    fn kind(&self) -> &'static Kind {
        self.kind
    }

    async fn reconcile(&self, object: &Arc<Object>, context: &ReconcileContext) -> Status {
        let plan = SubscriptionPlan::of(object, self.runtime.resolver(context));
        let is_trigger = self.kind == &TRIGGER;
        let missing = if is_trigger { "BrokerDoesNotExist" } else { "ChannelReferenceFailed" };
        // The parent's readiness is read before subscribing, so that Ready does not rest on a
        // channel that has been replaced since.
        let parent =
            parent_of(object).map_or(ConditionState::TRUE, |key| context.readiness(&key, missing));
        let subscribed = self.subscribe(object, &plan, context).await;
        let has_joined = subscribed.is_true() || object.status.annotation(JOINED).is_some();
        let mut status = if is_trigger {
            trigger_status(object, &plan, [parent, subscribed], context)
        } else {
            subscription_status(&plan, [parent, subscribed])
        };
        match plan
            .channel
            .as_ref()
            .and_then(|channel| backend_of(channel.kind).or(channel.backend_in_use()))
        {
            Some(Backend::Kafka) => {
                status.annotate(GROUP_IN_USE, group_of(object));
                has_joined.then(|| status.annotate(JOINED, "true"));
            }
            // In an exported manifest, this annotation shows that the uid is not the name of a
            // consumer group.
            Some(local) if !is_trigger => status.annotate(settings::CHANNEL, local.to_string()),
            _ => {}
        }
        status.mark("OIDCIdentityCreated", without_oidc());
        status.inform(
            REACHABLE,
            reachability(self.channel(object, context).as_deref(), &subscriber_id(object)),
        );
        status
    }

    async fn clean_up(&self, deleted: &Object, context: &ReconcileContext) -> Result<(), String> {
        let Some(endpoint) = channel_of(deleted, context) else { return Ok(()) };
        match self.runtime.channel(&endpoint) {
            Some(channel) => {
                let mut editor = channel.editor().await;
                // An edit of the channel's routing may have cleaned up meanwhile, and added a new
                // subscriber with the same name.
                let pending = context.cluster.deleted(deleted.kind, Some(&deleted.key()));
                if pending.iter().all(|object| object.metadata.uid != deleted.metadata.uid) {
                    return Ok(());
                }
                editor.delete(&subscriber_spec(deleted)).await.map_err(|error| error.to_string())
            }
            None if self.runtime.has_folder(&endpoint).await => {
                Err(format!("{endpoint} is not open, and may still hold its place"))
            }
            None => Ok(()),
        }
    }

    fn is_stale(&self, object: &Object, cluster: &dyn Cluster) -> bool {
        let (channel, id) = (self.channel(object, cluster), subscriber_id(object));
        // A channel that was reopened has to be subscribed to again.
        channel.as_ref().is_some_and(|channel| !is_routed(channel, &id))
            || object.status.condition_state(REACHABLE)
                != Some(&reachability(channel.as_deref(), &id))
    }
}

impl Subscriber {
    /// Subscribes even with a target unresolved, so that events wait for it.
    async fn subscribe(
        &self,
        object: &Object,
        plan: &SubscriptionPlan,
        context: &ReconcileContext,
    ) -> ConditionState {
        let runtime = &self.runtime;
        let endpoint = plan.channel.as_ref().map(|channel| channel.key());
        let Some((channel, endpoint)) =
            endpoint.and_then(|key| Some((runtime.channel(&key)?, key)))
        else {
            if plan.parent.is_some() {
                context.retry();
            }
            return ConditionState::unknown(
                "NotSubscribed",
                "there is no open channel to subscribe to",
            );
        };
        let subscribed =
            runtime.subscribe(object, plan, (&endpoint, &channel), &*context.cluster).await;
        context.condition_or_retry(&subscribed, "NotSubscribed")
    }

    fn channel(&self, object: &Object, lookup: &dyn Lookup) -> Option<Arc<Channel>> {
        self.runtime.channel(&channel_of(object, lookup)?)
    }
}

fn trigger_status(
    trigger: &Object,
    plan: &SubscriptionPlan,
    [broker, subscribed]: [ConditionState; 2],
    context: &ReconcileContext,
) -> Status {
    let mut status = Status::default();
    status.mark("BrokerReady", broker);
    status.mark(
        "SubscriberResolved",
        ConditionState::of(&plan.subscriber, "Unable to get the Subscriber's URI"),
    );
    if let Ok(address) = &plan.subscriber {
        status.set("subscriberUri", address.shown());
    }
    report_dead_letter_sink(&mut status, plan.dead_letter_sink.as_ref());
    status.mark("SubscriptionReady", subscribed);
    let dependency = dependency(trigger).map_or(ConditionState::TRUE, |reference| {
        let missing = "DependencyDoesNotExist";
        let unknown_kind =
            || ConditionState::failed(missing, format!("Leat has no kind {:?}", reference.kind));
        reference
            .key(&trigger.metadata.namespace)
            .map_or_else(unknown_kind, |key| context.readiness(&key, missing))
    });
    status.mark("DependencyReady", dependency);
    status
}

fn subscription_status(
    plan: &SubscriptionPlan,
    [channel, subscribed]: [ConditionState; 2],
) -> Status {
    let mut resolved = if plan.parent.is_some() { ConditionState::TRUE } else { channel.clone() };
    let mut physical = Map::new();
    for (field, reason, target) in [
        ("subscriberUri", "SubscriberResolveFailed", Some(&plan.subscriber)),
        ("replyUri", "ReplyResolveFailed", plan.reply.as_ref()),
        ("deadLetterSinkUri", "DeadLetterSinkResolveFailed", plan.dead_letter_sink.as_ref()),
    ] {
        match target {
            Some(Ok(address)) => drop(physical.insert(field.to_owned(), address.shown().into())),
            Some(Err(why)) if resolved.is_true() => resolved = ConditionState::failed(reason, why),
            _ => {}
        }
    }
    let mut status = Status::default();
    status.mark("ReferencesResolved", resolved);
    status.mark("ChannelReady", channel);
    status.mark("AddedToChannel", subscribed);
    status.set("physicalSubscription", Value::Object(physical));
    status
}
