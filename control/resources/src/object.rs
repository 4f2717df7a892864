use std::fmt;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::status::descend;
use crate::{Key, Kind, Metadata, Object, OwnerReference, Setting, Status};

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

impl Object {
    pub fn new(key: &Key) -> Self {
        let metadata = Metadata {
            name: key.name.clone(),
            namespace: key.namespace.clone(),
            ..Metadata::default()
        };
        Self { kind: key.kind, metadata, content: Map::new().into(), status: Status::default() }
    }

    pub fn key(&self) -> Key {
        Key::new(self.kind, &self.metadata.namespace, &self.metadata.name)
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

    /// Whether the resource is no longer declared, and stays only until its backlog is delivered.
    /// Unlike a deletion, this can be taken back.
    pub fn is_draining(&self) -> bool {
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

    /// Reads the spec during admission, when it may be invalid. The result is then the type's
    /// default, and admission reports the error.
    pub(crate) fn spec_if_valid<T: DeserializeOwned + Default>(&self) -> T {
        self.get("spec").and_then(|spec| T::deserialize(spec).ok()).unwrap_or_default()
    }

    pub(crate) fn setting_if_valid<T>(&self, setting: &Setting<T>) -> Option<T> {
        (setting.parse)(self.annotation(setting.name)?).ok()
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
