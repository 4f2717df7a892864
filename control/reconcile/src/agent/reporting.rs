//! Turns what the agent sees of channels and subscribers into conditions.

use std::sync::Arc;

use leat_broker::{Channel, Stall};
use leat_channel::{SubscriberId, Warning, WarningKind};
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
        self.report_warnings(&mut status, &owner.key(), context);
        (status, open.is_true())
    }

    /// Returns how a subscriber is doing, and has the resource reconciled when that changes.
    pub(super) fn observe_subscriber(
        self: &Arc<Self>,
        endpoint: Option<Key>,
        subscriber: SubscriberId,
        context: &Context,
    ) -> SubscriberConditions {
        let runtime = self.clone();
        context.observe(move || {
            let channel = endpoint.as_ref().and_then(|endpoint| runtime.channel(endpoint));
            let channel = channel.as_deref();
            let warning = channel.and_then(|channel| channel.log().subscriber_warning(&subscriber));
            SubscriberConditions {
                reachable: reachability(channel, &subscriber),
                stall: channel.and_then(|channel| channel.stall(&subscriber)),
                warning,
            }
        })
    }

    /// Reports what is wrong with parts of a shared channel, which stays Ready meanwhile.
    pub(super) fn report_warnings(&self, status: &mut Status, endpoint: &Key, context: &Context) {
        let Some(channel) = self.channel(endpoint).filter(|channel| channel.log().is_shared())
        else {
            return;
        };
        let channel = Arc::downgrade(&channel);
        let warnings = context.observe(move || channel.upgrade().map(|channel| channel.warnings()));
        let causes: Vec<_> = warnings.iter().flatten().map(Warning::to_string).collect();
        status.inform(
            "StorageHealthy",
            match causes.is_empty() {
                true => ConditionState::TRUE,
                false => ConditionState::failed("StorageDegraded", causes.join(". Also, ")),
            },
        );
    }
}

#[derive(Clone, PartialEq)]
pub(super) struct SubscriberConditions {
    reachable: ConditionState,
    stall: Option<Stall>,
    warning: Option<Warning>,
}

impl SubscriberConditions {
    /// Returns `subscribed`, unless the channel's server keeps the subscriber from its events.
    pub fn unless_blocked(&self, subscribed: ConditionState, reason: &str) -> ConditionState {
        match &self.warning {
            Some(warning) if warning.kind == WarningKind::Blocking && subscribed.is_true() => {
                ConditionState::failed(reason, warning.to_string())
            }
            _ => subscribed,
        }
    }

    /// Adds the conditions that do not count toward Ready. `reachable` names the one about the sink.
    pub fn report(self, status: &mut Status, reachable: &'static str) {
        status.inform(reachable, self.reachable);
        status.inform(
            "EventsFlowing",
            match (self.stall, self.warning) {
                (Some(Stall { reason, cause }), _) => ConditionState::failed(reason.name(), cause),
                (None, Some(warning)) => ConditionState::failed("Storage", warning.to_string()),
                (None, None) => ConditionState::TRUE,
            },
        );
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
