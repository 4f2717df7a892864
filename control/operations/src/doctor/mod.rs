//! Runs the checks that an operator would make by hand. It sends no event and changes nothing.

mod control_plane;
mod data_plane;
mod finding;
mod sources;
mod subscribers;

use std::time::Duration;

use leat_channel::WarningKind;
use leat_resources::Lookup;
use serde_json::json;

pub use self::finding::Finding;
use self::finding::command;
use crate::names::short_name;
use crate::open_channels::Scope;
use crate::{Operations, Outcome, Reporter};
use leat_resources::redaction::masked;

/// Control-plane findings are checked again after this delay. One that has gone by then was only a
/// change in progress.
const RECHECK_DELAY: Duration = Duration::from_millis(1500);

impl Operations {
    fn differing_replicas(&self, namespace: Option<&str>) -> Vec<Finding> {
        let cause = "another replica has other Triggers or Subscriptions for it, so an event's fate depends on its partition";
        let next =
            "give every replica the same files, and make each pause or apply through every one";
        let disputes = self.disputes.lock();
        let keys =
            disputes.keys().filter(|key| namespace.is_none_or(|wanted| wanted == key.namespace));
        keys.map(|key| Finding::control(key, "rules", cause, next)).collect()
    }

    pub(super) async fn doctor(&self, scope: Scope, reporter: &Reporter) -> Outcome {
        let namespace = scope.namespace.as_deref();
        let control = async || {
            let mut findings = self.examine_resources(namespace);
            findings.extend(self.declarations.differences(namespace).await);
            findings.extend(self.differing_replicas(namespace));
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
        // These are risks and not faults, so they do not count as findings.
        let risks = open_channels.iter().flat_map(|open_channel| {
            let warnings = open_channel.channel.log().warnings().into_iter();
            let fragile = warnings.filter(|warning| warning.kind == WarningKind::Fragile);
            fragile.map(|warning| {
                Finding::data(&open_channel.key, "replicas", warning.cause, warning.next)
            })
        });
        let warnings = Vec::from_iter(risks);
        let subscribers: usize =
            open_channels.iter().map(|open_channel| open_channel.channel.subscribers().len()).sum();
        let services = self.cache.list(&leat_resources::kinds::KNATIVE_SERVICE, namespace).len();
        Ok(json!({
            "findings": control.len() + data.len(),
            "warnings": warnings,
            "channels": open_channels.len(),
            "subscribers": subscribers,
            "services": services,
        }))
    }
}
