//! Turns a written document into a defaulted, valid [`Object`], or says all that is wrong with it.

mod metadata;
mod recognition;
pub(crate) mod structure;

use serde::Deserialize;
use serde_json::Value;

pub use self::recognition::{Recognition, recognise};
use crate::knative_config::Defaults;
use crate::{FieldPath, Key, Kind, Metadata, Object, Report, Status, kafka_names};

/// Metadata fields that a cluster adds to an export, and that Leat drops.
const CLUSTER_METADATA: [&str; 4] =
    ["managedFields", "finalizers", "selfLink", "deletionGracePeriodSeconds"];

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub defaults: &'a Defaults,
    /// Finds another resource.
    pub find: &'a dyn Fn(&Key) -> Option<&'a Object>,
    /// The resource as it is now, if this is an update.
    pub previous: Option<&'a Object>,
    /// Whether an unknown field is an error, or is dropped with a warning.
    pub strict: bool,
}

/// Applies defaults to a document and validates it. The object may be stored only if the report has
/// no errors.
pub fn admit(kind: &'static Kind, document: Value, context: &Context<'_>) -> (Object, Report) {
    let (mut document, mut report) = (document, Report::default());
    if context.previous.is_none() {
        kafka_names::adopt_exported(kind, &mut document);
    }
    if let Some(fields) = document.as_object_mut() {
        fields.remove("status");
    }
    if let Some(metadata) = document.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|name, _| !CLUSTER_METADATA.contains(&name.as_str()));
    }
    structure::check(&mut document, kind.schema(), context.strict, &mut report);
    let mut content =
        if let Value::Object(fields) = document { fields } else { Default::default() };
    content.retain(|name, _| name != "apiVersion" && name != "kind");
    let metadata =
        content.remove("metadata").map_or(Ok(Metadata::default()), Metadata::deserialize);
    let metadata = metadata.unwrap_or_else(|error| {
        report.error("metadata".into(), error.to_string());
        report.explain("metadata".into());
        Metadata::default()
    });
    let mut object = Object { kind, metadata, content, status: Status::default() };
    metadata::admit(&mut object, &mut report);
    (kind.admit)(&mut object, context, &mut report);
    for field in kind.immutable {
        if context.previous.is_some_and(|previous| previous.get(field) != object.get(field)) {
            report.immutable((*field).into());
        }
    }
    (object, report)
}

impl Report {
    pub(crate) fn immutable(&mut self, path: FieldPath) {
        self.error(
            path,
            "cannot be changed in place; give the resource a new name, or delete it first",
        );
    }
}
