//! Does what a webhook would: fills in defaults, and refuses what is invalid. Every replica does it for itself.
//!
//! What a webhook would have stored in the resource is kept in notes among the annotations of its status, so that a
//! replica which starts later comes to the same result.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use jiff::Timestamp;
use leat_cluster::Cache;
use leat_plan::{InCluster, exclusive_names};
use leat_resources::kinds::event_policy::INVALID;
use leat_resources::kinds::jobs::{COMPLETE, FAILED};
use leat_resources::kinds::{EVENT_POLICY, JOB};
use leat_resources::{
    Admitted, Backend, Condition, ConditionState, Context, Defaults, Kind, LAST_APPLIED, Lookup,
    Object, Severity, Status, Truth, adopt_export, knative_config,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::collection::{annotate, annotation, items, meta};

/// A resource with this annotation is removed once its backlog is delivered. The value is `true`, or a time.
pub(crate) const DRAIN: &str = "cluster.leat.dev/drain";
/// This note has the declaration that is in force while the resource is invalid. This is a stored format.
pub(crate) const LAST_VALID: &str = "cluster.leat.dev/last-valid";
/// This note has the fields of the spec that were filled in from settings which can change. This is a stored format.
pub(crate) const DEFAULTS: &str = "cluster.leat.dev/defaults";
const DEFAULTED_FIELDS: [&str; 3] = ["channelTemplate", "config", "delivery"];
/// What is marked with `true` counts as marked after all that has a time.
const LATER_THAN_ANY: i64 = 200_000_000_000;

pub(crate) struct Admission {
    pub cluster: InCluster,
    pub default_backend: &'static Backend,
    pub cache: Cache,
}

impl Admission {
    /// Returns the resource, and the note of its defaults if it needs one.
    pub fn admit(
        &self,
        kind: &'static Kind,
        stored: &Value,
        previous: Option<&Object>,
    ) -> Result<(Admitted, Option<String>), String> {
        let (mut document, unchecked) = (stored.clone(), unchecked(kind, stored));
        document["metadata"]["deletionTimestamp"] = json!(draining_since(stored)?);
        assign_names(&unchecked, &mut document);
        let pinned: Map<String, Value> = note(stored, DEFAULTS)
            .and_then(|json| serde_json::from_str(json).ok())
            .unwrap_or_default();
        for (field, value) in pinned {
            if (document["spec"].is_object() || document["spec"].is_null())
                && document["spec"][&field].is_null()
            {
                document["spec"][&field] = value;
            }
        }
        let config_maps =
            Vec::from_iter(knative_config::all().filter_map(|key| self.cache.get(&key)));
        let find =
            |key: &_| config_maps.iter().find(|found| found.key() == *key).map(|found| &**found);
        let mut defaults = Defaults::new(self.default_backend, find);
        defaults.adapt_to_cluster();
        let (admitted, report) = Admitted::new(
            kind,
            document,
            &Context { defaults: &defaults, find: &|_| None, previous, strict: true },
        );
        let errors =
            || Vec::from_iter(report.of(Severity::Error).map(ToString::to_string)).join("; ");
        let admitted = admitted.ok_or_else(errors)?;
        self.cluster.check(&admitted).map_err(|why| why.to_string())?;

        let filled = DEFAULTED_FIELDS.into_iter().filter(|field| stored["spec"][field].is_null());
        let filled =
            Map::from_iter(filled.filter_map(|field| {
                Some((field.into(), admitted.get("spec")?.get(field)?.clone()))
            }));
        let note = (!filled.is_empty()).then(|| json!(filled).to_string());
        Ok((admitted.with_status(unchecked.status, meta(stored, "resourceVersion")), note))
    }

    /// Returns what is in force of a policy that has never been valid. It closes all that it names validly, since
    /// leaving that open would be a leak.
    pub fn stand_in(&self, kind: &'static Kind, stored: &Value) -> Option<Admitted> {
        let with_spec = |spec: Value, is_closed: bool| {
            let mut document = stored.clone();
            (document["spec"], document["metadata"]["annotations"]) = (spec, json!({}));
            annotate(&mut document, INVALID, is_closed.then_some("true"));
            self.admit(kind, &document, None).ok().map(|(admitted, _)| admitted)
        };
        (kind == &EVENT_POLICY).then_some(())?;
        let named = &stored["spec"]["to"];
        let valid = Vec::from_iter(
            items(named).filter(|to| with_spec(json!({"to": [to]}), true).is_some()),
        );
        (!valid.is_empty() || items(named).next().is_none()).then_some(())?;
        // The policy may only also name a kind that another controller serves.
        let mut narrowed = stored["spec"].as_object().cloned().unwrap_or_default();
        narrowed.insert("to".into(), json!(valid));
        with_spec(narrowed.into(), false).or_else(|| with_spec(json!({"to": valid}), true))
    }
}

/// Leaves out of a document what Leat never reads.
pub(crate) fn trimmed(kind: &Kind, mut document: Value) -> Value {
    annotate(&mut document, LAST_APPLIED, None);
    if let Some(metadata) = document["metadata"].as_object_mut() {
        metadata.remove("managedFields");
        if kind == &JOB {
            metadata.remove("annotations");
            document["spec"] = json!({});
        }
    }
    document
}

/// A hash of all that admission looks at.
pub(crate) fn digest(document: &Value) -> u64 {
    let mut hasher = DefaultHasher::new();
    for field in ["generation", "labels", "annotations", "ownerReferences"] {
        document["metadata"][field].to_string().hash(&mut hasher);
    }
    hasher.finish()
}

/// Returns the part of a document that its author declares.
pub(crate) fn declaration(document: &Value) -> Value {
    let metadata = &document["metadata"];
    json!({"labels": metadata["labels"], "annotations": metadata["annotations"], "spec": document["spec"]})
}

/// Returns the document as it would be with another [`declaration`]. It keeps its own mark to drain, so that what is
/// invalid can be drained too.
pub(crate) fn redeclared(document: &Value, declaration: &Value) -> Value {
    let mut other = document.clone();
    other["spec"] = declaration["spec"].clone();
    for field in ["labels", "annotations"] {
        other["metadata"][field] =
            Some(&declaration[field]).filter(|all| all.is_object()).cloned().unwrap_or(json!({}));
    }
    if draining_since(document).is_ok() {
        annotate(&mut other, DRAIN, annotation(document, DRAIN));
    }
    other
}

pub(crate) fn note<'a>(document: &'a Value, name: &str) -> Option<&'a str> {
    document["status"]["annotations"][name].as_str()
}

/// Reads a document without judging it.
pub(crate) fn unchecked(kind: &'static Kind, document: &Value) -> Object {
    let mut metadata =
        leat_resources::Metadata::deserialize(&document["metadata"]).unwrap_or_default();
    metadata.deletion_timestamp = None;
    let content =
        Map::from_iter(document.get("spec").map(|spec| ("spec".to_owned(), spec.clone())));
    Object { kind, metadata, content: content.into(), status: status_of(document) }
}

/// Returns the status without the notes.
pub(crate) fn status_of(document: &Value) -> Status {
    let mut status = Status::deserialize(&document["status"]).unwrap_or_default();
    if let Some(Value::Object(annotations)) = status.fields.get_mut("annotations") {
        annotations.retain(|name, _| ![LAST_VALID, DEFAULTS].contains(&name.as_str()));
        if annotations.is_empty() {
            status.fields.remove("annotations");
        }
    }
    status
}

/// Reads a Job or a Deployment, with the conditions that Leat's own have.
pub(crate) fn workload(kind: &'static Kind, document: &Value) -> Arc<Object> {
    let mut object = unchecked(kind, document);
    let Status { conditions, observed_generation, .. } = std::mem::take(&mut object.status);
    object.status.observed_generation = observed_generation;
    for Condition { name, state, .. } in conditions {
        match &*name {
            COMPLETE | FAILED if state.status == Truth::True => object.status.mark(&name, state),
            "Available" if state.is_true() => object.status.mark("Ready", ConditionState::TRUE),
            "Available" => object.status.mark("Ready", state),
            _ => {}
        }
    }
    object.into()
}

fn draining_since(document: &Value) -> Result<Option<Timestamp>, String> {
    match annotation(document, DRAIN).map(str::trim) {
        None | Some("false") => Ok(None),
        // What has the same time is removed together, so each namespace gets a time of its own.
        Some("true") => {
            let mut hasher = DefaultHasher::new();
            meta(document, "namespace").hash(&mut hasher);
            Ok(Timestamp::new(LATER_THAN_ANY, (hasher.finish() % 1_000_000_000) as i32).ok())
        }
        Some(time) => time
            .parse()
            .map(Some)
            .map_err(|_| format!("metadata.annotations[{DRAIN}]: expected \"true\"")),
    }
}

/// Gives a resource the topic or the consumer group that its status names, which is how Leat takes over from Knative,
/// or else one that is its own.
fn assign_names(object: &Object, document: &mut Value) {
    let mut bare = json!({
        "metadata": {"namespace": object.metadata.namespace, "uid": object.metadata.uid},
        "spec": {"channel": document["spec"]["channel"]},
        "status": {"annotations": document["status"]["annotations"]},
    });
    adopt_export(object.kind, &mut bare);
    let adopted = bare["metadata"]["annotations"].as_object().into_iter().flatten();
    let adopted =
        adopted.filter_map(|(setting, name)| Some((setting.as_str(), name.as_str()?.to_owned())));

    for (setting, name) in adopted
        .chain(exclusive_names(object).into_iter().map(|(setting, name)| (setting as &str, name)))
    {
        if annotation(document, setting).is_none() {
            annotate(document, setting, Some(&name));
        }
    }
}
