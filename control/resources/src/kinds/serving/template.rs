//! A Revision's spec, and the template that it is made from.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use uuid::Uuid;

use crate::fields::names::check_host_label;
use crate::fields::pod::{Contract, PodSpec, TemplateMetadata};
use crate::serving_config::{
    self, AUTOSCALER, Autoscaling, DEFAULTS, RevisionDefaults, parse_duration,
};
use crate::{Context, FieldPath, Object, Report};

pub const PROGRESS_DEADLINE: &str = "serving.knative.dev/progress-deadline";
const MAX_NAME_LEN: usize = 63;

/// Any change to it, its metadata included, makes a new Revision.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RevisionTemplate {
    pub metadata: TemplateMetadata,
    pub spec: RevisionSpec,
}

/// One version of a program, which never changes.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RevisionSpec {
    #[serde(flatten)]
    pub pod: PodSpec,
    /// The most requests that one instance gets at once; 0, the default, is no limit.
    pub container_concurrency: u32,
    /// For a whole request, a cold start included; 300 unless given.
    pub timeout_seconds: u32,
    /// Until the response begins; 0 is no limit.
    pub response_start_timeout_seconds: u32,
    /// Between parts of the response; 0 is no limit.
    pub idle_timeout_seconds: u32,
}

/// The name of the Revision that a Service's or a Configuration's template makes in the given
/// generation.
pub fn revision_name(owner: &Object, generation: u64) -> String {
    let (given, owner_name) = (owner.text("spec.template.metadata.name"), &owner.metadata.name);
    let suffix = format!("-{generation:05}");
    if !given.is_empty() {
        given.to_owned()
    } else if owner_name.len() + suffix.len() <= MAX_NAME_LEN {
        format!("{owner_name}{suffix}")
    } else {
        let hash = Uuid::new_v5(&Uuid::NAMESPACE_DNS, owner_name.as_bytes()).simple().to_string();
        format!(
            "{owner_name:.kept$}{hash}{suffix}",
            kept = MAX_NAME_LEN - hash.len() - suffix.len()
        )
    }
}

/// Applies defaults to a Service's or a Configuration's template, and validates it.
pub(super) fn admit(object: &mut Object, context: &Context<'_>, report: &mut Report) {
    let (defaults, owner_name) = (defaults(context), object.metadata.name.clone());
    // A Configuration that a Service owns already has the defaults from that Service.
    if object.metadata.owner_references.is_empty()
        && let Some(spec) =
            object.content.get_mut("spec").and_then(|spec| spec.pointer_mut("/template/spec"))
    {
        fill_in(spec, &defaults, &owner_name);
    }
    let path = FieldPath::from("spec.template");
    let template =
        object.get(path.as_str()).and_then(|json| RevisionTemplate::deserialize(json).ok());
    let RevisionTemplate { metadata, spec } = template.unwrap_or_default();
    metadata.check(&path.field("metadata"), report);
    check(&spec, &metadata.annotations, &path, is_unchanged(object, context), context, report);
    // Limits are checked only for a new or changed template, so that lowering a limit does not
    // invalidate an existing one.
    let earlier = context.previous.and_then(|previous| previous.get(path.as_str()));
    let difference = earlier
        .zip(object.get(path.as_str()))
        .map(|(earlier, current)| difference(earlier, current, path.clone()));
    if difference != Some(None) {
        check_limits(&spec, &path.field("spec"), &defaults, report);
    }

    let (name, path) = (&metadata.name, path.field("metadata").field("name"));
    if name.is_empty() {
        return;
    }
    check_host_label(name, path.clone(), report);
    if !name.starts_with(&format!("{owner_name}-")) {
        report.error(path, format!("must start with \"{owner_name}-\""));
    } else if let Some(Some(field)) = difference
        && context.previous.is_some_and(|previous| previous.text(path.as_str()) == name)
    {
        report.error(
            path,
            format!("must change along with {}, since a Revision never does", field.as_str()),
        );
    }
}

/// Returns the path of the first field in which the two values differ.
fn difference(one: &Value, other: &Value, path: FieldPath) -> Option<FieldPath> {
    match (one, other) {
        _ if one == other => None,
        (Value::Object(fields), Value::Object(other_fields)) => {
            (fields.keys().chain(other_fields.keys()))
                .find_map(|name| difference(&one[name], &other[name], path.field(name)))
                .or(Some(path))
        }
        (Value::Array(items), Value::Array(_)) => (0..items.len())
            .find_map(|index| difference(&one[index], &other[index], path.index(index)))
            .or(Some(path)),
        _ => Some(path),
    }
}

pub(super) fn admit_revision(object: &mut Object, context: &Context<'_>, report: &mut Report) {
    check_host_label(&object.metadata.name, "metadata.name".into(), report);
    let is_as_written = object.metadata.owner_references.is_empty();
    if is_as_written && let Some(spec) = object.content.get_mut("spec") {
        fill_in(spec, &defaults(context), &object.metadata.name);
    }
    let (annotations, path) = (&object.metadata.annotations, FieldPath::default());
    check(
        &object.spec_if_valid(),
        annotations,
        &path,
        is_unchanged(object, context),
        context,
        report,
    );
    if is_as_written && context.previous.is_none() {
        check_limits(&object.spec_if_valid(), &"spec".into(), &defaults(context), report);
    }
}

fn is_unchanged(object: &Object, context: &Context<'_>) -> bool {
    context.previous.is_some_and(|previous| {
        previous.content == object.content
            && previous.metadata.annotations == object.metadata.annotations
    })
}

fn defaults(context: &Context<'_>) -> RevisionDefaults {
    RevisionDefaults::of((context.find)(&serving_config::key(DEFAULTS)))
}

fn fill_in(spec: &mut Value, defaults: &RevisionDefaults, owner: &str) {
    let Some(spec) = spec.as_object_mut() else { return };
    spec.entry("containerConcurrency").or_insert(defaults.concurrency.into());
    spec.retain(|name, value| name != "timeoutSeconds" || *value != 0);
    let timeout = spec.entry("timeoutSeconds").or_insert(defaults.timeout_seconds.into()).as_u64();
    for (field, seconds) in [
        ("responseStartTimeoutSeconds", defaults.response_start_timeout_seconds),
        ("idleTimeoutSeconds", defaults.idle_timeout_seconds),
    ] {
        if seconds > 0 && Some(seconds.into()) < timeout {
            spec.entry(field).or_insert(seconds.into());
        }
    }
    let containers = spec
        .get_mut("containers")
        .and_then(Value::as_array_mut)
        .map(Vec::as_mut_slice)
        .unwrap_or_default();
    let is_alone = containers.len() == 1;
    for (index, container) in containers.iter_mut().filter_map(Value::as_object_mut).enumerate() {
        container.retain(|field, value| field != "name" || value != "");
        let name = defaults.container_name.replace("{{.Name}}", owner);
        container
            .entry("name")
            .or_insert(if is_alone { name } else { format!("{name}-{index}") }.into());
        let serves = is_alone || container.get("ports").is_some_and(|ports| ports.get(0).is_some());
        let has_image = container.get("image").is_some_and(|image| image != "");
        let resources = container.entry("resources").or_insert(Map::new().into());
        for (name, limit) in defaults.limits.iter().filter(|_| has_image) {
            if resources["limits"][name].is_null() {
                resources["limits"][name] = limit.as_str().into();
            }
        }
        if serves
            && let Some(probe) =
                container.entry("readinessProbe").or_insert(json!({})).as_object_mut()
        {
            if !["httpGet", "grpc", "exec"].iter().any(|check| probe.contains_key(*check)) {
                probe.entry("tcpSocket").or_insert(json!({"port": 0}));
            }
            probe.entry("successThreshold").or_insert(1.into());
        }
    }
    let init = spec.get_mut("initContainers").and_then(Value::as_array_mut).into_iter().flatten();
    for (index, container) in init.filter_map(Value::as_object_mut).enumerate() {
        container.retain(|field, value| field != "name" || value != "");
        container.entry("name").or_insert(format!("init-container-{index}").into());
    }
}

/// Validates a Revision's spec and annotations. `parent` is the path of the template or Revision
/// that has them.
fn check(
    spec: &RevisionSpec,
    annotations: &BTreeMap<String, String>,
    parent: &FieldPath,
    is_unchanged: bool,
    context: &Context<'_>,
    report: &mut Report,
) {
    spec.pod.check(Contract::Knative, &parent.field("spec"), report);
    let (path, config) = (
        parent.field("metadata").field("annotations"),
        (context.find)(&serving_config::key(AUTOSCALER)),
    );
    // What is allowed depends on the ConfigMap, which must not invalidate what is already stored.
    if !is_unchanged {
        Autoscaling::of(annotations, spec.container_concurrency, config, &path, report);
    }
    if annotations
        .get(PROGRESS_DEADLINE)
        .is_some_and(|text| parse_duration(text).is_none_or(|time| time.is_zero()))
    {
        report.error(path.field(PROGRESS_DEADLINE), "expected a duration such as 45s or 10m");
    }
}

fn check_limits(
    spec: &RevisionSpec,
    path: &FieldPath,
    defaults: &RevisionDefaults,
    report: &mut Report,
) {
    let least = u32::from(!defaults.allows_no_concurrency_limit);
    for (field, value, range) in [
        ("containerConcurrency", spec.container_concurrency, least..=defaults.max_concurrency),
        ("timeoutSeconds", spec.timeout_seconds, 0..=defaults.max_timeout_seconds),
        (
            "responseStartTimeoutSeconds",
            spec.response_start_timeout_seconds,
            0..=spec.timeout_seconds,
        ),
        ("idleTimeoutSeconds", spec.idle_timeout_seconds, 0..=defaults.max_timeout_seconds),
    ] {
        if !range.contains(&value) {
            let key = match field {
                "containerConcurrency" => "container-concurrency-max-limit",
                _ => "max-revision-timeout-seconds",
            };
            let hint = (field != "responseStartTimeoutSeconds" && value > *range.end())
                .then(|| format!("; {key} in {} raises the limit", serving_config::key(DEFAULTS)));
            report.error(
                path.field(field),
                format!(
                    "expected {} to {}, found {value}{}",
                    range.start(),
                    range.end(),
                    hint.unwrap_or_default()
                ),
            );
        }
    }
}
