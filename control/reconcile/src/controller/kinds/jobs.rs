//! Makes a JobSink's Jobs, and deletes Jobs that have ended.

use async_trait::async_trait;
use leat_cluster::{Write, Writer};
use leat_plan::serving::new_job;
use leat_resources::kinds::JOB;
use leat_resources::{Admitted, Lookup, Status};

use super::workload::Workload;
use crate::context::Context;
use crate::reconciler::Controller;
use crate::reports::{JobReport, JobSinkReport};

/// A JobSink keeps this many Jobs that have ended, and so knows a repeat of their events.
const KEPT_JOBS: usize = 1000;

pub(crate) struct JobSink;

#[async_trait]
impl Controller for JobSink {
    type Report = JobSinkReport;

    async fn reconcile(
        &self,
        sink: &Admitted,
        JobSinkReport { mut status, wanted, awaited }: JobSinkReport,
        context: &Context,
        writer: &dyn Writer,
    ) -> Status {
        let mut ended = context.cache.children(sink);
        ended.retain(|job| job.kind == &JOB && job.job_outcome().is_some());
        ended.sort_by_key(|job| job.metadata.creation_timestamp);
        ended.truncate(ended.len().saturating_sub(KEPT_JOBS));
        ended.retain(|job| !awaited.contains(&job.key()));
        let mut writes =
            Vec::from_iter(ended.iter().map(|job| Write::Delete(job.object().clone())));
        for (key, replaced) in wanted {
            match context.get(&key) {
                Some(job) if Some(&job.metadata.uid) == replaced.as_ref() => {
                    writes.push(Write::Delete(job.object().clone()))
                }
                Some(_) => continue,
                None => {}
            }
            writes.push(Write::CreateChild {
                owner: sink.object().clone(),
                child: new_job(sink, &key),
            });
        }
        status.mark(
            "JobsCreated",
            context.condition_or_retry(&writer.write(writes).await, "CannotCreate"),
        );
        status
    }
}

pub(crate) struct Job;

#[async_trait]
impl Controller for Job {
    type Report = JobReport;

    async fn reconcile(
        &self,
        job: &Admitted,
        report: JobReport,
        context: &Context,
        writer: &dyn Writer,
    ) -> Status {
        if report.is_expired
            && writer.write(vec![Write::Delete(job.object().clone())]).await.is_err()
        {
            context.retry();
        }
        Workload.reconcile(job, report.workload, context, writer).await
    }
}
