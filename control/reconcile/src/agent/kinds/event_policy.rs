//! Reports on an EventPolicy. The endpoints that it covers enforce it, each through its own guard.

use std::sync::Arc;

use async_trait::async_trait;
use leat_plan::{PolicyPlan, path_of, policies_of};
use leat_resources::kinds::event_policy::EventPolicySpec;
use leat_resources::{Admitted, ConditionState, Kind, Lookup, Role, Status};

use crate::agent::Runtime;
use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct EventPolicy(pub Arc<Runtime>);

#[async_trait]
impl Agent for EventPolicy {
    type Report = Status;

    async fn apply(&self, policy: &Admitted, context: &Context) -> Status {
        let (namespace, mut paths, mut authentication) =
            (&policy.metadata.namespace, Vec::new(), Ok(()));
        for endpoint in
            Kind::with(Role::Endpoint).flat_map(|kind| context.list(kind, Some(namespace)))
        {
            let mut plans = policies_of(&endpoint, context.resolver()).into_iter();
            if let Some(plan) = plans.find(|plan| plan.policy.key() == policy.key()) {
                paths.push(path_of(&endpoint.key()));
                authentication = authentication.and(plan.authentication);
            }
        }
        let mut status = Status::default();
        let subjects = PolicyPlan::of(policy.clone(), true, context.resolver()).subjects;
        status.mark("SubjectsResolved", ConditionState::of(&subjects, "UnknownSender"));
        status.set("from", subjects.unwrap_or_default());

        let (plane, version) =
            (self.0.plane.clone(), (policy.metadata.uid.clone(), policy.metadata.generation));
        let (is_enforced, issuer_error) = context.observe(move || {
            (paths.iter().all(|path| plane.enforces(path, &version)), plane.issuers.error())
        });
        status.mark(
            "AuthenticationEnabled",
            match issuer_error {
                Some(why) => ConditionState::failed("IssuerUnavailable", why),
                None => ConditionState::of(&authentication, "NoAuthentication"),
            },
        );
        // A mistyped name would leave open what the policy is meant to close.
        let mut named = policy
            .spec::<EventPolicySpec>()
            .to
            .into_iter()
            .filter_map(|to| to.reference?.key(namespace));
        status.mark(
            "Enforced",
            match named.find(|key| context.get(key).is_none()) {
                Some(key) => ConditionState::failed(
                    "TargetDoesNotExist",
                    format!("{key} does not exist; create it, or correct spec.to"),
                ),
                None if is_enforced => ConditionState::TRUE,
                None => {
                    ConditionState::unknown("NotYetEnforced", "what it covers is being reconciled")
                }
            },
        );
        status
    }
}
