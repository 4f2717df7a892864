use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Stored events or dead letters that are gone, though Leat has not deleted them. This is a stored
/// format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Loss {
    pub noticed_at: Timestamp,
    pub cause: String,
    /// How many records are known to be gone. It is zero if nothing is left to count them by.
    pub records: u64,
}

impl Loss {
    pub(crate) fn new(cause: String, records: u64) -> Self {
        Self { noticed_at: Timestamp::now(), cause, records }
    }
}
