use std::time::Duration;

use axum::body::Bytes;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use leat_platform::unblock;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{ApiError, protobuf};
use crate::manifests;
use crate::store::StoreError;

/// Kubernetes has the same limit.
pub(super) const MAX_BODY_BYTES: usize = 3 * 1024 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Body {
    /// The content type in lower case, without parameters.
    pub media_type: String,
    bytes: Bytes,
}

impl Body {
    pub fn new(headers: &HeaderMap, bytes: Bytes) -> Self {
        let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        Self { media_type: leat_event::json::essence(content_type.unwrap_or_default()), bytes }
    }

    /// An empty body counts as an empty mapping.
    pub async fn parse(&self) -> Result<Value, ApiError> {
        let (media_type, bytes) = (self.media_type.clone(), self.bytes.clone());
        let parse = move || match media_type.as_str() {
            _ if bytes.is_empty() => Ok(json!({})),
            protobuf::MEDIA_TYPE => protobuf::decode(&bytes),
            yaml if yaml.ends_with("yaml") => manifests::parse_one(
                str::from_utf8(&bytes).map_err(|e| format!("is not UTF-8: {e}"))?,
            ),
            _ => serde_json::from_slice(&bytes)
                .map_err(|error| format!("is not valid JSON: {error}")),
        };
        let parsed = unblock(parse).await.map_err(StoreError::from)?;
        parsed.map_err(|why| ApiError::bad_request(format!("the body {why}")))
    }
}

/// Reads the body, but gives up on `cancellation`. Otherwise a client could delay its body, and
/// have the request run after its bearer token was rotated.
pub(super) async fn read_body(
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
