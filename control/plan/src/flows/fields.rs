//! Reads what a part's name, annotations and spec say.

use leat_resources::Object;
use serde_json::Value;
use url::Url;
use uuid::Uuid;

/// This annotation on a Subscription names the draining Subscriptions whose older events it must
/// not overtake.
pub(super) const FOLLOWS: &str = "flows.leat.dev/follows";
const REDACTED: &str = "redacted-";

pub(super) fn number_of(part: &Object) -> usize {
    part.metadata.name.rsplit('-').next().and_then(|text| text.parse().ok()).unwrap_or(0)
}

pub(super) fn spec_field<'a>(part: &'a Object, field: &str) -> &'a Value {
    part.get("spec").map_or(&Value::Null, |spec| &spec[field])
}

/// Returns a text that is equal for two ways of writing the same Destination. Passwords and
/// certificates are ignored.
pub(super) fn address_of(destination: &Value, namespace: &str) -> String {
    let destination = without_passwords(destination);
    let text = |pointer| destination.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let uri = Url::parse(text("/uri")).map_or(text("/uri").to_owned(), String::from);
    if text("/ref/name").is_empty() {
        return uri;
    }
    let namespace =
        Some(text("/ref/namespace")).filter(|given| !given.is_empty()).unwrap_or(namespace);
    format!("{} {namespace} {} {uri}", text("/ref/kind"), text("/ref/name"))
}

/// Returns a copy that is safe to store outside Leat. Passwords are removed from URIs. A user name
/// can be a token, so it is replaced by its digest.
pub fn without_passwords(value: &Value) -> Value {
    let field = |(name, value): (&String, &Value)| {
        let url = value.as_str().filter(|_| name == "uri").and_then(|uri| Url::parse(uri).ok());
        let stripped = url.filter(|url| url.authority().contains('@')).map(|mut url| {
            if !url.username().starts_with(REDACTED) {
                let digest = Uuid::new_v5(&Uuid::NAMESPACE_URL, url.username().as_bytes());
                let _ = url.set_username(&format!("{REDACTED}{:.8}", digest.to_string()));
            }
            let _ = url.set_password(None);
            url.as_str().into()
        });
        (name.clone(), stripped.unwrap_or_else(|| without_passwords(value)))
    };
    match value {
        Value::Object(fields) => fields.iter().map(field).collect(),
        other => other.clone(),
    }
}
