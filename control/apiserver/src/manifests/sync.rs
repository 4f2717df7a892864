//! Makes the store agree with the server's own `-f`.

use std::collections::HashSet;

use leat_resources::Severity;
use leat_resources::kinds::NAMESPACE;

use super::{Diagnostics, Manifests};
use crate::store::{Applier, Store, StoreError};

#[derive(Debug, thiserror::Error)]
pub enum SyncError {
    #[error("the manifests have {} error(s)", .0.count(Severity::Error))]
    Invalid(Diagnostics),
    #[error("the manifests are empty; if that is meant, send SIGHUP")]
    Empty,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Manifests {
    /// Applies every document or none. Resources that the files no longer declare begin to drain.
    pub async fn sync(self, store: &Store) -> Result<(), SyncError> {
        if self.diagnostics.has_errors() {
            return Err(SyncError::Invalid(self.diagnostics));
        }
        let synced = store.write(move |transaction| {
            let mut refusals = Diagnostics::default();
            for document in &self.documents {
                match transaction.apply(&document.key, document.value.clone(), Applier::Files) {
                    Ok(_) => {}
                    Err(StoreError::Invalid { report, .. }) => {
                        report
                            .of(Severity::Error)
                            .for_each(|p| refusals.push(document.diagnose(p)));
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            if refusals.has_errors() {
                return Err(SyncError::Invalid(refusals));
            }
            let declared: HashSet<_> =
                self.documents.iter().map(|document| &document.key).collect();
            for key in transaction.declared_in_files().iter().filter(|key| !declared.contains(key))
            {
                // A namespace is kept, since removing it would also remove the resources still in
                // it.
                if key.kind == &NAMESPACE {
                    transaction.disown_from_files(key);
                } else {
                    transaction.set_draining(key, true);
                }
            }
            Ok(())
        });
        synced.await
    }
}
