//! Serves the `log` subresource. A Pod's log is as in Kubernetes. Any other resource that runs
//! programs has one too, which merges the output of its instances.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Query;
use axum::http::Uri;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use leat_resources::kinds::serving::labels;
use leat_resources::kinds::{
    CONFIGURATION, CONTAINER_SOURCE, DEPLOYMENT, JOB, JOB_SINK, KNATIVE_SERVICE, POD, REVISION,
};
use leat_resources::{Key, Kind, Object, Role};
use leat_serving::{Line, Origin};
use serde::Deserialize;
use tokio::time::timeout;

use super::{Api, ApiError};
use crate::store::StoreError;

/// How soon a follower notices that its resource has gone.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Options {
    container: String,
    follow: bool,
    previous: bool,
    timestamps: bool,
    tail_lines: Option<usize>,
    since_seconds: Option<u32>,
    since_time: Option<Timestamp>,
    /// Starts each line with the name of its instance. Kubernetes does not have this option.
    prefix: bool,
}

struct Reader {
    api: Arc<Api>,
    key: Key,
    options: Options,
    /// The number of the last line that was read from each workload.
    read: HashMap<Key, u64>,
}

pub(super) fn serve(api: Arc<Api>, key: Key, uri: &Uri) -> Result<Response, ApiError> {
    if !key.kind.has(Role::RunsPrograms) {
        return Err(ApiError::bad_request(format!("{key} runs no program, so it has no log")));
    }
    let Query(options) =
        Query::try_from_uri(uri).map_err(|error| ApiError::bad_request(error.body_text()))?;
    let (printed, stop) = (api.serving.printed(), api.cancellation());
    let mut reader = Reader { api, key, options, read: HashMap::new() };
    let mut lines = reader.new_lines().ok_or_else(|| StoreError::NotFound(reader.key.clone()))?;
    let options = &reader.options;
    let ago =
        options.since_seconds.map(|seconds| Timestamp::now() - Duration::from_secs(seconds.into()));
    lines.retain(|line| Some(line.at) >= ago.or(options.since_time));
    lines.drain(..lines.len().saturating_sub(options.tail_lines.unwrap_or(usize::MAX)));
    let first = reader.text(&lines);
    let rest = stream::unfold((reader, printed), async |(mut reader, mut printed)| {
        while reader.options.follow {
            let _ = timeout(POLL_INTERVAL, printed.changed()).await;
            let lines = reader.new_lines()?;
            if !lines.is_empty() {
                return Some((reader.text(&lines), (reader, printed)));
            }
        }
        None
    });
    let all = stream::iter([first])
        .chain(rest.take_until(stop.cancelled_owned()))
        .map(Ok::<_, Infallible>);
    Ok(([(CONTENT_TYPE, "text/plain; charset=utf-8")], Body::from_stream(all)).into_response())
}

/// The Revision, Deployment or Job that a Pod is an instance of.
pub(super) fn owner_of(pod: &Object) -> Option<Key> {
    let owner = pod.metadata.owner_references.first()?;
    Some(Key::new(
        Kind::find(&owner.api_version, &owner.kind)?,
        &pod.metadata.namespace,
        &owner.name,
    ))
}

impl Reader {
    /// Returns the lines printed since the last call, or `None` once the resource is gone.
    fn new_lines(&mut self) -> Option<Vec<Line>> {
        let object = self.api.store.get(&self.key)?;
        let (mut lines, earlier) = (Vec::new(), std::mem::take(&mut self.read));
        for key in self.workloads(&object) {
            let after = earlier.get(&key).copied().unwrap_or(0);
            let new = self
                .api
                .serving
                .workload(&key.to_string())
                .map(|workload| workload.output.after(after));
            self.read
                .insert(key, new.iter().flatten().next_back().map_or(after, |line| line.number));
            lines.extend(new.into_iter().flatten());
        }
        if object.kind == &POD {
            let restarts = object.status.fields["containerStatuses"][0]["restartCount"]
                .as_u64()
                .unwrap_or(0) as u32;
            let is_wanted = |run: u32| {
                if self.options.previous { run + 1 == restarts } else { run >= restarts }
            };
            let is_of_container = |name: &str| {
                [name, &self.options.container].contains(&"") || name == self.options.container
            };
            lines.retain(|Line { origin, .. }| {
                *origin.instance == self.key.name
                    && is_wanted(origin.run)
                    && is_of_container(&origin.container)
            });
        }
        lines.sort_by_key(|line| line.at);
        Some(lines)
    }

    fn workloads(&self, object: &Object) -> Vec<Key> {
        let Key { kind, namespace, name } = &self.key;
        let is_child = |other: &Arc<Object>| {
            other.is_owned_by(object)
                || (*kind == &KNATIVE_SERVICE && other.label(labels::SERVICE) == name)
        };
        let children = |kind| {
            self.api
                .store
                .list(kind, Some(namespace))
                .0
                .into_iter()
                .filter(is_child)
                .map(|child| child.key())
        };
        match *kind {
            kind if kind == &POD => owner_of(object).into_iter().collect(),
            kind if kind == &JOB_SINK => children(&JOB).collect(),
            kind if kind == &CONTAINER_SOURCE => children(&DEPLOYMENT).collect(),
            kind if kind == &KNATIVE_SERVICE || kind == &CONFIGURATION => {
                children(&REVISION).collect()
            }
            _ => vec![self.key.clone()],
        }
    }

    fn text(&self, lines: &[Line]) -> String {
        let show = |line: &Line| {
            let Origin { instance, container, .. } = &line.origin;
            let slash = if container.is_empty() { "" } else { "/" };
            let prefix = self.options.prefix.then(|| format!("[{instance}{slash}{container}] "));
            let time = self.options.timestamps.then(|| format!("{:.9} ", line.at));
            format!("{}{}{}\n", prefix.unwrap_or_default(), time.unwrap_or_default(), line.text)
        };
        lines.iter().map(show).collect()
    }
}
