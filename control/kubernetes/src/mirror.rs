//! The thread through which everything from the API server reaches the cache. It admits each resource, and saves it
//! to disk before anything can act on it.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use leat_cluster::{Cache, Published, SpoolChange, SpoolKeeper, Update};
use leat_platform::{Database, LogThrottle, Worker, unblock};
use leat_resources::Status;
use leat_resources::kinds::eventing::{CLASS, LEAT_CLASS};
use leat_resources::kinds::{BROKER, TRIGGER};
use leat_resources::{Admitted, Key, Kind, Object, Refusal, Served, parent_of};
use leat_sources::SpoolError;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;

use crate::admission::{self, Admission, DEFAULTS, LAST_VALID, unchecked};
use crate::collection::{annotation, items, meta, version_of};
use crate::disk::{DELETED, Disk, OBJECT, POSITION, Saved, name_of};
use crate::tracking::{Phase, Scope, Tracked, Tracking};

pub(crate) const FINALIZER: &str = "leat.dev/clean-up";

type Job = Box<dyn FnOnce(&mut Mirroring) -> Answer + Send>;
type Answer = Box<dyn FnOnce(Result<(), String>)>;

/// Clones share the thread.
#[derive(Clone)]
pub(crate) struct Mirror {
    pub cache: Cache,
    pub tracking: Arc<Mutex<Tracking>>,
    /// Signals that the replica has come further with some declaration.
    pub progressed: watch::Sender<()>,
    pub spools: Published,
    worker: Arc<Worker<Job>>,
}

/// The thread's own state.
pub(crate) struct Mirroring {
    pub disk: Disk,
    /// These reach the cache together, after the commit.
    pub updates: Vec<Update>,
    admission: Admission,
    tracking: Arc<Mutex<Tracking>>,
    forgotten: Vec<String>,
    has_progressed: bool,
}

impl Mirror {
    pub async fn open(
        folder: PathBuf,
        admission: Admission,
        namespaces: Vec<String>,
    ) -> io::Result<Self> {
        let disk = unblock(move || Disk::open(folder)).await.map_err(io::Error::other)??;
        let (cache, spools, progressed) =
            (admission.cache.clone(), disk.spools.published.clone(), watch::Sender::new(()));
        let tracking = Arc::new(Mutex::new(Tracking { namespaces, ..Tracking::default() }));
        let (updates, forgotten, has_progressed) = Default::default();
        let mut state = Mirroring {
            disk,
            updates,
            admission,
            tracking: tracking.clone(),
            forgotten,
            has_progressed,
        };
        let (signal, failures) = (progressed.clone(), LogThrottle::default());
        let worker = Worker::spawn("leat-mirror", move |jobs: Vec<Job>| {
            let answers = Vec::from_iter(jobs.into_iter().map(|job| job(&mut state)));
            let saved = state.disk.commit(&std::mem::take(&mut state.forgotten));
            let saved = saved.map_err(|cause| {
                format!("cannot write the copy of the cluster's resources: {cause}; check the disk")
            });
            // Routing follows the cluster even then, since the copy is only for a start without it.
            if let Err(error) = saved.clone() {
                failures.log(move |times| tracing::error!(times, "{error}"));
            }
            state.admission.cache.update(std::mem::take(&mut state.updates));
            if std::mem::take(&mut state.has_progressed) {
                signal.send_replace(());
            }
            answers.into_iter().for_each(|answer| answer(saved.clone()));
        })?;
        Ok(Self { cache, tracking, progressed, spools, worker: worker.into() })
    }

    /// Runs `work` on the thread. On return the cache shows what it has done. The error says that the disk does not.
    pub async fn save<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Mirroring) -> T + Send + 'static,
    ) -> Result<T, String> {
        let job = |done: tokio::sync::oneshot::Sender<_>| -> Job {
            Box::new(move |state| {
                let value = work(state);
                Box::new(move |saved| drop(done.send(saved.map(|()| value))))
            })
        };
        self.worker.ask(job).await.map_err(|stopped| stopped.to_string())?
    }

    /// Works like [`save`](Self::save), for a caller that can do without the disk.
    pub async fn apply(&self, work: impl FnOnce(&mut Mirroring) + Send + 'static) {
        let _ = self.save(work).await;
    }

    /// Takes in the answer to a write, unless the watch has brought that or something later already.
    pub async fn written(&self, kind: &'static Kind, document: Value) {
        self.apply(move |state| {
            if version_of(&document) > state.tracking.lock().position(&key_of(kind, &document)) {
                state.store(kind, document, None);
            }
        })
        .await;
    }

    pub async fn close(&self) {
        self.worker.stop().await;
    }
}

#[async_trait]
impl SpoolKeeper for Mirror {
    async fn change(&self, source: Arc<Object>, change: SpoolChange) -> Result<(), SpoolError> {
        let changed = self.save(move |state| {
            let exists = state.tracking.lock().current(&source).is_some();
            exists
                .then(|| change(&mut state.disk.spools, &source))
                .ok_or_else(|| format!("{} has been deleted", source.key()))
        });
        changed.await.flatten().map_err(SpoolError::Unavailable)
    }

    async fn read(&self, read: Box<dyn for<'a> FnOnce(&'a mut Database) + Send>) {
        self.apply(move |state| read(&mut state.disk.database)).await;
    }
}

pub(crate) fn has_finalizer(document: &Value) -> bool {
    items(&document["metadata"]["finalizers"]).any(|name| name == FINALIZER)
}

/// Where Leat has replaced Knative's controllers, nothing else would remove their finalizers.
pub(crate) fn is_leats_to_remove(finalizer: &Value, served: Served) -> bool {
    let name = finalizer.as_str().unwrap_or_default();
    name == FINALIZER
        || (served == Served::Eventing
            && (name.ends_with(".knative.dev") || name == "imc-dispatcher"))
}

pub(crate) fn key_of(kind: &'static Kind, document: &Value) -> Key {
    Key::new(kind, meta(document, "namespace"), meta(document, "name"))
}

impl Mirroring {
    /// Loads the copy on disk. Returns whether it is complete for those watches.
    pub fn restore(&mut self, scopes: &[Scope]) -> io::Result<bool> {
        for uid in self.disk.names(DELETED)? {
            if let Some(object) = self.disk.get::<Arc<Object>>(&format!("{DELETED}{uid}"))
                && scopes.iter().any(|scope| scope.covers(&object.key()))
            {
                self.tracking.lock().pending.insert(uid, u64::MAX);
                self.updates.push(Update::Deleted(object));
            }
        }
        let mut is_complete = true;
        for scope in scopes {
            let prefix =
                format!("{OBJECT}{scope}{}", if scope.namespace.is_some() { "/" } else { "" });
            for name in self.disk.names(&prefix)? {
                if let Some(saved) = self.disk.get(&format!("{prefix}{name}")) {
                    self.track(scope.kind, saved, None);
                }
            }
            let position = self.disk.get(&format!("{POSITION}{scope}"));
            is_complete &= position.is_some();
            self.tracking.lock().positions.insert(scope.clone(), position.unwrap_or(0));
        }
        Ok(is_complete)
    }

    /// Takes in a version of a resource. One from a list that began at `listed` also replaces a higher version that
    /// was seen before, since a cluster may have been restored from a backup.
    pub fn store(&mut self, kind: &'static Kind, document: Value, listed: Option<Instant>) {
        let (key, version) = (key_of(kind, &document), version_of(&document));
        let mut known = self.tracking.lock().objects.get(&key).cloned();
        let is_news = |known: &Tracked| {
            version > known.version
                || (version < known.version && listed.is_some_and(|began| known.seen < began))
        };
        if !known.as_ref().is_none_or(is_news) {
            return;
        }
        if let Some(replaced) = known.take_if(|known| known.uid != meta(&document, "uid")) {
            self.remove(&key, &replaced.uid);
        }
        let was_foreign = known.as_ref().map(|known| known.phase == Phase::Foreign);
        let saved = Saved { document: admission::trimmed(kind, document), ..Saved::default() };
        let saved = self.track(kind, saved, known);
        self.disk.set(name_of(OBJECT, &key), &saved);
        if kind == &BROKER && was_foreign != Some(self.is_foreign(kind, &saved.document)) {
            self.reconsider_triggers(&key);
        }
    }

    /// Notes that the resource with that uid is gone.
    pub fn remove(&mut self, key: &Key, uid: &str) {
        let Some(known) =
            self.tracking.lock().objects.get(key).filter(|known| known.uid == uid).cloned()
        else {
            return;
        };
        self.tracking.lock().objects.remove(key);
        if matches!(known.phase, Phase::Valid | Phase::Invalid(_)) {
            let last = known.in_force.map(|last| last.object().clone());
            let mut bare = Object::new(key);
            bare.metadata.uid = known.uid;
            self.announce_deletion(last.unwrap_or(bare.into()));
        }
        self.disk.remove(name_of(OBJECT, key));
    }

    /// Removes what a list that began then has not shown.
    pub fn remove_unlisted(&mut self, scope: &Scope, uids: &HashSet<String>, began: Instant) {
        let is_gone = |(key, known): &(&Key, &Tracked)| {
            scope.covers(key) && known.seen < began && !uids.contains(&known.uid)
        };
        let gone = Vec::from_iter(
            self.tracking
                .lock()
                .objects
                .iter()
                .filter(is_gone)
                .map(|(key, known)| (key.clone(), known.uid.clone())),
        );
        gone.iter().for_each(|(key, uid)| self.remove(key, uid));
        self.has_progressed = true;
    }

    /// Notes that a watch has reached that version. It is saved only along with a change.
    pub fn advance(&mut self, scope: &Scope, version: u64, has_changes: bool) {
        let mut tracking = self.tracking.lock();
        tracking.positions.insert(scope.clone(), version);
        if has_changes {
            self.disk.set(format!("{POSITION}{scope}"), &version);
        }
    }

    /// Notes that the copy needs nothing more of a kind that the cluster does not have.
    pub fn note_undefined(&mut self, scope: &Scope) {
        if self.disk.get::<u64>(&format!("{POSITION}{scope}")).is_none() {
            self.advance(scope, 0, true);
        }
    }

    /// Gives the cache the status that was written, if the resource is still at the version which that made.
    pub fn keep_status(&mut self, key: &Key, version: &str, status: Status) {
        let mut tracking = self.tracking.lock();
        let known = tracking.objects.get_mut(key).filter(|known| known.phase == Phase::Valid);
        if let Some(in_force) = known
            .and_then(|known| known.in_force.as_mut())
            .filter(|in_force| in_force.metadata.resource_version == version)
        {
            *in_force = in_force.with_status(status, version);
            self.updates.push(Update::Judged(Ok(in_force.clone())));
        }
    }

    pub fn forget(&mut self, uid: String) {
        self.disk.remove(format!("{DELETED}{uid}"));
        self.tracking.lock().pending.remove(&uid);
        self.updates.push(Update::Forgotten(uid.clone()));
        self.forgotten.push(uid);
        self.has_progressed = true;
    }

    /// Decides what a version of a resource means for the cache, and returns what to save of it.
    fn track(&mut self, kind: &'static Kind, mut saved: Saved, known: Option<Tracked>) -> Saved {
        let document = &saved.document;
        let (key, version, digest) =
            (key_of(kind, document), version_of(document), admission::digest(document));
        let (has_finalizer, served) = (has_finalizer(document), self.admission.cluster.served);
        let is_held =
            items(&document["metadata"]["finalizers"]).any(|name| is_leats_to_remove(name, served));
        let first = Tracked {
            uid: meta(document, "uid").to_owned(),
            version,
            declared_at: version,
            digest,
            seen: Instant::now(),
            has_finalizer,
            is_held,
            phase: if saved.is_deleted { Phase::Deleted } else { Phase::Foreign },
            in_force: None,
            notes: Vec::new(),
        };
        let is_redeclared = known.as_ref().is_none_or(|known| known.digest != digest);
        let mut tracked = Tracked {
            version,
            digest,
            seen: first.seen,
            has_finalizer,
            is_held,
            ..known.unwrap_or(first)
        };
        let was_served = matches!(tracked.phase, Phase::Valid | Phase::Invalid(_));
        let is_deleted = document["metadata"]["deletionTimestamp"].is_string();

        if tracked.phase == Phase::Deleted || is_deleted || self.is_foreign(kind, document) {
            if was_served || (is_deleted && has_finalizer && tracked.phase != Phase::Deleted) {
                let in_force =
                    tracked.in_force.take().or_else(|| self.judge(kind, &mut saved, None).0);
                // What has never been valid must not decide what is cleaned up.
                let mut last =
                    in_force.map_or_else(|| Object::new(&key), |last| Object::clone(&last));
                last.metadata.uid.clone_from(&tracked.uid);
                last.metadata.resource_version = version.to_string();
                self.announce_deletion(last.into());
                tracked.declared_at = version;
            }
            tracked.phase = if is_deleted { Phase::Deleted } else { Phase::Foreign };
        } else if !kind.is_eventing() {
            self.updates.push(Update::Stored(admission::workload(kind, document)));
            tracked.phase = Phase::Valid;
        } else {
            if is_redeclared || !was_served {
                let (in_force, refusal, notes) =
                    self.judge(kind, &mut saved, tracked.in_force.take());
                if refusal.is_none()
                    && kind.is_reconciled()
                    && self.admission.cluster.served.includes(kind)
                {
                    self.tracking.lock().pending.insert(tracked.uid.clone(), version);
                } else {
                    self.tracking.lock().pending.remove(&tracked.uid);
                    self.has_progressed = true;
                }
                self.updates.extend(in_force.clone().map(|in_force| Update::Judged(Ok(in_force))));
                let phase = refusal.map_or(Phase::Valid, Phase::Invalid);
                tracked = Tracked { in_force, phase, notes, declared_at: version, ..tracked };
            } else if let (Phase::Valid, Some(in_force)) = (&tracked.phase, &mut tracked.in_force) {
                *in_force = in_force
                    .with_status(admission::status_of(document), meta(document, "resourceVersion"));
                self.updates.push(Update::Judged(Ok(in_force.clone())));
            }
            if let Phase::Invalid(message) = &tracked.phase {
                let note = tracked.notes.iter().find(|(name, _)| *name == LAST_VALID);
                saved.last_valid = note.and_then(|(_, json)| serde_json::from_str(json).ok());
                let object = unchecked(kind, &saved.document).into();
                self.updates
                    .push(Update::Judged(Err(Refusal { object, message: message.clone() })));
            }
        }
        saved.is_deleted = tracked.phase == Phase::Deleted;
        self.tracking.lock().objects.insert(key, tracked);
        saved
    }

    /// Returns what is in force, why the document is not if it is not, and the notes for its status.
    fn judge(
        &mut self,
        kind: &'static Kind,
        saved: &mut Saved,
        earlier: Option<Admitted>,
    ) -> (Option<Admitted>, Option<String>, Vec<(&'static str, String)>) {
        let (document, noted) = (&saved.document, admission::note(&saved.document, LAST_VALID));
        let mut last_valid = saved.last_valid.take().or_else(|| serde_json::from_str(noted?).ok());
        let earlier = earlier.or_else(|| {
            let restored = admission::redeclared(document, last_valid.as_ref()?);
            self.admission.admit(kind, &restored, None).ok().map(|(admitted, _)| admitted)
        });
        let message = match self.admission.admit(kind, document, earlier.as_deref()) {
            Ok((admitted, defaults)) => {
                return (
                    Some(admitted),
                    None,
                    Vec::from_iter(defaults.map(|json| (DEFAULTS, json))),
                );
            }
            Err(message) => message,
        };
        let before = self.disk.get::<Saved>(&name_of(OBJECT, &key_of(kind, document)));
        let known = self.tracking.lock().objects.get(&key_of(kind, document)).cloned();
        if let Some((before, known)) = before.zip(known) {
            last_valid = match known.phase {
                Phase::Valid => Some(admission::declaration(&before.document)),
                _ => before.last_valid.or(last_valid),
            };
        }
        let mut notes = Vec::from_iter(
            last_valid.as_ref().map(|declaration| (LAST_VALID, declaration.to_string())),
        );
        notes.extend(admission::note(document, DEFAULTS).map(|json| (DEFAULTS, json.to_owned())));
        let remarked =
            last_valid.as_ref().zip(earlier.as_ref()).and_then(|(declaration, earlier)| {
                let restored = admission::redeclared(document, declaration);
                let (now, _) = self.admission.admit(kind, &restored, Some(earlier)).ok()?;
                (now.is_draining() != earlier.is_draining()).then_some(now)
            });
        let in_force = remarked
            .or(earlier)
            .filter(|_| last_valid.is_some())
            .or_else(|| self.admission.stand_in(kind, document));
        (in_force, Some(message), notes)
    }

    fn announce_deletion(&mut self, last: Arc<Object>) {
        let (kind, uid) = (last.kind, last.metadata.uid.clone());
        self.updates.push(Update::Deleted(last.clone()));
        if kind.is_reconciled() && self.admission.cluster.served.includes(kind) {
            self.disk.set(format!("{DELETED}{uid}"), &last);
            // Only the clean-up clears this, and no late report of an earlier version.
            self.tracking.lock().pending.insert(uid, u64::MAX);
        } else {
            self.updates.push(Update::Forgotten(uid));
        }
    }

    /// Whether another controller serves the resource.
    fn is_foreign(&self, kind: &'static Kind, document: &Value) -> bool {
        let known = self
            .tracking
            .lock()
            .objects
            .get(&key_of(kind, document))
            .map(|known| known.phase.clone());
        let is_served = matches!(known, Some(Phase::Valid | Phase::Invalid(_)));
        let owners = || items(&document["metadata"]["ownerReferences"]);
        match self.admission.cluster.served {
            // Knative makes a channel for each Broker and a Subscription for each Trigger, which Leat has no use for.
            Served::Eventing => {
                let is_part = |owner: &Value| {
                    [&BROKER, &TRIGGER].iter().any(|kind| {
                        owner["kind"] == kind.name && owner["apiVersion"] == kind.api_version()
                    })
                };
                kind.group == "messaging.knative.dev" && owners().any(is_part)
            }
            // Another class on a Broker that Leat serves is a bad edit, which must not cost it its events.
            Served::Brokers if kind == &BROKER => {
                annotation(document, CLASS) != Some(LEAT_CLASS)
                    && !is_served
                    && !has_finalizer(document)
            }
            Served::Brokers if kind == &TRIGGER => {
                let (tracking, broker) =
                    (self.tracking.lock(), parent_of(&unchecked(kind, document)));
                match broker.and_then(|key| tracking.objects.get(&key)).map(|broker| &broker.phase)
                {
                    Some(Phase::Foreign) => true,
                    Some(Phase::Valid | Phase::Invalid(_)) => false,
                    // A Trigger has no class, so one without a Broker stays with whoever has served it.
                    Some(Phase::Deleted) | None => !is_served && !has_finalizer(document),
                }
            }
            Served::Brokers => false,
        }
    }

    /// A Broker's class decides who serves its Triggers, which may have come first.
    fn reconsider_triggers(&mut self, broker: &Key) {
        if self.admission.cluster.served != Served::Brokers {
            return;
        }
        let candidates = {
            let tracking = self.tracking.lock();
            let is_foreign =
                tracking.objects.get(broker).is_some_and(|broker| broker.phase == Phase::Foreign);
            let from = tracking.objects.range(Key::new(&TRIGGER, &broker.namespace, "")..);
            let triggers = from
                .take_while(|(key, _)| key.kind == &TRIGGER && key.namespace == broker.namespace);
            let differing =
                triggers.filter(|(_, known)| (known.phase == Phase::Foreign) != is_foreign);
            Vec::from_iter(differing.map(|(key, known)| (key.clone(), known.clone())))
        };
        for (key, known) in candidates {
            if let Some(saved) = self.disk.get::<Saved>(&name_of(OBJECT, &key))
                && saved.document["spec"]["broker"] == broker.name
            {
                self.track(&TRIGGER, saved, Some(known));
            }
        }
    }
}
