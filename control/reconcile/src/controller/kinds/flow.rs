//! Sequence and Parallel, which consist of channels and Subscriptions.

use async_trait::async_trait;
use leat_cluster::{Write, Writer};
use leat_plan::OPENED;
use leat_plan::entry_of;
use leat_resources::ConditionState;
use leat_resources::kinds::{SEQUENCE, SUBSCRIPTION};
use leat_resources::{Admitted, Lookup, Object, Status};
use serde_json::{Value, json};

use crate::conditions::ADDED_TO_CHANNEL;
use crate::conditions::addressable;
use crate::context::Context;
use crate::controller::children::{Part, inspect_parts, set_children};
use crate::reconciler::Controller;
use crate::reports::FlowReport;

pub(crate) struct Flow;

#[async_trait]
impl Controller for Flow {
    type Report = FlowReport;

    async fn reconcile(
        &self,
        flow: &Admitted,
        report: FlowReport,
        context: &Context,
        writer: &dyn Writer,
    ) -> Status {
        let parts = write_parts(flow, report, context, writer).await;
        let (subscriptions, channels): (Vec<_>, Vec<_>) =
            parts.iter().partition(|part| part.key.kind == &SUBSCRIPTION);
        let channels_ready = Part::all_ready(channels.iter().copied(), "ChannelsNotReady");
        let mut status = addressable(flow, &channels_ready, context);
        status.mark("ChannelsReady", channels_ready);
        status.mark(
            "SubscriptionsReady",
            Part::all_ready(subscriptions.iter().copied(), "SubscriptionsNotReady"),
        );
        if context.host.is_some() && flow.status.annotation(OPENED).is_none() {
            let has_subscribed = |part: &&Part| {
                let stored = context.get(&part.key);
                stored.is_some_and(|stored| {
                    stored
                        .status
                        .condition_state(ADDED_TO_CHANNEL)
                        .is_some_and(ConditionState::is_true)
                })
            };
            if subscriptions.iter().all(has_subscribed) {
                status.annotate(OPENED, "true")
            } else {
                context.retry()
            }
        }
        if flow.kind == &SEQUENCE {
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

/// Returns the live parts, each with its readiness.
async fn write_parts(
    flow: &Admitted,
    FlowReport { parts, obstacle }: FlowReport,
    context: &Context,
    writer: &dyn Writer,
) -> Vec<Part> {
    let keys = parts.live.iter().map(Object::key).collect();
    if let Some((why, entry)) = obstacle.zip(entry_of(flow)) {
        // The first channel has to be there before the agent can read its record of the parts.
        if let Some(child) = parts.live.into_iter().next().filter(|_| context.get(&entry).is_none())
        {
            let _ = writer
                .write(vec![Write::CreateChild { owner: flow.object().clone(), child }])
                .await;
        }
        let cause = context.readiness(&entry, "NotCreated");
        let why = if cause.is_true() { why.to_string() } else { cause.message };
        return inspect_parts(keys, &Err(why), context);
    }
    // Reading the draining parts makes the flow depend on them. It is then reconciled when one has
    // gone, and the other parts stop waiting for that one.
    parts.draining.iter().for_each(|part| drop(context.get(&part.key())));
    let made = set_children(flow, (parts.live, parts.draining), &context.cache, writer).await;
    inspect_parts(keys, &made, context)
}
