//! Compares the manifests that the server was given with `-f` to the live resources.

use leat_platform::unblock;
use leat_resources::{Key, Object};

use super::{Finding, Operations};
use crate::manifests::Manifests;
use crate::store::{Applier, StoreError, Transaction};

const RELOAD: &str = "send the server SIGHUP to apply the files, or change them to match";
const KEEP_OR_UNDO: &str = "change the files to match, or undo the change with `leat apply`, `traffic`, `pause` or `resume`";

impl Operations {
    pub(super) async fn examine_files(&self, namespace: Option<&str>) -> Vec<Finding> {
        let inputs = self.inputs.clone();
        let load = move || {
            let mut manifests = (!inputs.is_empty()).then(|| inputs.load())?;
            manifests.admit();
            Some(manifests)
        };
        let Ok(Some(manifests)) = unblock(load).await else { return Vec::new() };
        if manifests.diagnostics.has_errors() {
            let all = manifests.diagnostics.sorted();
            let first = all
                .iter()
                .find(|diagnostic| diagnostic.severity == leat_resources::Severity::Error);
            return vec![Finding {
                plane: "control",
                check: "files",
                namespace: String::new(),
                resource: "the server's files".into(),
                cause: first.map(ToString::to_string).unwrap_or_default(),
                next: "mend them, or the server will not start again; `leat validate` lists every error".into(),
            }];
        }
        let compare = move |transaction: &mut Transaction<'_>| {
            let differences = differences(&manifests, transaction);
            transaction.roll_back();
            Ok::<_, StoreError>(differences)
        };
        let differences = self.store.write(compare).await.unwrap_or_default().into_iter();
        let in_scope =
            differences.filter(|(key, ..)| namespace.is_none_or(|wanted| wanted == key.namespace));
        in_scope.map(|(key, cause, next)| Finding::control(&key, "files", cause, next)).collect()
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
            object.is_retiring(),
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
    left.retain(|key| transaction.get(key).is_some_and(|object| !object.is_retiring()));
    found.extend(left.into_iter().map(|key| {
        (key, "it has left the files, and a reload or a restart will remove it".to_owned(), RELOAD)
    }));
    found
}
