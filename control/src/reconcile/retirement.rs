//! Removes what is no longer declared, once it has drained.
//!
//! Resources that were removed together go together, since one may be the subscriber, reply target
//! or dead-letter sink that another still needs.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;
use leat_platform::Backoff;
use leat_resources::{Object, kinds};

use super::{Cluster, Runtime, SINK_PROVIDED};
use crate::plan::channel_of;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(super) async fn supervise(cluster: Arc<dyn Cluster>, runtime: Arc<Runtime>) {
    let mut backoff = Backoff::default();
    while AssertUnwindSafe(run(&*cluster, &runtime)).catch_unwind().await.is_err() {
        backoff.wait().await;
    }
}

async fn run(cluster: &dyn Cluster, runtime: &Runtime) {
    loop {
        let revision = cluster.revision();
        let groups = groups(cluster);
        if groups.is_empty() {
            let _ = cluster.changes_after(revision).await;
        }
        for group in groups {
            remove_if_drained(group, cluster, runtime).await;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// A subscriber whose channel stays is needed by nothing, so it also forms a group by itself.
fn groups(cluster: &dyn Cluster) -> Vec<Vec<Arc<Object>>> {
    let mut together: BTreeMap<Timestamp, Vec<Arc<Object>>> = BTreeMap::new();
    let mut alone = Vec::new();
    for object in kinds::ALL.iter().flat_map(|kind| cluster.list(kind, None)) {
        let Some(since) = object.metadata.deletion_timestamp else { continue };
        // A source whose sink is missing waits for nothing in its group, and must not hold it.
        if object.status.verdict(SINK_PROVIDED).is_some_and(|provided| !provided.is_true()) {
            alone.push(vec![object]);
            continue;
        }
        let channel = channel_of(&object, cluster).and_then(|key| cluster.get(&key));
        if channel.is_some_and(|channel| !channel.is_retiring()) {
            alone.push(vec![object.clone()]);
        }
        together.entry(since).or_default().push(object);
    }
    together.into_values().chain(alone).collect()
}

async fn remove_if_drained(group: Vec<Arc<Object>>, cluster: &dyn Cluster, runtime: &Runtime) {
    if !is_drained(&group, cluster, runtime).await {
        return;
    }
    // A reply may have slipped in behind the check, so it is repeated with every way in closed.
    let channels: Vec<_> =
        group.iter().filter_map(|object| runtime.channel(&object.key())).collect();
    for channel in &channels {
        channel.seal(true).await;
    }
    let names: Vec<_> = group
        .iter()
        .filter(|object| cluster.get(&object.key()).is_some())
        .map(|object| object.key())
        .collect();
    if is_drained(&group, cluster, runtime).await
        && cluster.remove_retired(group).await.unwrap_or(false)
    {
        names.iter().for_each(|key| tracing::info!(resource = %key, "drained and removed"));
        return;
    }
    for channel in &channels {
        channel.seal(false).await;
    }
}

async fn is_drained(group: &[Arc<Object>], cluster: &dyn Cluster, runtime: &Runtime) -> bool {
    for (endpoint, id) in runtime.subscribers_within(group, cluster) {
        let drained = match runtime.channel(&endpoint) {
            Some(channel) => channel.is_drained(&id).await.unwrap_or(false),
            // A channel that has never been open holds nothing.
            None => !runtime.may_hold_events(&endpoint).await,
        };
        if !drained {
            return false;
        }
    }
    true
}
