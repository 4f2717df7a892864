use std::fmt;

use axum::http::{HeaderMap, HeaderValue, StatusCode};
use leat_platform::tokens::{bearer, is_same};

use super::Problem;

/// Demands a bearer token of whoever adds events to a channel.
pub struct Guard {
    /// Subscribers and sources in these namespaces need no token. The channel's own is among them,
    /// since their authors can read the Secret anyway.
    pub namespaces: Vec<String>,
    /// Any one of these tokens is accepted. If there are none, every request is refused.
    pub tokens: Vec<String>,
}

impl Guard {
    pub(crate) fn trusts(&self, namespace: &HeaderValue) -> bool {
        self.namespaces.iter().any(|trusted| namespace == trusted)
    }

    pub(crate) fn check(&self, headers: Option<&HeaderMap>) -> Result<(), Problem> {
        match headers.and_then(bearer) {
            _ if self.tokens.is_empty() => Err(Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "its token-secret cannot be used; see its status",
            )),
            Some(given) if self.tokens.iter().any(|token| is_same(token, given)) => Ok(()),
            _ => Err(Problem::new(
                StatusCode::UNAUTHORIZED,
                "the token is missing or wrong; send Authorization: Bearer TOKEN",
            )),
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Guard")
    }
}
