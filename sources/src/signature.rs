//! Checks that a webhook request comes from a sender that has the secret.

use std::fmt;

use axum::http::HeaderMap;
use base64::Engine;
use jiff::Timestamp;
use leat_platform::signatures::{Digest, LENIENT_BASE64, SigningKey};
use leat_platform::tokens::is_same;

/// How far a signed time may lie from now, in seconds.
const TOLERANCE: u64 = 300;
const GITLAB_TOKEN: &str = "x-gitlab-token";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Scheme {
    /// One header has the HMAC of the body.
    Hmac {
        header: String,
        digest: Digest,
        encoding: Encoding,
        prefix: String,
    },
    /// The secret itself in a header, or else a signature as in `Standard`.
    GitLab,
    Slack,
    /// Standard Webhooks, also under the header names of Svix.
    Standard,
    Stripe,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Hex,
    Base64,
}

pub struct Key {
    secret: String,
    signing: Option<SigningKey>,
}

/// Verifies signatures. A signature by any of its keys is accepted, so that keys can be rotated.
#[derive(Debug)]
pub struct Verifier {
    pub scheme: Scheme,
    pub keys: Vec<Key>,
}

/// What a request says of itself.
struct Claim<'a> {
    /// The text that is signed before the body.
    head: String,
    time: Option<&'a str>,
    signatures: Vec<Vec<u8>>,
}

impl Scheme {
    /// `None` if the secret does not have this scheme's form.
    pub fn key(&self, secret: &str) -> Option<Key> {
        let secret = Some(secret.trim()).filter(|secret| !secret.is_empty())?;
        let signing = match self {
            Self::Hmac { digest, .. } => Some(SigningKey::new(*digest, secret.as_bytes())),
            Self::GitLab => SigningKey::standard(secret),
            Self::Standard => Some(SigningKey::standard(secret)?),
            Self::Slack | Self::Stripe => Some(SigningKey::new(Digest::Sha256, secret.as_bytes())),
        };
        Some(Key { secret: secret.to_owned(), signing })
    }

    fn claim<'a>(&self, headers: &'a HeaderMap) -> Result<Claim<'a>, String> {
        let header = |name: &str| {
            let value = headers.get(name).and_then(|value| value.to_str().ok());
            value.ok_or(format!("the header {name} is missing"))
        };
        Ok(match self {
            Self::Hmac { header: name, encoding, prefix, .. } => {
                let given = header(name)?.strip_prefix(prefix.as_str());
                let signatures = given.and_then(|text| encoding.decode(text.trim()));
                Claim { head: String::new(), time: None, signatures: Vec::from_iter(signatures) }
            }
            Self::GitLab if !headers.contains_key("webhook-signature") => {
                let why = "the token is wrong; check the secret";
                return Err(header(GITLAB_TOKEN).map_or_else(|missing| missing, |_| why.into()));
            }
            Self::GitLab | Self::Standard => {
                // Either header may become the event's id, and only one of them is signed.
                if headers
                    .get("svix-id")
                    .zip(headers.get("webhook-id"))
                    .is_some_and(|(one, other)| one != other)
                {
                    return Err("svix-id and webhook-id differ; send only one".into());
                }
                let family =
                    if headers.contains_key("svix-signature") { "svix" } else { "webhook" };
                let field = |name: &str| header(&format!("{family}-{name}"));
                let signatures = Encoding::Base64.marked(field("signature")?.split(' '), "v1,");
                let time = field("timestamp")?;
                Claim { head: format!("{}.{time}.", field("id")?), time: Some(time), signatures }
            }
            Self::Slack => {
                let signatures =
                    Encoding::Hex.marked(header("x-slack-signature")?.split(' '), "v0=");
                let time = header("x-slack-request-timestamp")?;
                Claim { head: format!("v0:{time}:"), time: Some(time), signatures }
            }
            Self::Stripe => {
                let mut fields = header("stripe-signature")?.split(',').map(str::trim);
                let signatures = Encoding::Hex.marked(fields.clone(), "v1=");
                let time = fields.find_map(|field| field.strip_prefix("t=")).unwrap_or_default();
                Claim { head: format!("{time}."), time: Some(time), signatures }
            }
        })
    }
}

impl Encoding {
    fn decode(self, text: &str) -> Option<Vec<u8>> {
        match self {
            Self::Hex => hex::decode(text).ok(),
            Self::Base64 => LENIENT_BASE64.decode(text).ok(),
        }
    }

    /// Decodes the rest of each word that starts with `mark`.
    fn marked<'a>(self, words: impl Iterator<Item = &'a str>, mark: &str) -> Vec<Vec<u8>> {
        words.filter_map(|word| self.decode(word.strip_prefix(mark)?)).collect()
    }
}

impl Verifier {
    pub(crate) fn verify(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        now: Timestamp,
    ) -> Result<(), String> {
        let token = headers.get(GITLAB_TOKEN).filter(|_| self.scheme == Scheme::GitLab);
        let token = token.map(|token| String::from_utf8_lossy(token.as_bytes()));
        if token.is_some_and(|token| self.keys.iter().any(|key| is_same(&key.secret, &token))) {
            return Ok(());
        }
        let Claim { head, time, signatures } = self.scheme.claim(headers)?;
        let mut keys = self.keys.iter().filter_map(|key| key.signing.as_ref());
        if !keys.any(|key| key.has_signed(&head, body, &signatures)) {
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

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key")
    }
}
