//! Sends each request to its handler.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use leat_resources::kinds::absent::ACCESS_REVIEW;
use leat_resources::kinds::{DEPLOYMENT, SECRET};
use serde_json::json;

use super::body::{self, MAX_BODY_BYTES, read_body};
use super::{
    Api, ApiError, ResourceRequest, apply, discovery, logs, openapi, operations, port_forward,
    read, write,
};

impl Api {
    pub fn router(self: Arc<Self>) -> Router {
        Router::new().fallback(handle).with_state(self)
    }
}

async fn handle(State(api): State<Arc<Api>>, request: Request) -> Result<Response, ApiError> {
    let (cancellation, role) = (api.cancellation(), api.authenticate(request.headers())?);
    let (method, uri, headers) =
        (request.method().clone(), request.uri().clone(), request.headers().clone());
    let segments: Vec<&str> = uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
    match (&method, &segments[..]) {
        (&Method::POST, ["leat", "v1", "sessions"]) => {
            let url = format!("{}/#token={}", api.console_url, api.sessions.open(role));
            let is_read_only = role.must_be_admin().is_err();
            return Ok(Json(json!({"url": url, "readOnly": is_read_only})).into_response());
        }
        (&Method::POST, ["leat", "v1", "rotate-tokens"]) => {
            role.must_be_admin()?;
            return api.rotate_tokens().await;
        }
        (&Method::POST, ["leat", "v1", "apply"]) => {
            role.must_be_admin()?;
            let body = read_body(request, apply::MAX_APPLY_BYTES, &cancellation).await?;
            return apply::serve(&api, body).await;
        }
        // It has the Secrets and the tokens, so it is no operation that a session of the console could run.
        (&Method::POST, ["leat", "v1", "backup"]) => {
            role.must_be_admin()?;
            return operations::backup(&api).await;
        }
        (&Method::POST, ["leat", "v1", name]) => {
            return operations::serve(api, role, &cancellation, name, request).await;
        }
        _ => {}
    }
    if method == Method::GET {
        if let ["openapi", rest @ ..] = &segments[..] {
            return openapi::serve(rest);
        }
        if let Some(document) = discovery::document(&segments, &uri) {
            return Ok(Json(document).into_response());
        }
    }
    let target = ResourceRequest::parse(&segments, &uri, &headers, role)?;
    if method == Method::POST && target.kind == &ACCESS_REVIEW {
        let review =
            body::Body::new(&headers, read_body(request, MAX_BODY_BYTES, &cancellation).await?);
        return Ok(role.review(review.parse().await?));
    }
    if method != Method::GET || target.kind == &SECRET {
        role.must_be_admin()?;
    }
    let key = target.key(target.name.as_deref().unwrap_or_default());
    match target.subresource.as_deref() {
        Some("portforward") => {
            role.must_be_admin()?;
            return port_forward::serve(&api, key, request, cancellation);
        }
        Some("exec" | "attach") => {
            return Err(ApiError::bad_request(
                "Leat runs no commands in instances; use `docker exec` or `podman exec`",
            ));
        }
        Some("scale") if target.kind != &DEPLOYMENT => return Err(ApiError::no_such_path()),
        _ => {}
    }
    if method == Method::GET {
        if target.subresource.as_deref() == Some("log") {
            return logs::serve(api, key, &uri);
        }
        return read::serve(api, target).await;
    }
    let body = read_body(request, MAX_BODY_BYTES, &cancellation).await?;
    write::serve(&api, &method, target, body::Body::new(&headers, body)).await
}
