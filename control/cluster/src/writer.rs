use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::{Key, Object, Status};
use serde_json::Value;

/// Changes resources on the controller's behalf.
#[async_trait]
pub trait Writer: Send + Sync {
    /// Makes the writes in order, and stops at the first that fails. When this returns, the
    /// replica's [`Cache`](crate::Cache) shows every write that was made.
    ///
    /// The caller cannot count on the writes being atomic. Leat's own store makes all of them at
    /// once or none, so there an edit of a flow takes effect at one position.
    async fn write(&self, writes: Vec<Write>) -> Result<(), WriteError>;
}

/// A write that names an existing resource does nothing if that has been deleted, or replaced by
/// another of its name. A write of a child does nothing if its owner has.
#[derive(Debug, Clone)]
pub enum Write {
    /// Creates the child, or makes it as given. A child that was draining stops draining. This does
    /// nothing if the owner is draining, unless the child is a Job, without which its owner cannot drain.
    ApplyChild {
        owner: Arc<Object>,
        child: Object,
    },
    /// Like `ApplyChild`, but fails if the child exists.
    CreateChild {
        owner: Arc<Object>,
        child: Object,
    },
    /// Marks a child as draining, along with its own children.
    DrainChild {
        owner: Arc<Object>,
        child: Key,
    },
    /// Creates or replaces a Pod, including its status.
    Pod {
        owner: Arc<Object>,
        pod: Object,
    },
    Spec {
        object: Arc<Object>,
        spec: Value,
    },
    /// Sets labels and annotations. An empty value removes one.
    Metadata {
        object: Arc<Object>,
        labels: Vec<(&'static str, String)>,
        annotations: Vec<(&'static str, String)>,
    },
    Status {
        object: Arc<Object>,
        status: Status,
    },
    /// Records a Kubernetes Event.
    Event {
        about: Arc<Object>,
        is_warning: bool,
        reason: String,
        message: String,
    },
    /// Deletes the resource, and soon after its children.
    Delete(Arc<Object>),
    /// Deletes the resource, and keeps its children. This fails with a conflict if it is no longer
    /// draining, or has events in its spool.
    DeleteDrained(Arc<Object>),
    /// Makes sure that a replica will learn of the resource's deletion, even if none is running
    /// then.
    AddFinalizer(Arc<Object>),
    /// Gives the variables to the programs of a SinkBinding's subjects, and takes them from those that it no longer
    /// selects. This is for a cluster; Leat's own programs look their binding up.
    Bind {
        binding: Arc<Object>,
        variables: Vec<(&'static str, String)>,
    },
}

impl Write {
    /// The resource that must still exist for the write to do anything.
    pub fn subject(&self) -> &Arc<Object> {
        match self {
            Self::ApplyChild { owner, .. }
            | Self::CreateChild { owner, .. }
            | Self::DrainChild { owner, .. }
            | Self::Pod { owner, .. } => owner,
            Self::Spec { object, .. }
            | Self::Metadata { object, .. }
            | Self::Status { object, .. }
            | Self::Event { about: object, .. }
            | Self::Delete(object)
            | Self::DeleteDrained(object)
            | Self::AddFinalizer(object)
            | Self::Bind { binding: object, .. } => object,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WriteError {
    /// A child's name is taken. Trying again helps only once the user has renamed something.
    #[error("{0} exists, and is not its own; rename one")]
    NotOwned(Key),
    /// The resource is not as the writer last saw it.
    #[error("{0} has been changed since it was read")]
    Conflict(Key),
    /// The store does not accept the resource.
    #[error("{0}")]
    Refused(String),
    /// The store has failed or is out of reach. The same write may succeed later.
    #[error("{0}")]
    Unavailable(String),
}
