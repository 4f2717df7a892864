//! The admin listener.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use leat_apiserver::api::Api;
use leat_operations::Operations;
use tokio::sync::watch;

/// This holds the API and the operations while the server is ready, which is when the manifests are loaded and routing
/// is live.
pub type Readiness = watch::Receiver<Option<(Option<Arc<Api>>, Arc<Operations>)>>;

pub fn router(readiness: Readiness) -> Router {
    Router::new().route("/healthz", get(async || "ok\n")).fallback(handle).with_state(readiness)
}

async fn handle(State(readiness): State<Readiness>, request: Request) -> Response {
    let Some((api, operations)) = readiness.borrow().clone() else {
        return (StatusCode::SERVICE_UNAVAILABLE, "starting or stopping\n").into_response();
    };
    match request.uri().path() {
        "/readyz" => "ok\n".into_response(),
        "/metrics" => ([(CONTENT_TYPE, "text/plain; version=0.0.4")], operations.metrics().await)
            .into_response(),
        _ => match api {
            Some(api) => api.console(request).await,
            None => (StatusCode::NOT_FOUND, "for the console, run `leat console --cluster`\n")
                .into_response(),
        },
    }
}
