//! Who may call the API, and for how long.

use std::sync::Arc;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use leat_platform::tokens::bearer;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{Api, ApiError, Role};
use crate::store::StoreError;

impl Api {
    /// Returns a token that is cancelled when the server stops or the bearer tokens are rotated.
    /// Call this before checking a bearer token, so that a rotation between the two steps is not
    /// missed.
    pub(super) fn cancellation(&self) -> CancellationToken {
        self.cancellation.lock().clone()
    }

    pub(super) async fn rotate_tokens(self: Arc<Self>) -> Result<Response, ApiError> {
        let rotate = move || {
            self.credentials.rotate()?;
            self.sessions.close_all();
            std::mem::replace(&mut *self.cancellation.lock(), self.stop.child_token()).cancel();
            Ok::<_, std::io::Error>(())
        };
        let rotated = leat_platform::unblock(rotate).await.map_err(StoreError::from)?;
        rotated.map_err(|cause| {
            StoreError::Storage(format!("cannot write the credentials: {cause}; check the disk"))
        })?;
        Ok(Json(json!({})).into_response())
    }

    pub(super) fn authenticate(&self, headers: &HeaderMap) -> Result<Role, ApiError> {
        if let Some(role) = bearer(headers).and_then(|token| self.credentials.role_of(token)) {
            return Ok(role);
        }
        let message =
            "the bearer token is missing or wrong; use the kubeconfig in the server's data folder";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "Unauthorized", message))
    }
}

impl Role {
    /// Answers `kubectl auth can-i`.
    pub(super) fn review(self, mut review: Value) -> Response {
        let asked = &review["spec"]["resourceAttributes"];
        let reads = ["get", "list", "watch"].iter().any(|verb| asked["verb"] == *verb);
        let is_private = asked["resource"] == "secrets"
            || asked["resource"] == "*"
            || asked["subresource"] == "portforward";
        let status = json!({"allowed": self == Self::Admin || (reads && !is_private)});
        review.as_object_mut().map(|review| review.insert("status".into(), status));
        (StatusCode::CREATED, Json(review)).into_response()
    }

    pub(super) fn must_be_admin(self) -> Result<(), ApiError> {
        let message =
            "the read-only token changes nothing and reads no Secret; use the other kubeconfig";
        (self == Self::Admin)
            .then_some(())
            .ok_or_else(|| ApiError::new(StatusCode::FORBIDDEN, "Forbidden", message))
    }
}
