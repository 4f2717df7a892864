//! Runs a Job's instances, one after another.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_platform::Backoff;
use tokio::time::sleep;

use super::{JobLimits, Workload};
use crate::instance::Instance;
use crate::runner::Runner;
use crate::{FailureReason, WorkloadFailure};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(360);
/// The report lists this many instances that have ended.
const KEPT_INSTANCES: usize = 7;

/// Returns once the Job has an outcome, or has been closed and has stopped.
pub(super) async fn complete(
    workload: &Workload,
    limits: JobLimits,
    prepare: impl Future<Output = Arc<dyn Runner>>,
) {
    workload.update_report(|report| report.job.failures = limits.failures);
    let given_up = workload.closed.child_token();
    let attempts = async {
        let runner = given_up.run_until_cancelled(prepare).await?;
        let (mut backoff, mut failures) =
            (Backoff::new(FIRST_RETRY, SLOWEST_RETRY), limits.failures);
        loop {
            let permit = given_up.run_until_cancelled(workload.shared.permits.acquire()).await?;
            let spec = workload.spec.borrow().clone();
            let instance = Instance::new(&spec.prefix, given_up.child_token());
            {
                let instances = &mut workload.state.lock().instances;
                instances.drain(..instances.len().saturating_sub(KEPT_INSTANCES - 1));
                instances.push(instance.clone());
            }
            let last = match instance.run_to_end(workload, &runner, &spec.program).await {
                Some(Ok(())) => return Some(Ok(())),
                Some(Err(failure)) => failure.message,
                None if given_up.is_cancelled() => return None,
                None => {
                    workload.state.lock().instances.pop();
                    "its Pod was deleted".into()
                }
            };
            drop(permit);
            failures += 1;
            if failures > limits.retries {
                let message = format!("{failures} run(s) failed; in the last, {last}");
                return Some(Err(WorkloadFailure::new(
                    FailureReason::BackoffLimitExceeded,
                    message,
                )));
            }
            workload.update_report(|report| report.job.failures = failures);
            given_up.run_until_cancelled(backoff.wait()).await?;
        }
    };
    let expiry = async {
        if let Some(deadline) = limits.deadline {
            sleep(deadline.duration_since(Timestamp::now()).try_into().unwrap_or_default()).await;
            given_up.cancel();
        }
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = attempts => outcome,
        never = expiry => never,
    };
    let late = || {
        Err(WorkloadFailure::new(
            FailureReason::DeadlineExceeded,
            "it has passed its activeDeadlineSeconds",
        ))
    };
    let outcome = outcome.or_else(|| (!workload.closed.is_cancelled()).then(late));
    workload.output.shorten();
    workload.update_report(|report| {
        report.job.failures += u32::from(matches!(outcome, Some(Err(_))));
        report.job.outcome = outcome;
    });
    // The program holds the event, which may be large.
    workload.spec.send_modify(|spec| Arc::make_mut(spec).program = Arc::default());
}
