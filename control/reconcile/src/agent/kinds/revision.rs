use std::sync::Arc;

use async_trait::async_trait;
use leat_channel::LogError;
use leat_plan::serving::{HAS_BEEN_READY, pod_labels, routing_of};
use leat_resources::kinds::serving::labels;
use leat_resources::{Admitted, ConditionState, Object, Status, Truth};
use leat_serving::Report;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::agent::drift::CodeWatch;
use crate::agent::{Runtime, pods};
use crate::context::Context;
use crate::reconciler::Agent;
use crate::reports::WorkloadReport;

const RESOURCES: &str = "ResourcesAvailable";
const HEALTHY: &str = "ContainerHealthy";

pub(crate) struct Revision(Arc<Runtime>, CodeWatch);

impl Revision {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self(runtime, CodeWatch::default())
    }
}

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
        self.1.report(&mut status, revision, context).await;
        let pods = pods::of(revision, pod_labels(revision), revision.get("spec"), &report);
        WorkloadReport { status, pods: Some(pods), routing: Some(routing) }
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.serving.remove(&deleted.key().to_string());
        self.0.serving.remove_snapshot(&deleted.metadata.uid).await;
        self.1.forget(deleted);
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
            None => ConditionState::unknown(
                "Deploying",
                match &report.probe_failure {
                    Some(why) => format!("it is starting, and {why}"),
                    None => "it is starting".into(),
                },
            ),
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
    for (field, list) in
        [("containerStatuses", "spec.containers"), ("initContainerStatuses", "spec.initContainers")]
    {
        let Some(containers) = revision.get(list).and_then(Value::as_array) else { continue };
        let describe = |container: &Value| match report
            .images
            .iter()
            .find(|(name, _)| container["name"] == *name)
        {
            Some((name, image)) => {
                json!({"name": name, "imageDigest": image.digest, "imageID": image.id})
            }
            None => json!({"name": container["name"]}),
        };
        let earlier = revision.status.fields.get(field).filter(|_| report.images.is_empty());
        status.set(
            field,
            earlier.cloned().unwrap_or_else(|| containers.iter().map(describe).collect()),
        );
    }
}
