use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use leat_channel::LogError;
use leat_resources::kinds::JOB_SINK;
use leat_resources::kinds::jobs::{COMPLETE, FAILED, JobSpec, SINK_LABEL};
use leat_resources::{Admitted, ConditionState, Key, Object, Status, Truth, now};
use leat_serving::{FailureReason, Report, WorkloadFailure};
use leat_sources::SINK;
use tokio::sync::watch;

use crate::agent::{Runtime, pods};
use crate::context::Context;
use crate::reconciler::Agent;
use crate::reports::{JobReport, WorkloadReport};

/// The condition that is false while the Job cannot run, or has failed with no dead letter to tell of it.
const HEALTHY: &str = "Healthy";

pub(crate) struct Job(pub Arc<Runtime>);

#[async_trait]
impl Agent for Job {
    type Report = JobReport;

    async fn apply(&self, job: &Admitted, context: &Context) -> JobReport {
        let (runtime, key, spec) = (&self.0, job.key(), JobSpec::of(job).unwrap_or_default());
        let (requests, asked_for) = (runtime.job_requests.clone(), key.clone());
        let is_wanted = context.observe(move || requests.get(&asked_for).is_some());
        let sink = job
            .metadata
            .labels
            .get(SINK_LABEL)
            .map(|name| Key::new(&JOB_SINK, &key.namespace, name));
        // A JobSink that has drained leaves behind the Jobs that it made meanwhile.
        let is_orphan = sink.is_some() && job.metadata.owner_references.is_empty();
        if job.job_outcome().is_some() || is_orphan {
            let is_expired = is_orphan || (!is_wanted && has_expired(job, &spec, context));
            let mut status = job.status.clone();
            status
                .conditions
                .retain(|condition| [COMPLETE, FAILED, HEALTHY].contains(&&*condition.name));
            return JobReport {
                workload: WorkloadReport { status, pods: None, routing: None },
                is_expired,
            };
        }
        let (label, request) = (key.to_string(), runtime.job_requests.get(&key));
        let mut planned = Ok(());
        // After a restart, the Job waits until its event is delivered again.
        if sink.is_none() || request.is_some() {
            let event = request.as_ref().map(|request| &*request.event);
            planned = runtime
                .plan(context.resolver(), |planner| planner.job(job, event))
                .map(|spec| drop(runtime.serving.run(&label, spec)));
        }
        let workload = runtime.serving.workload(&label);
        let mut report = pods::observe(workload.as_ref(), context);
        if let (Err(why), None, Some(deadline)) = (&planned, &workload, spec.deadline(job))
            && context.observe(move || Timestamp::now() >= deadline)
        {
            let message = format!("it could not start within its activeDeadlineSeconds: {why}");
            report.job.outcome =
                Some(Err(WorkloadFailure::new(FailureReason::DeadlineExceeded, message)));
        }
        // A redrive that a restart has cut short leaves a Job whose event does not come again.
        let mut is_expired = false;
        if let (Some(channel), None, None) =
            (sink.as_ref().and_then(|sink| runtime.channel(sink)), &request, &workload)
        {
            is_expired = channel.is_drained(&SINK.into()).await.unwrap_or(false)
                && runtime.job_requests.get(&key).is_none();
            context.retry();
        }
        let mut status = status_of(job, &report, sink.is_some());
        if planned.is_err() && report.job.outcome.is_none() {
            status.mark(HEALTHY, ConditionState::of(&planned, "CreateContainerConfigError"));
        }
        let pods =
            Some(pods::of(job, spec.pod_labels(job), job.get("spec.template.spec"), &report));
        // What follows from the outcome is done once that is stored.
        let has_ended = report.job.outcome.is_some();
        context.recheck_when(move || has_ended);
        JobReport { workload: WorkloadReport { status, pods, routing: None }, is_expired }
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.0.serving.remove(&deleted.key().to_string());
        Ok(())
    }

    fn signal(&self) -> Option<watch::Receiver<()>> {
        Some(self.0.serving.news())
    }
}

fn has_expired(job: &Object, spec: &JobSpec, context: &Context) -> bool {
    let ended = [COMPLETE, FAILED].iter().find_map(|name| job.status.condition(name));
    let expiry = spec.ttl_seconds_after_finished.zip(ended).and_then(|(seconds, ended)| {
        ended.last_transition_time.checked_add(Duration::from_secs(seconds.into())).ok()
    });
    expiry.is_some_and(|expiry| context.observe(move || Timestamp::now() >= expiry))
}

fn status_of(job: &Object, report: &Report, has_sink: bool) -> Status {
    let mut status = Status::default();
    status.set("startTime", job.metadata.creation_timestamp.unwrap_or_else(now).to_string());
    status.set("failed", job.status.number("failed").max(report.job.failures.into()));
    let trouble = match &report.job.outcome {
        None => {
            status.set("active", usize::from(!report.instances.is_empty()));
            report.trouble.as_ref()
        }
        Some(Ok(())) => {
            status.set("succeeded", 1);
            status.set("completionTime", now().to_string());
            status.inform(COMPLETE, ConditionState::TRUE);
            None
        }
        Some(Err(failure)) => {
            status.inform(
                FAILED,
                ConditionState::new(Truth::True, &failure.reason.to_string(), &failure.message),
            );
            Some(failure).filter(|_| !has_sink)
        }
    };
    let failed = trouble
        .map(|trouble| ConditionState::failed(&trouble.reason.to_string(), &trouble.message));
    status.mark(HEALTHY, failed.unwrap_or(ConditionState::TRUE));
    status
}
