//! Derives a kind's OpenAPI schema from its Rust type.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

/// The type of what a kind has beside its metadata and status.
pub(crate) struct Content {
    pub schema: fn() -> Value,
    pub parse: fn(&Map<String, Value>) -> serde_json::Result<()>,
}

impl Content {
    /// The content is a `spec` of this type.
    pub const fn spec<T: JsonSchema + DeserializeOwned>() -> Self {
        Self {
            schema: spec_schema::<T>,
            parse: |content| {
                content.get("spec").map_or(Ok(()), |spec| T::deserialize(spec).map(drop))
            },
        }
    }

    /// The content is the fields of this type, such as `data`.
    pub const fn fields<T: JsonSchema + DeserializeOwned>() -> Self {
        Self { schema: schema_of::<T>, parse: |content| T::deserialize(content).map(drop) }
    }
}

pub(crate) fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::openapi3().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    drop_null_types(&mut schema);
    schema
}

/// schemars leaves `type: [x, "null"]` in the definitions of recursive types. OpenAPI 3.0 has no
/// such form, and null means absent in any field anyway.
fn drop_null_types(schema: &mut Value) {
    if let Some(first) = schema.get("type").and_then(|types| types.get(0)).cloned() {
        schema["type"] = first;
    }
    schema
        .as_object_mut()
        .into_iter()
        .flat_map(|fields| fields.values_mut())
        .for_each(drop_null_types);
}

/// Returns the schema of a kind whose only content is a `spec`. The spec's doc comment becomes the
/// kind's description.
fn spec_schema<T: JsonSchema>() -> Value {
    let mut spec = schema_of::<T>();
    let components = spec.as_object_mut().and_then(|spec| spec.remove("components"));
    let mut schema =
        json!({"type": "object", "description": spec["description"], "properties": {}});
    schema["properties"]["spec"] = spec;
    if let Some(components) = components {
        schema["components"] = components;
    }
    schema
}
