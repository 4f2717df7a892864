//! The thread that runs transactions and owns the database.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use leat_cluster::{Cache, Update};
use leat_cluster::{Published, Spools};
use leat_platform::{Batch, Database};
use leat_resources::Backend;
use leat_resources::kinds::EVENT;
use leat_resources::{Key, Object};
use parking_lot::RwLock;
use tokio::sync::watch;

use super::entry::{Entry, has_owner};
use super::notices::Notices;
use super::view::{Change, View};
use super::working::Working;
use super::{StoreError, Transaction};

const REVISION: &str = "revision";
const OBJECT: &str = "object/";
const TRANSIENT: &str = "transient/";
const DELETED: &str = "deleted/";

pub(super) enum Job {
    /// Runs a transaction, and returns a callback that tells its caller how the commit went.
    Write(Box<dyn FnOnce(&mut Transaction<'_>) -> Answer + Send>),
    /// Reads what is in the database and not in memory.
    Read(Box<dyn FnOnce(&mut Database) + Send>),
}

type Answer = Box<dyn FnOnce(Result<(), StoreError>)>;

pub(super) struct Writer {
    folder: PathBuf,
    database: Database,
    working: Working,
    /// The keys and deletions that a failed commit may have left in the database, which the next commit
    /// must correct.
    doubtful_keys: BTreeSet<Key>,
    doubtful_deletions: Vec<String>,
    pub view: Arc<RwLock<View>>,
    pub cache: Cache,
    pub published: watch::Sender<u64>,
}

impl Writer {
    pub fn open(folder: PathBuf, default_backend: &'static Backend) -> Result<Self, StoreError> {
        let mut database = Database::new(folder.clone());
        let unreadable = |cause: io::Error| {
            StoreError::Storage(format!(
                "cannot read {}: {cause}; restore it from a backup",
                folder.display()
            ))
        };
        let (view, entries) = load(&mut database).map_err(unreadable)?;
        let spools = Spools::load(&mut database).map_err(unreadable)?;
        let deleted = load_deleted(&mut database).map_err(unreadable)?;
        let (cache, stored) =
            (Cache::default(), view.objects.values().cloned().map(Update::Stored));
        cache.update(deleted.into_iter().map(Update::Deleted).chain(stored).collect());
        let departed = load_transient(&mut database).map_err(unreadable)?;
        let doubtful_keys = departed.iter().map(|object| object.key()).collect();
        let owned = view
            .objects
            .values()
            .filter(|object| has_owner(object))
            .map(|object| object.key())
            .collect();
        Ok(Self {
            working: Working {
                entries,
                owned,
                revision: view.revision,
                default_backend,
                notices: Notices::new(departed),
                spools,
                steps: Vec::new(),
                forgotten: Vec::new(),
            },
            published: watch::Sender::new(view.revision),
            view: Arc::new(RwLock::new(view)),
            cache,
            doubtful_keys,
            doubtful_deletions: Vec::new(),
            folder,
            database,
        })
    }

    pub fn spools(&self) -> Published {
        self.working.spools.published.clone()
    }

    pub fn run(&mut self, jobs: Vec<Job>) {
        let mut answers = Vec::new();
        for job in jobs {
            match job {
                Job::Write(work) => answers.push(self.transact(work)),
                Job::Read(read) => read(&mut self.database),
            }
        }
        self.transact(|transaction| transaction.expire_events());
        let saved = self.commit().map_err(|cause| {
            self.working.undo_to(0);
            self.working.forgotten.clear();
            self.working.notices.forget_sources();
            self.working.spools.undo();
            StoreError::Storage(format!(
                "cannot write {}: {cause}; check the disk",
                self.folder.display()
            ))
        });
        answers.into_iter().for_each(|answer| answer(saved.clone()));
        let Working { entries, owned, .. } = &mut self.working;
        owned.retain(|key| entries.contains_key(key));
    }

    /// Runs one transaction, and spools the events that report its changes.
    fn transact<T>(&mut self, work: impl FnOnce(&mut Transaction<'_>) -> T) -> T {
        let first = self.working.steps.len();
        let result = work(&mut Transaction::new(&mut self.working));
        let Working { entries, steps, notices, spools, .. } = &mut self.working;
        let changes: Vec<_> = steps[first..].iter().map(|(change, _)| change).collect();
        // The sources may now watch other transient kinds, whose resources then have to be stored.
        if notices.spool_events(&changes, entries, spools) {
            self.doubtful_keys.extend(entries.keys().filter(|key| key.kind.is_transient).cloned());
        }
        result
    }

    fn commit(&mut self) -> io::Result<()> {
        let Working { entries, revision, steps, forgotten, notices, spools, .. } =
            &mut self.working;
        if steps.is_empty() && forgotten.is_empty() && spools.is_saved() {
            return Ok(());
        }
        let mut batch = Batch::default();
        batch.insert(REVISION, serde_json::to_vec(revision)?);
        for uid in self.doubtful_deletions.iter().chain(&*forgotten) {
            batch.remove(format!("{DELETED}{uid}").into_bytes());
        }
        for object in steps.iter().filter_map(|(change, _)| needing_clean_up(change)) {
            batch.insert(
                format!("{DELETED}{}", object.metadata.uid).into_bytes(),
                serde_json::to_vec(object)?,
            );
            self.doubtful_deletions.push(object.metadata.uid.clone());
        }
        self.doubtful_keys.extend(steps.iter().map(|(change, _)| change.key.clone()));
        let mut sizes = HashMap::new();
        for key in &self.doubtful_keys {
            let prefix = if key.kind.is_transient { TRANSIENT } else { OBJECT };
            let is_kept = !key.kind.is_transient || notices.watches(key.kind);
            let name =
                format!("{prefix}{:?}/{}/{}", key.kind, key.namespace, key.name).into_bytes();
            match entries.get(key).filter(|_| is_kept).map(serde_json::to_vec).transpose()? {
                Some(json) => {
                    sizes.insert(key, json.len());
                    batch.insert(name, json);
                }
                None => batch.remove(name),
            }
        }
        spools.stage(&mut batch, forgotten)?;
        self.database.commit(batch)?;
        spools.publish(forgotten);

        let updates = steps.iter().filter_map(|(change, _)| update_of(change));
        self.cache.update(forgotten.drain(..).map(Update::Forgotten).chain(updates).collect());
        let mut view = self.view.write();
        for (change, _) in std::mem::take(steps) {
            let size = sizes.get(&change.key).copied().unwrap_or_default();
            view.apply(change, size);
        }
        drop(view);
        self.doubtful_keys.clear();
        self.doubtful_deletions.clear();
        self.published
            .send_if_modified(|published| std::mem::replace(published, *revision) != *revision);
        Ok(())
    }
}

/// Events are left out of the cache, since nothing is planned from them.
fn update_of(change: &Change) -> Option<Update> {
    let deleted = || change.before.clone().map(Update::Deleted);
    change.after.clone().map(Update::Stored).or_else(deleted).filter(|_| change.key.kind != &EVENT)
}

/// Returns the resource that a change deleted, if a reconciler must clean up after it.
fn needing_clean_up(change: &Change) -> Option<&Arc<Object>> {
    change.before.as_ref().filter(|object| change.after.is_none() && object.kind.is_reconciled())
}

pub(super) fn load(database: &mut Database) -> io::Result<(View, BTreeMap<Key, Entry>)> {
    // Starting from an older state would silently undo changes, such as making a channel require a
    // token.
    if database.is_rolled_back()? {
        return Err(io::Error::other(
            "damage has cost it its latest changes (delete its file `commits` to accept that)",
        ));
    }
    let (mut view, mut entries) = (View::default(), BTreeMap::new());
    if let Some(json) = database.get(REVISION.as_bytes())? {
        view.revision = serde_json::from_slice(&json)?;
    }
    database.scan(OBJECT.as_bytes(), |_, json| {
        let entry: Entry = serde_json::from_slice(json)?;
        view.objects.insert(entry.object.key(), entry.object.clone());
        entries.insert(entry.object.key(), entry);
        Ok(())
    })?;
    Ok((view, entries))
}

pub(super) fn load_deleted(database: &mut Database) -> io::Result<Vec<Arc<Object>>> {
    let mut objects = Vec::new();
    database.scan(DELETED.as_bytes(), |_, json| {
        objects.push(serde_json::from_slice(json)?);
        Ok(())
    })?;
    Ok(objects)
}

fn load_transient(database: &mut Database) -> io::Result<Vec<Arc<Object>>> {
    let mut objects = Vec::new();
    database.scan(TRANSIENT.as_bytes(), |_, json| {
        objects.push(serde_json::from_slice::<Entry>(json)?.object);
        Ok(())
    })?;
    Ok(objects)
}
