use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use leat_resources::kinds::sources::{ApiServerSpec, Mode, Watched};
use leat_resources::kinds::{API_SERVER_SOURCE, NAMESPACE, SECRET};
use leat_resources::{Key, Kind, Object, Status, Verdict};
use leat_sources::Outbox;
use leat_sources::api_server::{Action, Notice, event_type};
use serde_json::{Value, json};

use super::source::Sources;
use crate::reconcile::{Cluster, Pass, Reconciler};

pub(super) struct ApiServerSource(pub Sources);

#[async_trait]
impl Reconciler for ApiServerSource {
    fn kind(&self) -> &'static Kind {
        &API_SERVER_SOURCE
    }

    async fn reconcile(&self, object: &Arc<Object>, pass: &Pass) -> Status {
        let (spec, own): (ApiServerSpec, _) = (object.spec(), &object.metadata.namespace);
        let (mut status, channel) = self.0.connect(object, &spec.source, pass).await;
        let source = self.0.runtime.settings.api_url.clone();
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
            self.0.keep_running(object, || {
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
                // Taken here, so that every change after Ready is told.
                let (revision, known) = (watcher.cluster.revision(), watcher.snapshot());
                watcher.run(revision, known)
            });
        }
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Pass) -> Result<(), String> {
        self.0.remove(deleted).await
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
    async fn run(self, mut revision: u64, mut known: Known) {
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
        }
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
