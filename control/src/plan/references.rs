//! References that lead nowhere, for checking manifests offline.

use leat_resources::fields::Destination;
use leat_resources::kinds::{BROKER, TRIGGER};
use leat_resources::{FieldPath, Object};
use serde::Deserialize;
use serde_json::Value;

use super::{Resolver, broker_backend, parent_of};

/// The fields that hold a Destination, in whichever kind.
const DESTINATIONS: [&str; 6] =
    ["subscriber", "reply", "sink", "deadLetterSink", "steps", "filter"];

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
    if object.kind == &BROKER {
        dangling.extend(
            broker_backend(object, resolver.lookup).err().map(|why| ("spec.config".into(), why)),
        );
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
