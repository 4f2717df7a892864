//! The part of the Kubernetes API that kubectl and kn use, where one set of handlers serves every kind;
//! and Leat's own operations.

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

use axum::body::Bytes;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use leat_platform::tokens::{bearer, is_same};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use self::console::Sessions;
pub use self::credentials::{Credentials, KUBECONFIG};
use self::error::ApiError;
use self::request::ResourceRequest;
use crate::operations::Operations;
use crate::reconcile::Runtime;
use crate::store::Store;

/// The field manager of `leat apply`.
pub const CLI_MANAGER: &str = "leat";

/// Kubernetes' own limit.
const MAX_BODY_BYTES: usize = 3 * 1024 * 1024;

pub struct Api {
    store: Store,
    runtime: Arc<Runtime>,
    operations: Arc<Operations>,
    token: String,
    sessions: Sessions,
    console_url: String,
    /// Ends the watches, which would otherwise hold a shutdown up.
    stop: CancellationToken,
}

impl Api {
    pub fn new(operations: Arc<Operations>, token: String, console_url: String) -> Arc<Self> {
        let (store, runtime, stop) =
            (operations.store.clone(), operations.runtime.clone(), operations.stop.clone());
        Arc::new(Self {
            store,
            runtime,
            operations,
            token,
            sessions: Sessions::default(),
            console_url,
            stop,
        })
    }

    pub fn router(self: Arc<Self>) -> Router {
        Router::new().fallback(handle).with_state(self)
    }

    pub async fn metrics(&self) -> String {
        self.operations.metrics().await
    }

    fn authenticate(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        if bearer(headers).is_some_and(|token| is_same(&self.token, token)) {
            return Ok(());
        }
        let message =
            "the bearer token is missing or wrong; use the kubeconfig in the server's data folder";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "Unauthorized", message))
    }
}

async fn handle(State(api): State<Arc<Api>>, request: Request) -> Result<Response, ApiError> {
    api.authenticate(request.headers())?;
    let (method, uri, headers) =
        (request.method().clone(), request.uri().clone(), request.headers().clone());
    let segments: Vec<&str> = uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
    match (&method, &segments[..]) {
        (&Method::POST, ["leat", "v1", "sessions"]) => {
            let url = format!("{}/#token={}", api.console_url, api.sessions.open());
            return Ok(Json(json!({"url": url})).into_response());
        }
        (&Method::POST, ["leat", "v1", name]) => {
            return operations::serve(api, name, read_body(request).await?);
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
    let target = ResourceRequest::parse(&segments, &uri, &headers)?;
    if method == Method::GET {
        if let (Some("log"), Some(name)) = (target.subresource.as_deref(), &target.name) {
            return logs::serve(api, target.key(name), &uri);
        }
        return read::serve(api, target).await;
    }
    let body = read_body(request).await?;
    write::serve(&api, &method, target, body::Body::new(&headers, body)).await
}

async fn read_body(request: Request) -> Result<Bytes, ApiError> {
    axum::body::to_bytes(request.into_body(), MAX_BODY_BYTES).await.map_err(|error| {
        let message = format!("{error}; a request may have {MAX_BODY_BYTES} bytes");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge", message)
    })
}
