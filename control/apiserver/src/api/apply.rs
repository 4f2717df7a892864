//! `POST /leat/v1/apply` stores many resources in one transaction, so that they change a channel's
//! routing at one position, and a refusal of one changes none.

use std::collections::BTreeSet;

use axum::Json;
use axum::body::Bytes;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use leat_platform::unblock;
use leat_resources::kinds::SECRET;
use leat_resources::redaction::without_passwords;
use leat_resources::{Key, Kind, LAST_APPLIED, Object};
use serde::Deserialize;
use serde_json::{Value, json};

use super::body::MAX_BODY_BYTES;
use super::{Api, ApiError};
use crate::store::{Applier, Transaction};

/// The largest request, which is as much as a manifest file may expand to.
pub(super) const MAX_APPLY_BYTES: usize = 64 * 1024 * 1024;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Request {
    documents: Vec<Value>,
    #[serde(default)]
    dry_run: bool,
    /// Whether the answer says which fields change, and what else the server's files declare.
    #[serde(default)]
    diff: bool,
}

pub(super) async fn serve(api: &Api, body: Bytes) -> Result<Response, ApiError> {
    let parsed = unblock(move || parse(&body)).await;
    let (documents, dry_run, diff) =
        parsed.map_err(|error| ApiError::bad_request(error.to_string()))??;
    let apply_all = move |transaction: &mut Transaction<'_>| {
        let (mut outcomes, mut fields) = (Vec::new(), Vec::new());
        let mut others =
            BTreeSet::from_iter(if diff { transaction.declared_in_files() } else { Vec::new() });
        for (key, document) in documents {
            let before = transaction.get(&key);
            let after = transaction.apply(&key, document, Applier::Cli)?.object;
            others.remove(&key);
            if diff {
                fields.push(
                    before
                        .as_ref()
                        .map(|before| changed_fields(before, &after))
                        .unwrap_or_default(),
                );
            }
            outcomes.push(match before {
                None => "created",
                Some(before) if as_written(&before) == as_written(&after) => "unchanged",
                Some(_) => "configured",
            });
        }
        if dry_run {
            transaction.roll_back();
        }
        others.retain(|key| transaction.get(key).is_some_and(|object| !object.is_draining()));
        let others =
            Vec::from_iter(others.iter().map(|key| {
                json!([key.kind.api_version(), key.kind.name, key.namespace, key.name])
            }));
        Ok::<_, ApiError>(json!({"outcomes": outcomes, "fields": fields, "others": others}))
    };
    let mut answer = api.store.write(apply_all).await?;
    answer["shared"] = api.operations.may_have_other_replicas().into();
    Ok(Json(answer).into_response())
}

/// A diff tends to end in a CI job's log, so it shows no Secret's value and no password.
fn changed_fields(before: &Object, after: &Object) -> Vec<Value> {
    let declared = |object: &Object| {
        let object = without_passwords(object);
        let (mut annotations, mut fields) =
            (object.metadata.annotations.clone(), Value::Object((*object.content).clone()));
        annotations.remove(LAST_APPLIED);
        fields["metadata"] = json!({"labels": object.metadata.labels, "annotations": annotations});
        fields
    };
    let (old, new) = (declared(before), declared(after));
    let change = |operation: &json_patch::PatchOperation| {
        let path = operation.path().as_str();
        let shown = |value: &Value| {
            if after.kind == &SECRET && !path.starts_with("/metadata") {
                "***".into()
            } else {
                value.clone()
            }
        };
        json!({"path": path, "before": old.pointer(path).map(shown), "after": new.pointer(path).map(shown)})
    };
    json_patch::diff(&old, &new).iter().map(change).collect()
}

type Documents = Vec<(Key, Value)>;

/// Also returns whether it is a dry run, and whether the changed fields are wanted.
fn parse(body: &[u8]) -> Result<(Documents, bool, bool), ApiError> {
    let request: Request = serde_json::from_slice(body)
        .map_err(|error| ApiError::bad_request(format!("the request is not valid: {error}")))?;
    let documents =
        request.documents.into_iter().map(|document| Ok((key_of(&document)?, document)));
    Ok((documents.collect::<Result<_, ApiError>>()?, request.dry_run, request.diff))
}

fn key_of(document: &Value) -> Result<Key, ApiError> {
    let text = |pointer| document.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let (api_version, kind) = (text("/apiVersion"), text("/kind"));
    let kind =
        Kind::find(api_version, kind).filter(|kind| !kind.is_transient).ok_or_else(|| {
            ApiError::bad_request(format!("a {kind:?} of {api_version:?} cannot be applied"))
        })?;
    let namespace = Some(text("/metadata/namespace")).filter(|name| !name.is_empty());
    let key = Key::new(kind, namespace.unwrap_or("default"), text("/metadata/name"));
    if document.to_string().len() > MAX_BODY_BYTES {
        let message = format!("{key} is too large; a resource may have {MAX_BODY_BYTES} bytes");
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge", message));
    }
    Ok(key)
}

/// The parts of a resource that show whether an apply changed it. Fields that the server changes by
/// itself, such as the status, are left out.
fn as_written(object: &Object) -> impl PartialEq {
    let metadata = &object.metadata;
    (
        metadata.generation,
        &metadata.labels,
        &metadata.annotations,
        &metadata.owner_references,
        metadata.deletion_timestamp,
    )
}
