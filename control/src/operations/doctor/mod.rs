//! Walks the path that an operator would. It sends no event and changes nothing.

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

/// What passes within this time was only a change under way.
const SECOND_LOOK: Duration = Duration::from_millis(1500);

#[derive(Debug, Serialize)]
struct Finding {
    plane: &'static str,
    /// What kind of trouble it is, for programs.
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

/// A command of Leat's about that resource, with its namespace where that is needed.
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
            tokio::time::sleep(SECOND_LOOK).await;
            let mut second = control().await;
            second.retain(|own| first.iter().any(|earlier| earlier.is_like(own)));
            second
        };
        let (mut control, data) = tokio::join!(lasting, self.examine_data_plane(namespace));
        // A complaint about the files may quote a URL, and the read-only token can ask for it.
        control.iter_mut().for_each(|finding| finding.cause = masked(&finding.cause));
        for finding in control.iter().chain(&data) {
            reporter.item(finding).await;
        }
        let places = self.places(namespace);
        let subscribers: usize = places.iter().map(|place| place.channel.subscribers().len()).sum();
        let services = self.store.list(&leat_resources::kinds::KNATIVE_SERVICE, namespace).0.len();
        Ok(json!({
            "findings": control.len() + data.len(),
            "channels": places.len(),
            "subscribers": subscribers,
            "services": services,
        }))
    }
}
