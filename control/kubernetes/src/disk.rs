//! The replica's copy of the resources on disk, from which it starts while the API server is away.
//!
//! ```text
//! server                                 the URL of the API server
//! object/<kind>/<namespace>/<name>       a Saved
//! position/<kind>/<namespace>            the resource version up to which those are complete
//! deleted/<uid>                          a deleted resource that has yet to be cleaned up after
//! followed/<kind>/<namespace>/<name>     the content of a ConfigMap or a summary; for a Secret, only that it exists
//! signing-keys                           the keys with which the cluster signs tokens
//! source/…, spooled/…                    the spools
//! ```

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use leat_cluster::Spools;
use leat_platform::{Batch, Database};
use leat_resources::Key;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) const SERVER: &str = "server";
pub(crate) const OBJECT: &str = "object/";
pub(crate) const POSITION: &str = "position/";
pub(crate) const DELETED: &str = "deleted/";
pub(crate) const FOLLOWED: &str = "followed/";
pub(crate) const SIGNING_KEYS: &str = "signing-keys";

/// This is a stored format.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Saved {
    pub document: Value,
    /// The declaration that is in force while the document is invalid.
    pub last_valid: Option<Value>,
    /// Whether the resource is being deleted, and this replica has already noticed that.
    pub is_deleted: bool,
}

pub(crate) struct Disk {
    pub database: Database,
    pub spools: Spools,
    /// These stay while commits fail. There is at most one for each resource.
    unsaved: BTreeMap<String, Option<Vec<u8>>>,
}

pub(crate) fn name_of(prefix: &str, key: &Key) -> String {
    format!("{prefix}{:?}/{}/{}", key.kind, key.namespace, key.name)
}

impl Disk {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        let mut database = Database::new(folder);
        Ok(Self { spools: Spools::load(&mut database)?, database, unsaved: BTreeMap::new() })
    }

    pub fn get<T: DeserializeOwned>(&mut self, name: &str) -> Option<T> {
        let json = self
            .unsaved
            .get(name)
            .cloned()
            .unwrap_or_else(|| self.database.get(name.as_bytes()).ok()?);
        serde_json::from_slice(&json?).ok()
    }

    /// Returns the rest of each name that begins so.
    pub fn names(&mut self, prefix: &str) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        self.database.scan(prefix.as_bytes(), |name, _| {
            names.push(String::from_utf8_lossy(name).into_owned());
            Ok(())
        })?;
        Ok(names)
    }

    pub fn set(&mut self, name: String, value: &impl Serialize) {
        self.unsaved.insert(name, serde_json::to_vec(value).ok());
    }

    pub fn remove(&mut self, name: String) {
        self.unsaved.insert(name, None);
    }

    /// Also removes the spools of the sources with the uids in `forgotten`.
    pub fn commit(&mut self, forgotten: &[String]) -> io::Result<()> {
        if self.unsaved.is_empty() && self.spools.is_saved() && forgotten.is_empty() {
            return Ok(());
        }
        let mut batch = Batch::default();
        for (name, json) in &self.unsaved {
            match json {
                Some(json) => batch.insert(name.as_bytes(), json.clone()),
                None => batch.remove(name.as_bytes()),
            }
        }
        let saved =
            self.spools.stage(&mut batch, forgotten).and_then(|()| self.database.commit(batch));
        saved.inspect_err(|_| self.spools.undo())?;
        self.spools.publish(forgotten);
        self.unsaved.clear();
        Ok(())
    }
}
