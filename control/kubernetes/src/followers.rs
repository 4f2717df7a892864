//! Keeps in the cache the Secrets, ConfigMaps and foreign resources that some plan has asked for.
//!
//! Each kind has one watch of metadata alone, and a resource is fetched only if it is followed. So the process holds
//! no Secret that it has no use for, and its connections do not grow with the number of references.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use leat_cluster::{Interest, Update};
use leat_platform::vital;
use leat_resources::kinds::foreign::{self, FOREIGN, Summary};
use leat_resources::kinds::{CONFIG_MAP, NAMESPACE, SECRET, SERVICE};
use leat_resources::{Key, Kind, Lookup, Object};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::api::{Api, ApiError, Retries};
use crate::collection::{Collection, meta};
use crate::disk::{FOLLOWED, name_of};
use crate::mirror::Mirror;
use crate::summaries::{item_of, summary_of};

static KINDS: [&Kind; 3] = [&CONFIG_MAP, &SECRET, &FOREIGN];
/// The cluster's kinds bound the other watches.
const MOST_KINDS: usize = 64;
const CONCURRENT_FETCHES: usize = 8;
/// What nobody has been interested in at two sweeps in a row is dropped.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(20);

type Content = Map<String, Value>;

pub(crate) struct Followers {
    api: Api,
    mirror: Mirror,
    /// Whether Leat has rights in some namespaces only.
    is_narrowed: bool,
    watches: Mutex<HashMap<WatchName, Watch>>,
    /// Signals that something has become known.
    pub learned: watch::Sender<()>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct WatchName {
    /// The kind under which the cache holds what this watch is for.
    held_as: &'static Kind,
    group: String,
    kind: String,
    namespace: Option<String>,
}

struct Watch {
    keys: HashMap<Key, Followed>,
    /// These have to be fetched.
    stale: HashSet<Key>,
    wake: Arc<Notify>,
    error: Option<ApiError>,
    is_defined: bool,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Followed {
    interest: Arc<Interest>,
    is_idle: bool,
}

impl Followers {
    pub fn new(api: Api, mirror: Mirror, is_narrowed: bool) -> Arc<Self> {
        Arc::new(Self {
            api,
            mirror,
            is_narrowed,
            watches: Mutex::default(),
            learned: watch::Sender::new(()),
        })
    }

    /// Loads what was followed before the start.
    pub async fn restore(self: &Arc<Self>) {
        let restored = self.mirror.save(|state| {
            let mut keys = Vec::new();
            for kind in KINDS {
                let prefix = format!("{FOLLOWED}{kind:?}/");
                for name in state.disk.names(&prefix).unwrap_or_default() {
                    let Some((namespace, name)) = name.split_once('/') else { continue };
                    let key = Key::new(kind, namespace, name);
                    state.updates.extend(
                        state
                            .disk
                            .get(&name_of(FOLLOWED, &key))
                            .map(|content| stored(&key, content)),
                    );
                    keys.push(key);
                }
            }
            keys
        });
        for key in restored.await.unwrap_or_default() {
            if let Some(interest) = self.follow(&key).filter(|_| key.kind != &SECRET) {
                interest.is_known.store(true, Ordering::Release);
            }
        }
    }

    pub fn follow(self: &Arc<Self>, key: &Key) -> Option<Arc<Interest>> {
        let [group, kind, _] = match KINDS.contains(&key.kind).then_some(key.kind)? {
            kind if kind == &FOREIGN => foreign::subject_of(key)?,
            kind => ["", kind.name, ""],
        };
        let namespace = Some(key.namespace.clone()).filter(|_| self.is_narrowed);
        let name =
            WatchName { held_as: key.kind, group: group.into(), kind: kind.into(), namespace };
        let mut watches = self.watches.lock();
        if key.kind == &FOREIGN
            && !watches.contains_key(&name)
            && kinds_named_in(&key.namespace, &watches) >= MOST_KINDS
        {
            tracing::warn!(
                namespace = key.namespace,
                group,
                kind,
                "references into it name more than {MOST_KINDS} kinds that the cluster lacks, so this one is not looked up"
            );
            return None;
        }
        let watch = watches.entry(name.clone()).or_insert_with(|| {
            let wake = Arc::new(Notify::new());
            let task = vital::spawn(run(Arc::downgrade(self), name, wake.clone()));
            Watch {
                keys: HashMap::new(),
                stale: HashSet::new(),
                wake,
                error: None,
                is_defined: false,
                _task: AbortOnDropHandle::new(task),
            }
        });
        if !watch.keys.contains_key(key) {
            watch.stale.insert(key.clone());
            watch.wake.notify_one();
        }
        let followed = watch.keys.entry(key.clone()).or_default();
        followed.is_idle = false;
        Some(followed.interest.clone())
    }

    /// Returns what is followed but has never been read.
    pub fn unknown(&self) -> Vec<Key> {
        let watches = self.watches.lock();
        let all = watches.values().flat_map(|watch| &watch.keys);
        all.filter(|(_, followed)| !followed.interest.is_known.load(Ordering::Acquire))
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// Says why Secrets or ConfigMaps cannot be read, if the API server refuses that where Leat should have rights.
    pub fn refusals(&self, namespaces: &[String]) -> Vec<String> {
        let is_meant = |name: &WatchName| {
            name.held_as != &FOREIGN
                && name.namespace.as_ref().is_none_or(|name| namespaces.contains(name))
        };
        let watches = self.watches.lock();
        let errors = watches
            .iter()
            .filter(|(name, _)| is_meant(name))
            .filter_map(|(_, watch)| watch.error.as_ref());
        errors.filter(|error| error.code() == 403).map(ToString::to_string).collect()
    }

    /// Ends the watches.
    pub fn stop(&self) {
        self.watches.lock().clear();
    }

    pub async fn keep_sweeping(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let followers = self.clone();
            // It runs on the mirror's thread, so that no fetch for a new interest can come before the removal.
            self.mirror
                .apply(move |state| {
                    let mut watches = followers.watches.lock();
                    for watch in watches.values_mut() {
                        let is_unused = |_: &Key, followed: &mut Followed| {
                            let is_idle = Arc::strong_count(&followed.interest) == 1;
                            std::mem::replace(&mut followed.is_idle, is_idle) && is_idle
                        };
                        for (key, _) in watch.keys.extract_if(is_unused) {
                            watch.stale.remove(&key);
                            state.disk.remove(name_of(FOLLOWED, &key));
                            state.updates.push(Update::Deleted(Object::new(&key).into()));
                        }
                    }
                    watches.retain(|_, watch| !watch.keys.is_empty());
                })
                .await;
        }
    }

    fn with_watch<T: Default>(&self, name: &WatchName, change: impl FnOnce(&mut Watch) -> T) -> T {
        self.watches.lock().get_mut(name).map(change).unwrap_or_default()
    }

    /// Returns only with an error.
    async fn keep_current(&self, name: &WatchName, wake: &Notify) -> Result<(), ApiError> {
        let collection = match name.held_as {
            kind if kind != &FOREIGN => Collection::of(kind, None),
            _ if name.group.is_empty()
                && ![SERVICE.name, NAMESPACE.name].contains(&&*name.kind) =>
            {
                return Err(ApiError::Status {
                    code: 404,
                    message: "of Kubernetes' core kinds, only a Service has an address".into(),
                });
            }
            _ => self.api.discover(&format!("{}/", name.group), &name.kind).await?.0,
        };
        self.with_watch(name, |watch| watch.is_defined = true);
        let watched = collection.within(name.namespace.as_deref()).metadata();
        let mut version = self.api.current_version(&watched).await?;
        self.with_watch(name, |watch| {
            (watch.stale, watch.error) = (watch.keys.keys().cloned().collect(), None)
        });
        let notice = async {
            loop {
                let mut changes = self.api.watch(&watched, &version).await?;
                while let Some(observed) = changes.try_next().await? {
                    observed.version().clone_into(&mut version);
                    observed.document().inspect(|document| self.mark_stale(name, document));
                }
                tokio::time::sleep(PAUSE).await;
            }
        };
        let fetch = async {
            loop {
                let stale = self.with_watch(name, |watch| std::mem::take(&mut watch.stale));
                let fetches = stream::iter(stale).map(|key| async {
                    let content = self.fetch(&collection, &key).await?;
                    self.learn(name, key, content).await;
                    Ok::<_, ApiError>(())
                });
                fetches.buffer_unordered(CONCURRENT_FETCHES).try_collect::<()>().await?;
                wake.notified().await;
            }
        };
        tokio::select! { failed = notice => failed, failed = fetch => failed }
    }

    fn mark_stale(&self, name: &WatchName, document: &Value) {
        let (namespace, own_name) = (meta(document, "namespace"), meta(document, "name"));
        let keys = match name.held_as == &FOREIGN {
            true => Vec::from([own_name, ""].map(|own_name| {
                foreign::key(&format!("{}/", name.group), &name.kind, namespace, own_name)
            })),
            false => vec![Key::new(name.held_as, namespace, own_name)],
        };
        self.with_watch(name, |watch| {
            watch.stale.extend(keys.into_iter().filter(|key| watch.keys.contains_key(key)));
            watch.wake.notify_one();
        });
    }

    async fn fetch(&self, collection: &Collection, key: &Key) -> Result<Option<Content>, ApiError> {
        let collection = collection.within(Some(&key.namespace));
        let content = match foreign::subject_of(key).filter(|_| key.kind == &FOREIGN) {
            Some([_, _, ""]) => {
                let (collection, mut summary) = (collection.metadata(), Summary::default());
                let mut pages = self.api.pages(&collection);
                while let Some(page) = pages.next().await? {
                    summary.items.extend(page.iter().map(item_of));
                }
                Some(json!(summary))
            }
            Some([_, _, name]) => {
                self.get(&collection, name).await?.map(|document| json!(summary_of(&document)))
            }
            None => self.get(&collection, &key.name).await?,
        };
        let Some(Value::Object(mut content)) = content else { return Ok(None) };
        content.retain(|field, _| !["apiVersion", "kind", "metadata"].contains(&field.as_str()));
        Ok(Some(content))
    }

    /// A name or a namespace can come from a text that nobody has checked, such as an entry of a ConfigMap.
    async fn get(&self, collection: &Collection, name: &str) -> Result<Option<Value>, ApiError> {
        if ![name, collection.namespace.as_deref().unwrap_or(name)]
            .into_iter()
            .all(leat_resources::fields::is_subdomain)
        {
            return Ok(None);
        }
        self.api.get(&collection.path_of(name)).await
    }

    async fn learn(&self, name: &WatchName, key: Key, content: Option<Content>) {
        let Some(interest) =
            self.with_watch(name, |watch| Some(watch.keys.get(&key)?.interest.clone()))
        else {
            return;
        };
        let (cached, changed) = (self.mirror.cache.get(&key), key.clone());
        let is_held = cached.is_some() || self.mirror.cache.refusal(&key).is_some();
        if cached.as_ref().map(|cached| &*cached.content) != content.as_ref()
            || is_held != content.is_some()
        {
            let apply = self.mirror.apply(move |state| {
                let (key, name) = (&changed, name_of(FOLLOWED, &changed));
                match &content {
                    Some(_) if key.kind == &SECRET => state.disk.set(name, &Content::new()),
                    Some(content) => state.disk.set(name, content),
                    None => state.disk.remove(name),
                }
                state.updates.push(content.map_or_else(
                    || Update::Deleted(Object::new(key).into()),
                    |content| stored(key, content),
                ));
            });
            apply.await;
        }
        if !interest.is_known.swap(true, Ordering::AcqRel) {
            self.mirror.apply(move |state| state.updates.push(Update::Touched(key))).await;
            self.learned.send_replace(());
        }
    }

    /// Lets the plans that wait go on without what the API server will not give. What was known before stays, since
    /// a server that is starting refuses everything for a moment.
    async fn settle_unknown(&self, name: &WatchName, error: &ApiError) {
        let is_final = if name.held_as == &FOREIGN {
            error.code() != 0
        } else {
            error.code() == 403 && self.is_narrowed
        };
        let keys: Vec<_> = self.with_watch(name, |watch| {
            watch.error = Some(error.clone());
            watch.keys.keys().cloned().collect()
        });
        let has_no_value = |key: &Key| {
            self.mirror
                .cache
                .get(key)
                .is_none_or(|held| held.kind == &FOREIGN && !held.text("error").is_empty())
        };
        for key in keys.into_iter().filter(|key| is_final && has_no_value(key)) {
            let hint =
                if error.code() == 403 { "; give Leat's service account that right" } else { "" };
            let summary =
                json!(Summary { error: Some(format!("{error}{hint}")), ..Summary::default() });
            self.learn(
                name,
                key,
                summary.as_object().filter(|_| name.held_as == &FOREIGN).cloned(),
            )
            .await;
        }
    }
}

async fn run(followers: Weak<Followers>, name: WatchName, wake: Arc<Notify>) {
    let mut retries = Retries::default();
    while let Some(followers) = followers.upgrade() {
        let Err(error) = followers.keep_current(&name, &wake).await else { continue };
        if followers.with_watch(&name, |watch| watch.error.is_none()) {
            retries = Retries::default();
        }
        followers.settle_unknown(&name, &error).await;
        tokio::select! {
            () = retries.wait_after(&error) => {}
            () = async { loop { wake.notified().await; followers.settle_unknown(&name, &error).await } } => {}
        }
    }
}

fn stored(key: &Key, content: Content) -> Update {
    Update::Stored(Object { content: content.into(), ..Object::new(key) }.into())
}

/// Counts the kinds that are asked for in that namespace, and not known to exist.
fn kinds_named_in(namespace: &str, watches: &HashMap<WatchName, Watch>) -> usize {
    watches
        .values()
        .filter(|watch| {
            !watch.is_defined && watch.keys.keys().any(|key| key.namespace == namespace)
        })
        .count()
}
