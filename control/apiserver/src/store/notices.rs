//! Makes the ApiServerSources' events, in the same commit as the changes that they report.
//!
//! A transaction's changes are matched against the sources as they are at its end. So a source
//! misses nothing while it is edited, while its outbox is full, before its reconciler has started,
//! or through a crash.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use leat_cluster::Spools;
use leat_event::{Event, InvalidEvent};
use leat_filter::Filter;
use leat_resources::kinds::sources::{ApiServerSpec, Mode};
use leat_resources::kinds::{API_SERVER_SOURCE, NAMESPACE, SECRET};
use leat_resources::{Admitted, Key, Kind, Object};
use leat_sources::api_server::{Action, ResourceChange};
use serde_json::Value;

use super::entry::Entry;
use super::view::Change;
use leat_resources::redaction::without_passwords;

#[derive(Debug, Default)]
pub(super) struct Notices {
    /// The `source` of the events.
    pub api_url: String,
    /// The ApiServerSources, or `None` when they have to be read again.
    watchers: Option<Vec<Watcher>>,
    /// The watched resources that ended with the previous process, such as its Pods.
    pub departed: Vec<Arc<Object>>,
}

#[derive(Debug)]
struct Watcher {
    source: Admitted,
    spec: ApiServerSpec,
    /// The kind of each of `spec.resources`.
    kinds: Vec<Option<&'static Kind>>,
    filter: Filter,
}

impl Notices {
    pub fn new(departed: Vec<Arc<Object>>) -> Self {
        Self { departed, ..Self::default() }
    }

    pub fn watches(&self, kind: &'static Kind) -> bool {
        self.watchers.iter().flatten().any(|watcher| watcher.kinds.contains(&Some(kind)))
    }

    /// Drops the cached sources. Call this after changes were rolled back.
    pub fn forget_sources(&mut self) {
        self.watchers = None;
    }

    /// Spools the events for `changes`, which are those of one transaction. Returns whether the
    /// sources were read again.
    pub fn spool_events(
        &mut self,
        changes: &[&Change],
        entries: &BTreeMap<Key, Entry>,
        spools: &mut Spools,
    ) -> bool {
        let of = |kind| changes.iter().filter(move |change| change.key.kind == kind);
        let is_stale = self.watchers.is_none()
            || of(&API_SERVER_SOURCE).any(|change| change.status_only().is_none());
        if is_stale {
            let sources = API_SERVER_SOURCE.range(entries, None).map(|entry| &entry.object);
            let sources = sources.filter(|source| !source.is_draining());
            let admitted = sources.filter_map(|source| Admitted::read(source).ok());
            self.watchers = Some(admitted.map(Watcher::of).collect());
        }
        // As in Knative, a source does not report the resources that exist when it is created.
        let created: HashSet<_> = of(&API_SERVER_SOURCE)
            .filter(|change| change.before.is_none())
            .map(|change| &change.key)
            .collect();
        let earlier: HashMap<_, _> = of(&NAMESPACE)
            .filter_map(|change| Some((&change.key, change.before.as_ref()?)))
            .collect();
        let namespace_now = |key: &Key| entries.get(key).map(|entry| entry.object.clone());
        let namespace_before =
            |key: &Key| earlier.get(key).copied().cloned().or(namespace_now(key));
        let watchers = self.watchers.iter().flatten();
        for watcher in watchers.filter(|watcher| !created.contains(&watcher.source.key())) {
            for change in
                changes.iter().filter(|change| watcher.kinds.contains(&Some(change.key.kind)))
            {
                let key = Key::new(&NAMESPACE, "", &change.key.namespace);
                let (then, now) = (namespace_before(&key), namespace_now(&key));
                let before = change.before.as_ref().filter(|object| watcher.selects(object, &then));
                let after = change.after.as_ref().filter(|object| watcher.selects(object, &now));
                // A resource that stops matching counts as deleted, as in a Kubernetes watch.
                let event = match (before, after) {
                    (None, None) => continue,
                    (None, Some(new)) => watcher.event(Action::Add, new, &self.api_url),
                    (Some(_), Some(new)) => watcher.event(Action::Update, new, &self.api_url),
                    (Some(old), None) => watcher.event(Action::Delete, old, &self.api_url),
                };
                match event {
                    Ok(Some(event)) => spools.push(&watcher.source, &event),
                    Ok(None) => {}
                    Err(why) => {
                        let cause = format!("a change of {} makes no event: {why}", change.key);
                        spools.lose(&watcher.source, 1, cause);
                    }
                }
            }
        }
        is_stale
    }
}

impl Watcher {
    fn of(source: Admitted) -> Self {
        let spec: ApiServerSpec = source.spec();
        let kinds = spec.resources.iter().map(|watched| watched.name.find()).collect();
        Self { source, kinds, filter: spec.filter(), spec }
    }

    fn selects(&self, object: &Object, namespace: &Option<Arc<Object>>) -> bool {
        let (metadata, spec) = (&object.metadata, &self.spec);
        let is_watched = spec.resources.iter().zip(&self.kinds).any(|(watched, kind)| {
            *kind == Some(object.kind) && watched.selector.matches(&metadata.labels)
        });
        let controller =
            metadata.owner_references.iter().find(|owner| owner.controller == Some(true));
        let is_owned = spec.owner.as_ref().is_none_or(|wanted| {
            controller.is_some_and(|owner| {
                owner.kind == wanted.kind && owner.api_version == wanted.api_version
            })
        });
        let is_in_scope = !object.kind.namespaced
            || namespace.as_ref().is_some_and(|namespace| spec.covers(&self.source, namespace));
        is_watched && is_owned && is_in_scope
    }

    /// Returns the event for a change, or `None` if the source's filters reject it.
    fn event(
        &self,
        action: Action,
        object: &Object,
        api_url: &str,
    ) -> Result<Option<Event>, InvalidEvent> {
        let notice = ResourceChange {
            id: uuid::Uuid::new_v4(),
            action,
            api_version: &object.kind.api_version(),
            kind: object.kind.name,
            plural: object.kind.plural,
            namespace: &object.metadata.namespace,
            name: &object.metadata.name,
            resource: (self.spec.mode == Mode::Resource).then(|| without_secrets(object)),
        };
        let event = Some(notice.into_event(api_url)?).filter(|event| self.filter.matches(event));
        Ok(event.map(|event| event.with_overrides(&self.spec.source.ce_overrides.extensions)))
    }
}

/// Returns the resource without passwords or Secret data. A Secret's annotations are removed too,
/// since tools such as kubectl keep a copy of the data there.
fn without_secrets(object: &Object) -> Value {
    let mut shown = without_passwords(object);
    if object.kind == &SECRET {
        shown.content.remove("data");
        shown.metadata.annotations.clear();
    }
    shown.to_json()
}
