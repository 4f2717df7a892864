//! HMAC, as webhooks use it.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use subtle::ConstantTimeEq;

/// Reads base64 with or without its padding.
pub const LENIENT_BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Digest {
    Sha1,
    Sha256,
    Sha512,
}

#[derive(Debug, Clone)]
pub struct SigningKey(hmac::Key);

impl SigningKey {
    pub fn new(digest: Digest, secret: &[u8]) -> Self {
        let algorithm = match digest {
            Digest::Sha1 => hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
            Digest::Sha256 => hmac::HMAC_SHA256,
            Digest::Sha512 => hmac::HMAC_SHA512,
        };
        Self(hmac::Key::new(algorithm, secret))
    }

    /// Parses a secret in the Standard Webhooks format: base64, usually after `whsec_`.
    pub fn standard(text: &str) -> Option<Self> {
        let secret = LENIENT_BASE64.decode(text.trim().trim_start_matches("whsec_")).ok()?;
        (!secret.is_empty()).then(|| Self::new(Digest::Sha256, &secret))
    }

    /// Signs `head` and then `body`, as one text.
    pub fn sign(&self, head: &str, body: &[u8]) -> impl AsRef<[u8]> + use<> {
        let mut context = hmac::Context::with_key(&self.0);
        context.update(head.as_bytes());
        context.update(body);
        context.sign()
    }

    /// Whether any of the signatures was made with this key.
    pub fn has_signed(&self, head: &str, body: &[u8], signatures: &[Vec<u8>]) -> bool {
        let expected = self.sign(head, body);
        signatures.iter().any(|given| given.ct_eq(expected.as_ref()).into())
    }
}
