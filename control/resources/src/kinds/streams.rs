//! What the backends with streams share.

use crate::settings::{STREAM_PARTITIONS, STREAM_PREFIX};
use crate::{Backend, FieldPath, Object, Report};

/// Refuses an update that names other streams, since that would leave the backlog behind.
pub(super) fn check(
    backend: &Backend,
    object: &Object,
    previous: Option<&Object>,
    report: &mut Report,
) {
    let Some(previous) = previous.filter(|previous| previous.backend() == Some(backend)) else {
        return;
    };
    for name in [STREAM_PREFIX.name, STREAM_PARTITIONS.name] {
        if previous.annotation(name) != object.annotation(name) {
            report.immutable(FieldPath::annotation(name));
        }
    }
}
