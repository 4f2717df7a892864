use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Kind, Status};

/// Identifies a resource. Keys sort by kind, then namespace, then name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub kind: &'static Kind,
    /// The namespace is empty for a cluster-scoped kind, which only Namespace is.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(kind: &'static Kind, namespace: &str, name: &str) -> Self {
        let namespace = if kind.namespaced { namespace } else { "" };
        Self { kind, namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.kind.name, self.namespace, self.name)
    }
}

/// A resource of any kind. Its serialised form is the Kubernetes one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Object {
    #[serde(flatten)]
    pub kind: &'static Kind,
    pub metadata: Metadata,
    /// `spec`, or whatever else the kind has at the top, such as `data`.
    #[serde(flatten)]
    pub content: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Status::is_empty")]
    pub status: Status,
}

/// What every resource has.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    /// Unique among the resources of its kind in its namespace.
    pub name: String,
    /// With no name, the start of one that the server makes up.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub generate_name: String,
    /// "default" unless given.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// Tells this resource from an earlier one of the same name.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub uid: String,
    /// Changes with every write; a write that names an older one is refused.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub resource_version: String,
    /// Counts changes to anything but metadata and status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub creation_timestamp: Option<Timestamp>,
    /// Set while a resource that has left its manifest drains.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub deletion_timestamp: Option<Timestamp>,
    /// For selectors.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Leat's own settings are those under leat.dev/.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// The resource is deleted once all of these are gone.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub owner_references: Vec<OwnerReference>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnerReference {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controller: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_owner_deletion: Option<bool>,
}

impl Object {
    pub fn new(key: &Key) -> Self {
        let metadata = Metadata {
            name: key.name.clone(),
            namespace: key.namespace.clone(),
            ..Metadata::default()
        };
        Self { kind: key.kind, metadata, content: Map::new(), status: Status::default() }
    }

    pub fn key(&self) -> Key {
        Key::new(self.kind, &self.metadata.namespace, &self.metadata.name)
    }

    /// Reads the spec as its Rust type. Admission has checked it against that type's schema, so
    /// this cannot fail.
    pub fn spec<T: DeserializeOwned + Default>(&self) -> T {
        self.get("spec").and_then(|spec| T::deserialize(spec).ok()).unwrap_or_default()
    }

    /// A value of the content, by a path such as `spec.broker`.
    pub fn get(&self, path: &str) -> Option<&Value> {
        descend(&self.content, path)
    }

    /// A string of the content; empty if there is none.
    pub fn text(&self, path: &str) -> &str {
        self.get(path).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.metadata.annotations.get(name).map(String::as_str)
    }

    /// Returns a label's value, or an empty string if the label is absent.
    pub fn label(&self, name: &str) -> &str {
        self.metadata.labels.get(name).map_or("", String::as_str)
    }

    pub fn is_retiring(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn is_owned_by(&self, owner: &Object) -> bool {
        self.metadata.owner_references.iter().any(|reference| reference.uid == owner.metadata.uid)
    }

    /// Returns the owner reference to put on the resources that this one creates.
    pub fn as_owner(&self) -> OwnerReference {
        OwnerReference {
            api_version: self.kind.api_version(),
            kind: self.kind.name.to_owned(),
            name: self.metadata.name.clone(),
            uid: self.metadata.uid.clone(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        }
    }

    pub fn to_json(&self) -> Value {
        serde_json::json!(self)
    }

    /// Sets a field of the spec, unless it has a value.
    pub(crate) fn default_spec(&mut self, field: &str, value: impl Into<Value>) {
        let spec = self.content.entry("spec").or_insert_with(|| Map::new().into());
        if let Some(spec) = spec.as_object_mut()
            && spec.get(field).is_none_or(|present| present == "")
        {
            spec.insert(field.to_owned(), value.into());
        }
    }
}

pub(crate) fn descend<'a>(fields: &'a Map<String, Value>, path: &str) -> Option<&'a Value> {
    let mut names = path.split('.');
    let first = fields.get(names.next()?)?;
    names.try_fold(first, |value, name| value.get(name))
}
