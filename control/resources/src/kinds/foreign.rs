//! What Leat knows of a cluster's resources that others serve. They can be of any kind, so the cache holds
//! summaries of them, whose names say the kind.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Key, Kind, Lookup};

/// The content is a [`Summary`] of one resource or, if the name ends with the kind, of all in a namespace.
pub static FOREIGN: Kind =
    Kind { name: "Reference", plural: "references", is_transient: true, ..Kind::USUAL };

/// This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    /// Says why Leat cannot read it.
    pub error: Option<String>,
    pub is_ready: bool,
    pub addresses: Vec<Address>,
    /// The service accounts under which it sends.
    pub accounts: Vec<String>,
    pub items: Vec<Item>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Address {
    pub name: String,
    pub url: String,
    #[serde(rename = "CACerts")]
    pub ca_certs: Option<String>,
    pub audience: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Item {
    pub name: String,
    pub uid: String,
    pub generation: u64,
    pub labels: BTreeMap<String, String>,
    /// The SinkBinding that has patched it.
    pub binding: String,
}

/// The key of the summary of a resource or, with an empty name, of all of its kind in the namespace.
pub fn key(api_version: &str, kind: &str, namespace: &str, name: &str) -> Key {
    let group = crate::kind::split_api_version(api_version).0;
    Key::new(&FOREIGN, namespace, &format!("{group}/{kind}/{name}"))
}

/// Returns the group, the kind and the name that a summary is about.
pub fn subject_of(key: &Key) -> Option<[&str; 3]> {
    Vec::from_iter(key.name.rsplitn(3, '/'))
        .try_into()
        .ok()
        .map(|[name, kind, group]: [&str; 3]| [group, kind, name])
}

impl Summary {
    pub fn find(key: &Key, lookup: &dyn Lookup) -> Option<Self> {
        Self::deserialize(&*lookup.get(key)?.content).ok()
    }
}
