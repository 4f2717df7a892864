//! JSON patches, merge patches and strategic merge patches.

use axum::http::StatusCode;
use serde_json::{Map, Value};

use super::ApiError;

pub(super) const APPLY: &str = "application/apply-patch+yaml";
pub(super) const MERGE: &str = "application/merge-patch+json";
pub(super) const JSON: &str = "application/json-patch+json";
const STRATEGIC: &str = "application/strategic-merge-patch+json";

/// The lists in Leat's kinds whose items a strategic patch merges, and the field that names each.
const MERGE_KEYS: [(&str, &str); 6] = [
    ("ports", "port"),
    ("ownerReferences", "uid"),
    ("containers", "name"),
    ("env", "name"),
    ("volumes", "name"),
    ("volumeMounts", "mountPath"),
];
const MAX_OPERATIONS: usize = 1000;
/// Copies and path depth are limited, because each `copy` can double the document's size and each
/// operation can nest it deeper.
const MAX_COPIES: usize = 4;
const MAX_POINTER_DEPTH: usize = 48;

pub(super) fn apply(live: &mut Value, media_type: &str, patch: Value) -> Result<(), ApiError> {
    match media_type {
        MERGE => json_patch::merge(live, &patch),
        STRATEGIC => strategic(live, &patch),
        JSON => return operations(live, patch),
        _ => {
            let message = format!("a patch must be {MERGE}, {JSON}, {STRATEGIC} or {APPLY}");
            return Err(ApiError::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "UnsupportedMediaType",
                message,
            ));
        }
    }
    Ok(())
}

fn operations(live: &mut Value, patch: Value) -> Result<(), ApiError> {
    let all = patch.as_array().map(Vec::as_slice).unwrap_or_default();
    let copies = all
        .iter()
        .filter(|operation| operation["op"] == "copy" || operation["op"] == "move")
        .count();
    let is_deep = |operation: &Value| {
        operation["path"].as_str().is_some_and(|p| p.matches('/').count() > MAX_POINTER_DEPTH)
    };
    if all.len() > MAX_OPERATIONS || copies > MAX_COPIES || all.iter().any(is_deep) {
        return Err(ApiError::bad_request(format!(
            "a JSON patch may have {MAX_OPERATIONS} operations, {MAX_COPIES} of them copy or move, \
             with paths of {MAX_POINTER_DEPTH} steps"
        )));
    }
    let invalid = |error: &dyn std::error::Error| {
        ApiError::bad_request(format!("the JSON patch fails: {error}"))
    };
    let patch: json_patch::Patch =
        serde_json::from_value(patch).map_err(|error| invalid(&error))?;
    json_patch::patch(live, &patch).map_err(|error| invalid(&error))
}

/// Applies a strategic merge patch. It works like a merge patch, except for `$` directives and the
/// lists in [`MERGE_KEYS`].
fn strategic(live: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return live.clone_from(patch) };
    if !live.is_object() || patch["$patch"] == "replace" {
        *live = Map::new().into();
    }
    let Some(live) = live.as_object_mut() else { return };
    for (name, value) in fields.iter().filter(|(name, _)| !name.starts_with('$')) {
        if value.is_null() || value["$patch"] == "delete" {
            live.remove(name);
            continue;
        }
        let merge_key = MERGE_KEYS.iter().find(|(list, _)| list == name);
        match (live.entry(name).or_insert(Value::Null), value, merge_key) {
            (Value::Array(held), Value::Array(items), Some((_, key)))
                if items.iter().all(|item| item.get(key).is_some()) =>
            {
                merge_items(held, items, key)
            }
            (held, _, _) => strategic(held, value),
        }
    }
}

fn merge_items(held: &mut Vec<Value>, items: &[Value], key: &str) {
    for item in items {
        let at = held.iter().position(|present| present[key] == item[key]).unwrap_or_else(|| {
            held.push(Value::Null);
            held.len() - 1
        });
        if item["$patch"] == "delete" {
            held.remove(at);
        } else {
            strategic(&mut held[at], item);
        }
    }
}
