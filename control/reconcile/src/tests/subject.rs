use leat_cluster::Cluster;
use leat_resources::{Key, Object};

/// A store, with the writes that a user makes.
pub trait Subject: Sized {
    async fn new() -> Self;
    fn connect(&self) -> Cluster;
    async fn put(&self, object: Object);
    async fn delete(&self, key: &Key);
    /// Stops and starts whatever of the store belongs to Leat's process.
    async fn restart(self) -> Self;
}
