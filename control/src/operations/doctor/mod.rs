//! Runs the checks that an operator would make by hand. It sends no event and changes nothing.

mod control_plane;
mod data_plane;
mod drift;
mod sources;

use std::time::Duration;

use leat_resources::Key;
use serde::Serialize;
use serde_json::json;

use super::open_channels::{Scope, short_name};
use super::{Operations, Outcome, Reporter};
use crate::redaction::masked;

/// Control-plane findings are checked again after this delay. One that has gone by then was only a
/// change in progress.
const RECHECK_DELAY: Duration = Duration::from_millis(1500);

#[derive(Debug, Serialize)]
struct Finding {
    plane: &'static str,
    /// The kind of problem, as a name that programs can match on.
    check: &'static str,
    namespace: String,
    resource: String,
    cause: String,
    next: String,
}

impl Finding {
    fn control(
        key: &Key,
        check: &'static str,
        cause: impl Into<String>,
        next: impl Into<String>,
    ) -> Self {
        let (namespace, resource) = (key.namespace.clone(), short_name(key));
        Self {
            plane: "control",
            check,
            namespace,
            resource,
            cause: cause.into(),
            next: next.into(),
        }
    }

    fn data(
        key: &Key,
        check: &'static str,
        cause: impl Into<String>,
        next: impl Into<String>,
    ) -> Self {
        Self { plane: "data", ..Self::control(key, check, cause, next) }
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.check, &self.namespace, &self.resource)
            == (other.check, &other.namespace, &other.resource)
    }
}

/// Formats a `leat` command for a resource, with `-n` if the namespace needs it.
fn command(words: &str, name: &str, namespace: &str) -> String {
    let flag = if matches!(namespace, "default" | "") {
        String::new()
    } else {
        format!(" -n {namespace}")
    };
    format!("`leat {words} {name}{flag}`")
}

impl Operations {
    pub(super) async fn doctor(&self, scope: Scope, reporter: &Reporter) -> Outcome {
        let namespace = scope.namespace.as_deref();
        let control = async || {
            let mut findings = self.examine_resources(namespace);
            findings.extend(self.examine_files(namespace).await);
            findings
        };
        let lasting = async {
            let first = control().await;
            if first.is_empty() {
                return first;
            }
            tokio::time::sleep(RECHECK_DELAY).await;
            let mut second = control().await;
            second.retain(|finding| first.iter().any(|earlier| earlier.is_like(finding)));
            second
        };
        let (mut control, data) = tokio::join!(lasting, self.examine_data_plane(namespace));
        // A finding about the files may quote a URL with a password, and the read-only token can
        // run the doctor.
        control.iter_mut().for_each(|finding| finding.cause = masked(&finding.cause));
        for finding in control.iter().chain(&data) {
            reporter.item(finding).await;
        }
        let open_channels = self.open_channels(namespace);
        let subscribers: usize =
            open_channels.iter().map(|open_channel| open_channel.channel.subscribers().len()).sum();
        let services = self.store.list(&leat_resources::kinds::KNATIVE_SERVICE, namespace).0.len();
        Ok(json!({
            "findings": control.len() + data.len(),
            "channels": open_channels.len(),
            "subscribers": subscribers,
            "services": services,
        }))
    }
}
