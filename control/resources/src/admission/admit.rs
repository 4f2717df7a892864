//! The steps that every kind's admission goes through.

use serde::Deserialize;
use serde_json::Value;

use super::{metadata, settings, structure};
use crate::{Backend, Context, FieldPath, Kind, Metadata, Object, Report, Status};

/// Metadata fields that a cluster adds to an export, and that Leat drops.
const CLUSTER_METADATA: [&str; 4] =
    ["managedFields", "finalizers", "selfLink", "deletionGracePeriodSeconds"];

/// In a cluster, admission moves a kind's [`template`](Kind::template) to this field of the content, so that the
/// typed spec never has to fit it.
pub const TEMPLATE: &str = "template";

/// Applies defaults to a document and validates it. The object may be stored only if the report has
/// no errors.
pub fn admit(kind: &'static Kind, document: Value, context: &Context<'_>) -> (Object, Report) {
    let (object, mut report) = default_and_validate(kind, document, context);
    for field in kind.immutable {
        if context.previous.is_some_and(|previous| previous.get(field) != object.get(field)) {
            report.immutable((*field).into());
        }
    }
    (object, report)
}

pub(super) fn default_and_validate(
    kind: &'static Kind,
    document: Value,
    context: &Context<'_>,
) -> (Object, Report) {
    let (mut document, mut report) = (document, Report::default());
    if context.previous.is_none() {
        adopt_export(kind, &mut document);
    }
    if let Some(fields) = document.as_object_mut() {
        fields.remove("status");
    }
    if let Some(metadata) = document.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|name, _| !CLUSTER_METADATA.contains(&name.as_str()));
    }
    // The order in which the fields were written must make no difference to anything.
    document.sort_all_objects();
    let field = kind.template.filter(|_| context.defaults.is_in_cluster);
    let template = field.and_then(|field| document.get_mut("spec")?.as_object_mut()?.remove(field));
    if let Some(field) = field.filter(|_| !template.as_ref().is_some_and(Value::is_object)) {
        report.error(FieldPath::spec().field(field), "is required");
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
    let mut object = Object { kind, metadata, content: content.into(), status: Status::default() };
    metadata::admit(&mut object, &mut report);
    settings::check(&object, &mut report);
    (kind.admit)(&mut object, context, &mut report);
    Backend::all().for_each(|backend| (backend.check)(&object, context.previous, &mut report));
    object.content.values_mut().for_each(Value::sort_all_objects);
    object.content.sort_keys();
    // The schema comes from the type, so this should never fail. If it did, the checks above would
    // have seen a default in place of the content.
    if let Err(error) = (kind.content.parse)(&object.content)
        && !report.has_errors()
    {
        report.error(FieldPath::default(), error.to_string());
    }
    object.content.extend(template.map(|template| (TEMPLATE.to_owned(), template)));
    (object, report)
}

/// Keeps what a backend needs of an exported resource's status and uid, which are dropped next.
pub fn adopt_export(kind: &Kind, document: &mut Value) {
    Backend::all().for_each(|backend| (backend.adopt_export)(kind, document));
}

impl Report {
    pub(crate) fn immutable(&mut self, path: FieldPath) {
        self.error(
            path,
            "cannot be changed in place; give the resource a new name, or delete it first",
        );
    }
}
