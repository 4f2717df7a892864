use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::kinds::DEPLOYMENT;
use leat_resources::kinds::workloads::DeploymentSpec;
use leat_resources::{ConditionState, Kind, Object, Status};
use leat_serving::{Entrance, Phase, Report, Split};
use tokio::sync::watch;

use super::pods;
use crate::plan::NOT_SELECTED;
use crate::plan::serving::served_ports;
use crate::reconcile::{Cluster, ReconcileContext, Reconciler, Runtime};

pub(in super::super) struct Deployment(pub Arc<Runtime>);

#[async_trait]
impl Reconciler for Deployment {
    fn kind(&self) -> &'static Kind {
        &DEPLOYMENT
    }

    async fn reconcile(&self, deployment: &Arc<Object>, context: &ReconcileContext) -> Status {
        let (serving, label) = (&self.0.serving, deployment.key().to_string());
        let refusal = match self.0.plan(context, |planner| planner.deployment(deployment)) {
            Some(Ok(spec)) => {
                serving.run(&label, spec);
                None
            }
            // A Deployment that is already running goes on with its last good spec.
            Some(Err(why)) => Some(ConditionState::failed("CreateContainerConfigError", why)),
            None => {
                self.stop(deployment);
                Some(ConditionState::failed("NotSelected", NOT_SELECTED))
            }
        };
        self.open(deployment, context);
        let report = serving.workload(&label).map(|workload| workload.report()).unwrap_or_default();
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
        pods::show(
            deployment,
            spec.pod_labels(),
            deployment.get("spec.template.spec"),
            &report,
            context,
        )
        .await;
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &ReconcileContext) -> Result<(), String> {
        self.stop(deleted);
        Ok(())
    }

    fn is_stale(&self, object: &Object, _: &dyn Cluster) -> bool {
        self.0.workload_changed(object)
    }

    fn stale_signal(&self) -> Option<watch::Receiver<()>> {
        Some(self.0.serving.news())
    }
}

impl Deployment {
    /// Routes the Services' ports to the workload. This is done even while the template cannot run,
    /// so that a port never goes on leading to its earlier target.
    fn open(&self, deployment: &Object, context: &ReconcileContext) {
        let label = deployment.key().to_string();
        let Some(workload) = self.0.serving.workload(&label) else { return };
        let served = served_ports(deployment, self.0.resolver(context)).unwrap_or_default();
        let entrances = served.into_iter().map(|served| Entrance {
            name: served.entrance,
            host: None,
            is_tag: false,
            split: Arc::new(Split {
                shares: vec![(workload.clone(), 100)],
                port: Some(served.target),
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
        (Some(trouble), _) => ConditionState::failed(&trouble.reason, &trouble.message),
        (None, ready) => ConditionState::unknown(
            "MinimumReplicasUnavailable",
            format!("{ready} of {wanted} instances are ready"),
        ),
    }
}

fn progress(report: &Report) -> ConditionState {
    let failing = report.instances.iter().find(|instance| instance.phase == Phase::BackingOff);
    failing.map_or(ConditionState::TRUE, |instance| {
        ConditionState::failed(
            "CrashLoopBackOff",
            format!("{} has ended; see `leat logs`", instance.name),
        )
    })
}
