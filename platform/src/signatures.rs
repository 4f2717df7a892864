//! HMAC-SHA256, as webhooks use it.

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use subtle::ConstantTimeEq;

#[derive(Debug, Clone)]
pub struct SigningKey(hmac::Key);

impl SigningKey {
    pub fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    /// Parses a secret in the Standard Webhooks format: base64, usually after `whsec_`.
    pub fn standard(text: &str) -> Option<Self> {
        let secret = BASE64_STANDARD.decode(text.trim().trim_start_matches("whsec_")).ok()?;
        (!secret.is_empty()).then(|| Self::new(&secret))
    }

    /// Signs the parts with a full stop between them.
    pub fn sign(&self, parts: &[&[u8]]) -> impl AsRef<[u8]> + use<> {
        let mut context = hmac::Context::with_key(&self.0);
        for (index, part) in parts.iter().enumerate() {
            context.update(if index == 0 { b"" } else { b"." });
            context.update(part);
        }
        context.sign()
    }

    /// Whether any of the signatures was made with this key.
    pub fn has_signed(&self, parts: &[&[u8]], signatures: &[Vec<u8>]) -> bool {
        let expected = self.sign(parts);
        signatures.iter().any(|given| given.ct_eq(expected.as_ref()).into())
    }
}
