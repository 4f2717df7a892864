//! Sequence and Parallel, which consist of channels and Subscriptions.

use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::kinds::{SEQUENCE, SUBSCRIPTION};
use leat_resources::{ConditionState, Key, Kind, Object, Status};
use serde_json::{Value, json};

use super::addressable;
use crate::plan::children_of;
use crate::reconcile::{ReconcileContext, Reconciler, Runtime};

pub(super) struct Flow {
    pub kind: &'static Kind,
    pub runtime: Arc<Runtime>,
}

#[async_trait]
impl Reconciler for Flow {
    fn kind(&self) -> &'static Kind {
        self.kind
    }

    async fn reconcile(&self, flow: &Arc<Object>, context: &ReconcileContext) -> Status {
        let (keys, made) = self.runtime.make_flow_parts(flow, context).await;
        let parts = inspect_parts(keys, &made, context);
        let (subscriptions, channels): (Vec<_>, Vec<_>) =
            parts.iter().partition(|part| part.key.kind == &SUBSCRIPTION);
        let channels_ready = Part::all_ready(channels.iter().copied(), "ChannelsNotReady");
        let mut status = addressable(flow, &self.runtime, &channels_ready);
        status.mark("ChannelsReady", channels_ready);
        status.mark(
            "SubscriptionsReady",
            Part::all_ready(subscriptions.iter().copied(), "SubscriptionsNotReady"),
        );
        if self.kind == &SEQUENCE {
            status.set(
                "channelStatuses",
                channels.iter().map(|part| part.status()).collect::<Value>(),
            );
            status.set(
                "subscriptionStatuses",
                subscriptions.iter().map(|part| part.status()).collect::<Value>(),
            );
        } else if let Some((fan_out, branches)) = parts.split_first() {
            let branch = |[filter, channel, subscriber]: &[Part; 3]| {
                json!({
                    "filterSubscriptionStatus": filter.status(),
                    "filterChannelStatus": channel.status(),
                    "subscriberSubscriptionStatus": subscriber.status(),
                })
            };
            status.set("ingressChannelStatus", fan_out.status());
            status.set(
                "branchStatuses",
                branches.as_chunks().0.iter().map(branch).collect::<Value>(),
            );
        }
        status
    }
}

/// A child resource and its readiness.
pub(super) struct Part {
    key: Key,
    pub ready: ConditionState,
}

/// Creates or updates the owner's children, and returns their readiness.
pub(super) async fn make_parts(owner: &Arc<Object>, context: &ReconcileContext) -> Vec<Part> {
    let children = children_of(owner);
    let keys: Vec<_> = children.iter().map(Object::key).collect();
    inspect_parts(keys, &context.cluster.set_children(owner.clone(), children).await, context)
}

fn inspect_parts(
    keys: Vec<Key>,
    made: &Result<(), impl ToString>,
    context: &ReconcileContext,
) -> Vec<Part> {
    let made = context.condition_or_retry(made, "CannotCreate");
    let part = |key: Key| {
        let ready = context.readiness(&key, "NotCreated");
        Part { ready: if made.is_true() { ready } else { made.clone() }, key }
    };
    keys.into_iter().map(part).collect()
}

impl Part {
    pub fn all_ready<'a>(parts: impl Iterator<Item = &'a Self>, reason: &str) -> ConditionState {
        let worst = parts
            .map(|part| &part.ready)
            .filter(|ready| !ready.is_true())
            .min_by_key(|ready| ready.status);
        worst.map_or(ConditionState::TRUE, |worst| ConditionState {
            reason: reason.to_owned(),
            ..worst.clone()
        })
    }

    pub fn reference(&self) -> Value {
        let Key { kind, namespace, name } = &self.key;
        json!({
            "apiVersion": kind.api_version(),
            "kind": kind.name,
            "namespace": namespace,
            "name": name,
        })
    }

    fn status(&self) -> Value {
        let field = if self.key.kind == &SUBSCRIPTION { "subscription" } else { "channel" };
        let mut ready = json!(self.ready);
        ready["type"] = "Ready".into();
        json!({field: self.reference(), "ready": ready})
    }
}
