//! Hides the user and password of URLs from whoever may not read Secrets.

use serde_json::Value;
use url::{Position, Url};

use crate::{LAST_APPLIED, Object};

const MASK: &str = "***";

/// Returns a copy with the credentials in URLs masked. It searches every string, since a URL can
/// appear in a destination, an `env` value or a ConfigMap.
pub fn without_passwords(object: &Object) -> Object {
    let mut shown = object.clone();
    shown.content.values_mut().chain(shown.status.fields.values_mut()).for_each(mask_all);
    for condition in &mut shown.status.conditions {
        condition.state.message = masked(&condition.state.message);
    }
    for (name, text) in &mut shown.metadata.annotations {
        let copy = (name == LAST_APPLIED).then(|| serde_json::from_str(text).ok()).flatten();
        *text = copy.map_or_else(
            || masked(text),
            |mut copy: Value| {
                mask_all(&mut copy);
                format!("{copy}\n")
            },
        );
    }
    shown
}

fn mask_all(value: &mut Value) {
    match value {
        Value::String(text) => *text = masked(text),
        Value::Array(items) => items.iter_mut().for_each(mask_all),
        Value::Object(fields) => {
            for (name, value) in fields {
                // A `uri` is parsed as a destination would be, since the parser accepts more than
                // the text search finds, such as a space in a password.
                let url =
                    value.as_str().filter(|_| name == "uri").and_then(|uri| Url::parse(uri).ok());
                match url.filter(|url| !url.username().is_empty() || url.password().is_some()) {
                    Some(url) => {
                        let rest = &url[Position::BeforeHost..];
                        *value = format!("{}://{MASK}@{rest}", url.scheme()).into();
                    }
                    None => mask_all(value),
                }
            }
        }
        _ => {}
    }
}

/// Masks the user and password of every URL in `text`. The user is masked too, since some services
/// take a token in its place.
pub fn masked(text: &str) -> String {
    let mut parts = text.split("://");
    let mut shown = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let ends_authority = |c: char| c.is_whitespace() || "/?#\"".contains(c);
        let user = part.split(ends_authority).next().and_then(|authority| authority.rfind('@'));
        shown.extend(["://", user.map_or("", |_| MASK), &part[user.unwrap_or(0)..]]);
    }
    shown
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_precedes_the_host_is_hidden() {
        let mut value = json!([
            {"uri": "http:ann:two words@host/x"},
            "a: postgres://ann:p@ss@db/x\nb: 'https://token@host', http://host/a@b, me@host",
        ]);
        mask_all(&mut value);
        let shown = json!([
            {"uri": "http://***@host/x"},
            "a: postgres://***@db/x\nb: 'https://***@host', http://host/a@b, me@host",
        ]);
        assert_eq!(value, shown);
    }
}
