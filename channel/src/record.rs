use std::sync::Arc;

use jiff::Timestamp;
use leat_event::Event;

use crate::Offset;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    pub offset: Offset,
    pub stored_at: Timestamp,
    pub event: Event,
    /// Set if another program wrote a record here that is not a CloudEvent, and says why. `event`
    /// then only wraps the record's bytes, so that they can be dead-lettered.
    pub defect: Option<Arc<str>>,
}

/// Every record from the offset that was asked for up to `next`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Page {
    pub records: Vec<Record>,
    /// Where to read on. It equals the offset asked for only at the end of the log, so a page
    /// without records may just be a gap.
    pub next: Offset,
}
