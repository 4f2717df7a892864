//! OpenAPI documents, from which kubectl explains fields and learns that the server validates them.

use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use leat_resources::kinds::absent::ABSENT;
use serde_json::{Map, Value, json};

use super::discovery::{group_versions, kinds_in};
use super::{ApiError, patch};

const GVK: &str = "x-kubernetes-group-version-kind";

pub(super) fn serve(segments: &[&str]) -> Result<Response, ApiError> {
    let document = match segments {
        // kubectl needs an answer here for `kind: List`, and an empty protobuf message will do.
        ["v2"] => return Ok(([(CONTENT_TYPE, "application/octet-stream")], "").into_response()),
        ["v3"] => Some(index()),
        ["v3", "api", version] => document("", version),
        ["v3", "apis", group, version] => document(group, version),
        _ => None,
    };
    Ok(Json(document.ok_or_else(ApiError::no_such_path)?).into_response())
}

fn prefix(group: &str, version: &str) -> String {
    if group.is_empty() { format!("api/{version}") } else { format!("apis/{group}/{version}") }
}

fn index() -> Value {
    let entry = |(group, version)| {
        let prefix = prefix(group, version);
        let link = json!({"serverRelativeURL": format!("/openapi/v3/{prefix}")});
        (prefix, link)
    };
    let has_kinds = |(group, version): &(&str, &str)| {
        kinds_in(group, version).iter().any(|kind| !ABSENT.contains(kind))
    };
    json!({"paths": group_versions().into_iter().filter(has_kinds).map(entry).collect::<Map<_, _>>()})
}

fn document(group: &str, version: &str) -> Option<Value> {
    let (mut paths, mut schemas) = (Map::new(), Map::new());
    for kind in kinds_in(group, version).into_iter().filter(|kind| !ABSENT.contains(kind)) {
        let gvk = json!({"group": group, "version": version, "kind": kind.name});
        let mut schema = kind.schema().clone();
        if let Some(Value::Object(shared)) =
            schema.as_object_mut()?.remove("components").map(|mut c| c["schemas"].take())
        {
            schemas.extend(shared);
        }
        schema[GVK] = json!([gvk]);
        schemas.insert(format!("{}.{version}", kind.qualify(kind.name)), schema);

        let scope = if kind.namespaced { "/namespaces/{namespace}" } else { "" };
        let parameters = ["dryRun", "fieldManager", "fieldValidation"]
            .map(|name| json!({"name": name, "in": "query", "schema": {"type": "string"}}));
        let operation = json!({
            GVK: gvk,
            "parameters": parameters,
            "requestBody": {"content": {patch::MERGE: {}, patch::JSON: {}, patch::APPLY: {}}},
            "responses": {"200": {"description": "OK"}},
        });
        paths.insert(
            format!("/{}{scope}/{}/{{name}}", prefix(group, version), kind.plural),
            json!({"patch": operation}),
        );
    }
    let info = json!({"title": "Leat", "version": env!("CARGO_PKG_VERSION")});
    (!paths.is_empty()).then(|| {
        json!({
            "openapi": "3.0.0",
            "info": info,
            "paths": paths,
            "components": {"schemas": schemas},
        })
    })
}
