//! The paths of resources, and the fields that every document has.

use std::fmt;

use leat_resources::Kind;
use serde_json::Value;

/// The resources of one kind, in one namespace or in all.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Collection {
    pub api_version: String,
    pub plural: String,
    pub namespace: Option<String>,
    /// A label selector, which may be empty.
    pub selector: String,
    /// Whether lists and watches leave out all but the metadata.
    pub is_metadata_only: bool,
}

impl Collection {
    pub fn new(api_version: &str, plural: &str, namespace: Option<&str>) -> Self {
        let (api_version, plural, namespace) =
            (api_version.into(), plural.into(), namespace.map(Into::into));
        Self { api_version, plural, namespace, selector: String::new(), is_metadata_only: false }
    }

    pub fn of(kind: &Kind, namespace: Option<&str>) -> Self {
        Self::new(&kind.api_version(), kind.plural, namespace)
    }

    pub fn within(&self, namespace: Option<&str>) -> Self {
        Self {
            namespace: namespace.filter(|name| !name.is_empty()).map(Into::into),
            ..self.clone()
        }
    }

    pub fn metadata(self) -> Self {
        Self { is_metadata_only: true, ..self }
    }

    pub fn path(&self) -> String {
        let within =
            self.namespace.as_ref().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        format!("{}{within}/{}", version_path(&self.api_version), self.plural)
    }

    pub fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.path())
    }
}

impl fmt::Display for Collection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.plural, self.api_version)?;
        self.namespace.iter().try_for_each(|name| write!(f, " in {name}"))
    }
}

pub(crate) fn version_path(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

/// Returns a string of a document's metadata, which is empty if it is absent.
pub(crate) fn meta<'a>(document: &'a Value, field: &str) -> &'a str {
    document["metadata"][field].as_str().unwrap_or_default()
}

pub(crate) fn annotation<'a>(document: &'a Value, name: &str) -> Option<&'a str> {
    document["metadata"]["annotations"][name].as_str()
}

/// Sets an annotation, or with `None` removes it.
pub(crate) fn annotate(document: &mut Value, name: &str, value: Option<&str>) {
    match value {
        Some(value) => document["metadata"]["annotations"][name] = value.into(),
        None => drop(
            document
                .pointer_mut("/metadata/annotations")
                .and_then(|all| all.as_object_mut()?.remove(name)),
        ),
    }
}

/// Within one kind, Kubernetes' resource versions are numbers that grow.
pub(crate) fn version_of(document: &Value) -> u64 {
    meta(document, "resourceVersion").parse().unwrap_or(0)
}

pub(crate) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(crate) fn is_owned_by(document: &Value, uid: &str) -> bool {
    items(&document["metadata"]["ownerReferences"]).any(|owner| owner["uid"] == uid)
}
