use std::sync::Arc;

use jiff::Timestamp;
use leat_event::Event;

use crate::Offset;

/// The type of the event that wraps a record which is not a CloudEvent.
pub const UNDECODABLE: &str = "dev.leat.kafka.undecodable";
/// The same for a message in a stream.
pub const UNDECODABLE_MESSAGE: &str = "dev.leat.stream.undecodable";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    pub offset: Offset,
    pub stored_at: Timestamp,
    pub event: Event,
    /// Says why the record can only be dead-lettered. A log sets it if another program wrote a
    /// record that is not a CloudEvent, and `event` then only wraps the record's bytes.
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
