use std::sync::Arc;

use async_trait::async_trait;
use leat_channel::LogError;
use leat_plan::serving::{HAS_BEEN_READY, routing_of};
use leat_resources::kinds::serving::labels;
use leat_resources::{Admitted, ConditionState, Object, Status, Truth};
use leat_serving::Report;
use serde_json::json;
use tokio::sync::watch;

use crate::agent::{Runtime, pods};
use crate::context::Context;
use crate::reconciler::Agent;
use crate::reports::WorkloadReport;

const RESOURCES: &str = "ResourcesAvailable";
const HEALTHY: &str = "ContainerHealthy";

pub(crate) struct Revision(pub Arc<Runtime>);

#[async_trait]
impl Agent for Revision {
    type Report = WorkloadReport;

    async fn apply(&self, revision: &Admitted, context: &Context) -> WorkloadReport {
        let (runtime, label, routing) =
            (&self.0, revision.key().to_string(), routing_of(revision, context));
        let mut status = Status::default();
        if let Some(url) = runtime
            .settings
            .addresses
            .overridden(&revision.metadata.namespace, revision.label(labels::SERVICE))
        {
            let host = url.host_str().unwrap_or_default();
            let elsewhere = ConditionState::new(
                Truth::True,
                "ResolvedElsewhere",
                format!("--resolve leads to {host}, so it is not run"),
            );
            [RESOURCES, HEALTHY]
                .into_iter()
                .for_each(|condition| status.mark(condition, elsewhere.clone()));
            return WorkloadReport { status, pods: None, routing: None };
        }
        let planned =
            runtime.plan(context.resolver(), |planner| planner.revision(revision, &routing));
        // If planning fails, a Revision that is already running goes on with its last good spec.
        let workload = match &planned {
            Ok(spec) => Some(runtime.serving.run(&label, spec.clone())),
            Err(_) => runtime.serving.workload(&label),
        };
        let report = pods::observe(workload.as_ref(), context);
        match planned {
            Err(why) if workload.is_none() => {
                status.mark(
                    RESOURCES,
                    ConditionState::failed("CreateContainerConfigError", why.to_string()),
                );
                status
                    .mark(HEALTHY, ConditionState::unknown("Deploying", "it has not been started"));
            }
            planned => {
                set_health_conditions(
                    &mut status,
                    revision,
                    &report,
                    planned.as_ref().is_ok_and(|spec| spec.needs_initial_scale),
                );
                status.inform(
                    "ConfigurationCurrent",
                    ConditionState::of(&planned, "CreateContainerConfigError"),
                );
            }
        }
        describe(&mut status, revision, &report);
        let mut labels = revision.metadata.labels.clone();
        labels.remove(labels::ROUTING_STATE);
        labels.insert(labels::REVISION.into(), revision.metadata.name.clone());
        let pods = pods::of(revision, labels, revision.get("spec"), &report);
        WorkloadReport { status, pods: Some(pods), routing: Some(routing) }
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.serving.remove(&deleted.key().to_string());
        Ok(())
    }

    fn signal(&self) -> Option<watch::Receiver<()>> {
        Some(self.0.serving.news())
    }
}

fn has_been_ready(revision: &Object, report: &Report) -> bool {
    report.reached_initial_scale || revision.status.annotation(HAS_BEEN_READY).is_some()
}

fn set_health_conditions(
    status: &mut Status,
    revision: &Object,
    report: &Report,
    needs_initial_scale: bool,
) {
    let has_been_ready = has_been_ready(revision, report);
    for condition in [RESOURCES, HEALTHY] {
        let earlier = revision.status.condition_state(condition).filter(|_| !needs_initial_scale);
        let state = match earlier {
            _ if has_been_ready => ConditionState::TRUE,
            Some(earlier) => earlier.clone(),
            None if report.is_capped => {
                ConditionState::unknown("Deploying", "it waits for room under --max-instances")
            }
            None => ConditionState::unknown("Deploying", "it is starting"),
        };
        status.mark(condition, state);
    }
    if let Some(trouble) = &report.trouble {
        status.mark(
            if trouble.reason.is_the_program() { HEALTHY } else { RESOURCES },
            ConditionState::failed(&trouble.reason.to_string(), &trouble.message),
        );
    }
}

fn describe(status: &mut Status, revision: &Object, report: &Report) {
    let ready = pods::ready_count(report);
    let active = match (ready, report.desired) {
        (1.., _) => ConditionState::TRUE,
        (0, 1..) => ConditionState::unknown("Queued", "requests wait while an instance starts"),
        (0, 0) => ConditionState::failed("NoTraffic", "it is at zero until a request comes"),
    };
    status.inform("Active", active);
    status.inform("WithinInstanceLimit", pods::within_limit(report));
    status.set("actualReplicas", ready);
    status.set("desiredReplicas", report.desired);
    if has_been_ready(revision, report) {
        status.annotate(HAS_BEEN_READY, "true");
    }
    let name = revision.get("spec.containers").map(|all| &all[0]["name"]);
    let containers = match &report.image {
        Some(image) => json!([{"name": name, "imageDigest": image.digest, "imageID": image.id}]),
        None => revision
            .status
            .fields
            .get("containerStatuses")
            .cloned()
            .unwrap_or(json!([{"name": name}])),
    };
    status.set("containerStatuses", containers);
}
