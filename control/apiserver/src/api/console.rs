//! The console, served on the admin listener. Its pages hold no data: they fetch it from the
//! operations, with a session token that only the API gives out. The token is not a cookie, so no
//! other site can make use of it.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use leat_platform::tokens::bearer;
use url::Url;

use super::{Api, ApiError, operations};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../../../console/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "style.css",
    "address.js",
    "api.js",
    "chart.js",
    "confirm.js",
    "dom.js",
    "events.js",
    "graph.js",
    "health.js",
    "jobs.js",
    "main.js",
    "patch.js",
    "pulse.js",
    "views/resource.js",
    "views/search.js",
    "views/dead-letters.js",
    "views/filter.js",
    "views/overview.js",
    "views/services.js",
    "views/trace.js"
];

/// Whether the request's host is an IP address or `localhost`. Any other name could belong to a
/// site that has pointed it at this machine to get same-origin access (DNS rebinding).
fn is_for_this_machine(request: &Request) -> bool {
    let host =
        request.headers().get(HOST).and_then(|value| value.to_str().ok()).or(request.uri().host());
    let url = host.and_then(|host| Url::parse(&format!("http://{host}")).ok());
    url.is_some_and(|url| url.domain().is_none_or(|name| name == "localhost"))
}

impl Api {
    pub async fn console(self: Arc<Self>, request: Request) -> Response {
        let run = |name: String, request: Request| async move {
            let cancellation = self.cancellation();
            let role = bearer(request.headers()).and_then(|token| self.sessions.role_of(token));
            operations::serve(
                self,
                role.ok_or_else(ApiError::signed_out)?,
                &cancellation,
                &name,
                request,
            )
            .await
        };
        serve_console(request, run).await
    }
}

/// Answers a request for one of the console's files, or has `run` answer one for the operation of that name.
pub async fn serve_console<F: Future<Output = Result<Response, ApiError>>>(
    request: Request,
    run: impl FnOnce(String, Request) -> F,
) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, serve(request, run).await).into_response()
}

async fn serve<F: Future<Output = Result<Response, ApiError>>>(
    request: Request,
    run: impl FnOnce(String, Request) -> F,
) -> Result<Response, ApiError> {
    if !is_for_this_machine(&request) {
        return Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "Forbidden",
            "the console answers only at an IP address or localhost",
        ));
    }
    let path = request.uri().path().trim_start_matches('/').to_owned();
    if let Some(name) = path.strip_prefix("leat/v1/").filter(|_| request.method() == Method::POST) {
        return run(name.to_owned(), request).await;
    }
    let wanted = if path.is_empty() { "index.html" } else { &path };
    let (name, text) =
        FILES.iter().find(|(name, _)| *name == wanted).ok_or_else(ApiError::no_such_path)?;
    let media_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript",
    };
    Ok(([(CONTENT_TYPE, media_type)], *text).into_response())
}
