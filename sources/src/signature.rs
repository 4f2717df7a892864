//! Checks that a webhook request comes from a sender that has the secret.

use axum::http::HeaderMap;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use leat_platform::signatures::SigningKey;

/// How far a signed time may lie from now, in seconds.
const TOLERANCE: u64 = 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    GitHub,
    Stripe,
    Standard,
}

/// Verifies signatures. A signature by any of its keys is accepted, so that keys can be rotated.
#[derive(Debug)]
pub struct Verifier {
    pub scheme: Scheme,
    pub keys: Vec<SigningKey>,
}

impl Scheme {
    /// `None` if the secret does not have this scheme's form.
    pub fn key(self, secret: &str) -> Option<SigningKey> {
        match (self, secret.trim()) {
            (_, "") => None,
            (Self::Standard, secret) => SigningKey::standard(secret),
            (Self::GitHub | Self::Stripe, secret) => Some(SigningKey::new(secret.as_bytes())),
        }
    }
}

impl Verifier {
    pub(crate) fn verify(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        now: Timestamp,
    ) -> Result<(), String> {
        let header = |name: &str| {
            headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .ok_or(format!("the header {name} is missing"))
        };
        let (id, time, signatures): (_, _, Vec<_>) = match self.scheme {
            Scheme::GitHub => (
                None,
                None,
                marked(header("x-hub-signature-256")?, "sha256=").flat_map(hex::decode).collect(),
            ),
            Scheme::Stripe => {
                let all = header("stripe-signature")?;
                let fields = |mark| all.split(',').flat_map(move |field| marked(field, mark));
                (
                    None,
                    Some(fields("t=").next().unwrap_or_default()),
                    fields("v1=").flat_map(hex::decode).collect(),
                )
            }
            Scheme::Standard => {
                let signatures = marked(header("webhook-signature")?, "v1,")
                    .flat_map(|encoded| BASE64_STANDARD.decode(encoded));
                (
                    Some(header("webhook-id")?),
                    Some(header("webhook-timestamp")?),
                    signatures.collect(),
                )
            }
        };
        let signed: Vec<_> = id.into_iter().chain(time).map(str::as_bytes).chain([body]).collect();
        if !self.keys.iter().any(|key| key.has_signed(&signed, &signatures)) {
            return Err("the signature is wrong; check the secret".into());
        }
        let is_fresh = |time: &str| {
            time.parse().is_ok_and(|second| now.as_second().abs_diff(second) <= TOLERANCE)
        };
        time.is_none_or(is_fresh)
            .then_some(())
            .ok_or(format!("the signed time is over {TOLERANCE} s from now; check the clocks"))
    }
}

/// The rest of each word that starts with `mark`.
fn marked<'a>(words: &'a str, mark: &'a str) -> impl Iterator<Item = &'a str> {
    words.split_whitespace().filter_map(move |word| word.strip_prefix(mark))
}
