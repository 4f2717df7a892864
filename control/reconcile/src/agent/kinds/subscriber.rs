//! Applies Triggers and Subscriptions. The work is the same, but each kind has its own
//! conditions.

use std::sync::Arc;

use async_trait::async_trait;
use leat_channel::LogError;
use leat_plan::{
    JOINED, SubscriptionPlan, channel_of, plan_for, subscriber_id, subscriber_identity,
};
use leat_resources::fields::Reference;
use leat_resources::kinds::TRIGGER;
use leat_resources::kinds::eventing::dependency;
use leat_resources::kinds::foreign::{self, Summary};
use leat_resources::{Admitted, ConditionState, Object, Status, parent_of};
use serde_json::{Map, Value};

use crate::agent::Runtime;
use crate::agent::outdated::OUTDATED;
use crate::agent::routing::is_routed;
use crate::conditions::{
    ADDED_TO_CHANNEL, ENDPOINT_PRESENT, IDENTITY_CREATED, is_ready_as_declared, pause,
    report_dead_letter_sink, without_oidc,
};
use crate::context::Context;
use crate::reconciler::Agent;

const REACHABLE: &str = "SubscriberReachable";

pub(crate) struct Subscriber(pub Arc<Runtime>);

#[async_trait]
impl Agent for Subscriber {
    type Report = Status;

    async fn apply(&self, object: &Admitted, context: &Context) -> Status {
        let plan = SubscriptionPlan::of(object, context.resolver());
        let is_trigger = object.kind == &TRIGGER;
        let missing = if is_trigger { "BrokerDoesNotExist" } else { "ChannelReferenceFailed" };
        // The parent's readiness is read before subscribing, so that Ready does not rest on a
        // channel that has been replaced since.
        let parent =
            parent_of(object).map_or(ConditionState::TRUE, |key| context.readiness(&key, missing));
        let subscribed = self.subscribe(object, &plan, context).await;
        let has_joined = subscribed.is_true() || object.status.annotation(JOINED).is_some();
        let (endpoint, id) = (channel_of(object, context), subscriber_id(object));
        let observed = self.0.observe_subscriber(endpoint.clone(), id.clone(), context);
        let subscribed = observed.unless_blocked(subscribed, "NotSubscribed");
        let mut status = if is_trigger {
            trigger_status(object, &plan, [parent, subscribed], context)
        } else {
            subscription_status(&plan, [parent, subscribed])
        };
        if let Some(backend) = plan.channel.as_ref().and_then(|channel| channel.backend()) {
            plan_for(backend).report_subscriber(&mut status, object);
            if backend.is_shared && has_joined {
                status.annotate(JOINED, "true");
            }
        }
        status.mark(IDENTITY_CREATED, without_oidc());
        observed.report(&mut status, REACHABLE);
        // The controller stores the pause after a 410, but it sees only the leader's deliveries.
        if status.condition(ENDPOINT_PRESENT).is_some()
            && let Some(host) = context.host.as_ref().filter(|host| !*host.leadership().borrow())
            && host.write(pause(object)).await.is_err()
        {
            context.retry();
        }
        // A channel that was reopened has to be subscribed to again.
        let runtime = self.0.clone();
        context.recheck_when(move || {
            let channel = endpoint.as_ref().and_then(|endpoint| runtime.channel(endpoint));
            channel.is_some_and(|channel| !is_routed(&channel, &id))
        });
        status
    }

    async fn clean_up(&self, deleted: &Object, context: &Context) -> Result<(), LogError> {
        let Some(endpoint) = channel_of(deleted, context) else { return Ok(()) };
        match self.0.channel(&endpoint) {
            Some(channel) => {
                let mut editor = channel.editor().await;
                // An edit of the channel's routing may have cleaned up meanwhile, and added a new
                // subscriber with the same name.
                let pending = context.cache.deleted(deleted.kind, Some(&deleted.key()));
                if pending.iter().all(|object| object.metadata.uid != deleted.metadata.uid) {
                    return Ok(());
                }
                self.0.record_rules((&endpoint, &channel), [deleted].into_iter()).await;
                editor.delete(&subscriber_identity(deleted, self.0.backend_of(&endpoint))).await
            }
            None if self.0.is_on_disk(&endpoint).await => Err(LogError::new(format!(
                "{endpoint} is not open, so this subscriber's progress cannot be deleted yet"
            ))),
            None => Ok(()),
        }
    }
}

impl Subscriber {
    /// Subscribes even with a target unresolved, so that events wait for it.
    async fn subscribe(
        &self,
        object: &Admitted,
        plan: &SubscriptionPlan,
        context: &Context,
    ) -> ConditionState {
        let runtime = &self.0;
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
        if runtime.is_outdated(&endpoint, &channel).await {
            context.retry();
            return ConditionState::unknown("NotSubscribed", OUTDATED);
        }
        let subscribed = runtime.subscribe(object, plan, (&endpoint, &channel)).await;
        // The replica that serves a partition may be one that the API server no longer hears from.
        let is_edited = object.metadata.generation > Some(1) && !is_ready_as_declared(object);
        if subscribed.is_ok()
            && is_edited
            && channel.log().is_shared()
            && context.host.as_ref().is_some_and(|host| *host.leadership().borrow())
            && channel.has_stored_filter(&subscriber_id(object)).await != Ok(true)
        {
            context.retry();
            return ConditionState::unknown(
                "NotSubscribed",
                "some partition has yet to get its new filter",
            );
        }
        context.condition_or_retry(&subscribed, "NotSubscribed")
    }
}

fn trigger_status(
    trigger: &Object,
    plan: &SubscriptionPlan,
    [broker, subscribed]: [ConditionState; 2],
    context: &Context,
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
        if let Some(cluster) = &context.addresses.cluster
            && reference
                .key(&trigger.metadata.namespace)
                .is_none_or(|key| !cluster.served.includes(key.kind))
        {
            return foreign_readiness(&reference, trigger, context);
        }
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
            Some(Err(why)) if resolved.is_true() => {
                resolved = ConditionState::failed(reason, why.to_string())
            }
            _ => {}
        }
    }
    let mut status = Status::default();
    status.mark("ReferencesResolved", resolved);
    status.mark("ChannelReady", channel);
    status.mark(ADDED_TO_CHANNEL, subscribed);
    status.set("physicalSubscription", Value::Object(physical));
    status
}

fn foreign_readiness(reference: &Reference, trigger: &Object, context: &Context) -> ConditionState {
    let (Reference { kind, name, .. }, namespace) =
        (reference, reference.namespace_or(&trigger.metadata.namespace));
    match Summary::find(&foreign::key(&reference.api_version(), kind, namespace, name), context) {
        None => ConditionState::failed(
            "DependencyDoesNotExist",
            format!("{kind} {namespace}/{name} does not exist"),
        ),
        Some(Summary { is_ready: true, .. }) => ConditionState::TRUE,
        Some(Summary { error, .. }) => ConditionState::unknown(
            "DependencyNotReady",
            error.unwrap_or(format!("{kind} {namespace}/{name} is not ready")),
        ),
    }
}
