//! Finds references that lead nowhere, or that will not behave as they seem to, for checking
//! manifests offline.

use leat_dispatcher::Order;
use leat_resources::fields::settings::{ORDER, REPLIES};
use leat_resources::fields::{Backend, Destination};
use leat_resources::kinds::{
    BROKER, DEPLOYMENT, KAFKA_CHANNEL, KAFKA_SINK, KAFKA_SOURCE, PARALLEL, SEQUENCE, SUBSCRIPTION,
    TRIGGER,
};
use leat_resources::{FieldPath, Object};
use serde::Deserialize;
use serde_json::Value;

use super::serving::Planner;
use super::subscription::order_of;
use super::{KafkaPlan, Lookup, Resolver, broker_backend, entry_of, parent_of};

/// The fields that hold a Destination, in whichever kind.
const DESTINATIONS: [&str; 6] =
    ["subscriber", "reply", "sink", "deadLetterSink", "steps", "filter"];

pub(crate) const NOT_SELECTED: &str =
    "it is not run, since no core Service or SinkBinding selects it";

pub(crate) fn dangling_references(
    object: &Object,
    resolver: Resolver<'_>,
) -> Vec<(FieldPath, String)> {
    let mut dangling = Vec::new();
    if let Some(parent) = parent_of(object).filter(|parent| resolver.lookup.get(parent).is_none()) {
        let path = if object.kind == &TRIGGER { "spec.broker" } else { "spec.channel" };
        dangling.push((
            path.into(),
            format!("{parent} does not exist; nothing is delivered until it does"),
        ));
    }
    let mut is_on_kafka = [&KAFKA_CHANNEL, &KAFKA_SINK, &KAFKA_SOURCE].contains(&object.kind);
    if object.kind == &BROKER {
        match broker_backend(object, resolver.lookup) {
            Ok(backend) => is_on_kafka = backend == Some(Backend::Kafka),
            Err(why) => dangling.push(("spec.config".into(), why)),
        }
    }
    if is_on_kafka && let Err(why) = KafkaPlan::of(object, resolver) {
        dangling.push((FieldPath::spec(), why));
    }
    if object.kind == &DEPLOYMENT {
        let planned = Planner { resolver, inside_path: &|_| String::new() }.deployment(object);
        let why = planned.map_or(Some(NOT_SELECTED.to_owned()), Result::err);
        return why.map(|why| (FieldPath::spec(), why)).into_iter().collect();
    }
    visit(
        object.get("spec").unwrap_or(&Value::Null),
        FieldPath::spec(),
        false,
        &mut |path, destination| {
            dangling.extend(resolver.resolve(destination, object).err().map(|why| (path, why)));
        },
    );
    dangling.extend(mismatches(object, resolver.lookup));
    dangling
}

/// Finds the settings that a subscriber asks for but that will have no effect, such as an order
/// that its destination does not keep.
pub(crate) fn mismatches(object: &Object, lookup: &dyn Lookup) -> Vec<(FieldPath, String)> {
    let mut found = Vec::new();
    if object.kind == &SUBSCRIPTION
        && object.get("spec.reply").is_some()
        && object.annotation(REPLIES).is_none()
        && !object.routes_replies()
    {
        let why = format!("a signed subscriber's replies are ignored; set {REPLIES}: route");
        found.push(("spec.reply".into(), why));
    }
    if order_of(object, None) == Order::Unordered {
        return found;
    }
    let mut check = |path, destination: &Destination| {
        let key = destination
            .reference
            .as_ref()
            .and_then(|reference| reference.key(&object.metadata.namespace));
        if let Some(key) = key.filter(|key| [&SEQUENCE, &PARALLEL].contains(&key.kind))
            && let Some(flow) = lookup.get(&key)
            && order_of(&flow, entry_of(&flow).as_ref()) == Order::Unordered
        {
            found.push((path, format!("{key} does not keep this order; give it {ORDER} too")));
        }
    };
    visit(object.get("spec").unwrap_or(&Value::Null), FieldPath::spec(), false, &mut check);
    found
}

fn visit(
    value: &Value,
    path: FieldPath,
    is_destination: bool,
    found: &mut dyn FnMut(FieldPath, &Destination),
) {
    match value {
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                visit(item, path.index(index), is_destination, found);
            }
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                visit(field, path.field(name), DESTINATIONS.contains(&name.as_str()), found);
            }
            if is_destination
                && let Ok(destination) = Destination::deserialize(value)
                && !destination.is_empty()
            {
                found(path, &destination);
            }
        }
        _ => {}
    }
}
