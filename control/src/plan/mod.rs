//! The pure step from resources to data-plane configuration. Reconcilers act on its results, and
//! `leat validate` only reports them.

mod addresses;
mod channels;
mod children;
mod controls;
mod flows;
mod kafka;
mod kafka_security;
mod lead;
mod references;
mod resolve;
pub(crate) mod serving;
mod subscription;
mod webhook;

use std::sync::Arc;

use leat_resources::kinds::core::KeySelector;
use leat_resources::{Key, Kind, Object};

pub(crate) use self::addresses::path_of;
pub use self::addresses::{Addresses, Override};
pub(crate) use self::channels::{broker_backend, entry_of};
pub(crate) use self::children::children_of;
pub(crate) use self::controls::{controls, guard, read_secret, tokens};
pub(crate) use self::flows::{
    DRAINED, FlowParts, flow_of, is_step_of, next_number, parts_of, without_passwords,
};
pub(crate) use self::kafka::KafkaPlan;
pub(crate) use self::lead::lead_of;
pub(crate) use self::references::{NOT_SELECTED, dangling_references, mismatches};
pub(crate) use self::resolve::{Address, Resolved, Resolver};
pub(crate) use self::subscription::{
    JOINED, SubscriptionPlan, channel_of, is_closed, parent_of, policy, subscriber_id,
    subscriber_spec,
};
pub(crate) use self::webhook::webhook_of;

/// Finds resources, wherever they are kept.
pub trait Lookup: Sync {
    fn get(&self, key: &Key) -> Option<Arc<Object>>;

    /// Returns the resources in the order of their keys.
    fn list(&self, kind: &'static Kind, namespace: Option<&str>) -> Vec<Arc<Object>>;
}

impl Lookup for std::collections::HashMap<Key, Arc<Object>> {
    fn get(&self, key: &Key) -> Option<Arc<Object>> {
        Self::get(self, key).cloned()
    }

    fn list(&self, kind: &'static Kind, namespace: Option<&str>) -> Vec<Arc<Object>> {
        let is_wanted =
            |key: &Key| key.kind == kind && namespace.is_none_or(|wanted| wanted == key.namespace);
        let mut found: Vec<_> = self.iter().filter(|(key, _)| is_wanted(key)).collect();
        found.sort_by_key(|(key, _)| *key);
        found.into_iter().map(|(_, object)| object.clone()).collect()
    }
}

/// The entry of a Secret or a ConfigMap that `selector` picks; `None` if it is optional and missing.
fn select_entry(
    kind: &'static Kind,
    namespace: &str,
    selector: &KeySelector,
    lookup: &dyn Lookup,
) -> Result<Option<String>, String> {
    let key = Key::new(kind, namespace, &selector.name);
    match lookup.get(&key).map(|found| found.entry(&selector.key)) {
        Some(Some(text)) => Ok(Some(text)),
        _ if selector.optional => Ok(None),
        Some(None) => Err(format!("{key} has no entry {:?}; add it", selector.key)),
        None => Err(format!("{key} does not exist; create it")),
    }
}

#[cfg(test)]
mod tests;
