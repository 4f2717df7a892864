//! The resource store: durable in the database, read from memory.
//!
//! One thread runs every write as a [`Transaction`], syncs all that have queued up at once, and
//! only then shows them to readers. sled holds JSON under these keys:
//!
//! ```text
//! revision                              the last resourceVersion
//! object/<kind>/<namespace>/<name>      an Entry
//! deleted/<uid>                         a deleted resource whose reconciler has yet to clean up
//! source/<uid>                          the state of a source's spool
//! spooled/<uid>/<number>                an event that waits in it, as channels store one
//! transient/<kind>/<namespace>/<name>   a Pod or an Event that an ApiServerSource watches, so that
//!                                       it can be told of as deleted after a restart
//! ```

mod apply;
mod cluster;
mod entry;
mod error;
mod events;
mod notices;
mod transaction;
mod view;
mod working;
mod writer;

use std::path::Path;
use std::sync::Arc;

use leat_cluster::Cache;
use leat_cluster::Published;
use leat_platform::{Database, LocalLease, Worker, unblock};
use leat_resources::Backend;
use leat_resources::{Key, Kind, Object};
use parking_lot::RwLock;
use tokio::sync::watch;

pub use self::apply::Applier;
pub use self::error::StoreError;
pub use self::transaction::{Expect, Transaction, Written};
use self::view::View;
pub use self::view::{Change, Expired};
use self::writer::{Job, Writer};

/// Clones share the store.
#[derive(Clone)]
pub struct Store {
    view: Arc<RwLock<View>>,
    revision: watch::Receiver<u64>,
    spools: Published,
    cache: Cache,
    lease: Arc<LocalLease>,
    writer: Arc<Worker<Job>>,
}

impl Store {
    /// `default_backend` is for channels that name none.
    pub async fn open(
        folder: &Path,
        default_backend: &'static Backend,
    ) -> Result<Self, StoreError> {
        let folder = folder.to_owned();
        let mut writer = unblock(move || Writer::open(folder, default_backend)).await??;
        let (view, revision) = (writer.view.clone(), writer.published.subscribe());
        let (spools, cache) = (writer.spools(), writer.cache.clone());
        let writer = Worker::spawn("leat-store", move |jobs| writer.run(jobs));
        Ok(Self {
            view,
            revision,
            spools,
            cache,
            lease: Arc::default(),
            writer: Arc::new(writer.map_err(|e| StoreError::Storage(e.to_string()))?),
        })
    }

    /// Counts the resources in a store that is not open, and leaves it as it is. Blocks.
    pub fn verify(folder: &Path) -> std::io::Result<usize> {
        Database::peek(folder, |copy| {
            writer::load_deleted(copy)?;
            Ok(writer::load(copy)?.1.len())
        })
    }

    pub async fn close(&self) {
        self.writer.stop().await;
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Object>> {
        self.view.read().objects.get(key).cloned()
    }

    /// Returns the resources in the order of their keys, and the revision at which they were read.
    pub fn list(&self, kind: &'static Kind, namespace: Option<&str>) -> (Vec<Arc<Object>>, u64) {
        let view = self.view.read();
        (kind.range(&view.objects, namespace).cloned().collect(), view.revision)
    }

    pub fn revision(&self) -> u64 {
        *self.revision.borrow()
    }

    /// Waits until there are changes after `revision`, and returns them in order.
    pub async fn changes_after(&self, revision: u64) -> Result<Vec<Arc<Change>>, Expired> {
        if self.revision.clone().wait_for(|&latest| latest != revision).await.is_err() {
            std::future::pending::<()>().await;
        }
        self.view.read().changes_after(revision)
    }

    /// Drops the history of changes, and says whether to keep one from now on. A watcher that is behind
    /// then has to list again.
    pub fn keep_history(&self, keeps: bool) {
        self.view.write().keep_history(keeps);
        self.cache.forget_changes();
    }

    /// Runs `work` as a transaction, with no other running. If it succeeds, its changes are durable
    /// on return. If it fails, it changes nothing.
    pub async fn write<T: Send + 'static, E: From<StoreError> + Send + 'static>(
        &self,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        let job = |done: tokio::sync::oneshot::Sender<Result<T, E>>| -> Job {
            Job::Write(Box::new(move |transaction| {
                let result = work(transaction);
                if result.is_err() {
                    transaction.roll_back();
                }
                Box::new(move |saved| drop(done.send(saved.map_err(E::from).and(result))))
            }))
        };
        self.writer.ask(job).await.map_err(StoreError::from)?
    }
}

#[cfg(test)]
mod tests;
