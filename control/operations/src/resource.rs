//! One resource as the console shows it.

use leat_resources::kinds::KNATIVE_SERVICE;
use leat_resources::redaction::without_passwords;
use leat_resources::{Key, Lookup, Role};
use serde::Deserialize;
use serde_json::json;

use crate::{Operations, Outcome};

/// Only these are shown, so a session of the console reads no Secret or ConfigMap.
const SHOWN: [Role; 5] =
    [Role::Addressable, Role::HoldsEvents, Role::Subscriber, Role::Source, Role::Flow];

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Request {
    namespace: String,
    /// Such as `trigger/orders`.
    name: String,
}

impl Operations {
    pub(crate) fn resource(&self, Request { namespace, name }: &Request) -> Outcome {
        let service = name
            .strip_prefix("service/")
            .and_then(|name| self.cache.get(&Key::new(&KNATIVE_SERVICE, namespace, name)));
        let object = service
            .or_else(|| SHOWN.into_iter().find_map(|role| self.named(role, namespace, name)));
        let object = object.ok_or(format!("{name} does not exist in {namespace}"))?;
        let object = without_passwords(&object);
        let annotations = object
            .metadata
            .annotations
            .iter()
            .filter(|(name, _)| !name.ends_with("/last-applied-configuration"));
        let manifest = json!({
            "apiVersion": object.kind.api_version(),
            "kind": object.kind.name,
            "metadata": {
                "name": object.metadata.name,
                "namespace": namespace,
                "labels": object.metadata.labels,
                "annotations": std::collections::BTreeMap::from_iter(annotations),
            },
            "spec": object.get("spec"),
        });
        Ok(
            json!({"yaml": serde_saphyr::to_string(&manifest)?, "conditions": object.status.conditions}),
        )
    }
}
