//! The part of the Kubernetes API that kubectl and kn use. One set of handlers serves every kind.

mod body;
mod credentials;
mod discovery;
mod error;
mod logs;
mod openapi;
mod patch;
mod protobuf;
mod read;
mod request;
mod table;
mod watch;
mod write;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use subtle::ConstantTimeEq;
use tokio_util::sync::CancellationToken;

pub use self::credentials::{Credentials, KUBECONFIG};
use self::error::ApiError;
use self::request::ResourceRequest;
use crate::reconcile::Runtime;
use crate::store::Store;

/// The field manager of `leat apply`.
pub const CLI_MANAGER: &str = "leat";

/// Kubernetes' own limit.
const MAX_BODY_BYTES: usize = 3 * 1024 * 1024;

pub struct Api {
    pub store: Store,
    pub runtime: Arc<Runtime>,
    pub token: String,
    /// Ends the watches, which would otherwise hold a shutdown up.
    pub stop: CancellationToken,
}

impl Api {
    pub fn router(self) -> Router {
        Router::new()
            .fallback(handle)
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .with_state(Arc::new(self))
    }

    fn authenticate(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let given =
            headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = given
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, token)| token);
        if token.is_some_and(|token| token.as_bytes().ct_eq(self.token.as_bytes()).into()) {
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
    let body = axum::body::Bytes::from_request(request, &()).await.map_err(|rejection| {
        let message = format!("{rejection}; a request may have {MAX_BODY_BYTES} bytes");
        ApiError::new(rejection.status(), "RequestEntityTooLarge", message)
    })?;
    write::serve(&api, &method, target, body::Body::new(&headers, body)).await
}
