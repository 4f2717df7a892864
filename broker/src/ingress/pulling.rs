//! The protocol of a PullSink's consumers, which `docs/pull.md` describes.

use std::ops::RangeInclusive;
use std::time::Duration;

use axum::extract::Request;
use axum::http::header::{ALLOW, CONTENT_TYPE};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use leat_event::json;
use leat_platform::http_server::Hangup;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use super::{Ingress, Problem};
use crate::endpoint::Endpoint;
use crate::processors::{Answer, Leased, Work};

const MAX_BODY_BYTES: usize = 64 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Times are in seconds.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Parameters {
    max: usize,
    wait: f64,
    lease: f64,
    receipts: Option<Vec<String>>,
    retry: bool,
    reason: String,
}

impl Default for Parameters {
    fn default() -> Self {
        Self {
            max: 1,
            wait: 20.0,
            lease: 60.0,
            receipts: None,
            retry: true,
            reason: "no reason given".into(),
        }
    }
}

impl Ingress {
    /// Answers a request for a path that is no endpoint's. Only a PullSink and a JobSink have further paths.
    pub(super) async fn serve_consumer(&self, request: Request) -> Result<Response, Problem> {
        let (head, body) = request.into_parts();
        if let Some(status) = self.job_status(&head).await {
            return status.map(IntoResponse::into_response);
        }
        let unknown = || Problem::unknown_address(head.uri.path());
        let (path, action) =
            head.uri.path().trim_end_matches('/').rsplit_once('/').ok_or_else(unknown)?;
        let processor = match self.plane.endpoint(path) {
            Some(Endpoint::Processor(processor)) => processor,
            Some(Endpoint::Broken(_)) => return Err(Problem::not_ready()),
            _ => return Err(unknown()),
        };
        let Work::Pull(sink, guard) = &processor.work else { return Err(unknown()) };
        if head.method != Method::POST {
            return Ok((
                [(ALLOW, "POST")],
                Problem::new(StatusCode::METHOD_NOT_ALLOWED, "use POST"),
            )
                .into_response());
        }
        self.admit(guard.as_deref(), &head.headers, None).await?;
        if head.uri.query().is_some() {
            return Err(invalid("put the parameters into the body, as JSON".into()));
        }
        let body = timeout(BODY_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_BYTES))
            .await
            .ok()
            .and_then(Result::ok);
        let body = body.ok_or_else(|| {
            invalid(format!("the body broke off, or passes the limit of {MAX_BODY_BYTES} bytes"))
        })?;
        let Parameters { max, wait, lease, receipts, retry, reason } = match body.trim_ascii() {
            [] => Parameters::default(),
            json => serde_json::from_slice(json).map_err(|error| {
                invalid(format!("cannot read the body: {:.200}", error.to_string()))
            })?,
        };
        let lease = Duration::from_secs_f64(within("lease", lease, 0.1..=3600.0)?);
        let answer = match action {
            "receive" => {
                let wait = Duration::from_secs_f64(within("wait", wait, 0.0..=60.0)?);
                let Hangup(gone) = head.extensions.get().cloned().unwrap_or_default();
                return Ok(messages(
                    &sink.receive(within("max", max, 1..=1000)?, wait, lease, &gone).await,
                ));
            }
            "ack" => Answer::Acknowledge,
            "nack" => Answer::Refuse { reason: format!("{reason:.300}"), is_retryable: retry },
            "extend" => Answer::Extend(lease),
            _ => {
                return Err(Problem::new(
                    StatusCode::NOT_FOUND,
                    "a PullSink has /receive, /ack, /nack and /extend",
                ));
            }
        };
        let mut ended =
            receipts.ok_or_else(|| invalid("the body needs \"receipts\", a list".into()))?;
        ended.retain(|receipt| {
            !receipt.parse().is_ok_and(|receipt| sink.answer(receipt, answer.clone()))
        });
        Ok(([(CONTENT_TYPE, "application/json")], format!("{}\n", json!({"expired": ended})))
            .into_response())
    }
}

/// The events are not parsed on the way, so that their data stays as it is.
fn messages(leased: &[Leased]) -> Response {
    let message = |Leased { receipt, event }: &Leased| {
        [format!(r#"{{"receipt":"{receipt}","event":"#).as_bytes(), &json::encode(event), b"}"]
            .concat()
    };
    let list = json::array_of(&Vec::from_iter(leased.iter().map(message)));
    ([(CONTENT_TYPE, "application/json")], [br#"{"messages":"#, &list[..], b"}\n"].concat())
        .into_response()
}

fn within<T: PartialOrd + std::fmt::Display>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T, Problem> {
    let refusal = || invalid(format!("{name} must be from {} to {}", range.start(), range.end()));
    range.contains(&value).then_some(value).ok_or_else(refusal)
}

fn invalid(detail: String) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, detail)
}
