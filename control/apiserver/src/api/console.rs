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
use leat_resources::settings::PAUSED;
use leat_resources::{Key, kinds};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::{Api, ApiError, operations};
use crate::store::Transaction;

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
    "flows.js",
    "graph.js",
    "health.js",
    "jobs.js",
    "main.js",
    "patch.js",
    "pulse.js",
    "views/actions.js",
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

/// The one change to a resource that the console can make.
pub struct Pause {
    pub key: Key,
    /// A JSON merge patch.
    pub patch: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PauseRequest {
    namespace: String,
    /// Such as `trigger/orders`.
    name: String,
    paused: bool,
}

impl Pause {
    pub const NAME: &str = "pause";

    pub fn new(key: Key, is_paused: bool) -> Self {
        Self {
            key,
            patch: json!({"metadata": {"annotations": {PAUSED.name: is_paused.then_some("true")}}}),
        }
    }

    pub fn parse(request: &[u8]) -> Result<Self, ApiError> {
        let PauseRequest { namespace, name, paused } = serde_json::from_slice(request)
            .map_err(|error| ApiError::bad_request(format!("the request is not valid: {error}")))?;
        let key = name.split_once('/').and_then(|(singular, name)| {
            let kind = kinds::ALL
                .iter()
                .find(|kind| kind.takes(&PAUSED) && kind.singular() == singular)?;
            Some(Key::new(kind, &namespace, name))
        });
        Ok(Self::new(
            key.ok_or_else(|| ApiError::bad_request(format!("{name} cannot be paused")))?,
            paused,
        ))
    }

    pub fn answer(may_have_other_replicas: bool) -> Response {
        format!("{}\n", json!({"result": {"shared": may_have_other_replicas}})).into_response()
    }
}

impl Api {
    pub async fn console(self: Arc<Self>, request: Request) -> Response {
        let run = |name: String, request: Request| async move {
            let cancellation = self.cancellation();
            let role = bearer(request.headers()).and_then(|token| self.sessions.role_of(token));
            let role = role.ok_or_else(ApiError::signed_out)?;
            if name != Pause::NAME {
                return operations::serve(self, role, &cancellation, &name, request).await;
            }
            role.must_be_admin()?;
            let Pause { key, patch } =
                Pause::parse(&operations::read_operation(request, &cancellation).await?)?;
            let pause = move |transaction: &mut Transaction<'_>| {
                let mut live = transaction.require(&key)?.to_json();
                json_patch::merge(&mut live, &patch);
                Ok::<_, ApiError>(transaction.put_patched(&key, live).map(drop)?)
            };
            self.store.write(pause).await?;
            Ok(Pause::answer(self.operations.may_have_other_replicas()))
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
