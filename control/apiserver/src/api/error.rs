use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use leat_resources::{Key, Problem, Severity};
use serde_json::{Value, json};

use crate::store::StoreError;

/// A failure, sent as a Kubernetes `Status`.
#[derive(Debug)]
pub struct ApiError {
    code: StatusCode,
    reason: &'static str,
    message: String,
    details: Value,
}

impl ApiError {
    pub fn new(code: StatusCode, reason: &'static str, message: impl Into<String>) -> Self {
        Self { code, reason, message: message.into(), details: json!({}) }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequest", message)
    }

    pub fn signed_out() -> Self {
        Self::new(
            StatusCode::UNAUTHORIZED,
            "Unauthorized",
            "sign in with the link that `leat console` prints",
        )
    }

    pub fn no_such_path() -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            "NotFound",
            "the server could not find the requested resource",
        )
    }

    pub fn to_json(&self) -> Value {
        json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "message": self.message,
            "reason": self.reason,
            "details": self.details,
            "code": self.code.as_u16(),
        })
    }

    /// An error about one resource, in Kubernetes' wording, which scripts match on.
    fn about(key: &Key, code: StatusCode, reason: &'static str, what: &str) -> Self {
        let message = format!("{} {:?} {what}", key.kind.qualify(key.kind.plural), key.name);
        let details = json!({"name": key.name, "group": key.kind.group, "kind": key.kind.plural});
        Self { code, reason, message, details }
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        let message = error.to_string();
        match error {
            StoreError::NotFound(key) => {
                Self::about(&key, StatusCode::NOT_FOUND, "NotFound", "not found")
            }
            StoreError::AlreadyExists(key) => {
                Self::about(&key, StatusCode::CONFLICT, "AlreadyExists", "already exists")
            }
            StoreError::Conflict(key) => {
                let what = "cannot be written: the object has been modified; read it again and repeat the change";
                Self::about(&key, StatusCode::CONFLICT, "Conflict", what)
            }
            // kubectl shows the causes, and not the message.
            StoreError::Invalid { key, report } => {
                let causes = report.of(Severity::Error).map(|Problem { path, message, .. }| {
                    let field = path.as_str();
                    json!({"reason": "FieldValueInvalid", "field": field, "message": message})
                });
                let (group, kind, causes) =
                    (key.kind.group, key.kind.name, causes.collect::<Value>());
                let details =
                    json!({"name": key.name, "group": group, "kind": kind, "causes": causes});
                Self { code: StatusCode::UNPROCESSABLE_ENTITY, reason: "Invalid", message, details }
            }
            StoreError::Refused(_) => Self::new(StatusCode::FORBIDDEN, "Forbidden", message),
            StoreError::Storage(_) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, "InternalError", message)
            }
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.code, Json(self.to_json())).into_response()
    }
}
