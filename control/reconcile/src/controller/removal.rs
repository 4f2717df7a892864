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
use leat_cluster::{Cache, Write, Writer};
use leat_plan::{Addresses, DRAINED, Resolver, SubscriptionPlan, channel_of, flow_of, is_closed};
use leat_platform::Backoff;
use leat_resources::kinds::SUBSCRIPTION;
use leat_resources::{Admitted, Key, Kind, Lookup, Role, kinds};
use parking_lot::Mutex;

use super::Leadership;
use crate::conditions::SINK_PROVIDED;
use crate::reports::Backlogs;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

type Group = Vec<Admitted>;

pub(crate) async fn supervise(
    cache: Cache,
    addresses: Arc<Addresses>,
    leadership: Leadership,
    backlogs: Arc<dyn Backlogs>,
) {
    let mut backoff = Backoff::default();
    let run = || run(&cache, &addresses, &leadership, &*backlogs);
    while AssertUnwindSafe(run()).catch_unwind().await.is_err() {
        backoff.wait().await;
    }
}

async fn run(
    cache: &Cache,
    addresses: &Addresses,
    leadership: &Leadership,
    backlogs: &dyn Backlogs,
) {
    loop {
        let sequence = cache.sequence();
        if cache.draining().is_empty() {
            let _ = cache.changes_after(sequence).await;
        } else if let Some(writer) = leadership.writer().filter(|_| flows_are_reconciled(cache)) {
            for group in groups(cache, addresses) {
                remove_if_drained(group, cache, backlogs, writer).await;
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Nothing is removed until every flow is reconciled. A flow marks its parts as draining a moment after it is
/// edited, and those parts may need resources that the same edit removed.
fn flows_are_reconciled(cache: &Cache) -> bool {
    let mut flows = Kind::with(Role::Flow).flat_map(|kind| cache.list(kind, None));
    flows.all(|flow| flow.status.observed_generation == flow.metadata.generation)
}

/// Returns the sets of resources that can be removed together. A resource may be in several.
fn groups(cache: &Cache, addresses: &Addresses) -> Vec<Group> {
    let mut together: BTreeMap<(Timestamp, Option<Key>), Group> = BTreeMap::new();
    let mut alone = Vec::new();
    let mut draining = cache.draining();
    draining.sort_by_key(|object| kinds::ALL.iter().position(|kind| *kind == object.kind));
    for object in draining {
        let Some(since) = object.metadata.deletion_timestamp else { continue };
        // A source whose sink is missing needs nothing in its group, and must not delay the group's
        // removal.
        if object.status.condition_state(SINK_PROVIDED).is_some_and(|provided| !provided.is_true())
        {
            alone.push(vec![object]);
            continue;
        }
        // Nothing needs a subscriber whose channel stays, so it also forms a group by itself.
        let channel = channel_of(&object, cache).filter(|key| cache.get(key).is_some());
        let has_left_its_channel = channel.is_some() && is_closed(&object, cache);
        if has_left_its_channel {
            alone.push(vec![object.clone()]);
        }
        // The steps that a flow has dropped are removed one by one, since later steps may wait for
        // each.
        let is_dropped = flow_of(&object, cache)
            .is_some_and(|flow| flow.metadata.deletion_timestamp != Some(since));
        let step =
            is_dropped.then(|| channel.filter(|_| !has_left_its_channel).unwrap_or(object.key()));
        together.entry((since, step)).or_default().push(object);
    }
    let together: Vec<_> = together.into_values().collect();
    let users = users_of(&together, cache, addresses);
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
fn users_of(groups: &[Group], cache: &Cache, addresses: &Addresses) -> Vec<HashSet<usize>> {
    let grouped =
        || groups.iter().zip(0..).flat_map(|(all, group)| all.iter().zip(std::iter::repeat(group)));
    let group_of: HashMap<Key, usize> =
        grouped().map(|(object, group)| (object.key(), group)).collect();
    let mut users = vec![HashSet::new(); groups.len()];
    for (object, group) in grouped().filter(|(object, _)| object.kind.has(Role::Subscriber)) {
        let reads = Reads { cache, keys: Mutex::default() };
        SubscriptionPlan::of(object, Resolver { lookup: &reads, addresses });
        // A plan reads another Subscription only to wait for it, which does not count as using it.
        let used = reads.keys.into_inner().into_iter().filter(|key| key.kind != &SUBSCRIPTION);
        used.filter_map(|key| group_of.get(&key)).for_each(|used| _ = users[*used].insert(group));
    }
    users
}

/// Notes which resources a plan is made from.
struct Reads<'a> {
    cache: &'a Cache,
    keys: Mutex<Vec<Key>>,
}

impl Lookup for Reads<'_> {
    fn get(&self, key: &Key) -> Option<Admitted> {
        self.keys.lock().push(key.clone());
        self.cache.get(key)
    }

    fn list(&self, kind: &'static Kind, namespace: Option<&str>) -> Vec<Admitted> {
        let all = self.cache.list(kind, namespace);
        self.keys.lock().extend(all.iter().map(|object| object.key()));
        all
    }
}

async fn remove_if_drained(
    mut group: Group,
    cache: &Cache,
    backlogs: &dyn Backlogs,
    writer: &dyn Writer,
) {
    // Some of the resources may have been removed with another group.
    group.retain(|object| cache.get(&object.key()).is_some());
    if group.is_empty() || !backlogs.is_drained(&group).await {
        return;
    }
    if backlogs.strands_dead_letters(&group).await {
        let mark = |object: &Admitted| Write::Metadata {
            object: object.object().clone(),
            labels: Vec::new(),
            annotations: vec![(DRAINED, "true".into())],
        };
        let unmarked = group.iter().filter(|object| object.annotation(DRAINED).is_none());
        let _ = writer.write(unmarked.map(mark).collect()).await;
        return;
    }
    // A reply may have arrived just after the check, so the channels are sealed and checked again.
    backlogs.seal(&group, true).await;
    let deletions =
        group.iter().map(|object| Write::DeleteDrained(object.object().clone())).collect();
    if backlogs.is_drained(&group).await && writer.write(deletions).await.is_ok() {
        group
            .iter()
            .for_each(|object| tracing::info!(resource = %object.key(), "drained and removed"));
    } else {
        backlogs.seal(&group, false).await;
    }
}
