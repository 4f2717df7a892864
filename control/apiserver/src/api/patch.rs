//! JSON patches, merge patches and strategic merge patches.

use axum::http::StatusCode;
use serde_json::Value;

use super::{ApiError, strategic};

pub(super) const APPLY: &str = "application/apply-patch+yaml";
pub(super) const MERGE: &str = "application/merge-patch+json";
pub(super) const JSON: &str = "application/json-patch+json";
const STRATEGIC: &str = "application/strategic-merge-patch+json";

const MAX_OPERATIONS: usize = 1000;
/// Copies and path depth are limited, because each `copy` can double the document's size and each
/// operation can nest it deeper.
const MAX_COPIES: usize = 4;
const MAX_POINTER_DEPTH: usize = 48;

pub(super) fn apply(live: &mut Value, media_type: &str, patch: Value) -> Result<(), ApiError> {
    match media_type {
        MERGE => json_patch::merge(live, &patch),
        STRATEGIC => strategic::merge(live, &patch)
            .map_err(|why| ApiError::bad_request(format!("the patch {why}")))?,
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
