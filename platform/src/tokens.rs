//! Bearer tokens.

use aws_lc_rs::hmac;
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use subtle::ConstantTimeEq;

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Compares tokens in constant time, so that the timing reveals only the length.
pub fn is_same(known: &str, given: &str) -> bool {
    known.as_bytes().ct_eq(given.as_bytes()).into()
}

/// Makes a secret word for any subject. The words last as long as the process, and one tells nothing of
/// another.
#[derive(Debug, Clone)]
pub struct Passes(hmac::Key);

impl Default for Passes {
    fn default() -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, uuid::Uuid::new_v4().as_bytes()))
    }
}

impl Passes {
    pub fn to(&self, subject: &str) -> String {
        hex::encode(&hmac::sign(&self.0, subject.as_bytes()).as_ref()[..16])
    }
}
