//! The headers and signatures that authenticate Leat to a sink.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use jiff::Timestamp;
use leat_event::Event;
use leat_platform::signatures::SigningKey;
use uuid::Uuid;

const MAX_HEADERS: usize = 32;
const MAX_HEADER_BYTES: usize = 16 * 1024;
const MAX_KEYS: usize = 4;
/// These headers are set by Leat or by HTTP itself, and cannot be overridden.
const RESERVED: [&str; 8] = [
    "host",
    "content-length",
    "content-type",
    "content-encoding",
    "transfer-encoding",
    "connection",
    "upgrade",
    "expect",
];
/// A run of this many bytes of a secret in a response is treated as an echo of the secret, and
/// masked.
const ECHO_BYTES: usize = 6;

/// The secret headers and signing keys for a sink. The errors of its methods never quote a value.
#[derive(Clone, Default)]
pub struct Credentials {
    headers: HeaderMap,
    keys: Vec<SigningKey>,
}

impl Credentials {
    pub fn add_header(&mut self, name: &str, value: &str) -> Result<(), String> {
        let is_free = |header: &HeaderName| {
            !RESERVED.contains(&header.as_str()) && !header.as_str().starts_with("ce-")
        };
        let header =
            name.parse().ok().filter(is_free).ok_or("cannot be the name of a header here")?;
        let value = Some(value.trim())
            .filter(|text| text.len() <= MAX_HEADER_BYTES)
            .and_then(|text| HeaderValue::from_str(text).ok());
        let mut value =
            value.ok_or(format!("is not one line of at most {MAX_HEADER_BYTES} bytes"))?;
        value.set_sensitive(true);
        self.headers.insert(header, value);
        (self.headers.len() <= MAX_HEADERS)
            .then_some(())
            .ok_or(format!("passes the limit of {MAX_HEADERS} headers"))
    }

    pub fn add_key(&mut self, text: &str) -> Result<(), String> {
        self.keys.push(SigningKey::standard(text).ok_or("is not whsec_ and then base64")?);
        (self.keys.len() <= MAX_KEYS)
            .then_some(())
            .ok_or(format!("passes the limit of {MAX_KEYS} keys"))
    }

    pub(crate) fn with_authorization(mut self, value: HeaderValue) -> Self {
        self.headers.insert(AUTHORIZATION, value);
        self
    }

    /// Adds the secret headers, and signs the request as Standard Webhooks specifies. A batch has no `event`.
    pub(crate) fn apply(&self, event: Option<&Event>, body: &[u8], headers: &mut HeaderMap) {
        headers.extend(self.headers.clone());
        if self.keys.is_empty() {
            return;
        }
        // The message id is the same for each attempt. It is a hash, because an event's id is
        // unique only within its source, and may contain a dot.
        let identity = event
            .map(|event| format!("{}\n{}", event.text("source").unwrap_or_default(), event.id()));
        let identity = identity.as_ref().map_or(body, String::as_bytes);
        let id = format!("msg_{}", Uuid::new_v5(&Uuid::NAMESPACE_URL, identity).simple());
        let time = Timestamp::now().as_second().to_string();
        let sign = |key: &SigningKey| {
            format!("v1,{}", BASE64_STANDARD.encode(key.sign(&format!("{id}.{time}."), body)))
        };
        let signatures = self.keys.iter().map(sign).collect::<Vec<_>>().join(" ");
        for (name, value) in
            [("webhook-id", id), ("webhook-timestamp", time), ("webhook-signature", signatures)]
        {
            headers.extend(value.parse().ok().map(|value| (HeaderName::from_static(name), value)));
        }
    }

    /// Masks secrets in a response body. A sink may quote a header in its refusal, which goes into
    /// traces and dead letters.
    pub(crate) fn mask(&self, answer: &mut [u8]) {
        let original = answer.to_vec();
        for secret in
            self.headers.values().map(HeaderValue::as_bytes).filter(|secret| !secret.is_empty())
        {
            let length = secret.len().min(ECHO_BYTES);
            let parts: std::collections::HashSet<_> = secret.windows(length).collect();
            for (start, _) in
                original.windows(length).enumerate().filter(|(_, run)| parts.contains(run))
            {
                answer[start..start + length].fill(b'*');
            }
        }
    }

    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    pub fn signs(&self) -> bool {
        !self.keys.is_empty()
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials")
    }
}
