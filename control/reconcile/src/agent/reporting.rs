//! Turns what the agent sees of channels and subscribers into conditions.

use std::sync::Arc;

use leat_broker::{Channel, EventType, Stall};
use leat_channel::{SubscriberId, Warning, WarningKind};
use leat_dispatcher::Reachability;
use leat_plan::{OUTBOX, SharedOutbox};
use leat_plan::{PlanError, plan_for};
use leat_resources::kinds::EVENT_TYPE;
use leat_resources::knative_config::creates_event_types;
use leat_resources::settings::CHANNEL;
use leat_resources::{Admitted, Backend, ConditionState, Key, Role, Status};

use super::Runtime;
use crate::conditions::{ENDPOINT_PRESENT, addressable, report_tokens};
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
        report_tokens(&mut status, owner, context);
        let plan = plan.unwrap_or(plan_for(Backend::usual()));
        plan.report_channel(&mut status, owner, &open, context.resolver());
        self.report_warnings(&mut status, &owner.key(), context);
        (status, open.is_true())
    }

    /// Returns the types that a channel has stored, if EventTypes are to be made of them, and has the
    /// resource reconciled when there are more.
    pub(super) async fn observe_types(
        &self,
        owner: &Admitted,
        context: &Context,
    ) -> Option<Vec<EventType>> {
        let is_served = context
            .addresses
            .cluster
            .as_ref()
            .is_none_or(|cluster| cluster.served.includes(&EVENT_TYPE));
        let is_on = is_served && owner.kind.has(Role::HoldsEvents) && creates_event_types(context);
        let seen = self.channel(&owner.key())?.note_types(is_on).await;
        is_on.then(|| context.observe(seen))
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
                is_gone: channel
                    .and_then(|channel| channel.subscriber(&subscriber))
                    .is_some_and(|subscriber| subscriber.is_gone()),
                warning,
            }
        })
    }

    /// Records where a shared outbox is, and watches over it.
    pub(super) fn report_outbox(
        &self,
        status: &mut Status,
        (owner, outbox): (&Key, SharedOutbox),
        is_open: bool,
        context: &Context,
    ) {
        status.annotate(CHANNEL.name, outbox.backend.name);
        status.annotate(OUTBOX, outbox.name);
        self.watch_health(owner, is_open, context);
        self.report_warnings(status, owner, context);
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
    is_gone: bool,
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
        if self.is_gone {
            let message = "its endpoint has answered 410 Gone, so it is paused; remove it, or see `leat resume`";
            status.inform(ENDPOINT_PRESENT, ConditionState::failed("Gone", message));
        }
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
