//! Removes what is no longer declared, once it has drained.
//!
//! Resources that were removed together go together, since one may be the subscriber, reply target
//! or dead-letter sink that another still needs. For the same reason, a resource stays while a
//! subscriber that was removed at another time still refers to it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;
use leat_platform::Backoff;
use leat_resources::kinds::{PARALLEL, SEQUENCE, SUBSCRIPTION, TRIGGER};
use leat_resources::{Key, Kind, Object, kinds};
use parking_lot::Mutex;

use super::{Cluster, Runtime, SINK_PROVIDED};
use crate::plan::{
    DRAINED, Lookup, SubscriptionPlan, channel_of, flow_of, is_closed, is_step_of, subscriber_id,
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

type Group = Vec<Arc<Object>>;

pub(super) async fn supervise(cluster: Arc<dyn Cluster>, runtime: Arc<Runtime>) {
    let mut backoff = Backoff::default();
    while AssertUnwindSafe(run(&*cluster, &runtime)).catch_unwind().await.is_err() {
        backoff.wait().await;
    }
}

async fn run(cluster: &dyn Cluster, runtime: &Runtime) {
    loop {
        let revision = cluster.revision();
        let mut retiring: Group =
            kinds::ALL.iter().flat_map(|kind| cluster.list(kind, None)).collect();
        retiring.retain(|object| object.is_retiring());
        if retiring.is_empty() {
            let _ = cluster.changes_after(revision).await;
        } else if flows_are_reconciled(cluster) {
            for group in groups(cluster, runtime) {
                remove_if_drained(group, cluster, runtime).await;
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Nothing is removed until every flow is reconciled. A flow retires its parts a moment after it is
/// edited, and those parts may need resources that the same edit removed.
fn flows_are_reconciled(cluster: &dyn Cluster) -> bool {
    let mut flows = [&SEQUENCE, &PARALLEL].into_iter().flat_map(|kind| cluster.list(kind, None));
    flows.all(|flow| flow.status.observed_generation == flow.metadata.generation)
}

/// Returns the sets of resources that can be removed together. A resource may be in several.
fn groups(cluster: &dyn Cluster, runtime: &Runtime) -> Vec<Group> {
    let mut together: BTreeMap<(Timestamp, Option<Key>), Group> = BTreeMap::new();
    let mut alone = Vec::new();
    for object in kinds::ALL.iter().flat_map(|kind| cluster.list(kind, None)) {
        let Some(since) = object.metadata.deletion_timestamp else { continue };
        // A source whose sink is missing needs nothing in its group, and must not delay the group's
        // removal.
        if object.status.condition_state(SINK_PROVIDED).is_some_and(|provided| !provided.is_true())
        {
            alone.push(vec![object]);
            continue;
        }
        // Nothing needs a subscriber whose channel stays, so it also forms a group by itself.
        let channel = channel_of(&object, cluster).filter(|key| cluster.get(key).is_some());
        let has_left_its_channel = channel.is_some() && is_closed(&object, cluster);
        if has_left_its_channel {
            alone.push(vec![object.clone()]);
        }
        // The steps that a flow has dropped are removed one by one, since later steps may wait for
        // each.
        let is_dropped = flow_of(&object, cluster)
            .is_some_and(|flow| flow.metadata.deletion_timestamp != Some(since));
        let step =
            is_dropped.then(|| channel.filter(|_| !has_left_its_channel).unwrap_or(object.key()));
        together.entry((since, step)).or_default().push(object);
    }
    let together: Vec<_> = together.into_values().collect();
    let users = users_of(&together, cluster, runtime);
    let with_users = (0..together.len()).map(|first| {
        let (mut found, mut unvisited) = (HashSet::from([first]), vec![first]);
        while let Some(group) = unvisited.pop() {
            unvisited.extend(users[group].iter().filter(|user| found.insert(**user)));
        }
        found.into_iter().flat_map(|group| together[group].iter().cloned()).collect()
    });
    alone.into_iter().chain(with_users).collect()
}

/// Returns, for each group, the groups with a subscriber that refers to something in it.
fn users_of(groups: &[Group], cluster: &dyn Cluster, runtime: &Runtime) -> Vec<HashSet<usize>> {
    let grouped =
        || groups.iter().zip(0..).flat_map(|(all, group)| all.iter().zip(std::iter::repeat(group)));
    let group_of: HashMap<Key, usize> =
        grouped().map(|(object, group)| (object.key(), group)).collect();
    let mut users = vec![HashSet::new(); groups.len()];
    for (object, group) in
        grouped().filter(|(object, _)| [&TRIGGER, &SUBSCRIPTION].contains(&object.kind))
    {
        let reads = Reads { cluster, keys: Mutex::default() };
        SubscriptionPlan::of(object, runtime.resolver(&reads));
        // A plan reads another Subscription only to wait for it, which does not count as using it.
        let used = reads.keys.into_inner().into_iter().filter(|key| key.kind != &SUBSCRIPTION);
        used.filter_map(|key| group_of.get(&key)).for_each(|used| _ = users[*used].insert(group));
    }
    users
}

/// Notes which resources a plan is made from.
struct Reads<'a> {
    cluster: &'a dyn Cluster,
    keys: Mutex<Vec<Key>>,
}

impl Lookup for Reads<'_> {
    fn get(&self, key: &Key) -> Option<Arc<Object>> {
        self.keys.lock().push(key.clone());
        self.cluster.get(key)
    }

    fn list(&self, kind: &'static Kind, namespace: Option<&str>) -> Vec<Arc<Object>> {
        let all = self.cluster.list(kind, namespace);
        self.keys.lock().extend(all.iter().map(|object| object.key()));
        all
    }
}

async fn remove_if_drained(mut group: Group, cluster: &dyn Cluster, runtime: &Runtime) {
    // Some of the resources may have been removed with another group.
    group.retain(|object| cluster.get(&object.key()).is_some());
    if group.is_empty() || !is_drained(&group, cluster, runtime).await {
        return;
    }
    if strands_dead_letters(&group, cluster, runtime).await {
        for object in group.into_iter().filter(|object| object.annotation(DRAINED).is_none()) {
            let _ = cluster.set_marks(object, Vec::new(), vec![(DRAINED, "true".into())]).await;
        }
        return;
    }
    // A reply may have arrived just after the check, so the channels are sealed and checked again.
    let channels: Vec<_> =
        group.iter().filter_map(|object| runtime.channel(&object.key())).collect();
    for channel in &channels {
        channel.seal(true).await;
    }
    let names: Vec<_> = group.iter().map(|object| object.key()).collect();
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

/// Whether removing the group would put dead letters out of reach, which an edit of a flow must not
/// do. The dead letters of a step that has only moved can still be redriven, and those that are not
/// in the data folder can be reached only through their channel.
async fn strands_dead_letters(group: &Group, cluster: &dyn Cluster, runtime: &Runtime) -> bool {
    for part in group {
        let Some(flow) = flow_of(part, cluster).filter(|flow| !flow.is_retiring()) else {
            continue;
        };
        let (endpoint, id) = match channel_of(part, cluster) {
            Some(endpoint) if is_step_of(part, &flow) => (endpoint, Some(subscriber_id(part))),
            _ => (part.key(), None),
        };
        let Some(channel) = runtime.channel(&endpoint) else { continue };
        if id.is_some() || channel.log().is_shared() || channel.is_volatile() {
            let Ok(counts) = channel.log().dead_letter_counts().await else { return true };
            if id.map_or(!counts.is_empty(), |id| counts.contains_key(&id)) {
                return true;
            }
        }
    }
    false
}

async fn is_drained(group: &[Arc<Object>], cluster: &dyn Cluster, runtime: &Runtime) -> bool {
    // A subscriber that is not closed yet could be caught up now, and still get more events.
    if group.iter().any(|object| runtime.awaits_closing(object, cluster)) {
        return false;
    }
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
