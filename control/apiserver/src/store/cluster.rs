//! The store as the agent and the controller see it.

use std::sync::Arc;

use async_trait::async_trait;
use leat_cluster::{
    Cluster, LocalState, SpoolChange, SpoolKeeper, Write, WriteError, Writer, stored_spool,
};
use leat_platform::Database;
use leat_resources::Object;
use leat_resources::kinds::JOB;
use leat_sources::{Spool, SpoolError};
use tokio::sync::oneshot;

use super::writer::Job;
use super::{Applier, Expect, Store, StoreError, Transaction};

impl Store {
    pub fn cluster(&self) -> Cluster {
        let store = Arc::new(self.clone());
        let (cache, lease) = (self.cache.clone(), self.lease.candidate());
        Cluster { cache, writer: store.clone(), lease, local: store, host: None }
    }
}

#[async_trait]
impl Writer for Store {
    async fn write(&self, writes: Vec<Write>) -> Result<(), WriteError> {
        if writes.is_empty() {
            return Ok(());
        }
        let all = |transaction: &mut Transaction<'_>| {
            writes.into_iter().try_for_each(|write| make(write, transaction))
        };
        Self::write(self, all).await
    }
}

#[async_trait]
impl LocalState for Store {
    async fn forget(&self, deleted: &Arc<Object>) -> Result<(), WriteError> {
        let deleted = deleted.clone();
        let forget = move |transaction: &mut Transaction<'_>| {
            transaction.forget(&deleted);
            Ok(())
        };
        self.write(forget).await
    }

    fn spool(&self, source: &Arc<Object>) -> Arc<dyn Spool> {
        stored_spool(Arc::new(self.clone()), &self.spools, source.clone())
    }

    async fn with_database(&self, work: Box<dyn for<'a> FnOnce(&'a mut Database) + Send>) {
        self.read(work).await;
    }
}

#[async_trait]
impl SpoolKeeper for Store {
    async fn change(&self, source: Arc<Object>, change: SpoolChange) -> Result<(), SpoolError> {
        let written = self.write(move |transaction| {
            transaction.current(&source).ok_or_else(|| StoreError::NotFound(source.key()))?;
            change(&mut transaction.working.spools, &source);
            Ok(())
        });
        written.await.map_err(|error: StoreError| SpoolError::Unavailable(error.to_string()))
    }

    async fn read(&self, read: Box<dyn for<'a> FnOnce(&'a mut Database) + Send>) {
        let job = |done: oneshot::Sender<()>| {
            Job::Read(Box::new(move |database| {
                read(database);
                let _ = done.send(());
            }))
        };
        let _ = self.writer.ask(job).await;
    }
}

fn make(write: Write, transaction: &mut Transaction<'_>) -> Result<(), WriteError> {
    let Some(current) = transaction.current(write.subject()) else { return Ok(()) };
    match write {
        Write::ApplyChild { child, .. } | Write::CreateChild { child, .. }
            if current.is_draining() && child.kind != &JOB => {}
        Write::ApplyChild { child, .. } => {
            let key = child.key();
            if transaction.get(&key).is_some_and(|present| !present.is_owned_by(&current)) {
                return Err(WriteError::NotOwned(key));
            }
            transaction.apply(&key, child.to_json(), Applier::Owner)?;
        }
        Write::CreateChild { child, .. } => {
            transaction.put(&child.key(), child.to_json(), Expect::New)?;
        }
        Write::DrainChild { child, .. } => {
            if transaction.get(&child).is_some_and(|present| present.is_owned_by(&current)) {
                transaction.set_draining(&child, true);
            }
        }
        Write::Pod { mut pod, .. } => {
            let (previous, status) = (transaction.get(&pod.key()), std::mem::take(&mut pod.status));
            transaction.stamp(&mut pod, previous.as_deref());
            transaction.store(Object { status, ..pod });
        }
        Write::Spec { spec, .. } => {
            let mut document = current.to_json();
            document["spec"] = spec;
            transaction.put(&current.key(), document, Expect::Existing)?;
        }
        Write::Metadata { labels, annotations, .. } => {
            let mut object = Object::clone(&current);
            object.metadata.patch(labels, annotations);
            transaction.store(object);
        }
        Write::Status { status, .. } => transaction.set_status(&current, status),
        Write::Event { is_warning, reason, message, .. } => {
            transaction.record(&current, is_warning, &reason, &message);
        }
        // The next reload would make the Job again, and so run it again.
        Write::Delete(_)
            if current.kind == &JOB && transaction.is_declared_in_files(&current.key()) => {}
        Write::Delete(_) => drop(transaction.delete(&current.key(), false)?),
        Write::DeleteDrained(_) if !current.is_draining() || transaction.has_spooled(&current) => {
            return Err(WriteError::Conflict(current.key()));
        }
        Write::DeleteDrained(_) => drop(transaction.delete(&current.key(), true)?),
        // This store keeps every deleted resource until it is forgotten, so it needs no finalizer.
        Write::AddFinalizer(_) => {}
        Write::Bind { .. } => {}
    }
    Ok(())
}
