//! The operations that list and cancel jobs.

use serde::Deserialize;
use serde_json::json;

use crate::jobs::Job;
use crate::open_channels::Scope;
use crate::{Operations, Outcome, Reporter};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CancelRequest {
    namespace: Option<String>,
    subscriber: String,
    /// With `None`, both kinds are cancelled.
    job: Option<Job>,
}

impl Operations {
    pub(crate) async fn jobs(&self, scope: Scope, reporter: &Reporter) -> Outcome {
        for job in self.repairs.all(scope.namespace.as_deref()) {
            reporter.item(job).await;
        }
        Ok(json!({}))
    }

    pub(crate) async fn cancel(&self, request: CancelRequest) -> Outcome {
        let (namespace, name) =
            (request.namespace.as_deref().unwrap_or("default"), &request.subscriber);
        let mut cancelled = Vec::new();
        if request.job != Some(Job::Redrive)
            && self.repairs.abandon(Job::Replay, namespace, name).await
        {
            cancelled.push(Job::Replay);
        }
        if request.job != Some(Job::Replay) && self.cancel_redrive(namespace, name).await? {
            cancelled.push(Job::Redrive);
        }
        if cancelled.is_empty() {
            return Err(format!("{name} has no such job here; see `leat jobs`").into());
        }
        Ok(json!({"cancelled": cancelled}))
    }
}
