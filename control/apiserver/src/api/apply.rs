//! `POST /leat/v1/apply` stores many resources in one transaction, so that they change a channel's
//! routing at one position, and a refusal of one changes none.

use axum::Json;
use axum::body::Bytes;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use leat_platform::unblock;
use leat_resources::{Key, Kind, Object};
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
}

pub(super) async fn serve(api: &Api, body: Bytes) -> Result<Response, ApiError> {
    let parsed = unblock(move || parse(&body)).await;
    let (documents, dry_run) =
        parsed.map_err(|error| ApiError::bad_request(error.to_string()))??;
    let apply_all = move |transaction: &mut Transaction<'_>| {
        let mut outcomes = Vec::new();
        for (key, document) in documents {
            let before = transaction.get(&key);
            let after = transaction.apply(&key, document, Applier::Cli)?.object;
            outcomes.push(match before {
                None => "created",
                Some(before) if as_written(&before) == as_written(&after) => "unchanged",
                Some(_) => "configured",
            });
        }
        if dry_run {
            transaction.roll_back();
        }
        Ok::<_, ApiError>(outcomes)
    };
    Ok(Json(json!({"outcomes": api.store.write(apply_all).await?})).into_response())
}

fn parse(body: &[u8]) -> Result<(Vec<(Key, Value)>, bool), ApiError> {
    let request: Request = serde_json::from_slice(body)
        .map_err(|error| ApiError::bad_request(format!("the request is not valid: {error}")))?;
    let documents =
        request.documents.into_iter().map(|document| Ok((key_of(&document)?, document)));
    Ok((documents.collect::<Result<_, ApiError>>()?, request.dry_run))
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
