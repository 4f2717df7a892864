//! Reads the entries of Secrets and ConfigMaps.

use leat_resources::kinds::SECRET;
use leat_resources::kinds::core::KeySelector;
use leat_resources::{Key, Kind, Lookup, Object};

use crate::PlanError;

/// The entry of a Secret or a ConfigMap that `selector` picks; `None` if it is optional and missing.
pub(super) fn select_entry(
    kind: &'static Kind,
    namespace: &str,
    selector: &KeySelector,
    lookup: &dyn Lookup,
) -> Result<Option<String>, PlanError> {
    let key = Key::new(kind, namespace, &selector.name);
    match lookup.get(&key).map(|found| found.entry(&selector.key)) {
        Some(Some(text)) => Ok(Some(text)),
        _ if selector.optional => Ok(None),
        Some(None) => {
            Err(PlanError::Invalid(format!("{key} has no entry {:?}; add it", selector.key)))
        }
        None => Err(PlanError::Missing(key)),
    }
}

/// Calls `read` on each entry of a Secret in the namespace of the resource `user`. A Secret without
/// entries is an error.
pub(super) fn read_secret<T, E: std::fmt::Display>(
    user: &Object,
    name: &str,
    lookup: &dyn Lookup,
    mut read: impl FnMut(&str, &str) -> Result<T, E>,
) -> Result<Vec<T>, PlanError> {
    let key = Key::new(&SECRET, &user.metadata.namespace, name);
    let secret = lookup.get(&key).ok_or_else(|| PlanError::Missing(key.clone()))?;
    let read = |(entry, value): (&str, String)| {
        read(entry, &value).map_err(|why| format!("the entry {entry:?} of {key} {why}"))
    };
    let all: Vec<T> = secret.entries().map(read).collect::<Result<_, _>>()?;
    if all.is_empty() {
        Err(PlanError::Invalid(format!("{key} has no entry; add one")))
    } else {
        Ok(all)
    }
}
