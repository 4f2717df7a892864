//! Declarative writes, which say what a resource should be. The store remembers each declaration,
//! so that fields which a later one omits can be removed, and so that repeating one does not undo
//! changes made since.

use std::sync::Arc;

use leat_resources::kinds::{JOB, KNATIVE_SERVICE};
use leat_resources::{Key, LAST_APPLIED, Object, Report};
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::entry::{Entry, has_owner};
use super::{Expect, StoreError, Transaction, Written};

const MAX_APPLIERS: usize = 16;
const FILES: &str = "files";

/// Who declares a resource. A client's field manager merges its fields in. Every other applier
/// replaces everything except labels and annotations.
#[derive(Debug, Clone, Copy)]
pub enum Applier<'a> {
    /// The manifests that the server was given with `-f`. They write a resource only when its
    /// declaration has changed.
    Files,
    /// The reconciler of the resource's owner.
    Owner,
    /// `leat apply`.
    Cli,
    Client(&'a str),
}

impl Transaction<'_> {
    /// Merges a declaration into the resource, creating it if need be. A resource that was draining
    /// is no longer removed.
    pub fn apply(
        &mut self,
        key: &Key,
        wanted: Value,
        applier: Applier<'_>,
    ) -> Result<Written, StoreError> {
        let name = match applier {
            Applier::Files => FILES.to_owned(),
            Applier::Owner => "owner".to_owned(),
            Applier::Cli => "cli".to_owned(),
            Applier::Client(manager) => format!("client {manager:.128}"),
        };
        let is_whole = !matches!(applier, Applier::Client(_));
        // A Job cannot change, and a server that refused its files could not be asked to delete it.
        let is_other_job = |job: Arc<Object>| {
            job.kind == &JOB && job.get("spec.template") != wanted.pointer("/spec/template")
        };
        if matches!(applier, Applier::Files) && self.get(key).is_some_and(is_other_job) {
            self.delete(key, false)?;
        }
        let (previous, applied) = self
            .working
            .entries
            .get(key)
            .map(|entry| (entry.object.clone(), entry.applied.clone()))
            .unzip();
        let mut applied = applied.unwrap_or_default();
        let said = applied.iter().position(|(by, _)| *by == name).map(|at| applied.remove(at).1);
        let mut earlier: Value =
            said.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default();
        let declared = digest(wanted.clone());
        // The first `leat apply` of a resource may repeat what the files say.
        let by_files = applied.iter().find(|(by, _)| by == FILES && earlier.is_null());
        let by_files: Option<Value> =
            by_files.and_then(|(_, json)| serde_json::from_str(json).ok());
        let is_repeat = by_files.as_ref().unwrap_or(&earlier)["declared"] == declared;
        let repeated = previous.clone().filter(|previous| is_repeat && !previous.is_draining());
        if let (Applier::Files, Some(object)) = (applier, repeated.clone()) {
            return Ok(Written { object, created: false, report: Report::default() });
        }
        let mut live = json!({});
        if let Some(previous) = &previous {
            live = previous.to_json();
            // The stored content, with the defaults that it got at the time, is kept only while
            // neither it nor the declaration has changed.
            if is_whole && earlier["digest"] != digest(json!([wanted, previous.content])) {
                live = json!({"metadata": live["metadata"]});
            }
            // kubectl's client-side and server-side apply share one record of the last applied
            // configuration.
            if let (Applier::Client("kubectl"), Some(text)) =
                (applier, previous.annotation(LAST_APPLIED))
            {
                earlier = serde_json::from_str(text).unwrap_or_default();
                live["metadata"]["annotations"][LAST_APPLIED] = wanted.to_string().into();
            }
        }
        three_way(&mut live, &earlier, &wanted);
        if let (Applier::Cli, Some(previous)) = (applier, &repeated) {
            keep_traffic(&mut live, previous);
        }
        if applied.len() >= MAX_APPLIERS {
            return Err(StoreError::Refused(format!(
                "{key} has {MAX_APPLIERS} field managers; reuse one"
            )));
        }
        let Written { object, created, report } = self.put(key, live, Expect::Either)?;
        let remembered = if is_whole {
            let with_result = digest(json!([wanted, object.content]));
            json!({"metadata": wanted["metadata"], "declared": declared, "digest": with_result})
        } else {
            wanted
        };
        applied.push((name, remembered.to_string().into()));
        applied.sort();
        self.replace(key, Some(Entry { object, applied }));
        match applier {
            Applier::Files | Applier::Owner => self.set_draining(key, false),
            Applier::Cli | Applier::Client(_) => self.adopt(key),
        }
        Ok(Written { object: self.require(key)?, created, report })
    }

    /// Applies a declaration from the files as if it had just changed, so that it overrides live
    /// changes.
    pub fn apply_afresh(&mut self, key: &Key, wanted: Value) -> Result<Written, StoreError> {
        if let Some(mut entry) = self.working.entries.get(key).cloned() {
            for (_, said) in entry.applied.iter_mut().filter(|(by, _)| by == FILES) {
                let mut record: Map<String, Value> = serde_json::from_str(said).unwrap_or_default();
                record.remove("declared");
                *said = Value::Object(record).to_string().into();
            }
            self.replace(key, Some(entry));
        }
        self.apply(key, wanted, Applier::Files)
    }

    /// Stores a patched resource. A patch that changes kubectl's last-applied annotation counts as
    /// an apply.
    pub fn put_patched(&mut self, key: &Key, mut document: Value) -> Result<Written, StoreError> {
        let previous = self.require(key)?;
        let declarations = [
            previous.annotation(LAST_APPLIED),
            document["metadata"]["annotations"][LAST_APPLIED].as_str(),
        ];
        if let [Some(earlier), Some(wanted)] =
            declarations.map(|text| serde_json::from_str::<Value>(text?).ok())
        {
            withdraw_string_data(&mut document, &earlier, &wanted);
        }
        let written = self.put(key, document, Expect::Existing)?;
        if written.object.annotation(LAST_APPLIED) != previous.annotation(LAST_APPLIED) {
            self.adopt(key);
        }
        Ok(Written { object: self.require(key)?, ..written })
    }

    pub fn is_declared_in_files(&self, key: &Key) -> bool {
        self.working
            .entries
            .get(key)
            .is_some_and(|entry| entry.applied.iter().any(|(by, _)| by == FILES))
    }

    pub fn declared_in_files(&self) -> Vec<Key> {
        self.working.entries.keys().filter(|key| self.is_declared_in_files(key)).cloned().collect()
    }

    /// Keeps a resource, but no longer as one that the files declare.
    pub fn disown_from_files(&mut self, key: &Key) {
        if let Some(mut entry) = self.working.entries.get(key).cloned() {
            entry.applied.retain(|(by, _)| by != FILES);
            self.replace(key, Some(entry));
        }
    }

    /// Lets a client take over a resource that is draining because the files no longer declare it.
    fn adopt(&mut self, key: &Key) {
        if self.get(key).is_some_and(|object| object.is_draining() && !has_owner(&object)) {
            self.disown_from_files(key);
            self.set_draining(key, false);
        }
    }
}

/// Digests are stored, so they must not depend on the order of the fields.
fn digest(mut value: Value) -> String {
    value.sort_all_objects();
    Uuid::new_v5(&Uuid::NAMESPACE_OID, value.to_string().as_bytes()).to_string()
}

/// A Service that says nothing of its traffic keeps the split that an operator gave it.
fn keep_traffic(live: &mut Value, previous: &Object) {
    if previous.kind == &KNATIVE_SERVICE
        && let Some(traffic) = previous.get("spec.traffic")
        && let Some(spec) = live.get_mut("spec").and_then(Value::as_object_mut)
        && spec.get("traffic").and_then(Value::as_array).is_none_or(Vec::is_empty)
    {
        spec.insert("traffic".into(), traffic.clone());
    }
}

/// Applies `wanted` to `live`, after removing the fields that `earlier` has and `wanted` does not.
/// Fields that others have added stay. Lists are replaced whole.
fn three_way(live: &mut Value, earlier: &Value, wanted: &Value) {
    withdraw(live, earlier, wanted);
    withdraw_string_data(live, earlier, wanted);
    overlay(live, wanted);
}

/// Removes the keys that a Secret's `stringData` no longer declares. They were moved to `data` when
/// they were stored, where Kubernetes leaves them, so that a retired key would still be accepted.
fn withdraw_string_data(live: &mut Value, earlier: &Value, wanted: &Value) {
    let (Some(data), Some(said)) =
        (live.get_mut("data").and_then(Value::as_object_mut), earlier.get("stringData"))
    else {
        return;
    };
    let is_wanted = |key: &str| ["stringData", "data"].iter().any(|f| wanted[f].get(key).is_some());
    data.retain(|key, _| said.get(key).is_none() || is_wanted(key));
}

fn withdraw(live: &mut Value, earlier: &Value, wanted: &Value) {
    let (Some(live), Some(earlier)) = (live.as_object_mut(), earlier.as_object()) else { return };
    live.retain(|name, value| {
        let Some(said) = earlier.get(name) else { return true };
        withdraw(value, said, &wanted[name]);
        wanted.get(name).is_some() || value.as_object().is_some_and(|rest| !rest.is_empty())
    });
}

/// Merges `wanted` into `live`. Unlike in a merge patch, a null is kept, so that admission checks
/// the document as it was written.
fn overlay(live: &mut Value, wanted: &Value) {
    match (live, wanted) {
        (Value::Object(live), Value::Object(wanted)) => {
            for (name, value) in wanted {
                overlay(live.entry(name).or_insert(Value::Null), value);
            }
        }
        (live, _) => live.clone_from(wanted),
    }
}
