use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::kinds::REVISION;
use leat_resources::kinds::serving::marks;
use leat_resources::{ConditionState, Kind, Object, Status, Truth};
use leat_serving::Report;
use serde_json::json;
use tokio::sync::watch;

use super::pods;
use crate::plan::serving::{HAS_BEEN_READY, Routing, routing_of};
use crate::reconcile::{Cluster, ReconcileContext, Reconciler, Runtime};
use crate::store;

const RESOURCES: &str = "ResourcesAvailable";
const HEALTHY: &str = "ContainerHealthy";

pub(in super::super) struct Revision(pub Arc<Runtime>);

#[async_trait]
impl Reconciler for Revision {
    fn kind(&self) -> &'static Kind {
        &REVISION
    }

    async fn reconcile(&self, revision: &Arc<Object>, context: &ReconcileContext) -> Status {
        let (runtime, label, routing) =
            (&self.0, revision.key().to_string(), routing_of(revision, context));
        let mut status = Status::default();
        if let Some(url) = runtime
            .settings
            .addresses
            .overridden(&revision.metadata.namespace, revision.label(marks::SERVICE))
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
            return status;
        }
        let planned = runtime.plan(context, |planner| planner.revision(revision, &routing));
        // If planning fails, a Revision that is already running goes on with its last good spec.
        let workload = match &planned {
            Ok(spec) => Some(runtime.serving.run(&label, spec.clone())),
            Err(_) => runtime.serving.workload(&label),
        };
        let report = workload.as_ref().map(|workload| workload.report()).unwrap_or_default();
        match planned {
            Err(why) if workload.is_none() => {
                status.mark(RESOURCES, ConditionState::failed("CreateContainerConfigError", why));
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
        labels.remove(marks::ROUTING_STATE);
        labels.insert(marks::REVISION.into(), revision.metadata.name.clone());
        tokio::join!(
            pods::show(revision, labels, revision.get("spec"), &report, context),
            mark_routing(revision, &routing, context)
        );
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &ReconcileContext) -> Result<(), String> {
        self.0.serving.remove(&deleted.key().to_string());
        Ok(())
    }

    fn is_stale(&self, object: &Object, _: &dyn Cluster) -> bool {
        self.0.workload_changed(object)
    }

    fn stale_signal(&self) -> Option<watch::Receiver<()>> {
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
        let is_the_program = trouble.reason.starts_with("ExitCode")
            || matches!(&*trouble.reason, "Unhealthy" | "ContainerMissing");
        status.mark(
            if is_the_program { HEALTHY } else { RESOURCES },
            ConditionState::failed(&trouble.reason, &trouble.message),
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

/// Sets the label and annotations with which Knative says whether a Revision is in use.
async fn mark_routing(revision: &Arc<Object>, routing: &Routing, context: &ReconcileContext) {
    let state = match (routing.routes.is_empty(), routing.is_pending) {
        (false, _) => "active",
        (true, true) => "pending",
        (true, false) => "reserve",
    };
    let (routes, has_changed) =
        (routing.routes.join(","), revision.label(marks::ROUTING_STATE) != state);
    if !has_changed && revision.annotation(marks::ROUTES).unwrap_or_default() == routes {
        return;
    }
    let mut annotations = vec![(marks::ROUTES, routes)];
    annotations
        .extend(has_changed.then(|| (marks::ROUTING_STATE_MODIFIED, store::now().to_string())));
    if context
        .cluster
        .set_marks(revision.clone(), vec![(marks::ROUTING_STATE, state.to_owned())], annotations)
        .await
        .is_err()
    {
        context.retry();
    }
}
