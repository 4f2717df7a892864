use leat_broker::EventType;
use leat_resources::kinds::EVENT_TYPE;
use leat_resources::{Key, Object};
use serde_json::json;
use uuid::Uuid;

use crate::children::child;

/// The EventType that describes events which a Broker or a channel has stored.
pub fn event_type_for(owner: &Object, EventType { kind, source, schema }: &EventType) -> Object {
    let Key { kind: owner_kind, namespace, name } = owner.key();
    let hash = Uuid::new_v5(
        &Uuid::NAMESPACE_URL,
        json!([kind, source, owner_kind.name, name]).to_string().as_bytes(),
    );
    let start = format!("{name:.200}");
    let key = Key::new(
        &EVENT_TYPE,
        &namespace,
        &format!("et-{}-{}", start.trim_end_matches('.'), hash.simple()),
    );
    let attributes = [("type", kind), ("source", source), ("dataschema", schema)]
        .into_iter()
        .filter(|(_, value)| !value.is_empty());
    let spec = json!({
        "type": kind,
        "source": source,
        "schema": schema,
        "attributes": Vec::from_iter(attributes.map(|(name, value)| json!({"name": name, "value": value, "required": true}))),
        "description": "Made automatically from an event that was stored",
        "reference": {"apiVersion": owner_kind.api_version(), "kind": owner_kind.name, "namespace": namespace, "name": name},
    });
    child(owner, &key, spec)
}
