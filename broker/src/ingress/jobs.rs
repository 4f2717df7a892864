//! The address at which a producer asks what has become of an event's Job.

use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use leat_event::Event;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{Ingress, Problem};
use crate::channel::{IngressPolicy, JobState, JobTracker};
use crate::endpoint::Endpoint;

const SINKS: &str = "/jobsinks";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// The path is the one that Knative uses.
pub(super) fn status_path(jobs: &dyn JobTracker, event: &Event) -> String {
    let ((namespace, name), source, id) =
        (jobs.sink(), event.text("source").unwrap_or_default(), event.id());
    let (source, id) = (utf8_percent_encode(&source, ESCAPED), utf8_percent_encode(&id, ESCAPED));
    format!("/namespaces/{namespace}/name/{name}/sources/{source}/ids/{id}")
}

impl Ingress {
    /// Returns `None` if the request is for something else.
    pub(super) async fn job_status(&self, head: &Parts) -> Option<Result<StatusCode, Problem>> {
        // A request for Knative's own host of JobSinks comes with their prefix.
        let path = head.uri.path().strip_prefix(SINKS).unwrap_or(head.uri.path());
        let (
            &Method::GET,
            ["", "namespaces", namespace, "name", name, "sources", source, "ids", id],
        ) = (&head.method, &Vec::from_iter(path.split('/'))[..])
        else {
            return None;
        };
        let Endpoint::Channel(channel) =
            self.plane.endpoint(&format!("{SINKS}/{namespace}/{name}"))?
        else {
            return None;
        };
        let IngressPolicy { guard, jobs, .. } = channel.ingress_policy.lock().clone();
        if let Err(refusal) = self.admit(guard.as_deref(), &head.headers, None).await {
            return Some(Err(refusal));
        }
        // This is asked first, since an event leaves the backlog only after its Job has been made.
        let is_idle = channel.is_drained(channel.subscribers().first()?).await.unwrap_or(false);
        let [source, id] = [source, id].map(|text| percent_decode_str(text).decode_utf8_lossy());
        Some(match jobs?.state(&source, &id) {
            Some(JobState::Complete) => Ok(StatusCode::OK),
            Some(JobState::Failed) => {
                Err(Problem::new(StatusCode::BAD_REQUEST, "the Job has failed"))
            }
            None if is_idle => Err(Problem::new(
                StatusCode::NOT_FOUND,
                "that event has no Job, or its Job has been deleted",
            )),
            Some(JobState::Running) | None => Ok(StatusCode::ACCEPTED),
        })
    }
}
