//! Takes Leat's finalizer off the resources that no longer need it.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use leat_resources::kinds::SINK_BINDING;
use leat_resources::{Key, Served};
use serde_json::Value;
use tokio::sync::watch;

use crate::api::{Api, ApiError};
use crate::bindings;
use crate::collection::meta;
use crate::members::Members;
use crate::mirror::{FINALIZER, Mirror, has_finalizer, is_leats_to_remove, key_of};
use crate::tracking::Phase;

const INTERVAL: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(20);
const CONCURRENT_REMOVALS: usize = 8;

/// A deleted resource stays until every replica has cleaned up after it. Otherwise a slow one could delete the state
/// of a new resource that has the same name.
pub(crate) async fn keep_removing(
    api: &Api,
    mirror: &Mirror,
    members: &Members,
    served: Served,
    is_leader: watch::Receiver<bool>,
) {
    let (mut here, mut elsewhere) = (mirror.progressed.subscribe(), members.changed.subscribe());
    loop {
        let mut cleaned = Vec::new();
        if *is_leader.borrow() {
            let tracking = mirror.tracking.lock();
            let held = tracking
                .objects
                .iter()
                .filter(|(_, known)| known.phase == Phase::Deleted && known.is_held);
            cleaned.extend(
                held.filter(|(_, known)| !tracking.pending.contains_key(&known.uid))
                    .map(|(key, known)| (key.clone(), known.uid.clone())),
            );
        }
        cleaned.retain(|(key, _)| members.laggard(key).is_none());
        let removals = stream::iter(cleaned).for_each_concurrent(
            CONCURRENT_REMOVALS,
            |(key, uid)| async move {
                if let Err(error) = release(api, &key, &uid, served).await {
                    tracing::warn!(resource = %key, %error, "cannot remove its finalizer");
                    tokio::time::sleep(INTERVAL).await;
                }
            },
        );
        removals.await;
        tokio::time::sleep(PAUSE).await;
        tokio::select! {
            _ = here.changed() => {}
            _ = elsewhere.changed() => {}
            () = tokio::time::sleep(INTERVAL) => {}
        }
    }
}

async fn release(api: &Api, key: &Key, uid: &str, served: Served) -> Result<(), ApiError> {
    if key.kind == &SINK_BINDING
        && let Some(binding) =
            api.get(&api.path(key)).await?.filter(|binding| meta(binding, "uid") == uid)
    {
        // A binding whose subjects Leat may not see has patched none.
        bindings::unbind(api, &binding).await.or_else(|error| {
            if [403, 404].contains(&error.code()) { Ok(()) } else { Err(error) }
        })?;
    }
    remove_finalizers(api, key, uid, |name| is_leats_to_remove(name, served)).await
}

async fn remove_finalizers(
    api: &Api,
    key: &Key,
    uid: &str,
    is_meant: impl Fn(&Value) -> bool,
) -> Result<(), ApiError> {
    let remove = |document: &mut Value| {
        if meta(document, "uid") == uid
            && let Some(Value::Array(all)) = document.pointer_mut("/metadata/finalizers")
        {
            all.retain(|name| !is_meant(name));
        }
        Ok(())
    };
    api.update(&api.path(key), remove).await.map(drop)
}

/// Removes the finalizer from every resource in those namespaces, or with none in all. Returns how many had it.
pub async fn remove_all_finalizers(
    api: &Api,
    served: Served,
    namespaces: &[String],
) -> Result<usize, ApiError> {
    let (mut count, scopes) =
        (0, Vec::from_iter(namespaces.iter().map(|name| Some(name.as_str()))));
    for kind in served.kinds() {
        for (namespace, version) in (if scopes.is_empty() { &[None][..] } else { &scopes })
            .iter()
            .flat_map(|scope| kind.versions.iter().map(move |version| (*scope, version)))
        {
            api.use_version(kind, version);
            let collection = api.collection(kind, namespace).metadata();
            let mut pages = api.pages(&collection);
            while let Some(page) = pages
                .next()
                .await
                .or_else(|error| if error.code() == 404 { Ok(None) } else { Err(error) })?
            {
                let held = Vec::from_iter(page.iter().filter(|document| has_finalizer(document)));
                count += held.len();
                let remove = async |document: &Value| {
                    remove_finalizers(api, &key_of(kind, document), meta(document, "uid"), |name| {
                        name == FINALIZER
                    })
                    .await
                };
                stream::iter(held)
                    .map(Ok)
                    .try_for_each_concurrent(CONCURRENT_REMOVALS, remove)
                    .await?;
            }
        }
    }
    Ok(count)
}
