//! Compares the manifests that the server was given with `-f` to the live resources.

use leat_platform::unblock;
use leat_resources::{Key, Object, Severity};

use super::{Inputs, Manifests};
use crate::store::{Applier, Store, StoreError, Transaction};

const MEND: &str =
    "mend them, or the server will not start again; `leat validate` lists every error";
const RELOAD: &str = "send the server SIGHUP to apply the files, or change them to match";
const KEEP_OR_UNDO: &str = "change the files to match, or undo the change with `leat apply`, `traffic`, `pause` or `resume`";

#[derive(Debug)]
pub struct Difference {
    /// This is `None` if the files themselves are at fault.
    pub key: Option<Key>,
    pub cause: String,
    pub next: &'static str,
}

impl Inputs {
    /// Reads the files again, and compares them to the store. It changes nothing.
    pub async fn compare(self, store: &Store) -> Vec<Difference> {
        let load = move || {
            let mut manifests = (!self.is_empty()).then(|| self.load())?;
            manifests.admit();
            Some(manifests)
        };
        let Ok(Some(manifests)) = unblock(load).await else { return Vec::new() };
        let all = manifests.diagnostics.sorted();
        if let Some(first) = all.iter().find(|diagnostic| diagnostic.severity == Severity::Error) {
            return vec![Difference { key: None, cause: first.to_string(), next: MEND }];
        }
        let compare = move |transaction: &mut Transaction<'_>| {
            let differences = differences(&manifests, transaction);
            transaction.roll_back();
            Ok::<_, StoreError>(differences)
        };
        let differences = store.write(compare).await.unwrap_or_default().into_iter();
        differences.map(|(key, cause, next)| Difference { key: Some(key), cause, next }).collect()
    }
}

/// Returns each resource that differs from the manifests, with the cause and the next step.
fn differences(
    manifests: &Manifests,
    transaction: &mut Transaction<'_>,
) -> Vec<(Key, String, &'static str)> {
    let written = |object: &Object| {
        (
            object.content.clone(),
            object.metadata.labels.clone(),
            object.metadata.annotations.clone(),
            object.is_draining(),
        )
    };
    let mut left =
        transaction.declared_in_files().into_iter().collect::<std::collections::BTreeSet<_>>();
    let mut found = Vec::new();
    for document in &manifests.documents {
        left.remove(&document.key);
        let live = transaction.get(&document.key);
        let cause = match (
            live,
            transaction.apply(&document.key, document.value.clone(), Applier::Files),
        ) {
            (_, Err(refusal)) => format!("what the files say would be refused: {refusal}"),
            (None, _) => "the files declare it, and it does not exist".to_owned(),
            (Some(live), Ok(new)) if written(&live) == written(&new.object) => {
                let declared = transaction.apply_afresh(&document.key, document.value.clone());
                if !declared.is_ok_and(|afresh| written(&live) == written(&afresh.object)) {
                    let cause = "it differs from the files by a live change, which holds until they change this resource";
                    found.push((document.key.clone(), cause.to_owned(), KEEP_OR_UNDO));
                }
                continue;
            }
            _ => "it differs from the files, and a reload or a restart will change it".to_owned(),
        };
        found.push((document.key.clone(), cause, RELOAD));
    }
    left.retain(|key| transaction.get(key).is_some_and(|object| !object.is_draining()));
    found.extend(left.into_iter().map(|key| {
        (key, "it has left the files, and a reload or a restart will remove it".to_owned(), RELOAD)
    }));
    found
}
