//! Reads what a backend needs to sign in. No message here quotes a value.

use leat_channel::backends::{Secret, Tls};
use leat_resources::kinds::SECRET;
use leat_resources::{Admitted, Key, Lookup};
use percent_encoding::percent_decode_str;

use crate::PlanError;

pub(super) fn secret(
    namespace: &str,
    name: &str,
    lookup: &dyn Lookup,
) -> Result<Admitted, PlanError> {
    let key = Key::new(&SECRET, namespace, name);
    lookup.get(&key).ok_or(PlanError::Missing(key))
}

/// The first of these entries that the Secret has.
pub(super) fn entry(secret: &Admitted, names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| filled(secret.entry(name)?))
}

pub(super) fn required(secret: &Admitted, name: &str) -> Result<String, PlanError> {
    entry(secret, &[name])
        .ok_or_else(|| format!("{} has no entry {name:?}; add it", secret.key()).into())
}

/// Decodes a part of a URL, such as its password.
pub(super) fn unescaped(part: &str) -> String {
    percent_decode_str(part).decode_utf8_lossy().into_owned()
}

/// Strips the line end that `echo` or an editor adds. Returns `None` if nothing is left.
pub(super) fn filled(text: String) -> Option<String> {
    Some(text.trim_end_matches(['\r', '\n']).to_owned()).filter(|text| !text.is_empty())
}

pub(super) fn tls(
    authority: Option<String>,
    identity: [Option<String>; 2],
) -> Result<Tls, PlanError> {
    if !identity.iter().chain([&authority]).flatten().all(|pem| pem.contains("-----BEGIN ")) {
        return Err("certificates and keys must be in PEM".into());
    }
    let identity = match identity {
        [Some(certificate), Some(key)] => Some((certificate, Secret(key))),
        [None, None] => None,
        _ => return Err("mutual TLS needs both the client's certificate and its key".into()),
    };
    Ok(Tls { authority, identity })
}
