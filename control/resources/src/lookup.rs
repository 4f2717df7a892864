use std::collections::HashMap;

use crate::{Admitted, Key, Kind};

/// Finds resources, wherever they are kept.
pub trait Lookup: Sync {
    fn get(&self, key: &Key) -> Option<Admitted>;

    /// Returns the resources in the order of their keys.
    fn list(&self, kind: &'static Kind, namespace: Option<&str>) -> Vec<Admitted>;
}

impl Lookup for HashMap<Key, Admitted> {
    fn get(&self, key: &Key) -> Option<Admitted> {
        Self::get(self, key).cloned()
    }

    fn list(&self, kind: &'static Kind, namespace: Option<&str>) -> Vec<Admitted> {
        let is_wanted =
            |key: &Key| key.kind == kind && namespace.is_none_or(|wanted| wanted == key.namespace);
        let mut found: Vec<_> = self.iter().filter(|(key, _)| is_wanted(key)).collect();
        found.sort_by_key(|(key, _)| *key);
        found.into_iter().map(|(_, object)| object.clone()).collect()
    }
}
