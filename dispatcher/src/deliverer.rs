use std::sync::Arc;

use jiff::Timestamp;
use leat_channel::Partition;
use tokio_util::sync::CancellationToken;

use crate::{AttemptKind, Subscriber};

/// What every step of a delivery needs. The steps themselves are in `delivery`, `attempt` and
/// `dead_letters`.
#[derive(Debug)]
pub(crate) struct Deliverer {
    pub subscriber: Arc<Subscriber>,
    pub partition: Partition,
    pub stopping: CancellationToken,
    /// Whatever was parked before this time was left by an earlier run, or by another replica.
    pub started_at: Timestamp,
    pub kind: AttemptKind,
}

impl Deliverer {
    /// Whether a delivery waits for a target that is unavailable. Otherwise an unavailable target
    /// is a failure.
    pub fn waits_for_target(&self) -> bool {
        self.kind != AttemptKind::Redrive
    }
}
