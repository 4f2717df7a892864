use std::fmt;

use axum::http::{HeaderMap, StatusCode};
use leat_platform::tokens::{bearer, is_same};

use super::Problem;

/// Demands a bearer token of whoever adds events to a channel.
pub struct Guard {
    /// Its subscribers and sources need none, since their authors can read the Secret anyway.
    pub namespace: String,
    /// Any will do. With none, nobody gets in.
    pub tokens: Vec<String>,
}

impl Guard {
    pub(crate) fn check(&self, headers: Option<&HeaderMap>) -> Result<(), Problem> {
        match headers.and_then(bearer) {
            _ if self.tokens.is_empty() => Err(Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "its token-secret cannot be used; see its status",
            )),
            Some(given) if self.tokens.iter().any(|own| is_same(own, given)) => Ok(()),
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
