//! The names on Leat's own server that a namespace may choose.

use std::str::FromStr;

use leat_resources::InvalidValue;

/// `NAMESPACE=NAME`. Either may end in `*`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grant {
    namespace: String,
    name: String,
}

/// A name on a backend's server that a resource's author has chosen.
pub struct ChosenName {
    /// What it is the name of, such as `topic`.
    pub what: &'static str,
    pub name: String,
    /// Whether it would be reached with Leat's own credentials, or is among the names that Leat gives out.
    pub needs_grant: bool,
}

impl Grant {
    pub fn allows(&self, namespace: &str, name: &str) -> bool {
        let fits = |pattern: &str, text: &str| {
            pattern.strip_suffix('*').map_or(pattern == text, |start| text.starts_with(start))
        };
        fits(&self.namespace, namespace) && fits(&self.name, name)
    }
}

impl FromStr for Grant {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.split_once('=').map(|(namespace, name)| (namespace.trim(), name.trim())) {
            Some((namespace, name)) if !namespace.is_empty() && !name.is_empty() => {
                Ok(Self { namespace: namespace.into(), name: name.into() })
            }
            _ => Err(InvalidValue("expected NAMESPACE=NAME, such as shop=orders-*".into())),
        }
    }
}
