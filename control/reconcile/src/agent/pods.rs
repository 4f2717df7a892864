//! Shows a workload's instances as Pods, so that kubectl can list them and read their output.

use std::collections::BTreeMap;
use std::sync::Arc;

use leat_resources::kinds::POD;
use leat_resources::{ConditionState, Key, Object};
use leat_serving::{FailureReason, InstanceReport, Phase, Report, Workload};
use serde_json::{Value, json};

use crate::context::Context;

/// Returns the workload's report, and has its resource reconciled when that changes.
pub(super) fn observe(workload: Option<&Arc<Workload>>, context: &Context) -> Report {
    let Some(workload) = workload else { return Report::default() };
    let (report, workload) = (workload.report(), Arc::downgrade(workload));
    context.recheck_when(move || {
        workload.upgrade().is_some_and(|workload| workload.has_report_changed())
    });
    report
}

/// Returns a Pod for each instance. `spec` is the pod spec as it was written.
pub(super) fn of(
    owner: &Object,
    labels: BTreeMap<String, String>,
    spec: Option<&Value>,
    report: &Report,
) -> Vec<Object> {
    let given = spec.and_then(|spec| spec["containers"].as_array()).into_iter().flatten();
    let containers = Vec::from_iter(given.map(|container| {
        json!({
         "name": container["name"].as_str().unwrap_or("container"),
         "image": container["image"].as_str().unwrap_or_default(),
         "ports": container["ports"].as_array().cloned().unwrap_or_default(),
        })
    }));
    let pod = |instance: &InstanceReport| {
        let mut pod = Object::new(&Key::new(&POD, &owner.metadata.namespace, &instance.name));
        pod.metadata.owner_references.push(owner.as_owner());
        pod.metadata.labels.clone_from(&labels);
        pod.content.insert("spec".into(), json!({"containers": containers}));
        let code = match instance.last_end.as_ref().map(|end| end.reason) {
            Some(FailureReason::ExitCode(code)) => code,
            _ => 1,
        };
        let terminated = |reason: &str| json!({"terminated": {"reason": reason, "exitCode": code}});
        let (reason, state) = match instance.phase {
            Phase::Starting | Phase::Ready => ("", json!({"running": {}})),
            Phase::Terminating => ("Terminating", json!({"running": {}})),
            Phase::Succeeded => ("Completed", terminated("Completed")),
            Phase::Failed => ("Error", terminated("Error")),
            Phase::BackingOff => {
                ("CrashLoopBackOff", json!({"waiting": {"reason": "CrashLoopBackOff"}}))
            }
        };
        let is_ready = instance.phase == Phase::Ready;
        pod.status.mark(
            "ContainersReady",
            if is_ready { ConditionState::TRUE } else { ConditionState::failed(reason, "") },
        );
        pod.status.set(
            "phase",
            match instance.phase {
                Phase::Succeeded => "Succeeded",
                Phase::Failed => "Failed",
                _ => "Running",
            },
        );
        let status = |container: &Value| {
            json!({
                        "name": container["name"],
                        "image": container["image"],
                        "imageID": "",
                "ready": is_ready,
                        "restartCount": instance.restarts,
                        "state": state,
            })
        };
        pod.status.set("containerStatuses", Value::from_iter(containers.iter().map(status)));
        pod
    };
    report.instances.iter().map(pod).collect()
}

pub(super) fn ready_count(report: &Report) -> usize {
    report.instances.iter().filter(|instance| instance.phase == Phase::Ready).count()
}

/// Returns a condition that is false while `--max-instances` keeps instances from starting.
pub(super) fn within_limit(report: &Report) -> ConditionState {
    if !report.is_capped {
        return ConditionState::TRUE;
    }
    ConditionState::failed(
        "InstanceLimit",
        "the server runs as many instances as it may; raise --max-instances",
    )
}
