//! The resources that others consist of, under the names that Knative gives them.

use leat_resources::fields::settings::{DEDUP_WINDOW, MAX_CONCURRENCY, TOKEN_SECRET};
use leat_resources::kafka_names::DELIVERY_ORDER;
use leat_resources::kinds::serving::marks;
use leat_resources::kinds::{
    CHANNEL, CONFIGURATION, CONTAINER_SOURCE, DEPLOYMENT, KNATIVE_SERVICE, PARALLEL, ROUTE,
    SEQUENCE, SINK_BINDING, SUBSCRIPTION,
};
use leat_resources::{Key, Kind, Object};
use serde_json::{Value, json};

use super::channels::backing_channel;
use crate::store::LAST_APPLIED;

pub(super) fn step_name(sequence: &str, index: usize) -> String {
    format!("{sequence}-kn-sequence-{index}")
}

pub(super) fn fan_out_name(parallel: &str) -> String {
    format!("{parallel}-kn-parallel")
}

/// A Sequence has a channel and a Subscription for each step. A Parallel has one channel, then for
/// each branch a Subscription to its filter, a channel, and a Subscription to its subscriber.
pub(crate) fn children_of(owner: &Object) -> Vec<Object> {
    let (name, spec) = (&owner.metadata.name, owner.get("spec").unwrap_or(&Value::Null));
    let parts = |field: &str| spec[field].as_array().into_iter().flatten().enumerate();
    let mut children = Vec::new();
    if owner.kind == &CHANNEL {
        children.extend(channel(owner, name));
    } else if owner.kind == &SEQUENCE {
        for (index, step) in parts("steps") {
            let (here, mut subscriber) = (step_name(name, index), step.clone());
            let delivery = subscriber.as_object_mut().and_then(|step| step.remove("delivery"));
            let is_last = spec["steps"].get(index + 1).is_none();
            let reply = if is_last {
                spec["reply"].clone()
            } else {
                to(owner, &step_name(name, index + 1))
            };
            children.extend(channel(owner, &here));
            children.push(subscription(owner, &here, &here, [subscriber, reply, delivery.into()]));
        }
    } else if owner.kind == &PARALLEL {
        let fan_out = fan_out_name(name);
        children.extend(channel(owner, &fan_out));
        for (index, branch) in parts("branches") {
            let (here, filter) =
                (format!("{fan_out}-{index}"), format!("{fan_out}-filter-{index}"));
            let first = match given(&branch["filter"]) {
                Some(filter) => [filter.clone(), to(owner, &here), Value::Null],
                None => [to(owner, &here), Value::Null, Value::Null],
            };
            let reply = given(&branch["reply"]).unwrap_or(&spec["reply"]);
            let second = [&branch["subscriber"], reply, &branch["delivery"]].map(Value::clone);
            children.push(subscription(owner, &filter, &fan_out, first));
            children.extend(channel(owner, &here));
            children.push(subscription(owner, &here, &here, second));
        }
    } else if owner.kind == &KNATIVE_SERVICE {
        let mut traffic = spec["traffic"].clone();
        for target in
            traffic.as_array_mut().into_iter().flatten().filter(|own| own["latestRevision"] == true)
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
    let own = &service.metadata;
    let mut part = child(service, &Key::new(kind, &own.namespace, &own.name), spec);
    part.metadata.annotations =
        service.annotations_for(kind).filter(|(name, _)| name != LAST_APPLIED).collect();
    part.metadata.labels.clone_from(&own.labels);
    part.metadata.labels.extend([
        (marks::SERVICE.into(), own.name.clone()),
        (marks::SERVICE_UID.into(), own.uid.clone()),
    ]);
    part
}

fn given(destination: &Value) -> Option<&Value> {
    destination.as_object().is_some_and(|fields| !fields.is_empty()).then_some(destination)
}

fn channel(owner: &Object, name: &str) -> Option<Object> {
    let mut spec = owner.get("spec.channelTemplate.spec").cloned().unwrap_or(json!({}));
    if let Some(delivery) = owner.get("spec.delivery") {
        spec["delivery"] = delivery.clone();
    }
    Some(inheriting(
        child(owner, &backing_channel(owner, name)?, spec),
        owner,
        &[DEDUP_WINDOW, TOKEN_SECRET],
    ))
}

fn subscription(
    owner: &Object,
    name: &str,
    channel: &str,
    [subscriber, reply, delivery]: [Value; 3],
) -> Object {
    let channel = to(owner, channel)["ref"].take();
    let spec =
        json!({"channel": channel, "subscriber": subscriber, "reply": reply, "delivery": delivery});
    let child = child(owner, &Key::new(&SUBSCRIPTION, &owner.metadata.namespace, name), spec);
    inheriting(child, owner, &[MAX_CONCURRENCY, DELIVERY_ORDER])
}

fn inheriting(mut child: Object, owner: &Object, annotations: &[&str]) -> Object {
    let inherited = annotations
        .iter()
        .filter_map(|name| Some((name.to_string(), owner.annotation(name)?.into())));
    child.metadata.annotations.extend(inherited);
    child
}

/// A Destination that names one of the owner's channels.
fn to(owner: &Object, channel: &str) -> Value {
    let template = |field: &str| owner.text(&format!("spec.channelTemplate.{field}"));
    json!({
        "ref": {"apiVersion": template("apiVersion"), "kind": template("kind"), "name": channel},
    })
}

fn child(owner: &Object, key: &Key, spec: Value) -> Object {
    let mut child = Object::new(key);
    child.metadata.owner_references.push(owner.as_owner());
    child.content.insert("spec".into(), spec);
    child
}
