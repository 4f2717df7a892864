//! All that reconcilers may ask of the resource store.

use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::{Key, Kind, Object, Status, Truth};
use leat_sources::Spool;

use super::RECONCILER_DOWN;
use crate::plan::Lookup;
use crate::store::{Applier, Change, Expect, Expired, Mark, Store, StoreError, Transaction};

/// This interface is narrow enough to be implemented on a Kubernetes API server. Reads come from a
/// cache.
#[async_trait]
pub trait Cluster: Lookup + Send + Sync {
    fn revision(&self) -> u64;

    /// Waits until there are changes after `revision`.
    async fn changes_after(&self, revision: u64) -> Result<Vec<Arc<Change>>, Expired>;

    /// Returns the deleted resources whose clean-up is still pending, as if they had a finalizer.
    fn deleted(&self, kind: &'static Kind, key: Option<&Key>) -> Vec<Arc<Object>>;

    async fn forget(&self, deleted: Arc<Object>) -> Result<(), StoreError>;

    /// Stores the status, and records Events for the conditions that change. Does nothing if the
    /// resource is gone.
    async fn set_status(&self, object: Arc<Object>, status: Status) -> Result<(), StoreError>;

    /// Makes these the owner's children. Any other children that it has begin to drain.
    async fn set_children(
        &self,
        owner: Arc<Object>,
        children: Vec<Object>,
    ) -> Result<(), StoreError> {
        self.set_parts(owner, children, Vec::new()).await
    }

    /// Works like `set_children`, and also updates the specs of the children in `draining`.
    async fn set_parts(
        &self,
        owner: Arc<Object>,
        children: Vec<Object>,
        draining: Vec<Object>,
    ) -> Result<(), StoreError>;

    /// Adds a child and leaves the others as they are. Does nothing if the owner is gone or
    /// draining.
    async fn create(&self, owner: Arc<Object>, child: Object) -> Result<(), StoreError>;

    async fn delete(&self, object: Arc<Object>) -> Result<(), StoreError>;

    async fn set_pods(&self, owner: Arc<Object>, pods: Vec<Object>) -> Result<(), StoreError>;

    /// Sets labels and annotations. An empty value removes one.
    async fn set_marks(
        &self,
        object: Arc<Object>,
        labels: Vec<Mark>,
        annotations: Vec<Mark>,
    ) -> Result<(), StoreError>;

    /// Returns the spool in which a source's events wait to enter its outbox. The store itself
    /// fills an ApiServerSource's spool.
    fn spool(&self, source: Arc<Object>) -> Arc<dyn Spool>;

    /// Deletes these resources together, unless one is no longer draining or has events in its
    /// spool. Returns whether it deleted them.
    async fn remove_retired(&self, objects: Vec<Arc<Object>>) -> Result<bool, StoreError>;
}

impl Lookup for Store {
    fn get(&self, key: &Key) -> Option<Arc<Object>> {
        Self::get(self, key)
    }

    fn list(&self, kind: &'static Kind, namespace: Option<&str>) -> Vec<Arc<Object>> {
        Self::list(self, kind, namespace).0
    }
}

#[async_trait]
impl Cluster for Store {
    fn revision(&self) -> u64 {
        Self::revision(self)
    }

    async fn changes_after(&self, revision: u64) -> Result<Vec<Arc<Change>>, Expired> {
        Self::changes_after(self, revision).await
    }

    fn deleted(&self, kind: &'static Kind, key: Option<&Key>) -> Vec<Arc<Object>> {
        Self::deleted(self, kind, key)
    }

    async fn forget(&self, deleted: Arc<Object>) -> Result<(), StoreError> {
        let forget = move |transaction: &mut Transaction<'_>| {
            transaction.forget(&deleted);
            Ok(())
        };
        self.write(forget).await
    }

    async fn set_status(&self, object: Arc<Object>, status: Status) -> Result<(), StoreError> {
        if_present(self, object, move |transaction, current| {
            record_transitions(transaction, current, &status);
            transaction.set_status(current, status);
            Ok(())
        })
        .await
    }

    async fn create(&self, owner: Arc<Object>, child: Object) -> Result<(), StoreError> {
        if_present(self, owner, move |transaction, owner| {
            if !owner.is_retiring() {
                transaction.put(&child.key(), child.to_json(), Expect::New)?;
            }
            Ok(())
        })
        .await
    }

    async fn delete(&self, object: Arc<Object>) -> Result<(), StoreError> {
        if_present(self, object, |transaction, current| {
            transaction.delete(&current.key(), false).map(drop)
        })
        .await
    }

    async fn set_pods(&self, owner: Arc<Object>, pods: Vec<Object>) -> Result<(), StoreError> {
        if_present(self, owner, |transaction, owner| {
            transaction.set_pods(owner, pods);
            Ok(())
        })
        .await
    }

    async fn set_marks(
        &self,
        object: Arc<Object>,
        labels: Vec<Mark>,
        annotations: Vec<Mark>,
    ) -> Result<(), StoreError> {
        if_present(self, object, move |transaction, current| {
            transaction.set_marks(current, &labels, &annotations);
            Ok(())
        })
        .await
    }

    async fn set_parts(
        &self,
        owner: Arc<Object>,
        children: Vec<Object>,
        draining: Vec<Object>,
    ) -> Result<(), StoreError> {
        let set = move |transaction: &mut Transaction<'_>| {
            if transaction.current(&owner).is_none_or(|owner| owner.is_retiring()) {
                return Ok(());
            }
            for child in &children {
                let key = child.key();
                if transaction.get(&key).is_some_and(|present| !present.is_owned_by(&owner)) {
                    return Err(StoreError::Refused(format!(
                        "{key} exists, and is not its own; rename one"
                    )));
                }
                transaction.apply(&key, child.to_json(), Applier::Owner)?;
            }
            for mut child in draining {
                let key = child.key();
                match transaction.get(&key) {
                    Some(present) if present.is_owned_by(&owner) => {
                        child.metadata = present.metadata.clone();
                    }
                    // A child without a uid was never in this store, so it is created. One with a
                    // uid has just drained and been removed, and must not come back.
                    None if child.metadata.uid.is_empty() => {}
                    _ => continue,
                }
                transaction.put(&key, child.to_json(), Expect::Either)?;
            }
            for present in transaction.children(&owner) {
                let is_made = present.metadata.owner_references.contains(&owner.as_owner());
                if is_made && !children.iter().any(|child| child.key() == present.key()) {
                    transaction.set_retiring(&present.key(), true);
                }
            }
            Ok(())
        };
        self.write(set).await
    }

    fn spool(&self, source: Arc<Object>) -> Arc<dyn Spool> {
        Self::spool(self, source)
    }

    async fn remove_retired(&self, objects: Vec<Arc<Object>>) -> Result<bool, StoreError> {
        let remove = move |transaction: &mut Transaction<'_>| {
            let present: Vec<_> =
                objects.iter().filter_map(|object| transaction.current(object)).collect();
            let all_retiring = present
                .iter()
                .all(|object| object.is_retiring() && !transaction.has_spooled(object));
            for object in present.iter().filter(|_| all_retiring) {
                // The resource's children drain separately, so they are orphaned and not deleted.
                transaction.delete(&object.key(), true)?;
            }
            Ok(all_retiring)
        };
        self.write(remove).await
    }
}

/// Runs `change` on the resource as it is now, unless it is gone.
async fn if_present(
    store: &Store,
    object: Arc<Object>,
    change: impl FnOnce(&mut Transaction<'_>, &Object) -> Result<(), StoreError> + Send + 'static,
) -> Result<(), StoreError> {
    store
        .write(move |transaction| {
            transaction.current(&object).map_or(Ok(()), |current| change(transaction, &current))
        })
        .await
}

/// Records an Event when Ready becomes true or false, and when an informational condition becomes
/// false. A change to Unknown is usually brief, so it is recorded only if the reconciler is down.
fn record_transitions(transaction: &mut Transaction<'_>, object: &Object, status: &Status) {
    for condition in &status.conditions {
        let (now, name) = (&condition.state, condition.name.as_str());
        let before = object.status.condition_state(name);
        if before.is_some_and(|before| (before.status, &before.reason) == (now.status, &now.reason))
        {
            continue;
        }
        if name == "Ready" && now.is_true() {
            transaction.record(object, false, name, &format!("{} is ready", object.key()));
        } else if name == "Active" {
            // Scaling to zero is normal, so it gets no warning.
        } else if (name == "Ready" || !condition.severity.is_empty())
            && (now.status == Truth::False || now.reason == RECONCILER_DOWN)
        {
            transaction.record(object, true, &now.reason, &now.message);
        }
    }
}
