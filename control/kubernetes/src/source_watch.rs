//! The watches of an ApiServerSource, which have only the rights of its service account.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use leat_cluster::{Bookmark, Sighting};
use leat_event::Event;
use leat_resources::kinds::SECRET;
use leat_resources::kinds::sources::{ApiServerSpec, Mode, Watched};
use leat_resources::{Admitted, now};
use leat_sources::api_server::{Action, ResourceChange};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use crate::accounts;
use crate::api::{Api, ApiError, Observed, Retries};
use crate::collection::{Collection, items, meta, version_of};

/// Each takes a connection.
const MOST_WATCHES: usize = 200;
const SETTING_UP: &str = "";
const PAUSE: Duration = Duration::from_millis(200);

/// Where one watch is. This is a stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Position {
    version: String,
    /// When that version was reached.
    at: Timestamp,
    /// The uids of the watched resources, combined by exclusive or. After a gap, it tells whether any has gone.
    members: u64,
    /// The selector for which `members` holds.
    selector: String,
}

struct Source {
    api: Api,
    object: Admitted,
    spec: ApiServerSpec,
    filter: leat_filter::Filter,
    sightings: mpsc::Sender<Sighting>,
}

struct Watch<'a> {
    source: &'a Source,
    name: String,
    kind: &'a str,
    collection: Collection,
}

pub(crate) fn watch(
    api: Api,
    object: Admitted,
    namespaces: Vec<String>,
    from: Bookmark,
) -> BoxStream<'static, Sighting> {
    let ((sightings, receiver), spec) = (mpsc::channel(16), object.spec::<ApiServerSpec>());
    let source = Arc::new(Source { api, object, filter: spec.filter(), spec, sightings });
    let task = AbortOnDropHandle::new(leat_platform::vital::spawn(async move {
        source.run(&namespaces, &from).await
    }));
    stream::unfold((receiver, task), async |(mut receiver, task)| {
        Some((receiver.recv().await?, (receiver, task)))
    })
    .boxed()
}

impl Source {
    async fn run(&self, namespaces: &[String], from: &Bookmark) {
        let mut retries = Retries::default();
        let watches = loop {
            match self.watches(namespaces).await {
                Ok(watches) => break watches,
                Err(error) => {
                    self.tell(Sighting::Failing {
                        watch: SETTING_UP.into(),
                        why: error.to_string(),
                    })
                    .await;
                    retries.wait_after(&error).await;
                }
            }
        };
        self.tell(Sighting::Watches(watches.iter().map(|watch| watch.name.clone()).collect()))
            .await;
        self.tell(Sighting::Reached { watch: SETTING_UP.into(), version: None, event: None }).await;
        let position = |watch: &Watch<'_>| serde_json::from_str(from.get(&watch.name)?).ok();
        join_all(watches.iter().map(|watch| watch.run(position(watch)))).await;
        std::future::pending().await
    }

    async fn watches(&self, namespaces: &[String]) -> Result<Vec<Watch<'_>>, ApiError> {
        let mut watches: Vec<Watch<'_>> = Vec::new();
        for Watched { name, selector } in &self.spec.resources {
            let (collection, is_namespaced) =
                self.api.discover(&name.api_version, &name.kind).await?;
            let is_metadata_only = self.spec.mode == Mode::Reference
                || (name.kind == SECRET.name && name.api_version == SECRET.api_version());
            let collection =
                Collection { selector: selector.to_string(), is_metadata_only, ..collection };
            let scopes = if is_namespaced {
                Vec::from_iter(namespaces.iter().map(|name| Some(name.as_str())))
            } else {
                vec![None]
            };
            for collection in scopes.into_iter().map(|namespace| collection.within(namespace)) {
                // The name leaves the selector out, so that an edit of that misses nothing.
                let twins = watches
                    .iter()
                    .filter(|other| other.collection.path() == collection.path())
                    .count();
                watches.push(Watch {
                    source: self,
                    name: format!("{}#{twins}", collection.path()),
                    kind: &name.kind,
                    collection,
                });
            }
            if watches.len() > MOST_WATCHES {
                let message = format!(
                    "its kinds and namespaces need more than {MOST_WATCHES} watches; narrow it, or split it"
                );
                return Err(ApiError::Status { code: 422, message });
            }
        }
        Ok(watches)
    }

    async fn as_account(&self) -> Result<Api, ApiError> {
        let account = Some(&*self.spec.service_account_name)
            .filter(|name| !name.is_empty())
            .unwrap_or("default");
        let (token, _) =
            accounts::token(&self.api, &self.object.metadata.namespace, account, None).await?;
        Ok(self.api.with_token(token))
    }

    async fn tell(&self, sighting: Sighting) {
        let _ = self.sightings.send(sighting).await;
    }
}

impl Watch<'_> {
    async fn run(&self, mut position: Option<Position>) {
        let (mut retries, mut has_gap, mut signed_in) = (Retries::default(), false, None);
        loop {
            let attempt = async {
                let api = match &mut signed_in {
                    Some(api) => api,
                    none => none.insert(self.source.as_account().await?),
                };
                if position.is_none() || has_gap {
                    position = Some(self.list(api, position.as_ref()).await?);
                    has_gap = false;
                    self.reached(position.as_ref(), None).await;
                }
                match &mut position {
                    Some(position) => self.follow(api, position).await,
                    None => Ok(()),
                }
            };
            match attempt.await {
                Ok(()) => retries = Retries::default(),
                Err(ApiError::Expired(_)) => has_gap = true,
                // The token has expired.
                Err(error) if error.code() == 401 && signed_in.take().is_some() => {
                    retries.wait_after(&error).await
                }
                Err(error) => {
                    let hint = if error.code() == 403 {
                        "; give the service account get, list and watch"
                    } else {
                        ""
                    };
                    let why = format!("cannot watch {}: {error}{hint}", self.collection);
                    self.source.tell(Sighting::Failing { watch: self.name.clone(), why }).await;
                    retries.wait_after(&error).await;
                }
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn follow(&self, api: &Api, position: &mut Position) -> Result<(), ApiError> {
        let mut changes = api.watch(&self.collection, &position.version).await?;
        self.reached(None, None).await;
        while let Some(observed) = changes.try_next().await? {
            (position.version, position.at) = (observed.version().to_owned(), now());
            let (action, document) = match observed {
                Observed::Added(document) => (Action::Add, document),
                Observed::Modified(document) => (Action::Update, document),
                Observed::Deleted(document) => (Action::Delete, document),
                Observed::Nothing(_) => {
                    self.reached(Some(position), None).await;
                    continue;
                }
            };
            position.members ^= if action == Action::Update { 0 } else { hash_of(&document) };
            self.reached(Some(position), self.event(action, document).await).await;
        }
        Ok(())
    }

    /// Finds the present position. After a gap it also tells of what has changed since `last`, as far as the present
    /// state shows that.
    async fn list(&self, api: &Api, last: Option<&Position>) -> Result<Position, ApiError> {
        let collection = if last.is_some() {
            self.collection.clone()
        } else {
            self.collection.clone().metadata()
        };
        let (mut pages, at, mut members, mut added) = (api.pages(&collection), now(), 0, 0);
        while let Some(page) = pages.next().await? {
            for document in page {
                members ^= hash_of(&document);
                let Some(last) =
                    last.filter(|last| version_of(&document) > last.version.parse().unwrap_or(0))
                else {
                    continue;
                };
                let is_new = meta(&document, "creationTimestamp")
                    .parse()
                    .is_ok_and(|created: Timestamp| created >= last.at);
                added ^= if is_new { hash_of(&document) } else { 0 };
                self.reached(
                    None,
                    self.event(if is_new { Action::Add } else { Action::Update }, document).await,
                )
                .await;
            }
        }
        if let Some(last) = last
            .filter(|last| last.members ^ added != members || last.selector != collection.selector)
        {
            let cause = format!(
                "the API server no longer has the changes of {collection} since {}, so deletions may be untold",
                last.at
            );
            self.source.tell(Sighting::Lost(cause)).await;
        }
        Ok(Position { version: pages.version, at, members, selector: collection.selector })
    }

    async fn reached(&self, position: Option<&Position>, event: Option<Event>) {
        let version = position.map(|position| json!(position).to_string());
        self.source.tell(Sighting::Reached { watch: self.name.clone(), version, event }).await;
    }

    /// Returns `None` for a change that the source does not ask for.
    async fn event(&self, action: Action, mut document: Value) -> Option<Event> {
        let (Source { spec, filter, object, api, .. }, api_version) =
            (self.source, &self.collection.api_version);
        let controller = items(&document["metadata"]["ownerReferences"])
            .find(|owner| owner["controller"] == true);
        if spec.owner.as_ref().is_some_and(|wanted| {
            controller.is_none_or(|owner| {
                owner["kind"] != wanted.kind || owner["apiVersion"] != wanted.api_version
            })
        }) {
            return None;
        }
        (document["apiVersion"], document["kind"]) =
            (api_version.as_str().into(), self.kind.into());
        // Tools such as kubectl keep a copy of a Secret's data in its annotations.
        if self.collection.is_metadata_only {
            document["metadata"].as_object_mut().map(|metadata| metadata.remove("annotations"));
        }
        // A change that is told of again, after a crash, has the same id.
        let identity = format!(
            "{} {} {} {action:?}",
            object.metadata.uid,
            meta(&document, "uid"),
            version_of(&document)
        );
        let (namespace, name) =
            (meta(&document, "namespace").to_owned(), meta(&document, "name").to_owned());
        let change = ResourceChange {
            id: Uuid::new_v5(&Uuid::NAMESPACE_OID, identity.as_bytes()),
            action,
            api_version,
            kind: self.kind,
            plural: &self.collection.plural,
            namespace: &namespace,
            name: &name,
            resource: (spec.mode == Mode::Resource).then_some(document),
        };
        match change.into_event(&api.url) {
            Ok(event) => filter
                .matches(&event)
                .then(|| event.with_overrides(&spec.source.ce_overrides.extensions)),
            Err(why) => {
                self.source
                    .tell(Sighting::Lost(format!(
                        "a change of {} {name} makes no event: {why}",
                        self.kind
                    )))
                    .await;
                None
            }
        }
    }
}

/// This is part of a stored format.
fn hash_of(document: &Value) -> u64 {
    Uuid::new_v5(&Uuid::NAMESPACE_OID, meta(document, "uid").as_bytes()).as_u64_pair().0
}
