//! Kubernetes' rules for names, labels and annotations.

use crate::fields::names::{check_label_value, check_name, check_namespace, check_qualified_name};
use crate::{FieldPath, Object, Report, Role};

const MAX_ANNOTATION_BYTES: usize = 256 * 1024;

pub(super) fn admit(object: &mut Object, report: &mut Report) {
    let (kind, metadata) = (object.kind, &mut object.metadata);
    if kind.namespaced {
        if metadata.namespace.is_empty() {
            metadata.namespace = "default".into();
        }
        check_namespace(&metadata.namespace, "metadata.namespace".into(), report);
    } else {
        metadata.namespace.clear();
    }
    match (&metadata.name, FieldPath::from("metadata.name")) {
        // Roles have names such as `system:metrics`.
        (name, path) if kind.has(Role::Inert) => {
            if name.is_empty()
                || name.len() > 253
                || name.contains(|c: char| !c.is_ascii_graphic() || "/%".contains(c))
            {
                report.error(
                    path,
                    "expected up to 253 printable characters, with no space, '/' or '%'",
                );
            }
        }
        (name, path) if kind.namespaced => check_name(name, path, report),
        (name, path) => check_namespace(name, path, report),
    }
    for (name, value) in &metadata.labels {
        let path = FieldPath::from("metadata.labels").field(name);
        check_qualified_name(name, path.clone(), report);
        check_label_value(value, path, report);
    }
    for name in metadata.annotations.keys() {
        check_qualified_name(&name.to_lowercase(), FieldPath::annotation(name), report);
    }
    let size: usize =
        metadata.annotations.iter().map(|(name, value)| name.len() + value.len()).sum();
    if size > MAX_ANNOTATION_BYTES {
        let message = format!("take {size} bytes, past the limit of {MAX_ANNOTATION_BYTES}");
        report.error("metadata.annotations".into(), message);
    }
}
