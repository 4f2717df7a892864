//! The console, on the admin listener. Its pages hold no data: they ask the operations for it, with a
//! token that only the API gives out. That is no cookie, so no other site can make use of it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use leat_platform::tokens::{bearer, is_same};
use parking_lot::Mutex;
use url::Url;

use super::credentials::new_token;
use super::{Api, ApiError, Role, operations};

const SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);
const MAX_SESSIONS: usize = 64;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../../console/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "style.css",
    "api.js",
    "chart.js",
    "dom.js",
    "graph.js",
    "main.js",
    "pulse.js",
    "views/dead-letters.js",
    "views/filter.js",
    "views/overview.js",
    "views/services.js",
    "views/trace.js"
];

/// They end with the process.
#[derive(Default)]
pub(super) struct Sessions(Mutex<VecDeque<(String, Role, Instant)>>);

impl Sessions {
    pub fn open(&self, role: Role) -> String {
        let (token, mut all) = (new_token(), self.0.lock());
        all.truncate(MAX_SESSIONS - 1);
        all.push_front((token.clone(), role, Instant::now()));
        token
    }

    pub fn close_all(&self) {
        self.0.lock().clear();
    }

    fn role_of(&self, token: &str) -> Option<Role> {
        let all = self.0.lock();
        all.iter()
            .find(|(own, _, since)| is_same(own, token) && since.elapsed() < SESSION_LIFETIME)
            .map(|(_, role, _)| *role)
    }
}

/// A name in DNS may be another site's, pointed at this machine to pass for its own origin.
fn is_for_this_machine(request: &Request) -> bool {
    let host =
        request.headers().get(HOST).and_then(|own| own.to_str().ok()).or(request.uri().host());
    let url = host.and_then(|host| Url::parse(&format!("http://{host}")).ok());
    url.is_some_and(|url| url.domain().is_none_or(|name| name == "localhost"))
}

impl Api {
    pub async fn console(self: Arc<Self>, request: Request) -> Response {
        let headers = [
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-store"),
        ];
        (headers, serve(self, request).await).into_response()
    }
}

async fn serve(api: Arc<Api>, request: Request) -> Result<Response, ApiError> {
    if !is_for_this_machine(&request) {
        return Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "Forbidden",
            "the console answers only at an IP address or localhost",
        ));
    }
    let path = request.uri().path().trim_start_matches('/').to_owned();
    if let Some(name) = path.strip_prefix("leat/v1/").filter(|_| request.method() == Method::POST) {
        let term = api.term();
        let role = bearer(request.headers()).and_then(|token| api.sessions.role_of(token));
        let role = role.ok_or_else(|| {
            ApiError::new(
                StatusCode::UNAUTHORIZED,
                "Unauthorized",
                "sign in with the link that `leat console` prints",
            )
        })?;
        return operations::serve(api, role, &term, name, request).await;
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
