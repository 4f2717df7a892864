use axum::http::StatusCode;
use axum::http::header::{ACCEPT_ENCODING, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use leat_channel::AppendError;
use leat_event::InvalidEvent;
use serde_json::json;

/// A refusal, sent as `application/problem+json` (RFC 9457).
#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub detail: String,
    attribute: Option<String>,
    index: Option<usize>,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self { status, detail: detail.into(), attribute: None, index: None }
    }

    pub(crate) fn unknown_address(path: &str) -> Self {
        let detail = format!(
            "nothing takes events at {path:?}; a Broker listens at /<namespace>/<name>, anything \
             else at its status.address.url; a Service that is ready at the host in its status.url"
        );
        Self::new(StatusCode::NOT_FOUND, detail)
    }

    /// The cause is withheld, because it names addresses and Secrets.
    pub(crate) fn not_ready() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "it is not ready; try again later, or see `leat doctor`",
        )
    }

    pub(crate) fn not_stored(channel: &str, error: &AppendError) -> Self {
        let status = match error {
            AppendError::Full { .. } | AppendError::DeadLettersFull => {
                StatusCode::TOO_MANY_REQUESTS
            }
            AppendError::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            AppendError::Unfit(_) => StatusCode::BAD_REQUEST,
            AppendError::Closed | AppendError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        let cause = match error {
            // The cause is withheld, because it names paths, Secrets and Kafka's addresses, and
            // anyone may have sent this request.
            AppendError::Unavailable(_) => {
                "its storage is not available; try again later, or see `leat doctor`".to_owned()
            }
            other => other.to_string(),
        };
        Self::new(status, format!("{channel} cannot take the event: {cause}"))
    }
}

impl From<InvalidEvent> for Problem {
    fn from(error: InvalidEvent) -> Self {
        let detail = error.to_string();
        Self {
            status: StatusCode::BAD_REQUEST,
            detail,
            attribute: error.attribute,
            index: error.index,
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self { status, detail, attribute, index } = self;
        let mut body = json!({
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "detail": detail,
        });
        if let Some(attribute) = attribute {
            body["attribute"] = attribute.into();
        }
        if let Some(index) = index {
            body["index"] = index.into();
        }
        let is_transient =
            matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        let retry_after = is_transient.then_some([(RETRY_AFTER, "1")]);
        let challenge =
            (status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        let codings =
            (status == StatusCode::UNSUPPORTED_MEDIA_TYPE).then_some([(ACCEPT_ENCODING, "gzip")]);
        (
            status,
            retry_after,
            codings,
            challenge,
            [(CONTENT_TYPE, "application/problem+json")],
            format!("{body}\n"),
        )
            .into_response()
    }
}
