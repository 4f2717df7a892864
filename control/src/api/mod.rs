//! Serves the part of the Kubernetes API that kubectl and kn use, with one set of handlers for
//! every kind, and also Leat's own operations.

mod access;
mod apply;
mod authority;
mod body;
mod console;
mod credentials;
mod discovery;
mod error;
mod logs;
mod openapi;
mod operations;
mod patch;
mod protobuf;
mod read;
mod request;
mod table;
mod watch;
mod write;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use leat_resources::kinds::SECRET;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::console::Sessions;
use self::credentials::Role;
pub use self::credentials::{Credentials, KUBECONFIG};
use self::error::ApiError;
use self::request::ResourceRequest;
use crate::operations::Operations;
use crate::reconcile::Runtime;
use crate::store::Store;

/// Kubernetes has the same limit.
const MAX_BODY_BYTES: usize = 3 * 1024 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Api {
    store: Store,
    runtime: Arc<Runtime>,
    operations: Arc<Operations>,
    credentials: Credentials,
    sessions: Sessions,
    console_url: String,
    /// Cancelling this ends the running watches and operations. That happens when the server stops,
    /// since they would delay the stop, and when the bearer tokens are rotated.
    cancellation: Mutex<CancellationToken>,
}

impl Api {
    pub fn new(
        operations: Arc<Operations>,
        credentials: Credentials,
        console_url: String,
    ) -> Arc<Self> {
        let (store, runtime, cancellation) = (
            operations.store.clone(),
            operations.runtime.clone(),
            operations.stop.child_token().into(),
        );
        Arc::new(Self {
            store,
            runtime,
            operations,
            credentials,
            sessions: Sessions::default(),
            console_url,
            cancellation,
        })
    }

    pub fn router(self: Arc<Self>) -> Router {
        Router::new().fallback(handle).with_state(self)
    }

    pub async fn metrics(&self) -> String {
        self.operations.metrics().await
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
            return Ok(Json(json!({"url": url})).into_response());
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
    if method != Method::GET || target.kind == &SECRET {
        role.must_be_admin()?;
    }
    if method == Method::GET {
        if let (Some("log"), Some(name)) = (target.subresource.as_deref(), &target.name) {
            return logs::serve(api, target.key(name), &uri);
        }
        return read::serve(api, target).await;
    }
    let body = read_body(request, MAX_BODY_BYTES, &cancellation).await?;
    write::serve(&api, &method, target, body::Body::new(&headers, body)).await
}

/// Reads the body, but gives up on `cancellation`. Otherwise a client could delay its body, and
/// have the request run after its bearer token was rotated.
async fn read_body(
    request: Request,
    limit: usize,
    cancellation: &CancellationToken,
) -> Result<Bytes, ApiError> {
    let body = timeout(BODY_TIMEOUT, axum::body::to_bytes(request.into_body(), limit));
    match cancellation.run_until_cancelled(body).await {
        Some(Ok(read)) => read.map_err(|error| {
            let message = format!("{error}; a request may have {limit} bytes");
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge", message)
        }),
        Some(Err(_)) => {
            let message = format!("the body did not arrive within {BODY_TIMEOUT:?}");
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "Timeout", message))
        }
        None => {
            let message = "the tokens were rotated, or the server is stopping; try again";
            Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable", message))
        }
    }
}
