use std::sync::Arc;

use leat_resources::Object;
use serde::{Deserialize, Serialize};

/// A resource as the store keeps it. This is a stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub object: Arc<Object>,
    /// Each applier's last declaration, as JSON text, so that fields which it later omits can be
    /// removed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub applied: Vec<(String, Arc<str>)>,
}

pub(super) fn has_owner(object: &Object) -> bool {
    !object.metadata.owner_references.is_empty()
}
