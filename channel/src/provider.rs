use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use leat_platform::Lease;

use crate::{Log, LogError};

/// One backend, as a whole process uses it. Whatever its channels share, such as a folder or a
/// connection, belongs here.
///
/// An open channel reports its [health](Log::health) and is [destroyed](Log::destroy) through its
/// log.
#[async_trait]
pub trait Provider: fmt::Debug + Send + Sync {
    /// Says where one channel's events are. A channel is reopened when its spec changes.
    type Spec: fmt::Debug + PartialEq + Send + Sync;

    /// Opens a channel's log, and creates it if it is new. A backend with a server returns within a
    /// few seconds even while that is unavailable, which the log's health then reports.
    async fn open(&self, name: &ChannelName, spec: &Self::Spec) -> Result<Arc<dyn Log>, LogError>;

    /// Destroys a channel that is not open, if this backend has it. The default keeps it, as a
    /// backend must whose channels other replicas may still use.
    async fn destroy(&self, _name: &ChannelName) -> Result<(), LogError> {
        Ok(())
    }

    /// Returns this replica's candidacy for the lease of that name, on the server that `spec`
    /// describes. A backend that no other process shares has no leases.
    fn lease(&self, _name: &str, _spec: &Self::Spec) -> Option<Box<dyn Lease>> {
        None
    }
}

/// Names a channel after its resource, as in `brokers/default/orders`. Stored data has this name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChannelName {
    /// The plural of the resource's kind.
    pub plural: String,
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for ChannelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.plural, self.namespace, self.name)
    }
}
