//! The proof that a resource is valid.

use std::ops::Deref;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::admit::{admit, default_and_validate};
use crate::Status;
use crate::{Context, Defaults, Kind, Object, Report, Setting, Severity};

/// A resource that has passed admission. Only this type gives a typed spec and settings, so nothing
/// can be planned from a resource that does not parse. Cloning it is cheap.
#[derive(Debug, Clone, PartialEq)]
pub struct Admitted(Arc<Object>);

/// A stored resource that does not pass admission.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub object: Arc<Object>,
    pub message: String,
}

impl Admitted {
    /// Admits a document. There is a resource exactly if the report has no errors.
    pub fn new(
        kind: &'static Kind,
        document: Value,
        context: &Context<'_>,
    ) -> (Option<Self>, Report) {
        let (object, report) = admit(kind, document, context);
        ((!report.has_errors()).then(|| Self(Arc::new(object))), report)
    }

    /// Admits a resource as a store has it, since a store may hold what nobody has checked.
    ///
    /// The resource counts as an update of itself. A rule that depends on other resources, or that
    /// earlier releases did not have, must therefore spare what is unchanged.
    pub fn read(stored: &Arc<Object>) -> Result<Self, Refusal> {
        if stored.kind.is_transient {
            return Ok(Self(stored.clone()));
        }
        let (defaults, previous) = (&Defaults::default(), Some(&**stored));
        let context = Context { defaults, find: &|_| None, previous, strict: false };
        let (object, report) = default_and_validate(stored.kind, stored.to_json(), &context);
        if report.has_errors() {
            let errors: Vec<_> = report.of(Severity::Error).map(ToString::to_string).collect();
            return Err(Refusal { object: stored.clone(), message: errors.join("; ") });
        }
        Ok(Self(if is_written_alike(&object, stored) {
            stored.clone()
        } else {
            Arc::new(Object { status: stored.status.clone(), ..object })
        }))
    }

    /// Like [`read`](Self::read), for a later version of this resource. It checks nothing if only
    /// the status has changed.
    pub fn read_newer(&self, stored: &Arc<Object>) -> Result<Self, Refusal> {
        if is_written_alike(self, stored) { Ok(Self(stored.clone())) } else { Self::read(stored) }
    }

    /// Returns a copy with the status of a later version, whose declaration is the same.
    #[must_use]
    pub fn with_status(&self, status: Status, resource_version: &str) -> Self {
        let mut later = Object {
            kind: self.kind,
            metadata: self.metadata.clone(),
            content: self.content.clone(),
            status,
        };
        resource_version.clone_into(&mut later.metadata.resource_version);
        Self(Arc::new(later))
    }

    pub fn object(&self) -> &Arc<Object> {
        &self.0
    }

    /// Reads the spec as its kind's type, or as a type with some of the same fields.
    ///
    /// # Panics
    /// If `T` does not fit the kind. No input can cause that, since admission has parsed the spec.
    pub fn spec<T: DeserializeOwned>(&self) -> T {
        let parsed = T::deserialize(self.get("spec").unwrap_or(&Value::Object(Map::new())));
        parsed.expect("the type should fit the kind")
    }

    pub fn setting<T>(&self, setting: &Setting<T>) -> Option<T> {
        self.setting_if_valid(setting)
    }

    /// Returns a copy with the owner's settings added wherever it has none of its own.
    #[must_use]
    pub fn with_settings_of(&self, owner: &Self) -> Self {
        let mut part = Object::clone(self);
        for (name, value) in owner.settings_for(self.kind) {
            part.metadata.annotations.entry(name).or_insert(value);
        }
        Self(Arc::new(part))
    }
}

impl Deref for Admitted {
    type Target = Object;

    fn deref(&self) -> &Object {
        &self.0
    }
}

/// Whether the two agree in all that admission looks at.
fn is_written_alike(one: &Object, other: &Object) -> bool {
    one.key() == other.key()
        && one.content == other.content
        && one.metadata.labels == other.metadata.labels
        && one.metadata.annotations == other.metadata.annotations
}
