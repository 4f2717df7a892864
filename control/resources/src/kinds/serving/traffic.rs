use std::collections::BTreeSet;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::fields::names::check_host_label;
use crate::serving_config::parse_duration;
use crate::{FieldPath, Object, Report};

pub const ROLLOUT_DURATION: &str = "serving.knative.dev/rollout-duration";
/// The field in the status of a Route and its Service that lists the Revisions that a rollback must
/// not choose.
pub const REJECTED_REVISIONS: &str = "rejectedRevisions";
const MAX_TARGETS: usize = 1000;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TrafficTarget {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub revision_name: String,
    /// On a Route: follows its latest ready Revision.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub configuration_name: String,
    /// True unless revisionName is given. By itself it follows the Configuration of the same name.
    pub latest_revision: bool,
    /// All together make 100.
    #[schemars(range(max = 100))]
    pub percent: u32,
    /// Gives this target a host of its own, <tag>-<name>.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub tag: String,
    /// Only in a status.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub url: String,
}

/// Gives Revisions a host name, and shares its traffic among them.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RouteSpec {
    pub traffic: Vec<TrafficTarget>,
}

impl Object {
    pub fn rollout_duration(&self) -> Option<Duration> {
        let text = self.annotation(ROLLOUT_DURATION)?.trim();
        parse_duration(text).or_else(|| parse_duration(&format!("{text}s")))
    }
}

/// Applies defaults to a Service's or a Route's `spec.traffic`, and validates it.
pub(super) fn admit(object: &mut Object, is_service: bool, report: &mut Report) {
    let path = FieldPath::from("spec.traffic");
    if is_service && object.get("spec.traffic").is_none_or(|given| *given == json!([])) {
        object.content.entry("spec").or_insert(Value::Null)["traffic"] = json!([{"percent": 100}]);
    }
    let given =
        object.content.get_mut("spec").and_then(|spec| spec.get_mut("traffic")?.as_array_mut());
    for target in given.into_iter().flatten().filter_map(Value::as_object_mut) {
        let is_latest = target.get("revisionName").is_none_or(|name| name == "");
        target.entry("latestRevision").or_insert(is_latest.into());
    }
    let (targets, mut tags) = (object.spec_if_valid::<RouteSpec>().traffic, BTreeSet::new());
    for (index, target) in targets.iter().enumerate() {
        let (path, is_named) = (path.index(index), !target.revision_name.is_empty());
        if is_service && !target.configuration_name.is_empty() {
            report
                .error(path.field("configurationName"), "is for a Route; use latestRevision: true");
        } else if is_named && !target.configuration_name.is_empty() {
            report.error(path.clone(), "has both revisionName and configurationName; keep one");
        } else if is_named == target.latest_revision {
            report.error(
                path.field("latestRevision"),
                "must be true exactly when there is no revisionName",
            );
        }
        if !target.url.is_empty() {
            report.error(path.field("url"), "is only for a status; remove it");
        }
        for (field, name) in [
            ("revisionName", &target.revision_name),
            ("configurationName", &target.configuration_name),
        ] {
            if !name.is_empty() {
                check_host_label(name, path.field(field), report);
            }
        }
        if !target.tag.is_empty() {
            check_host_label(
                &format!("{}-{}", target.tag, object.metadata.name),
                path.field("tag"),
                report,
            );
            if !tags.insert(&target.tag) {
                report.error(path.field("tag"), "is given twice");
            }
        }
    }
    let total: u32 = targets.iter().map(|target| target.percent).sum();
    if targets.len() > MAX_TARGETS {
        report.error(path, format!("may have {MAX_TARGETS} targets"));
    } else if total != 100 {
        report.incomplete(path, format!("Traffic targets sum to {total}, want 100"));
    }
    if object.annotation(ROLLOUT_DURATION).is_some() && object.rollout_duration().is_none() {
        report.error(FieldPath::annotation(ROLLOUT_DURATION), "expected a duration such as 380s");
    }
}
