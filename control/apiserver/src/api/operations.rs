//! `POST /leat/v1/<operation>` takes JSON, and answers with JSON Lines as the work goes on.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio_util::sync::CancellationToken;

use super::body::{MAX_BODY_BYTES, read_body};
use super::{Api, ApiError, Operations, Role};

pub(super) async fn serve(
    api: Arc<Api>,
    role: Role,
    cancellation: &CancellationToken,
    name: &str,
    request: Request,
) -> Result<Response, ApiError> {
    if !api.operations.is_read_only(name) {
        role.must_be_admin()?;
    }
    let request = read_operation(request, cancellation).await?;
    run_operation(&*api.operations, cancellation, name, request)
}

pub async fn read_operation(
    request: Request,
    cancellation: &CancellationToken,
) -> Result<Bytes, ApiError> {
    read_body(request, MAX_BODY_BYTES, cancellation).await
}

/// Starts an operation that its caller is allowed to run.
pub fn run_operation(
    operations: &dyn Operations,
    cancellation: &CancellationToken,
    name: &str,
    request: Bytes,
) -> Result<Response, ApiError> {
    let cancellation = cancellation.child_token();
    let listening = cancellation.clone().drop_guard();
    let lines = operations.spawn(name, request, cancellation).ok_or_else(|| {
        ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "TooManyRequests",
            "too many operations are under way; try again later",
        )
    })?;
    let lines = stream::unfold((lines, listening), async |(mut lines, listening)| {
        Some((Ok::<_, Infallible>(lines.recv().await?), (lines, listening)))
    });
    Ok(([(CONTENT_TYPE, "application/jsonl")], Body::from_stream(lines)).into_response())
}

/// This header of a backup says about how many bytes it has.
pub const ARCHIVE_BYTES: &str = "leat-archive-bytes";
/// This one says of how many channels it has no events.
pub const CHANNELS_LEFT_OUT: &str = "leat-channels-left-out";

/// Answers with a tar archive. A failure on the way breaks the connection.
pub(super) async fn backup(api: &Api) -> Result<Response, ApiError> {
    let failed = |cause| {
        ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "ServiceUnavailable",
            format!("cannot make a backup: {cause}"),
        )
    };
    let (bytes, chunks) = api.operations.backup().await.map_err(failed)?;
    let chunks = stream::unfold(chunks, async |mut chunks| Some((chunks.recv().await?, chunks)));
    Ok((
        [(CONTENT_TYPE, "application/x-tar")],
        [
            (ARCHIVE_BYTES, bytes.to_string()),
            (CHANNELS_LEFT_OUT, api.operations.channels_not_backed_up().to_string()),
        ],
        Body::from_stream(chunks),
    )
        .into_response())
}
