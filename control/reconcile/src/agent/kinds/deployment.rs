use std::sync::Arc;

use async_trait::async_trait;
use leat_channel::LogError;
use leat_plan::NOT_SELECTED;
use leat_plan::serving::served_ports;
use leat_resources::kinds::workloads::DeploymentSpec;
use leat_resources::{Admitted, ConditionState, Object, Status};
use leat_serving::{Entrance, Phase, Report, Split};
use tokio::sync::watch;

use crate::agent::{Runtime, pods};
use crate::context::Context;
use crate::reconciler::Agent;
use crate::reports::WorkloadReport;

pub(crate) struct Deployment(pub Arc<Runtime>);

#[async_trait]
impl Agent for Deployment {
    type Report = WorkloadReport;

    async fn apply(&self, deployment: &Admitted, context: &Context) -> WorkloadReport {
        let (serving, label) = (&self.0.serving, deployment.key().to_string());
        let refusal =
            match self.0.plan(context.resolver(), |planner| planner.deployment(deployment)) {
                Some(Ok(spec)) => {
                    serving.run(&label, spec);
                    None
                }
                // A Deployment that is already running goes on with its last good spec.
                Some(Err(why)) => {
                    Some(ConditionState::failed("CreateContainerConfigError", why.to_string()))
                }
                None => {
                    self.stop(deployment);
                    Some(ConditionState::failed("NotSelected", NOT_SELECTED))
                }
            };
        self.open(deployment, context);
        let report = pods::observe(serving.workload(&label).as_ref(), context);
        let (spec, ready): (DeploymentSpec, _) = (deployment.spec(), pods::ready_count(&report));
        let mut status = Status::default();
        status.mark(
            "Available",
            refusal.unwrap_or_else(|| availability(&report, spec.replicas as usize)),
        );
        status.inform("Progressing", progress(&report));
        status.inform("WithinInstanceLimit", pods::within_limit(&report));
        status.set("replicas", report.instances.len());
        status.set("updatedReplicas", report.updated);
        status.set("readyReplicas", ready);
        status.set("availableReplicas", ready);
        let pods =
            pods::of(deployment, spec.pod_labels(), deployment.get("spec.template.spec"), &report);
        WorkloadReport { status, pods: Some(pods), routing: None }
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.stop(deleted);
        Ok(())
    }

    fn signal(&self) -> Option<watch::Receiver<()>> {
        Some(self.0.serving.news())
    }
}

impl Deployment {
    /// Routes the Services' ports to the workload. This is done even while the template cannot run,
    /// so that a port never goes on leading to its earlier target.
    fn open(&self, deployment: &Admitted, context: &Context) {
        let label = deployment.key().to_string();
        let Some(workload) = self.0.serving.workload(&label) else { return };
        let served = served_ports(deployment, context.resolver()).unwrap_or_default();
        let entrances = served.into_iter().map(|served| Entrance {
            name: served.entrance,
            host: None,
            is_tag: false,
            split: Arc::new(Split {
                shares: vec![(workload.clone(), 100)],
                port: Some(served.target),
                tags: None,
            }),
        });
        self.0.serving.set_route(&label, entrances.collect());
    }

    fn stop(&self, deployment: &Object) {
        let label = deployment.key().to_string();
        self.0.serving.set_route(&label, Vec::new());
        self.0.serving.remove(&label);
    }
}

fn availability(report: &Report, wanted: usize) -> ConditionState {
    match (&report.trouble, pods::ready_count(report)) {
        (_, ready) if ready >= wanted => ConditionState::TRUE,
        (Some(trouble), _) => ConditionState::failed(&trouble.reason.to_string(), &trouble.message),
        (None, ready) => ConditionState::unknown(
            "MinimumReplicasUnavailable",
            format!("{ready} of {wanted} instances are ready"),
        ),
    }
}

fn progress(report: &Report) -> ConditionState {
    let mut waiting = report
        .instances
        .iter()
        .filter(|instance| matches!(instance.phase, Phase::BackingOff | Phase::Starting));
    let failing = waiting.find_map(|instance| {
        Some(format!("{} has ended: {}", instance.name, instance.last_end.as_ref()?.message))
    });
    failing.map_or(ConditionState::TRUE, |why| ConditionState::failed("CrashLoopBackOff", why))
}
