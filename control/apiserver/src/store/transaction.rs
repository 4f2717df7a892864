//! The rules of writing: admission, versions, ownership.

use std::sync::Arc;

use jiff::Timestamp;
use leat_resources::Defaults;
use leat_resources::kinds::{self, NAMESPACE};
use leat_resources::{Context, Key, Kind, LAST_APPLIED, Object, Report, Status, admit};
use serde_json::Value;
use uuid::Uuid;

use super::StoreError;
use super::entry::{Entry, has_owner};
use super::view::Change;
use super::working::Working;

const MAX_OBJECTS: usize = 100_000;

/// Whether the resource may exist already.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expect {
    New,
    Existing,
    Either,
}

#[derive(Debug)]
pub struct Written {
    pub object: Arc<Object>,
    pub created: bool,
    /// The admission report, which holds only warnings.
    pub report: Report,
}

pub struct Transaction<'a> {
    pub(super) working: &'a mut Working,
    first_step: usize,
    /// Whether an unknown field is an error.
    pub strict: bool,
    now: Timestamp,
    /// Unlike `now`, this tells apart two transactions within the same second.
    exact_time: Timestamp,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(working: &'a mut Working) -> Self {
        let (now, exact_time) = (leat_resources::now(), Timestamp::now());
        Self { first_step: working.steps.len(), working, strict: true, now, exact_time }
    }

    /// Returns the current time, which is the same throughout the transaction.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Takes back all that this transaction has done, as for a dry run.
    pub fn roll_back(&mut self) {
        self.working.undo_to(self.first_step);
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Object>> {
        self.working.entries.get(key).map(|entry| entry.object.clone())
    }

    pub fn require(&self, key: &Key) -> Result<Arc<Object>, StoreError> {
        self.get(key).ok_or_else(|| StoreError::NotFound(key.clone()))
    }

    /// The resource as it is now, unless it was deleted or replaced by another of its name.
    pub fn current(&self, object: &Object) -> Option<Arc<Object>> {
        self.get(&object.key()).filter(|now| now.metadata.uid == object.metadata.uid)
    }

    pub fn list(&self, kind: &'static Kind) -> impl Iterator<Item = &Arc<Object>> {
        kind.range(&self.working.entries, None).map(|entry| &entry.object)
    }

    pub fn children(&self, owner: &Object) -> Vec<Arc<Object>> {
        let all = self
            .working
            .owned
            .iter()
            .filter_map(|key| Some(&self.working.entries.get(key)?.object));
        all.filter(|object| object.is_owned_by(owner)).cloned().collect()
    }

    /// Admits `document` and stores it in place of the current resource. Writing an identical
    /// resource changes nothing.
    pub fn put(
        &mut self,
        key: &Key,
        document: Value,
        expect: Expect,
    ) -> Result<Written, StoreError> {
        let previous = self.get(key);
        match (expect, &previous) {
            (Expect::New, Some(_)) => return Err(StoreError::AlreadyExists(key.clone())),
            (Expect::Existing, None) => return Err(StoreError::NotFound(key.clone())),
            (_, None) if self.working.entries.len() >= MAX_OBJECTS => {
                return Err(StoreError::Refused(format!(
                    "there are {MAX_OBJECTS} resources; delete some"
                )));
            }
            _ => {}
        }
        let find = |key: &Key| self.working.entries.get(key).map(|entry| &*entry.object);
        let defaults = Defaults::new(self.working.default_backend, find);
        let context = Context {
            defaults: &defaults,
            find: &find,
            previous: previous.as_deref(),
            strict: self.strict,
        };
        let (mut object, mut report) = admit(key.kind, document, &context);
        if !report.has_errors() && object.key() != *key {
            report.error(
                "metadata".into(),
                format!("names {}, but the request is for {key}", object.key()),
            );
        }
        if let Some(previous) = &previous {
            let (given, held) = (&object.metadata, &previous.metadata);
            let differs = |given: &str, held: &str| !given.is_empty() && given != held;
            if differs(&given.resource_version, &held.resource_version)
                || differs(&given.uid, &held.uid)
            {
                return Err(StoreError::Conflict(key.clone()));
            }
        }
        if report.has_errors() {
            return Err(StoreError::Invalid { key: key.clone(), report });
        }
        self.stamp(&mut object, previous.as_deref());
        if key.kind.namespaced {
            self.ensure_namespace(&key.namespace)?;
        }
        Ok(Written { object: self.store(object), created: previous.is_none(), report })
    }

    pub fn set_status(&mut self, current: &Object, status: Status) {
        self.store(Object { status, ..current.clone() });
    }

    /// Marks a resource, and what it owns, as draining toward removal; or takes the mark back.
    pub fn set_draining(&mut self, key: &Key, draining: bool) {
        let Some(current) = self.get(key).filter(|object| object.is_draining() != draining) else {
            return;
        };
        let mut object = Object::clone(&current);
        object.metadata.deletion_timestamp = draining.then_some(self.exact_time);
        if draining {
            // If this annotation stayed, `kubectl apply` would see nothing to send, and so could
            // not bring the resource back.
            object.metadata.annotations.remove(LAST_APPLIED);
        }
        self.store(object);
        // Children that began to drain with their owner come back with it. Those that began earlier
        // go on draining.
        let follows = |child: &&Arc<Object>| {
            !child.kind.is_transient
                && (draining
                    || child.metadata.deletion_timestamp == current.metadata.deletion_timestamp)
        };
        for child in self.children(&current).iter().filter(follows) {
            self.set_draining(&child.key(), draining);
        }
    }

    /// Deletes a resource. A namespace's contents are deleted too, and so are the children that
    /// have no other owner, unless `orphan` is set. Returns everything that was deleted.
    pub fn delete(&mut self, key: &Key, orphan: bool) -> Result<Vec<Arc<Object>>, StoreError> {
        let mut to_delete = vec![self.require(key)?];
        if key.kind == &NAMESPACE {
            if key.name == "default" {
                return Err(StoreError::Refused(
                    "the namespace \"default\" cannot be deleted".into(),
                ));
            }
            let within = |kind: &'static Kind| kind.range(&self.working.entries, Some(&key.name));
            to_delete.extend(
                kinds::ALL.iter().copied().flat_map(within).map(|entry| entry.object.clone()),
            );
        }
        let mut gone = Vec::new();
        while let Some(object) = to_delete.pop() {
            if self.get(&object.key()).is_none() {
                continue;
            }
            self.replace(&object.key(), None);
            for child in self.children(&object) {
                let mut freed = Object::clone(&child);
                freed.metadata.owner_references.retain(|owner| owner.uid != object.metadata.uid);
                if freed.metadata.owner_references.is_empty()
                    && (!orphan || child.kind.is_transient)
                {
                    to_delete.push(child);
                } else {
                    self.store(freed);
                }
            }
            gone.push(object);
        }
        Ok(gone)
    }

    /// Notes that a deleted resource has been cleaned up after.
    pub fn forget(&mut self, deleted: &Object) {
        self.working.forgotten.push(deleted.metadata.uid.clone());
    }

    /// Whether the resource is a source with events that its outbox has yet to take.
    pub fn has_spooled(&self, object: &Object) -> bool {
        self.working.spools.state(&object.metadata.uid).is_some_and(|state| state.waiting() > 0)
    }

    /// Sets the API's address, and reports as deleted the resources that ended with the previous
    /// process. Call this before any other write.
    pub fn begin_notices(&mut self, api_url: String) {
        let working = &mut *self.working;
        working.notices.api_url = api_url;
        let gone = |object: Arc<Object>| Change {
            revision: working.revision,
            key: object.key(),
            before: Some(object),
            after: None,
        };
        let changes: Vec<_> = working.notices.departed.drain(..).map(gone).collect();
        let changes: Vec<_> = changes.iter().collect();
        working.notices.spool_events(&changes, &working.entries, &mut working.spools);
    }

    pub fn ensure_namespace(&mut self, name: &str) -> Result<(), StoreError> {
        let key = Key::new(&NAMESPACE, "", name);
        if self.get(&key).is_none() {
            self.put(&key, Object::new(&key).to_json(), Expect::New)?;
        }
        Ok(())
    }

    /// Sets the fields that only the server may set, such as the uid and the generation.
    pub(super) fn stamp(&self, object: &mut Object, previous: Option<&Object>) {
        let metadata = &mut object.metadata;
        let Some(previous) = previous else {
            metadata.uid = Uuid::new_v4().to_string();
            (metadata.creation_timestamp, metadata.deletion_timestamp) = (Some(self.now), None);
            metadata.generation = Some(1);
            return;
        };
        let held = &previous.metadata;
        (metadata.uid, metadata.resource_version) =
            (held.uid.clone(), held.resource_version.clone());
        (metadata.creation_timestamp, metadata.deletion_timestamp) =
            (held.creation_timestamp, held.deletion_timestamp);
        metadata.generation =
            held.generation.map(|n| n + u64::from(object.content != previous.content));
        object.status = previous.status.clone();
    }

    pub(super) fn store(&mut self, object: Object) -> Arc<Object> {
        let (key, object) = (object.key(), Arc::new(object));
        let applied =
            self.working.entries.get(&key).map(|entry| entry.applied.clone()).unwrap_or_default();
        self.replace(&key, Some(Entry { object: object.clone(), applied })).unwrap_or(object)
    }

    /// Every change of a resource goes through here. Returns the resource with its new version.
    pub(super) fn replace(&mut self, key: &Key, mut entry: Option<Entry>) -> Option<Arc<Object>> {
        let Working { entries, owned, steps, revision, .. } = &mut *self.working;
        if entries.get(key) == entry.as_ref() {
            return entries.get(key).map(|entry| entry.object.clone());
        }
        // Successive changes to one resource within a transaction count as one.
        let in_place = entry.is_some() && steps.len() > self.first_step;
        let earlier =
            steps.pop_if(|(change, _)| in_place && change.key == *key && change.after.is_some());
        *revision += u64::from(earlier.is_none());
        if let Some(entry) = &mut entry {
            Arc::make_mut(&mut entry.object).metadata.resource_version = revision.to_string();
        }
        let after = entry.as_ref().map(|entry| entry.object.clone());
        owned.extend(after.iter().filter(|object| has_owner(object)).map(|_| key.clone()));
        let replaced = match entry {
            Some(entry) => entries.insert(key.clone(), entry),
            None => entries.remove(key),
        };
        let replaced = earlier.map_or(replaced, |(_, first)| first);
        let before = replaced.as_ref().map(|entry| entry.object.clone());
        steps.push((
            Change { revision: *revision, key: key.clone(), before, after: after.clone() },
            replaced,
        ));
        after
    }
}
