//! Makes the ApiServerSources' events, within the commit of the changes that they tell of.
//!
//! A transaction is judged by the sources as it leaves them. So a source misses nothing while it is
//! edited, while its outbox is full, before its reconciler has started, or through a crash.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use leat_event::{Event, InvalidEvent};
use leat_filter::Filter;
use leat_resources::kinds::sources::{ApiServerSpec, Mode};
use leat_resources::kinds::{API_SERVER_SOURCE, NAMESPACE, SECRET};
use leat_resources::{Key, Kind, Object};
use leat_sources::api_server::{Action, Notice};
use leat_sources::extend;
use serde_json::Value;

use super::Transaction;
use super::spools::Spools;
use super::view::{self, Change};
use super::writer::Entry;
use crate::redaction::without_passwords;

#[derive(Debug, Default)]
pub(super) struct Notices {
    /// The `source` of the events.
    api_url: String,
    /// `None` when they have to be read anew.
    watchers: Option<Vec<Watcher>>,
    /// The watched resources that were not kept when the last process ended, such as its Pods.
    departed: Vec<Arc<Object>>,
}

#[derive(Debug)]
struct Watcher {
    source: Arc<Object>,
    spec: ApiServerSpec,
    /// The kind of each of `spec.resources`.
    kinds: Vec<Option<&'static Kind>>,
    filter: Filter,
}

impl Transaction<'_> {
    /// Gives the API's address, and tells of what went with the last process. It comes first.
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
        working.notices.tell(&changes, &working.entries, &mut working.spools);
    }
}

impl Notices {
    pub fn new(departed: Vec<Arc<Object>>) -> Self {
        Self { departed, ..Self::default() }
    }

    pub fn watches(&self, kind: &'static Kind) -> bool {
        self.watchers.iter().flatten().any(|watcher| watcher.kinds.contains(&Some(kind)))
    }

    /// Follows changes that were taken back.
    pub fn forget_sources(&mut self) {
        self.watchers = None;
    }

    /// `changes` are those of one transaction. Says whether the sources were read anew.
    pub fn tell(
        &mut self,
        changes: &[&Change],
        entries: &BTreeMap<Key, Entry>,
        spools: &mut Spools,
    ) -> bool {
        let of = |kind| changes.iter().filter(move |change| change.key.kind == kind);
        let is_stale = self.watchers.is_none()
            || of(&API_SERVER_SOURCE).any(|change| change.status_only().is_none());
        if is_stale {
            let sources = view::range(entries, &API_SERVER_SOURCE, None).map(|own| &own.object);
            self.watchers =
                Some(sources.filter(|own| !own.is_retiring()).map(Watcher::of).collect());
        }
        // As in Knative, a source does not tell of what is there when it is created.
        let created: HashSet<_> =
            of(&API_SERVER_SOURCE).filter(|own| own.before.is_none()).map(|own| &own.key).collect();
        let earlier: HashMap<_, _> =
            of(&NAMESPACE).filter_map(|own| Some((&own.key, own.before.as_ref()?))).collect();
        let namespace_now = |key: &Key| entries.get(key).map(|entry| entry.object.clone());
        let namespace_before =
            |key: &Key| earlier.get(key).copied().cloned().or(namespace_now(key));
        let watchers = self.watchers.iter().flatten();
        for watcher in watchers.filter(|own| !created.contains(&own.source.key())) {
            for change in changes.iter().filter(|own| watcher.kinds.contains(&Some(own.key.kind))) {
                let key = Key::new(&NAMESPACE, "", &change.key.namespace);
                let (then, now) = (namespace_before(&key), namespace_now(&key));
                let before = change.before.as_ref().filter(|own| watcher.selects(own, &then));
                let after = change.after.as_ref().filter(|own| watcher.selects(own, &now));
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
    fn of(source: &Arc<Object>) -> Self {
        let spec: ApiServerSpec = source.spec();
        let kinds = spec.resources.iter().map(|watched| watched.name.find()).collect();
        Self { source: source.clone(), kinds, filter: spec.filter(), spec }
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
            || namespace.as_ref().is_some_and(|own| spec.covers(&self.source, own));
        is_watched && is_owned && is_in_scope
    }

    /// `None` if the source's filters do not want it.
    fn event(
        &self,
        action: Action,
        object: &Object,
        api_url: &str,
    ) -> Result<Option<Event>, InvalidEvent> {
        let notice = Notice {
            action,
            api_version: &object.kind.api_version(),
            kind: object.kind.name,
            plural: object.kind.plural,
            namespace: &object.metadata.namespace,
            name: &object.metadata.name,
            resource: (self.spec.mode == Mode::Resource).then(|| without_secrets(object)),
        };
        let event = Some(notice.into_event(api_url)?).filter(|event| self.filter.matches(event));
        Ok(event.map(|event| extend(event, &self.spec.source.ce_overrides.extensions)))
    }
}

/// A Secret's annotations go too, since tools such as kubectl keep a copy of the data there.
fn without_secrets(object: &Object) -> Value {
    let mut shown = without_passwords(object);
    if object.kind == &SECRET {
        shown.content.remove("data");
        shown.metadata.annotations.clear();
    }
    shown.to_json()
}
