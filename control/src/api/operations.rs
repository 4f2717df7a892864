//! `POST /leat/v1/<operation>` takes JSON, and answers with JSON Lines as the work goes on.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{Api, ApiError, MAX_BODY_BYTES, Role, read_body};
use crate::operations::{Operations, Reporter};

static RUNNING: Semaphore = Semaphore::const_new(64);

pub(super) async fn serve(
    api: Arc<Api>,
    role: Role,
    cancellation: &CancellationToken,
    name: &str,
    request: Request,
) -> Result<Response, ApiError> {
    if !Operations::READING.contains(&name) {
        role.must_be_admin()?;
    }
    let request = read_body(request, MAX_BODY_BYTES, cancellation).await?;
    let permit = RUNNING.try_acquire().map_err(|_| {
        ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "TooManyRequests",
            "too many operations are under way; try again later",
        )
    })?;
    let ((reporter, lines), name) = (Reporter::new(cancellation.child_token()), name.to_owned());
    let listening = reporter.cancellation.clone().drop_guard();
    tokio::spawn(async move {
        let outcome = api.operations.run(&name, &request, &reporter).await;
        drop(permit);
        reporter.finish(outcome).await;
    });
    let lines = stream::unfold((lines, listening), async |(mut lines, listening)| {
        Some((Ok::<_, Infallible>(lines.recv().await?), (lines, listening)))
    });
    Ok(([(CONTENT_TYPE, "application/jsonl")], Body::from_stream(lines)).into_response())
}
