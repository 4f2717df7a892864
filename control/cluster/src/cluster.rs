use std::sync::Arc;

use async_trait::async_trait;
use leat_platform::{Database, Lease};
use leat_resources::Object;
use leat_sources::Spool;

use crate::{Cache, Host, WriteError, Writer};

/// One replica's access to a store of resources.
pub struct Cluster {
    pub cache: Cache,
    pub writer: Arc<dyn Writer>,
    /// Only the replica that holds this lease uses the writer.
    pub lease: Box<dyn Lease>,
    pub local: Arc<dyn LocalState>,
    /// This is there when the store is a real cluster's.
    pub host: Option<Arc<dyn Host>>,
}

/// What one replica keeps for itself, durably. It needs no lease to change it.
#[async_trait]
pub trait LocalState: Send + Sync {
    /// Records that this replica has cleaned up after a resource. On return, and after a restart,
    /// [`Cache::deleted`] no longer lists it. Its finalizer goes once every replica has said so.
    async fn forget(&self, deleted: &Arc<Object>) -> Result<(), WriteError>;

    /// Returns the spool in which a source's events wait to enter its outbox. It lasts until the
    /// source is forgotten. Leat's own store fills an ApiServerSource's spool itself.
    fn spool(&self, source: &Arc<Object>) -> Arc<dyn Spool>;

    /// Runs `work` on the database that holds the resources and the spools. No write is made meanwhile.
    async fn with_database(&self, work: Box<dyn for<'a> FnOnce(&'a mut Database) + Send>);
}
