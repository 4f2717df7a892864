use leat_resources::{Key, Metadata, Object};

/// Says that a resource has changed in the cache. Read the cache to see how it is now.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub key: Key,
    pub extent: Extent,
}

/// How much has changed, from the least to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extent {
    /// The resource is the same, if it exists at all, but it has gained or lost a Trigger or a
    /// Subscription.
    Subscribers,
    /// Only the status has changed, and the resource is as ready as before.
    Status,
    /// Only the status has changed, and that includes Ready or the observed generation.
    Readiness,
    /// The resource was created or deleted, or its content or metadata has changed.
    Declaration,
}

/// The watcher has fallen so far behind that it has to read everything again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Expired;

impl Extent {
    /// This compares the content itself, because in Kubernetes a Secret has no generation.
    pub(crate) fn between(before: &Object, after: &Object) -> Self {
        let resource_version = after.metadata.resource_version.clone();
        let metadata = Metadata { resource_version, ..before.metadata.clone() };
        if metadata != after.metadata || before.content != after.content {
            Self::Declaration
        } else if before.status.ready() != after.status.ready()
            || before.status.observed_generation != after.status.observed_generation
        {
            Self::Readiness
        } else {
            Self::Status
        }
    }
}
