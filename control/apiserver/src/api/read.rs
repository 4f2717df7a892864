//! Get and list.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use leat_platform::unblock;
use serde_json::{Value, json};

use super::request::installed;
use super::{Api, ApiError, ResourceRequest, table, watch};
use crate::store::StoreError;

pub(super) async fn serve(api: Arc<Api>, request: ResourceRequest) -> Result<Response, ApiError> {
    if request.options.is_watch() {
        return watch::serve(api, request);
    }
    if let Some(key) = request.name.as_deref().map(|name| request.key(name)) {
        let object =
            api.store.get(&key).or_else(|| installed(&key)).ok_or(StoreError::NotFound(key))?;
        return Ok(Json(table::one(&request, &request.visible(&object))).into_response());
    }
    // A long list takes a while to serialise, so that is done on a blocking thread.
    Ok(unblock(move || list(&api, &request)).await.map_err(StoreError::from)?)
}

fn list(api: &Api, request: &ResourceRequest) -> Response {
    let (objects, revision) = api.store.list(request.kind, request.namespace.as_deref());
    let objects: Vec<_> = objects.iter().filter_map(|object| request.select(object)).collect();
    let list = if request.wants_table {
        table::of(request, objects.iter().map(|object| &**object), &revision.to_string())
    } else {
        json!({
            "apiVersion": request.api_version,
            "kind": format!("{}List", request.kind.name),
            "metadata": {"resourceVersion": revision.to_string()},
            "items": objects.iter().map(|object| request.show(object)).collect::<Value>(),
        })
    };
    Json(list).into_response()
}
