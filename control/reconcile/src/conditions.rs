//! The parts of a status that several kinds have.

use leat_cluster::Write;
use leat_plan::{PolicyPlan, Resolved, audience_of, entry_of, policies_of, tokens};
use leat_resources::kinds::messaging::BackingSpec;
use leat_resources::settings::PAUSED;
use leat_resources::{Admitted, ConditionState, Status, Truth};
use serde_json::json;

use crate::context::Context;

pub(crate) const SINK_PROVIDED: &str = "SinkProvided";
pub(crate) const TARGETS_HEALTHY: &str = "TargetsHealthy";
pub(crate) const ROLLOUT_HEALTHY: &str = "RolloutHealthy";
pub(crate) const ENDPOINT_PRESENT: &str = "EndpointPresent";
pub(crate) const IDENTITY_CREATED: &str = "OIDCIdentityCreated";
pub(crate) const ADDED_TO_CHANNEL: &str = "AddedToChannel";
const ADDRESSABLE: &str = "Addressable";
const DEAD_LETTER_SINK_RESOLVED: &str = "DeadLetterSinkResolved";

/// The initial status of any addressable resource. `open` says whether it takes events.
pub(crate) fn addressable(object: &Admitted, open: &ConditionState, context: &Context) -> Status {
    let mut status = Status::default();
    if let Some(entry) = entry_of(object) {
        let url = context.addresses.url_of(&entry);
        let mut address = json!({"name": url.split(':').next(), "url": url});
        if context.addresses.takes_jwts() {
            address["audience"] = audience_of(&object.key()).into();
        }
        status.set("addresses", json!([address]));
        status.set("address", address);
    }
    status.mark(ADDRESSABLE, open.clone());
    report_policies(&mut status, object, context);
    status
}

fn report_policies(status: &mut Status, object: &Admitted, context: &Context) {
    let plans = policies_of(object, context.resolver());
    let obstacle = plans.iter().find_map(|plan| {
        Some(format!("{} admits nobody: {}", plan.policy.key(), plan.obstacle()?))
    });
    status.mark(
        "EventPoliciesReady",
        match obstacle {
            Some(why) => ConditionState::failed("EventPoliciesNotReady", why),
            None if plans.is_empty() => without_oidc(),
            None => ConditionState::TRUE,
        },
    );
    if !plans.is_empty() {
        let entry = |plan: &PolicyPlan| json!({"apiVersion": plan.policy.kind.api_version(), "name": plan.policy.metadata.name});
        status.set("policies", Vec::from_iter(plans.iter().map(entry)));
    }
}

pub(crate) fn report_tokens(status: &mut Status, object: &Admitted, context: &Context) {
    if let Some(tokens) = tokens(object, context) {
        status.mark("TokensResolved", ConditionState::of(&tokens, "SecretUnusable"));
    }
}

pub(crate) fn without_oidc() -> ConditionState {
    ConditionState::new(Truth::True, "OIDCDisabled", "")
}

/// Reports the dead-letter sink in a Broker's or a channel's own `delivery`.
pub(crate) fn report_own_dead_letter_sink(
    status: &mut Status,
    object: &Admitted,
    context: &Context,
) {
    let sink = object.spec::<BackingSpec>().delivery.and_then(|delivery| delivery.dead_letter_sink);
    report_dead_letter_sink(
        status,
        sink.map(|sink| context.resolver().resolve(&sink, object)).as_ref(),
    );
}

pub(crate) fn report_dead_letter_sink(status: &mut Status, sink: Option<&Resolved>) {
    let Some(sink) = sink else {
        let state = ConditionState::new(
            Truth::True,
            "DeadLetterSinkNotConfigured",
            "dead letters go to the built-in queue",
        );
        return status.mark(DEAD_LETTER_SINK_RESOLVED, state);
    };
    status.mark(
        DEAD_LETTER_SINK_RESOLVED,
        ConditionState::of(sink, "Unable to get the dead letter sink's URI"),
    );
    if let Ok(address) = sink {
        status.set("deadLetterSinkUri", address.shown());
    }
}

/// The part of the status that every source has, which is about its sink.
pub(crate) fn sink_status(sink: &Resolved) -> Status {
    let mut status = Status::default();
    status.mark(SINK_PROVIDED, ConditionState::of(sink, "NotFound"));
    status.mark(IDENTITY_CREATED, without_oidc());

    if let Ok(address) = sink {
        status.set("sinkUri", address.shown());
    }
    status
}

/// Whether the stored status says that the resource is Ready, and speaks of its latest spec.
pub(crate) fn is_ready_as_declared(object: &Admitted) -> bool {
    object.status.observed_generation == object.metadata.generation
        && object.status.ready().is_some_and(ConditionState::is_true)
}

/// The write that follows from [`ENDPOINT_PRESENT`].
pub(crate) fn pause(subscriber: &Admitted) -> Write {
    let annotations = vec![(PAUSED.name, "true".into())];
    Write::Metadata { object: subscriber.object().clone(), labels: Vec::new(), annotations }
}
