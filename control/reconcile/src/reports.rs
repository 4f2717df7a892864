//! What the agent tells the controller, where that is more than a status.

use std::collections::HashSet;

use async_trait::async_trait;
use leat_channel::LogError;
use leat_plan::FlowParts;
use leat_plan::serving::Routing;
use leat_resources::{Admitted, Key, Object, Status};

pub(crate) struct FlowReport {
    pub parts: FlowParts,
    /// Says why the parts must not be written yet, if they must not.
    pub obstacle: Option<LogError>,
}

/// The report on a Revision or a Deployment.
pub(crate) struct WorkloadReport {
    pub status: Status,
    /// A Pod for each instance. This is `None` if the program runs elsewhere.
    pub pods: Option<Vec<Object>>,
    /// The Routes that lead to a Revision.
    pub routing: Option<Routing>,
}

pub(crate) struct JobReport {
    pub workload: WorkloadReport,
    pub is_expired: bool,
}

pub(crate) struct JobSinkReport {
    pub status: Status,
    /// The Jobs that events are waiting for, each with the uid of a failed one that it replaces.
    pub wanted: Vec<(Key, Option<String>)>,
    /// The Jobs whose outcome an event is waiting for.
    pub awaited: HashSet<Key>,
}

/// Answers the controller's questions about a group of draining resources.
#[async_trait]
pub(crate) trait Backlogs: Send + Sync {
    async fn is_drained(&self, group: &[Admitted]) -> bool;

    /// Whether removing the group would put dead letters out of reach.
    async fn strands_dead_letters(&self, group: &[Admitted]) -> bool;

    /// Makes the group's channels refuse all events, or take them again.
    async fn seal(&self, group: &[Admitted], is_sealed: bool);
}
