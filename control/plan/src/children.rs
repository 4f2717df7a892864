//! The child resources that other resources consist of, under the names that Knative gives them.

use leat_resources::kinds::serving::labels;
use leat_resources::kinds::{
    CHANNEL, CONFIGURATION, CONTAINER_SOURCE, DEPLOYMENT, KNATIVE_SERVICE, ROUTE, SINK_BINDING,
};
use leat_resources::{Admitted, Key, Kind, LAST_APPLIED, Object};
use serde_json::{Value, json};

use super::channels::backing_channel;

/// Returns the children that `owner` should have. Flows are planned elsewhere, since their parts
/// also depend on the parts that they had before.
pub fn children_of(owner: &Admitted) -> Vec<Object> {
    let (name, spec) = (&owner.metadata.name, owner.get("spec").unwrap_or(&Value::Null));
    let mut children = Vec::new();
    if owner.kind == &CHANNEL {
        children.extend(channel(owner, name));
    } else if owner.kind == &KNATIVE_SERVICE {
        let mut traffic = spec["traffic"].clone();
        for target in traffic
            .as_array_mut()
            .into_iter()
            .flatten()
            .filter(|target| target["latestRevision"] == true)
        {
            target["configurationName"] = name.as_str().into();
        }
        children.push(part_of_service(
            owner,
            &CONFIGURATION,
            json!({"template": spec["template"]}),
        ));
        children.push(part_of_service(owner, &ROUTE, json!({"traffic": traffic})));
    } else if owner.kind == &CONTAINER_SOURCE {
        let key = |kind, suffix: &str| {
            Key::new(kind, &owner.metadata.namespace, &format!("{name}-{suffix}"))
        };
        let (deployment, mut template) = (key(&DEPLOYMENT, "deployment"), spec["template"].clone());
        template["metadata"]["labels"]["sources.knative.dev/containerSource"] =
            name.as_str().into();
        let subject = json!({
            "apiVersion": DEPLOYMENT.api_version(),
            "kind": DEPLOYMENT.name,
            "name": deployment.name,
        });
        let binding =
            json!({"subject": subject, "sink": spec["sink"], "ceOverrides": spec["ceOverrides"]});
        children.push(child(owner, &key(&SINK_BINDING, "sinkbinding"), binding));
        children.push(child(owner, &deployment, json!({"template": template})));
    }
    children
}

fn part_of_service(service: &Object, kind: &'static Kind, spec: Value) -> Object {
    let metadata = &service.metadata;
    let mut part = child(service, &Key::new(kind, &metadata.namespace, &metadata.name), spec);
    part.metadata.annotations =
        service.annotations_for(kind).filter(|(name, _)| name != LAST_APPLIED).collect();
    part.metadata.labels.clone_from(&metadata.labels);
    part.metadata.labels.extend([
        (labels::SERVICE.into(), metadata.name.clone()),
        (labels::SERVICE_UID.into(), metadata.uid.clone()),
    ]);
    part
}

pub(super) fn channel(owner: &Object, name: &str) -> Option<Object> {
    let mut spec = owner.get("spec.channelTemplate.spec").cloned().unwrap_or(json!({}));
    if let Some(delivery) = owner.get("spec.delivery") {
        spec["delivery"] = delivery.clone();
    }
    let mut channel = child(owner, &backing_channel(owner, name)?, spec);
    channel.metadata.annotations.extend(owner.settings_for(channel.kind));
    Some(channel)
}

/// A Destination that names one of the owner's channels.
pub(super) fn to(owner: &Object, channel: &str) -> Value {
    let template = |field: &str| owner.text(&format!("spec.channelTemplate.{field}"));
    json!({
        "ref": {"apiVersion": template("apiVersion"), "kind": template("kind"), "name": channel},
    })
}

pub(super) fn child(owner: &Object, key: &Key, spec: Value) -> Object {
    let mut child = Object::new(key);
    child.metadata.owner_references.push(owner.as_owner());
    child.content.insert("spec".into(), spec);
    child
}
