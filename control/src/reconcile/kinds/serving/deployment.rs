use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::kinds::DEPLOYMENT;
use leat_resources::kinds::workloads::DeploymentSpec;
use leat_resources::{Kind, Object, Status, Verdict};
use leat_serving::{Entrance, Phase, Report, Split};
use tokio::sync::watch;

use super::pods;
use crate::plan::NOT_SELECTED;
use crate::plan::serving::deployment_entrance;
use crate::reconcile::{Cluster, Pass, Reconciler, Runtime};

pub(in super::super) struct Deployment(pub Arc<Runtime>);

#[async_trait]
impl Reconciler for Deployment {
    fn kind(&self) -> &'static Kind {
        &DEPLOYMENT
    }

    async fn reconcile(&self, deployment: &Arc<Object>, pass: &Pass) -> Status {
        let (serving, label) = (&self.0.serving, deployment.key().to_string());
        let refusal = match self.0.plan(pass, |planner| planner.deployment(deployment)) {
            Some(Ok(spec)) => {
                let split = Arc::new(Split(vec![(serving.run(&label, spec), 100)]));
                let name = deployment_entrance(&deployment.key());
                serving
                    .set_route(&label, vec![Entrance { name, host: None, is_tag: false, split }]);
                None
            }
            // If it runs, it goes on as it was.
            Some(Err(why)) => Some(Verdict::failed("CreateContainerConfigError", why)),
            None => {
                self.stop(deployment);
                Some(Verdict::failed("NotSelected", NOT_SELECTED))
            }
        };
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
            pass,
        )
        .await;
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Pass) -> Result<(), String> {
        self.stop(deleted);
        Ok(())
    }

    fn is_stale(&self, object: &Object, _: &dyn Cluster) -> bool {
        self.0.workload_has_news(object)
    }

    fn news(&self) -> Option<watch::Receiver<()>> {
        Some(self.0.serving.news())
    }
}

impl Deployment {
    fn stop(&self, deployment: &Object) {
        let label = deployment.key().to_string();
        self.0.serving.set_route(&label, Vec::new());
        self.0.serving.remove(&label);
    }
}

fn availability(report: &Report, wanted: usize) -> Verdict {
    match (&report.trouble, pods::ready_count(report)) {
        (_, ready) if ready >= wanted => Verdict::TRUE,
        (Some(trouble), _) => Verdict::failed(&trouble.reason, &trouble.message),
        (None, ready) => Verdict::unknown(
            "MinimumReplicasUnavailable",
            format!("{ready} of {wanted} instances are ready"),
        ),
    }
}

fn progress(report: &Report) -> Verdict {
    let failing = report.instances.iter().find(|own| own.phase == Phase::BackingOff);
    failing.map_or(Verdict::TRUE, |own| {
        Verdict::failed("CrashLoopBackOff", format!("{} has ended; see `leat logs`", own.name))
    })
}
