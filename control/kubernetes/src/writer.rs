//! Makes the controller's writes, and the Jobs of a JobSink.

use std::sync::Arc;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use leat_cluster::{Write, WriteError, Writer};
use leat_plan::kubernetes::EVENT_VOLUME;
use leat_plan::{WITH_CHANNEL, channel_of};
use leat_resources::kinds::{JOB, SECRET, SERVICE, SINK_BINDING};
use leat_resources::{Key, Lookup, Object, Role, Status};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use uuid::Uuid;

use crate::admission::{DRAIN, status_of};
use crate::api::Api;
use crate::collection::{Collection, annotate, annotation, is_owned_by, items, meta};
use crate::mirror::{FINALIZER, Mirror};
use crate::reflector::MANAGED;
use crate::{bindings, recorder};

/// This annotation on a child has a digest of what was last applied, and then the names of its annotations, so that
/// those can be told from the ones that a user has added.
const APPLIED: &str = "cluster.leat.dev/applied";

pub(crate) struct ApiWriter {
    pub api: Api,
    pub mirror: Mirror,
    pub events: mpsc::Sender<Value>,
}

#[async_trait]
impl Writer for ApiWriter {
    async fn write(&self, writes: Vec<Write>) -> Result<(), WriteError> {
        let now = Timestamp::now();
        for write in writes {
            self.make(write, now).await?;
        }
        Ok(())
    }
}

impl ApiWriter {
    async fn make(&self, write: Write, now: Timestamp) -> Result<(), WriteError> {
        let subject = write.subject().clone();
        let Some(known) = self.mirror.tracking.lock().current(&subject).cloned() else {
            return Ok(());
        };
        let draining_since =
            known.in_force.as_ref().and_then(|in_force| in_force.metadata.deletion_timestamp);
        match write {
            Write::ApplyChild { .. } | Write::CreateChild { .. } if draining_since.is_some() => {
                Ok(())
            }
            Write::ApplyChild { child, .. } => self.apply_child(&subject, &child).await,
            Write::CreateChild { child, .. } => self.create(&child).await.map(drop),
            Write::DrainChild { child, .. } => {
                self.drain(&subject, child, draining_since.unwrap_or(now)).await
            }
            Write::Pod { .. } => {
                Err(WriteError::Refused("in a cluster, only Kubernetes makes Pods".into()))
            }
            Write::Spec { spec, .. }
                if known.in_force.is_some_and(|in_force| in_force.get("spec") == Some(&spec)) =>
            {
                Ok(())
            }
            Write::Spec { spec, .. } => {
                self.change(&subject, |document| document["spec"] = spec.clone()).await
            }
            Write::Metadata { labels, annotations, .. } => {
                let change = |document: &mut Value| {
                    for (name, value) in &labels {
                        document["metadata"]["labels"][name] = value.as_str().into();
                        document["metadata"]["labels"]
                            .as_object_mut()
                            .filter(|_| value.is_empty())
                            .map(|all| all.remove(*name));
                    }
                    for (name, value) in &annotations {
                        annotate(
                            document,
                            name,
                            Some(value.as_str()).filter(|value| !value.is_empty()),
                        );
                    }
                };
                self.change(&subject, change).await
            }
            Write::Status { status, .. } => self.set_status(&subject, &status, &known.notes).await,
            Write::Event { is_warning, reason, message, .. } => {
                let _ =
                    self.events.try_send(recorder::event(&subject, is_warning, &reason, &message));
                Ok(())
            }
            Write::Delete(_) => self.delete(&subject.key(), &subject.metadata.uid, None).await,
            Write::DeleteDrained(_) => self.delete_drained(&subject).await,
            Write::AddFinalizer(_) if known.has_finalizer || !needs_clean_up(&subject) => Ok(()),
            Write::AddFinalizer(_) => self.add_finalizer(&subject).await,
            Write::Bind { variables, .. } => {
                if !known.has_finalizer {
                    self.add_finalizer(&subject).await?;
                }
                Ok(bindings::patch_subjects(&self.api, &subject.to_json(), Some(&variables))
                    .await?)
            }
        }
    }

    /// Changes a resource, unless it has been replaced by another of its name.
    async fn change(&self, object: &Object, change: impl Fn(&mut Value)) -> Result<(), WriteError> {
        let if_same = |document: &mut Value| {
            if meta(document, "uid") == object.metadata.uid {
                change(document);
            }
            Ok(())
        };
        self.update(&object.key(), if_same).await.map(drop)
    }

    /// Returns whether the resource exists.
    async fn update(
        &self,
        key: &Key,
        change: impl Fn(&mut Value) -> Result<(), WriteError>,
    ) -> Result<bool, WriteError> {
        let Some(document) = self.api.update(&self.api.path(key), change).await? else {
            return Ok(false);
        };
        self.show(key, document).await;
        Ok(true)
    }

    async fn show(&self, key: &Key, document: Value) {
        if key.kind != &SERVICE {
            self.mirror.written(key.kind, document).await;
        }
    }

    async fn add_finalizer(&self, object: &Object) -> Result<(), WriteError> {
        let add = |document: &mut Value| {
            let all = Vec::from_iter(items(&document["metadata"]["finalizers"]).cloned());
            if !all.contains(&FINALIZER.into())
                && document["metadata"]["deletionTimestamp"].is_null()
            {
                document["metadata"]["finalizers"] =
                    all.into_iter().chain([FINALIZER.into()]).collect();
            }
        };
        self.change(object, add).await
    }

    async fn set_status(
        &self,
        object: &Object,
        status: &Status,
        notes: &[(&str, String)],
    ) -> Result<(), WriteError> {
        let (key, mut noted) = (object.key(), status.clone());
        notes.iter().for_each(|(name, json)| noted.annotate(name, json));
        let (path, uid) = (self.api.path(&key), &object.metadata.uid);
        let patch = json!([{"op": "test", "path": "/metadata/uid", "value": uid}, {"op": "add", "path": "/status", "value": noted}]);
        match self.api.patch(&format!("{path}/status"), &patch).await {
            Ok(document) => {
                let (version, is_pruned) = (
                    meta(&document, "resourceVersion").to_owned(),
                    status_of(&document) != *status,
                );
                self.show(&key, document).await;
                // Knative's definitions drop the fields that only Leat has. The cache gets them all the same, or
                // each reconciliation would find the status changed.
                if is_pruned {
                    let status = status.clone();
                    self.mirror.apply(move |state| state.keep_status(&key, &version, status)).await;
                }
                Ok(())
            }
            Err(error)
                if [404, 422].contains(&error.code())
                    && self.api.get(&path).await?.is_none_or(|now| meta(&now, "uid") != uid) =>
            {
                Ok(())
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn create(&self, child: &Object) -> Result<Value, WriteError> {
        let (key, collection) =
            (child.key(), self.api.collection(child.kind, Some(&child.metadata.namespace)));
        let mut document = json!({"apiVersion": collection.api_version, "kind": child.kind.name, "metadata": {"name": key.name}});
        document["metadata"]["ownerReferences"] = json!(child.metadata.owner_references);
        shape(&mut document, child);
        let created = self.api.create(&collection.path(), &document).await?;
        self.show(&key, created.clone()).await;
        Ok(created)
    }

    async fn apply_child(&self, owner: &Object, child: &Object) -> Result<(), WriteError> {
        let (key, applied) = (child.key(), applied(child));
        let is_as_applied = |present: &Object| {
            present.is_owned_by(owner)
                && !present.is_draining()
                && present.annotation(APPLIED) == Some(&applied)
                && has_all(
                    present.get("spec").unwrap_or(&Value::Null),
                    child.get("spec").unwrap_or(&Value::Null),
                )
        };
        if self.mirror.cache.refusal(&key).is_none()
            && self.mirror.cache.get(&key).is_some_and(|present| is_as_applied(&present))
        {
            return Ok(());
        }
        let apply = |document: &mut Value| {
            if !is_owned_by(document, &owner.metadata.uid) {
                return Err(WriteError::NotOwned(key.clone()));
            }
            if document["metadata"]["deletionTimestamp"].is_string() {
                return Err(WriteError::Conflict(key.clone()));
            }
            shape(document, child);
            Ok(())
        };
        if self.update(&key, apply).await? { Ok(()) } else { self.create(child).await.map(drop) }
    }

    async fn drain(&self, owner: &Object, child: Key, since: Timestamp) -> Result<(), WriteError> {
        let mut unmarked =
            Vec::from_iter(self.mirror.cache.get(&child).filter(|child| child.is_owned_by(owner)));
        while let Some(child) = unmarked.pop() {
            if child.kind.is_eventing() && !child.is_draining() {
                // What has the same time is removed together, and an earlier attempt may have marked the channel.
                let channel = channel_of(&child, &self.mirror.cache)
                    .and_then(|key| self.mirror.cache.get(&key));
                let with_channel = channel.and_then(|channel| channel.metadata.deletion_timestamp);
                let mark = |document: &mut Value| {
                    annotate(document, DRAIN, Some(&with_channel.unwrap_or(since).to_string()));
                    annotate(document, WITH_CHANNEL, with_channel.map(|_| "true"));
                };
                self.change(&child, mark).await?;
                unmarked.extend(self.mirror.cache.children(&child));
            }
        }
        Ok(())
    }

    async fn delete_drained(&self, object: &Arc<Object>) -> Result<(), WriteError> {
        let (key, uid) = (object.key(), &object.metadata.uid);
        let Some(now) =
            self.api.get(&self.api.path(&key)).await?.filter(|now| meta(now, "uid") == uid)
        else {
            return Ok(());
        };
        let children = Vec::from_iter(
            self.mirror.cache.children(object).into_iter().filter(|child| child.kind.is_eventing()),
        );
        let has_spooled =
            self.mirror.spools.lock().get(uid).is_some_and(|state| state.borrow().waiting() > 0);
        let is_marked = annotation(&now, DRAIN).is_some_and(|value| value != "false");
        if !is_marked
            || has_spooled
            || children.iter().any(|child| !child.is_draining() && needs_clean_up(child))
        {
            return Err(WriteError::Conflict(key));
        }
        // The children that have yet to drain lose their owner, so that the garbage collector leaves them.
        for child in children.iter().filter(|child| child.is_draining()) {
            let disown = |document: &mut Value| {
                document["metadata"]["ownerReferences"]
                    .as_array_mut()
                    .into_iter()
                    .for_each(|all| all.retain(|owner| owner["uid"] != *uid));
            };
            self.change(child, disown).await?;
        }
        self.delete(&key, uid, Some(meta(&now, "resourceVersion"))).await
    }

    async fn delete(&self, key: &Key, uid: &str, version: Option<&str>) -> Result<(), WriteError> {
        let path = self.api.path(key);
        let options = json!({"propagationPolicy": "Background", "preconditions": {"uid": uid, "resourceVersion": version}});
        match self.api.delete(&path, &options).await {
            Err(error) if error.code() == 409 && version.is_some() => {
                return Err(WriteError::Conflict(key.clone()));
            }
            Err(error) if error.code() != 409 => return Err(error.into()),
            _ => {}
        }
        // The answer has no version by which to order it among the watch's changes, so this waits for the watch.
        let shown = async {
            loop {
                let sequence = self.mirror.cache.sequence();
                if self.mirror.cache.get(key).is_none_or(|present| present.metadata.uid != uid) {
                    return;
                }
                let _ = self.mirror.cache.changes_after(sequence).await;
            }
        };
        tokio::time::timeout(crate::leader::TRUSTED_FOR, shown).await.map_err(|_| {
            WriteError::Unavailable(format!("the deletion of {key} has yet to be seen"))
        })
    }

    pub async fn start_job(
        &self,
        job: Object,
        event: &[u8],
        replaces: Option<&str>,
    ) -> Result<(), WriteError> {
        let key = job.key();
        if let Some(uid) = replaces {
            self.delete(&key, uid, None).await?;
        }
        let present = match self.api.get(&self.api.path(&key)).await? {
            Some(present) => present,
            None => self.create(&job).await?,
        };
        if !job.metadata.owner_references.iter().all(|owner| is_owned_by(&present, &owner.uid)) {
            return Err(WriteError::NotOwned(key));
        }
        // The Secret comes second, so that it goes with the Job. A pod waits for its volume.
        let volume = items(&present["spec"]["template"]["spec"]["volumes"])
            .find(|volume| volume["name"] == EVENT_VOLUME);
        let owner = json!({"apiVersion": JOB.api_version(), "kind": JOB.name, "name": key.name, "uid": meta(&present, "uid")});
        let secret = json!({
            "metadata": {"name": volume.map(|volume| &volume["secret"]["secretName"]), "ownerReferences": [owner]},
            "immutable": true,
            "data": {"event": BASE64_STANDARD.encode(event)},
        });
        match self.api.create(&Collection::of(&SECRET, Some(&key.namespace)).path(), &secret).await
        {
            Err(error) if error.code() != 409 => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// Whether a deletion leaves something that a replica has to remove.
fn needs_clean_up(object: &Object) -> bool {
    object.kind == &SINK_BINDING
        || object.kind.has(Role::Subscriber)
        || object.kind.has(Role::HoldsEvents)
}

fn applied(child: &Object) -> String {
    let mut wanted = json!([child.metadata.labels, child.metadata.annotations, child.get("spec")]);
    wanted.sort_all_objects();
    let digest =
        Uuid::new_v5(&Uuid::NAMESPACE_OID, wanted.to_string().as_bytes()).simple().to_string();
    Vec::from_iter(
        [&digest].into_iter().chain(child.metadata.annotations.keys()).map(String::as_str),
    )
    .join(" ")
}

/// Makes a document what the child is meant to be, and keeps what others have added to it.
fn shape(document: &mut Value, child: &Object) {
    let (wanted, applied) = (child.get("spec").cloned().unwrap_or(json!({})), applied(child));
    let earlier = annotation(document, APPLIED).unwrap_or_default().to_owned();
    if earlier != applied || !has_all(&document["spec"], &wanted) {
        match (&mut document["spec"], wanted) {
            // An autoscaler may have set a Deployment's replicas.
            (Value::Object(present), Value::Object(wanted)) if !child.kind.is_eventing() => {
                present.extend(wanted)
            }
            (present, wanted) => *present = wanted,
        }
    }
    earlier
        .split(' ')
        .skip(1)
        .chain([DRAIN, WITH_CHANNEL])
        .for_each(|name| annotate(document, name, None));
    child
        .metadata
        .annotations
        .iter()
        .for_each(|(name, value)| annotate(document, name, Some(value)));
    annotate(document, APPLIED, Some(&applied));
    for (name, value) in
        child.metadata.labels.iter().map(|(name, value)| (&**name, &**value)).chain([MANAGED])
    {
        document["metadata"]["labels"][name] = value.into();
    }
}

/// Whether `present` is `wanted`, apart from the defaults that a server fills in and the empty values that it drops.
fn has_all(present: &Value, wanted: &Value) -> bool {
    match (present, wanted) {
        (_, Value::Null) => true,
        (Value::Object(_) | Value::Null, Value::Object(fields)) => {
            fields.iter().all(|(name, value)| has_all(&present[name], value))
        }
        (Value::Array(present), Value::Array(wanted)) => {
            present.len() == wanted.len()
                && present.iter().zip(wanted).all(|(present, wanted)| has_all(present, wanted))
        }
        (Value::Null, empty) => [json!(""), json!([]), json!(false)].contains(empty),
        _ => present == wanted,
    }
}
