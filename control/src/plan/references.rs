//! References that lead nowhere, for checking manifests offline.

use leat_resources::fields::{Backend, Destination};
use leat_resources::kinds::{BROKER, DEPLOYMENT, KAFKA_CHANNEL, KAFKA_SINK, KAFKA_SOURCE, TRIGGER};
use leat_resources::{FieldPath, Object};
use serde::Deserialize;
use serde_json::Value;

use super::serving::Planner;
use super::{KafkaPlan, Resolver, broker_backend, parent_of};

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
    dangling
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
