use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use leat_resources::kinds::sources::{ApiServerSpec, Mode, Watched};
use leat_resources::kinds::{API_SERVER_SOURCE, NAMESPACE, SECRET};
use leat_resources::{Key, Kind, Object, Status, Verdict};
use leat_sources::Outbox;
use leat_sources::api_server::{Action, Notice, event_type};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::source::Sources;
use crate::plan::Lookup;
use crate::reconcile::{Cluster, Pass, Reconciler, Runtime};

pub(super) struct ApiServerSource {
    sources: Sources,
    /// The revision up to which each source has told, so that a change of its spec skips nothing.
    told: Mutex<HashMap<Key, Arc<AtomicU64>>>,
}

impl ApiServerSource {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self { sources: Sources::new(runtime), told: Mutex::default() }
    }
}

#[async_trait]
impl Reconciler for ApiServerSource {
    fn kind(&self) -> &'static Kind {
        &API_SERVER_SOURCE
    }

    async fn reconcile(&self, object: &Arc<Object>, pass: &Pass) -> Status {
        let (spec, own): (ApiServerSpec, _) = (object.spec(), &object.metadata.namespace);
        let (mut status, channel) = self.sources.connect(object, &spec.source, pass).await;
        let source = self.sources.runtime.settings.api_url.clone();
        let types = [Action::Add, Action::Update, Action::Delete]
            .map(|action| event_type(action, spec.mode == Mode::Resource));
        status.set(
            "ceAttributes",
            types.iter().map(|kind| json!({"type": kind, "source": source})).collect::<Value>(),
        );
        let mut namespaces = pass.list(&NAMESPACE, None);
        namespaces.retain(|namespace| covers(&spec, own, namespace));
        status.set(
            "namespaces",
            namespaces.iter().map(|n| n.metadata.name.as_str()).collect::<Value>(),
        );
        status.mark("SufficientPermissions", Verdict::TRUE);
        if let Some(channel) = channel {
            self.sources.keep_running(object, None, || {
                let outbox = Outbox::new(
                    channel,
                    spec.source.ce_overrides.extensions.clone(),
                    spec.filter(),
                );
                let watcher = Watcher {
                    cluster: pass.cluster.clone(),
                    namespace: own.clone(),
                    spec,
                    source,
                    outbox,
                };
                let now = || Arc::new(AtomicU64::new(pass.cluster.revision()));
                watcher.run(self.told.lock().entry(object.key()).or_insert_with(now).clone())
            });
        }
        status
    }

    fn is_stale(&self, object: &Object, _: &dyn Cluster) -> bool {
        self.sources.is_stale(object)
    }

    async fn clean_up(&self, deleted: &Object, _: &Pass) -> Result<(), String> {
        self.told.lock().remove(&deleted.key());
        self.sources.remove(deleted).await
    }
}

fn covers(spec: &ApiServerSpec, own: &str, namespace: &Object) -> bool {
    let metadata = &namespace.metadata;
    spec.namespace_selector
        .as_ref()
        .map_or(metadata.name == own, |selector| selector.matches(&metadata.labels))
}

type Known = BTreeMap<Key, Arc<Object>>;

struct Watcher {
    cluster: Arc<dyn Cluster>,
    namespace: String,
    spec: ApiServerSpec,
    source: String,
    outbox: Outbox,
}

impl Watcher {
    async fn run(self, told: Arc<AtomicU64>) {
        let mut revision = told.load(Ordering::Relaxed);
        let mut known = self.known_at(revision).await;
        loop {
            let latest: Vec<(Key, Option<Arc<Object>>)> =
                match self.cluster.changes_after(revision).await {
                    Ok(changes) => {
                        revision = changes.last().map_or(revision, |last| last.revision);
                        changes
                            .iter()
                            .map(|change| (change.key.clone(), change.after.clone()))
                            .collect()
                    }
                    // The steps are lost, but not where they led.
                    Err(_) => {
                        revision = self.cluster.revision();
                        let now = self.snapshot();
                        known
                            .keys()
                            .chain(now.keys())
                            .map(|key| (key.clone(), now.get(key).cloned()))
                            .collect()
                    }
                };
            for (key, object) in latest {
                self.observe(key, object, &mut known).await;
            }
            told.store(revision, Ordering::Relaxed);
        }
    }

    /// What is selected now, with the changes since `revision` taken back.
    async fn known_at(&self, revision: u64) -> Known {
        let mut known = self.snapshot();
        if self.cluster.revision() != revision {
            for change in
                self.cluster.changes_after(revision).await.unwrap_or_default().iter().rev()
            {
                match change.before.clone().filter(|before| self.selects(before)) {
                    Some(before) => known.insert(change.key.clone(), before),
                    None => known.remove(&change.key),
                };
            }
        }
        known
    }

    fn snapshot(&self) -> Known {
        let kinds = self.spec.resources.iter().filter_map(|watched| watched.name.find());
        let objects = kinds.flat_map(|kind| self.cluster.list(kind, None));
        objects.filter(|object| self.selects(object)).map(|object| (object.key(), object)).collect()
    }

    /// A resource that stops matching counts as deleted, as in a Kubernetes watch.
    async fn observe(&self, key: Key, object: Option<Arc<Object>>, known: &mut Known) {
        let (action, object) = match object.filter(|object| self.selects(object)) {
            Some(object) => match known.insert(key, object.clone()) {
                Some(before) if before == object => return,
                Some(_) => (Action::Update, object),
                None => (Action::Add, object),
            },
            None => match known.remove(&key) {
                Some(last) => (Action::Delete, last),
                None => return,
            },
        };
        let notice = Notice {
            action,
            api_version: &object.kind.api_version(),
            kind: object.kind.name,
            plural: object.kind.plural,
            namespace: &object.metadata.namespace,
            name: &object.metadata.name,
            resource: (self.spec.mode == Mode::Resource).then(|| without_secrets(&object)),
        };
        self.outbox.send(notice.into_event(&self.source)).await;
    }

    fn selects(&self, object: &Object) -> bool {
        let metadata = &object.metadata;
        let is_watched = |watched: &Watched| {
            watched.name.find() == Some(object.kind) && watched.selector.matches(&metadata.labels)
        };
        let controller =
            metadata.owner_references.iter().find(|owner| owner.controller == Some(true));
        let is_owned = self.spec.owner.as_ref().is_none_or(|wanted| {
            controller.is_some_and(|owner| {
                owner.kind == wanted.kind && owner.api_version == wanted.api_version
            })
        });
        let in_scope = || {
            let namespace = self.cluster.get(&Key::new(&NAMESPACE, "", &metadata.namespace));
            !object.kind.namespaced
                || namespace.is_some_and(|found| covers(&self.spec, &self.namespace, &found))
        };
        self.spec.resources.iter().any(is_watched) && is_owned && in_scope()
    }
}

/// A Secret's annotations go too, since tools such as kubectl keep a copy of the data there.
fn without_secrets(object: &Object) -> Value {
    let mut shown = object.clone();
    if object.kind == &SECRET {
        shown.content.remove("data");
        shown.metadata.annotations.clear();
    }
    shown.to_json()
}
