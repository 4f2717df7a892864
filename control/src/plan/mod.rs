//! The pure step from resources to data-plane configuration. Reconcilers act on its results, and
//! `leat validate` only reports them.

mod addresses;
mod channels;
mod flows;
mod references;
mod resolve;
mod subscription;

use std::sync::Arc;

use leat_resources::{Key, Object};

pub(crate) use self::addresses::path_of;
pub use self::addresses::{Addresses, Override};
pub(crate) use self::channels::{broker_backend, entry_of};
pub(crate) use self::flows::children_of;
pub(crate) use self::references::dangling_references;
pub(crate) use self::resolve::{Address, Resolved, Resolver};
pub(crate) use self::subscription::{SubscriptionPlan, channel_of, parent_of, subscriber_id};

/// Finds resources, wherever they are kept.
pub trait Lookup: Sync {
    fn get(&self, key: &Key) -> Option<Arc<Object>>;
}

impl Lookup for std::collections::HashMap<Key, Arc<Object>> {
    fn get(&self, key: &Key) -> Option<Arc<Object>> {
        Self::get(self, key).cloned()
    }
}

#[cfg(test)]
mod tests;
