//! Watches: one JSON event on each line, read from the store's history at the client's pace.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use leat_resources::Object;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Api, ApiError, ResourceRequest, table};
use crate::store::Change;

/// How long a watch lasts if the client sets no timeout. Clients start a new watch when one ends.
const LONGEST_SECONDS: u32 = 3600;

enum Pending {
    Object(&'static str, Arc<Object>),
    EndOfInitialEvents,
}

struct Watch {
    api: Arc<Api>,
    request: ResourceRequest,
    /// The revision that the watch has reached, or `None` once the watch has expired.
    revision: Option<u64>,
    pending: VecDeque<Pending>,
}

pub(super) fn serve(api: Arc<Api>, request: ResourceRequest) -> Result<Response, ApiError> {
    let options = &request.options;
    let from = match options.resource_version.as_str() {
        "" | "0" => None,
        text => Some(
            text.parse()
                .map_err(|_| ApiError::bad_request(format!("{text:?} is no resourceVersion")))?,
        ),
    };
    let (objects, now) = api.store.list(request.kind, request.namespace.as_deref());
    let (mut pending, mut revision) = (VecDeque::new(), from.unwrap_or(now));
    if options.send_initial_events.unwrap_or(from.is_none()) {
        let selected = objects.iter().filter_map(|object| request.select(object));
        pending.extend(selected.map(|object| Pending::Object("ADDED", object)));
        pending.extend(options.send_initial_events.map(|_| Pending::EndOfInitialEvents));
        revision = now;
    }
    let seconds = options.timeout_seconds.filter(|seconds| *seconds > 0).unwrap_or(LONGEST_SECONDS);
    let end = timeout(Duration::from_secs(seconds.into()), api.cancellation().cancelled_owned());
    let watch = Watch { api, request, revision: Some(revision), pending };
    let lines = stream::unfold(watch, |mut watch| async {
        let event = watch.next().await?;
        Some((Ok::<_, Infallible>(format!("{event}\n")), watch))
    });
    Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(lines.take_until(end)))
        .into_response())
}

impl Watch {
    async fn next(&mut self) -> Option<Value> {
        loop {
            let revision = self.revision?;
            let (kind, object) = match self.pending.pop_front() {
                Some(Pending::Object(kind, object)) => (kind, table::one(&self.request, &object)),
                Some(Pending::EndOfInitialEvents) => {
                    let annotations = json!({"k8s.io/initial-events-end": "true"});
                    let metadata = json!({
                        "resourceVersion": revision.to_string(),
                        "annotations": annotations,
                    });
                    let ResourceRequest { api_version, kind, .. } = &self.request;
                    (
                        "BOOKMARK",
                        json!({"apiVersion": api_version, "kind": kind.name, "metadata": metadata}),
                    )
                }
                None => match self.api.store.changes_after(revision).await {
                    Ok(changes) => {
                        changes.iter().for_each(|change| self.note(change));
                        continue;
                    }
                    Err(_) => {
                        self.revision = None;
                        let message = format!("too old resource version: {revision}");
                        ("ERROR", ApiError::new(StatusCode::GONE, "Expired", message).to_json())
                    }
                },
            };
            return Some(json!({"type": kind, "object": object}));
        }
    }

    /// Queues the event for a change. A resource that enters the selection counts as added, and one
    /// that leaves it as deleted.
    fn note(&mut self, change: &Change) {
        self.revision = Some(change.revision);
        let selected = |object: &Option<Arc<Object>>| self.request.select(object.as_ref()?);
        self.pending.push_back(match (selected(&change.before), selected(&change.after)) {
            (None, None) => return,
            (None, Some(after)) => Pending::Object("ADDED", after),
            (Some(_), Some(after)) => Pending::Object("MODIFIED", after),
            (Some(mut last), None) => {
                Arc::make_mut(&mut last).metadata.resource_version = change.revision.to_string();
                Pending::Object("DELETED", last)
            }
        });
    }
}
