use axum::body::Bytes;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use leat_platform::unblock;
use serde_json::{Value, json};

use super::{ApiError, protobuf};
use crate::manifests;
use crate::store::StoreError;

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
