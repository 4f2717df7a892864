//! Derives a kind's CustomResourceDefinition from its declaration.

use leat_resources::{Kind, Role};
use serde_json::{Map, Value, json};

const PRESERVE: &str = "x-kubernetes-preserve-unknown-fields";
const RULES: &str = "x-kubernetes-validations";
/// A mistyped field that the API server dropped from these would widen a filter. So they reach Leat, which refuses them.
const FILTERS: [&str; 2] = ["filter", "filters"];
/// A spec that has one of these fields needs it, unless the kind is listed beside it.
const REQUIRED: [(&str, &str); 7] = [
    ("broker", "EventType"),
    ("channel", ""),
    ("subscriber", ""),
    ("sink", "EventTransform"),
    ("steps", ""),
    ("branches", ""),
    ("subject", "NatsSource"),
];

pub fn definition(kind: &'static Kind) -> Value {
    let columns = kind.columns.iter().filter(|column| !column.path.is_empty()).map(|column| {
        let format = if column.name == "Age" { "date" } else { "string" };
        json!({"name": column.name, "type": format, "jsonPath": column.path, "priority": u8::from(column.wide)})
    });
    let (columns, schema) = (Value::from_iter(columns), schema(kind));
    let version = |name: &&str| {
        json!({
            "name": name,
            "served": true,
            "storage": *name == kind.versions[0],
            "subresources": {"status": {}},
            "additionalPrinterColumns": columns,
            "schema": {"openAPIV3Schema": schema},
        })
    };
    // Knative finds the kinds that it can refer to by these labels.
    let ducks = [
        (Role::Addressable, "duck.knative.dev/addressable"),
        (Role::Source, "duck.knative.dev/source"),
    ];
    let labels = ducks
        .into_iter()
        .filter(|(role, _)| kind.has(*role))
        .map(|(_, label)| (label.to_owned(), "true".into()));
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": kind.qualify(kind.plural), "labels": Map::from_iter(labels)},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced",
            "names": {
                "kind": kind.name,
                "plural": kind.plural,
                "singular": kind.singular(),
                "shortNames": kind.short_names,
                "categories": kind.categories(),
            },
            // This also replaces the webhook of a definition that Knative has installed.
            "conversion": {"strategy": "None", "webhook": null},
            "versions": Value::from_iter(kind.versions.iter().map(version)),
        },
    })
}

fn schema(kind: &'static Kind) -> Value {
    let declared = kind.schema();
    let mut spec = structural(&declared["properties"]["spec"], false);
    if let Some(field) = kind.template {
        spec["properties"][field] =
            json!({"type": "object", PRESERVE: true, "description": "What Kubernetes is to run."});
    }
    let required = REQUIRED
        .into_iter()
        .filter(|(field, unless)| spec["properties"].get(field).is_some() && kind.name != *unless);
    let required = Vec::from_iter(required.map(|(field, _)| field).chain(kind.template));
    for field in ["subscriber", "sink"].into_iter().filter(|field| required.contains(field)) {
        spec["properties"][field][RULES] =
            json!([{"rule": "has(self.ref) || has(self.uri)", "message": "needs a ref or a uri"}]);
    }
    if !required.is_empty() {
        spec["required"] = json!(required);
    }
    let mut status = structural(&declared["properties"]["status"], false);
    status[PRESERVE] = true.into();
    let mut schema = json!({"type": "object", "description": declared["description"], "properties": {"spec": spec, "status": status}});
    if !required.is_empty() {
        schema["required"] = json!(["spec"]);
    }
    // Such a rule does not see a field come or go, which is left to Leat's admission.
    for path in kind.immutable {
        let field =
            path.split('.').fold(&mut schema, |parent, name| &mut parent["properties"][name]);
        let message =
            "cannot be changed in place; give the resource a new name, or delete it first";
        field[RULES] = json!([{"rule": "self == oldSelf", "message": message}]);
    }
    schema
}

/// Rewrites a schema in the subset that Kubernetes takes, which has no references and no alternatives.
fn structural(schema: &Value, is_filter: bool) -> Value {
    let inner = schema["allOf"].get(0).or(schema["anyOf"].get(0));
    let mut result = inner.map_or(json!({}), |inner| structural(inner, is_filter));
    for keyword in ["type", "description", "minimum", "maximum"] {
        if let Some(value) = schema.get(keyword) {
            result[keyword] = value.clone();
        }
    }
    if let Some(choices) = schema["enum"].as_array() {
        result["enum"] = choices.iter().filter(|choice| !choice.is_null()).cloned().collect();
    }
    if let Some(items) = schema.get("items") {
        result["items"] = structural(items, is_filter);
    }
    let fields = schema["properties"].as_object().filter(|fields| !fields.is_empty());
    if let Some(fields) = fields {
        let field = |(name, field): (&String, &Value)| {
            (name.clone(), structural(field, is_filter || FILTERS.contains(&name.as_str())))
        };
        result["properties"] = Map::from_iter(fields.iter().map(field)).into();
    }
    match schema.get("additionalProperties") {
        Some(values) if fields.is_none() && values.get("type").is_some() => {
            result["additionalProperties"] = structural(values, is_filter)
        }
        Some(_) => result[PRESERVE] = true.into(),
        None if schema.get("$ref").is_some() => {
            (result["type"], result[PRESERVE]) = ("object".into(), true.into())
        }
        None if result.get("type").is_none() || (is_filter && fields.is_some()) => {
            result[PRESERVE] = true.into()
        }
        None => {}
    }
    result
}
