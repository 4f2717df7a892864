//! What is known of an instance, for its workload and for reports.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::WorkloadFailure;
use crate::proxy::Upstream;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InstanceReport {
    pub name: Arc<str>,
    pub created: Timestamp,
    pub phase: Phase,
    pub restarts: u32,
    /// How its last run has ended.
    pub last_end: Option<WorkloadFailure>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The instance is running but not ready.
    Starting,
    Ready,
    BackingOff,
    Terminating,
    /// Only the instances of a Job end like this and the next.
    Succeeded,
    Failed,
}

pub(crate) struct Instance {
    pub report: Mutex<InstanceReport>,
    /// What the instance is waiting for, or why its readiness probe last failed.
    pub probe_failure: Mutex<Option<String>>,
    /// The instance's endpoints, which are set only while it is in service.
    pub upstream: Mutex<Option<Arc<Upstream>>>,
    pub retired: CancellationToken,
}

impl Instance {
    pub fn new(prefix: &str, retired: CancellationToken) -> Arc<Self> {
        let suffix: String = std::iter::repeat_with(fastrand::lowercase).take(5).collect();
        let report = InstanceReport {
            name: format!("{prefix}-{suffix}").into(),
            created: Timestamp::now(),
            phase: Phase::Starting,
            restarts: 0,
            last_end: None,
        };
        let (probe_failure, upstream) = Default::default();
        Arc::new(Self { report: Mutex::new(report), probe_failure, upstream, retired })
    }

    pub fn phase(&self) -> Phase {
        self.report.lock().phase
    }
}
