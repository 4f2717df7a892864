use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Offset;
use crate::backends::local::subscriber_states::RetainedOffsets;
use crate::record_cache::RecordCache;

/// What the two writers tell each other and the readers.
#[derive(Debug, Default)]
pub(super) struct Shared {
    pub end: watch::Sender<Offset>,
    /// The newest records, so that a reader that keeps up need not read the disk.
    pub recent: Mutex<RecordCache>,
    pub retained: Mutex<Arc<RetainedOffsets>>,
    pub least_retention: Mutex<Weak<Duration>>,
}
