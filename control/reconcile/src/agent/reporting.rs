//! Turns what the agent sees of channels and subscribers into conditions.

use std::sync::Arc;

use leat_broker::Channel;
use leat_channel::SubscriberId;
use leat_dispatcher::Reachability;
use leat_plan::{PlanError, plan_for, tokens};
use leat_resources::{Admitted, Backend, ConditionState, Key, Status};

use super::Runtime;
use crate::conditions::addressable;
use crate::context::Context;

impl Runtime {
    /// Opens the channel of a Broker, a channel or a sink. Returns the status that all of those
    /// have, and whether the channel is open.
    pub(super) async fn open_endpoint(
        &self,
        owner: &Admitted,
        backend: Result<&'static Backend, PlanError>,
        context: &Context,
    ) -> (Status, bool) {
        let plan = backend.as_ref().ok().map(|backend| plan_for(backend));
        let reason = plan.map_or("ChannelTemplateFailed", |plan| plan.failure_reason());
        let open =
            context.condition_or_retry(&self.open_channel(owner, backend, context).await, reason);
        self.watch_health(&owner.key(), open.is_true(), context);
        let mut status = addressable(owner, &open, context);
        if let Some(tokens) = tokens(owner, context) {
            status.mark("TokensResolved", ConditionState::of(&tokens, "SecretUnusable"));
        }
        let plan = plan.unwrap_or(plan_for(Backend::usual()));
        plan.report_channel(&mut status, owner, &open, context.resolver());
        (status, open.is_true())
    }

    /// Returns how a subscriber's last delivery went, and has the resource reconciled when that
    /// changes.
    pub(super) fn observe_reachability(
        self: &Arc<Self>,
        endpoint: Option<Key>,
        subscriber: SubscriberId,
        context: &Context,
    ) -> ConditionState {
        let runtime = self.clone();
        context.observe(move || {
            let channel = endpoint.as_ref().and_then(|endpoint| runtime.channel(endpoint));
            reachability(channel.as_deref(), &subscriber)
        })
    }
}

fn reachability(channel: Option<&Channel>, subscriber: &SubscriberId) -> ConditionState {
    match channel.map(|channel| channel.reachability(subscriber)).unwrap_or_default() {
        Reachability::Untried => ConditionState::unknown(
            "NoDeliveryYet",
            "nothing has been sent to it since Leat started",
        ),
        Reachability::Reachable => ConditionState::TRUE,
        Reachability::Failing(why) => ConditionState::failed("DeliveryFailed", why),
    }
}
