//! What Kubernetes is asked to make or run for a resource in a cluster.

use leat_resources::kinds::sources::SourceSpec;
use leat_resources::kinds::{DEPLOYMENT, SERVICE};
use leat_resources::{Admitted, Key, Object, TEMPLATE};
use serde_json::{Value, json};

use crate::children::child;
use crate::{Address, Addresses};

const CHANNEL_SUFFIX: &str = "-kn-channel";
pub const EVENT_VOLUME: &str = "jobsink-event";
const EVENT_FOLDER: &str = "/etc/jobsink-event";
const BOUND_VARIABLES: [&str; 3] = ["K_SINK", "K_CE_OVERRIDES", "K_CA_CERTS"];

/// The names and values of environment variables.
pub type Variables = Vec<(&'static str, String)>;

/// The Service that gives a channel the host name that it has on Knative. There is none if the name would not be
/// valid, or if other pods cannot reach Leat by a name at the usual port.
pub fn channel_service(channel: &Object, addresses: &Addresses) -> Option<Object> {
    let name = format!("{}{CHANNEL_SUFFIX}", channel.metadata.name);
    let is_valid = name.len() <= 63
        && !name.contains('.')
        && name.starts_with(|c: char| c.is_ascii_lowercase());
    let url = addresses.external_url.as_ref().filter(|url| is_valid && url.port().is_none())?;
    let spec = json!({"type": "ExternalName", "externalName": url.domain()?});
    Some(child(channel, &Key::new(&SERVICE, &channel.metadata.namespace, &name), spec))
}

/// The variables that tell a program where to send its events.
pub fn sink_variables(source: &SourceSpec, sink: &Address) -> Variables {
    let (url, ca_certs) = match sink {
        Address::Internal { url, .. } => (url.clone(), None),
        Address::Served { url, .. } => (url.to_string(), None),
        Address::External { url, ca_certs, .. } => (url.to_string(), ca_certs.clone()),
    };
    let extensions = &source.ce_overrides.extensions;
    let overrides = if extensions.is_empty() {
        String::new()
    } else {
        json!({"extensions": extensions}).to_string()
    };
    let values = BOUND_VARIABLES.into_iter().zip([Some(url), Some(overrides), ca_certs]);
    values.filter_map(|(name, value)| Some((name, value?))).collect()
}

/// Replaces the variables of a SinkBinding in each container of a pod's spec.
pub fn bind(pod: &mut Value, variables: &Variables) {
    for container in containers(pod) {
        set_variables(container, &BOUND_VARIABLES, variables);
    }
}

/// The Deployment of a ContainerSource. It has the name and the selector that Knative gives it, so that either can
/// take over from the other.
pub fn source_deployment(source: &Admitted, variables: &Variables) -> Object {
    let name = &source.metadata.name;
    let labels = [
        ("sources.knative.dev/source", "container-source-controller"),
        ("sources.knative.dev/containerSource", name),
    ];
    let mut template = source.get(TEMPLATE).cloned().unwrap_or_default();
    let mut selector = json!({});
    for (label, value) in labels {
        selector[label] = value.into();
        mapping(mapping(&mut template, "metadata"), "labels")[label] = value.into();
    }
    bind(mapping(&mut template, "spec"), variables);
    let key = Key::new(&DEPLOYMENT, &source.metadata.namespace, &format!("{name}-deployment"));
    child(source, &key, json!({"selector": {"matchLabels": selector}, "template": template}))
}

/// The Job for one event of a JobSink. Its pods find the event in that Secret.
pub fn event_job(sink: &Admitted, key: &Key, secret: &str) -> Object {
    let mut template = sink.get(TEMPLATE).cloned().unwrap_or_default();
    let pod = mapping(mapping(mapping(&mut template, "spec"), "template"), "spec");
    if pod["restartPolicy"].is_null() {
        pod["restartPolicy"] = "Never".into();
    }
    let volumes = list(pod, "volumes");
    volumes.retain(|volume| volume["name"] != EVENT_VOLUME);
    volumes.push(json!({"name": EVENT_VOLUME, "secret": {"secretName": secret}}));
    for container in containers(pod) {
        let mounts = list(container, "volumeMounts");
        let given = mounts.iter().find(|mount| mount["name"] == EVENT_VOLUME);
        let folder = given.and_then(|mount| mount["mountPath"].as_str()).map(str::to_owned);
        if folder.is_none() {
            mounts.push(json!({"name": EVENT_VOLUME, "mountPath": EVENT_FOLDER, "readOnly": true}));
        }
        let variables = vec![
            ("K_EVENT_PATH", folder.unwrap_or(EVENT_FOLDER.into())),
            ("K_EXECUTION_MODE", "batch".into()),
        ];
        set_variables(container, &["K_EVENT_PATH", "K_EXECUTION_MODE"], &variables);
    }
    let mut job = child(sink, key, template["spec"].take());
    let given = |field: &str| {
        serde_json::from_value(template["metadata"][field].clone()).unwrap_or_default()
    };
    (job.metadata.labels, job.metadata.annotations) = (given("labels"), given("annotations"));
    job.metadata
        .labels
        .insert(leat_resources::kinds::jobs::SINK_LABEL.into(), sink.metadata.name.clone());
    job
}

fn containers(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = pod.as_object_mut().into_iter().flatten();
    let lists =
        fields.filter(|(name, _)| ["containers", "initContainers"].contains(&name.as_str()));
    lists
        .filter_map(|(_, list)| list.as_array_mut())
        .flatten()
        .filter(|container| container.is_object())
}

/// A variable that is there keeps its place, since another order would start new pods.
fn set_variables(container: &mut Value, managed: &[&str], variables: &Variables) {
    let env = list(container, "env");
    env.retain(|entry| {
        !managed.iter().any(|name| entry["name"] == *name)
            || variables.iter().any(|(name, _)| entry["name"] == *name)
    });
    for (name, value) in variables {
        // Kubernetes leaves an empty value out.
        let wanted = if value.is_empty() {
            json!({"name": name})
        } else {
            json!({"name": name, "value": value})
        };
        match env.iter_mut().find(|entry| entry["name"] == *name) {
            Some(entry) => *entry = wanted,
            None => env.push(wanted),
        }
    }
    if env.is_empty() {
        container.as_object_mut().map(|fields| fields.remove("env"));
    }
}

/// Returns a field of a mapping, after making it a mapping if it is anything else. Nobody has checked a template.
fn mapping<'a>(parent: &'a mut Value, field: &str) -> &'a mut Value {
    let value = &mut parent[field];
    if !value.is_object() {
        *value = json!({});
    }
    value
}

/// Works like [`mapping`], for a list.
fn list<'a>(parent: &'a mut Value, field: &str) -> &'a mut Vec<Value> {
    match &mut parent[field] {
        Value::Array(items) => items,
        other => {
            *other = json!([]);
            other.as_array_mut().expect("it has just been made a list")
        }
    }
}
