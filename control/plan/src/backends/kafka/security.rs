//! TLS and SASL for Kafka, from Secrets in Knative's layouts. No message here quotes a value.

use leat_channel::backends::kafka::{Sasl, Secret, Tls};
use leat_resources::kinds::SECRET;
use leat_resources::kinds::kafka::{FromSecret, Net};
use leat_resources::{Key, Lookup};

use crate::PlanError;
use crate::entries::select_entry;

type Security = (Option<Tls>, Option<Sasl>);

const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];

/// Reads a Secret in the layout for Brokers, channels and sinks, including the older entry names
/// that channels still allow.
pub(super) fn from_secret(key: &Key, lookup: &dyn Lookup) -> Result<Security, PlanError> {
    let secret = lookup.get(key).ok_or_else(|| PlanError::Missing(key.clone()))?;
    let entry = |names: &[&str]| names.iter().find_map(|name| filled(secret.entry(name)?));
    let is_true = |name: &str| {
        entry(&[name]).is_some_and(|text| ["true", "t", "1"].contains(&&*text.to_lowercase()))
    };
    let (user, password) = (entry(&["user", "username"]), entry(&["password"]));
    let (has_tls, has_sasl) =
        match entry(&["protocol"]).map(|text| text.trim().to_uppercase()).as_deref() {
            Some("PLAINTEXT") => (false, false),
            Some("SSL") => (true, false),
            Some("SASL_PLAINTEXT") => (false, true),
            Some("SASL_SSL") => (true, true),
            None if is_true("tls.enabled") || entry(&["ca.crt"]).is_some() => {
                (true, password.is_some())
            }
            None if entry(&["sasltype", "saslType", "username"]).is_some() => (false, true),
            _ => {
                return Err(PlanError::Invalid(format!(
                    "{key} needs a protocol: PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"
                )));
            }
        };
    let identity = if is_true("user.skip") {
        [None, None]
    } else {
        [entry(&["user.crt"]), entry(&["user.key"])]
    };
    let tls = has_tls.then(|| tls(entry(&["ca.crt"]), identity)).transpose();
    let mechanism = entry(&["sasl.mechanism", "sasltype", "saslType"]);
    let sasl = has_sasl.then(|| sasl(mechanism, user, password)).transpose();
    tls.and_then(|tls| Ok((tls, sasl?))).map_err(|why| format!("{key}: {why}").into())
}

/// Reads the Secrets that a KafkaSource's `spec.net` refers to.
pub(super) fn from_net(
    net: &Net,
    namespace: &str,
    lookup: &dyn Lookup,
) -> Result<Security, PlanError> {
    let entry = |from: &FromSecret| match &from.secret_key_ref {
        Some(selector) => Ok(select_entry(&SECRET, namespace, selector, lookup)?.and_then(filled)),
        None => Ok::<_, PlanError>(None),
    };
    let Net { sasl: login, tls: given } = net;
    let tls = given
        .enable
        .then(|| tls(entry(&given.ca_cert)?, [entry(&given.cert)?, entry(&given.key)?]));
    let sasl = login
        .enable
        .then(|| sasl(entry(&login.mechanism)?, entry(&login.user)?, entry(&login.password)?));
    Ok((tls.transpose()?, sasl.transpose()?))
}

/// Strips the line end that `echo` or an editor adds. Returns `None` if nothing is left.
fn filled(text: String) -> Option<String> {
    Some(text.trim_end_matches(['\r', '\n']).to_owned()).filter(|text| !text.is_empty())
}

fn tls(authority: Option<String>, identity: [Option<String>; 2]) -> Result<Tls, PlanError> {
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

fn sasl(
    mechanism: Option<String>,
    user: Option<String>,
    password: Option<String>,
) -> Result<Sasl, PlanError> {
    let mechanism = mechanism.map_or("PLAIN".into(), |text| text.trim().to_uppercase());
    if !MECHANISMS.contains(&mechanism.as_str()) {
        return Err(PlanError::Invalid(format!(
            "the SASL mechanism must be one of: {}",
            MECHANISMS.join(", ")
        )));
    }
    let (user, password) = user.zip(password).ok_or("SASL needs a user and a password")?;
    Ok(Sasl { mechanism, user, password: Secret(password) })
}
