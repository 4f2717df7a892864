//! The `Table` form, from which kubectl prints its columns.

use leat_resources::Object;
use leat_resources::kinds::EVENT;
use serde_json::{Value, json};

use super::ResourceRequest;

const API_VERSION: &str = "meta.k8s.io/v1";

/// Returns one resource as a table or as an object, whichever the request asks for.
pub(super) fn one(request: &ResourceRequest, object: &Object) -> Value {
    if request.wants_table {
        of(request, [object], &object.metadata.resource_version)
    } else {
        request.show(object)
    }
}

pub(super) fn of<'a>(
    request: &ResourceRequest,
    objects: impl IntoIterator<Item = &'a Object>,
    revision: &str,
) -> Value {
    let define = |name: &str, format: &str, wide: bool| {
        json!({
            "name": name,
            "type": "string",
            "format": format,
            "description": "",
            "priority": u8::from(wide),
        })
    };
    let columns = request.kind.columns;
    let mut definitions = vec![define("Name", "name", request.kind == &EVENT)];
    definitions.extend(columns.iter().map(|column| define(column.name, "", column.wide)));
    let row = |object: &Object| {
        let cells = columns.iter().map(|column| (column.cell)(object));
        let cells: Value = [object.metadata.name.clone()].into_iter().chain(cells).collect();
        let included = match request.options.include_object.as_str() {
            "None" => Value::Null,
            "Object" => request.show(object),
            _ => {
                json!({
                    "kind": "PartialObjectMetadata",
                    "apiVersion": API_VERSION,
                    "metadata": object.metadata,
                })
            }
        };
        json!({"cells": cells, "object": included})
    };
    json!({
        "kind": "Table",
        "apiVersion": API_VERSION,
        "metadata": {"resourceVersion": revision},
        "columnDefinitions": definitions,
        "rows": objects.into_iter().map(row).collect::<Value>(),
    })
}
