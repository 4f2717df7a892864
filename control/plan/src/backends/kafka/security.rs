//! TLS and SASL for Kafka, from Secrets in Knative's layouts. No message here quotes a value.

use leat_channel::backends::kafka::{OAuth, Sasl};
use leat_channel::backends::{Secret, Tls};
use leat_resources::kinds::SECRET;
use leat_resources::kinds::kafka::{FromSecret, Net};
use leat_resources::{Key, Lookup, Object};
use url::Url;

use crate::PlanError;
use crate::backends::secrets::{self, filled, tls};
use crate::entries::select_entry;

type Security = (Option<Tls>, Option<Sasl>);

const OAUTHBEARER: &str = "OAUTHBEARER";
const MECHANISMS: [&str; 4] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", OAUTHBEARER];
const TOKEN_URL: &str = "sasl.oauthbearer.token.endpoint.url";

/// Reads a Secret in the layout for Brokers, channels and sinks, including the older entry names
/// that channels still allow.
pub(super) fn from_secret(key: &Key, lookup: &dyn Lookup) -> Result<Security, PlanError> {
    let secret = lookup.get(key).ok_or_else(|| PlanError::Missing(key.clone()))?;
    let entry = |names: &[&str]| secrets::entry(&secret, names);
    let is_true = |name: &str| {
        entry(&[name]).is_some_and(|text| ["true", "t", "1"].contains(&&*text.to_lowercase()))
    };
    let user = entry(&["user", "username", "sasl.oauthbearer.client.id"]);
    let password = entry(&["password", "sasl.oauthbearer.client.secret"]);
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
    let sasl = has_sasl.then(|| sasl(mechanism, user, password, Some(&secret))).transpose();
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
    // `net.sasl` has no field for a token endpoint, so that lies beside the password.
    let secret = login.password.secret_key_ref.as_ref();
    let secret =
        secret.and_then(|selector| lookup.get(&Key::new(&SECRET, namespace, &selector.name)));
    let sasl = login.enable.then(|| {
        sasl(
            entry(&login.mechanism)?,
            entry(&login.user)?,
            entry(&login.password)?,
            secret.as_deref(),
        )
    });
    Ok((tls.transpose()?, sasl.transpose()?))
}

fn sasl(
    mechanism: Option<String>,
    user: Option<String>,
    password: Option<String>,
    secret: Option<&Object>,
) -> Result<Sasl, PlanError> {
    let mechanism = mechanism.map_or("PLAIN".into(), |text| text.trim().to_uppercase());
    if !MECHANISMS.contains(&mechanism.as_str()) {
        return Err(PlanError::Invalid(format!(
            "the SASL mechanism must be one of: {}",
            MECHANISMS.join(", ")
        )));
    }
    let oauth = (mechanism == OAUTHBEARER).then(|| oauth(secret)).transpose()?;
    let (user, password) = user.zip(password).ok_or("SASL needs a user and a password")?;
    Ok(Sasl { mechanism, user, password: Secret(password), oauth })
}

/// Reads the entries that librdkafka has for OAuth, under its names.
fn oauth(secret: Option<&Object>) -> Result<OAuth, PlanError> {
    let entry = |name: &str| Some(filled(secret?.entry(name)?)?.trim().to_owned());
    let is_http =
        |text: &String| Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    let token_url = entry(TOKEN_URL).filter(is_http).ok_or_else(|| {
        format!("{OAUTHBEARER} needs {TOKEN_URL}, an http or https URL; a tokenProvider is not supported")
    })?;
    let extensions = entry("sasl.oauthbearer.extensions").unwrap_or_default();
    let pairs = extensions.split(',').filter(|pair| !pair.trim().is_empty()).map(|pair| {
        pair.split_once('=').map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned()))
    });
    let extensions = pairs.collect::<Option<_>>();
    let extensions = extensions
        .ok_or("sasl.oauthbearer.extensions must be NAME=VALUE, with commas between them")?;
    Ok(OAuth { token_url, scope: entry("sasl.oauthbearer.scope"), extensions })
}
