//! Keeps the last hour's counts of events for each namespace, in memory, for the console's charts.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_resources::Role;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::Operations;

const INTERVAL: Duration = Duration::from_secs(10);
const SPAN: Duration = Duration::from_secs(3600);

/// What was counted in the interval that ended at `at`.
#[derive(Debug, Default, Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
struct Sample {
    at: Timestamp,
    stored: u64,
    delivered: u64,
    failed: u64,
    given_up: u64,
}

/// An interval in which nothing happened has no sample.
pub(crate) struct Activity {
    since: Timestamp,
    samples: Mutex<HashMap<String, VecDeque<Sample>>>,
}

impl Activity {
    pub fn new() -> Self {
        Self { since: Timestamp::now(), samples: Mutex::default() }
    }

    pub fn of(&self, namespace: &str) -> Value {
        let samples = self.samples.lock().get(namespace).cloned().unwrap_or_default();
        json!({"since": self.since, "now": Timestamp::now(), "seconds": INTERVAL.as_secs(), "samples": samples})
    }
}

impl Operations {
    pub(crate) async fn record_activity(self: Arc<Self>) {
        // Each channel's and each subscriber's counters are followed by themselves, since they come and go.
        let (hasher, mut totals) = (RandomState::new(), HashMap::<u64, [u64; 3]>::new());
        while self.stop.run_until_cancelled(sleep(INTERVAL)).await.is_some() {
            let (at, earlier) = (Timestamp::now(), std::mem::take(&mut totals));
            let mut rise = |name: u64, now: [u64; 3]| {
                totals.insert(name, now);
                let before = earlier.get(&name).copied().unwrap_or_default();
                [0, 1, 2].map(|place| now[place].checked_sub(before[place]).unwrap_or(now[place]))
            };
            let mut latest = HashMap::<String, Sample>::new();
            for open_channel in self.open_channels(None) {
                let (key, channel) = (&open_channel.key, &open_channel.channel);
                let sample = latest
                    .entry(key.namespace.clone())
                    .or_insert(Sample { at, ..Sample::default() });
                // An event that passes through a source's outbox into a channel is counted only there.
                let (stats, is_source) = (&channel.ingress_stats, key.kind.has(Role::Source));
                let stored = rise(
                    hasher.hash_one(key),
                    [stats.from_producers.get(), stats.from_within.get(), 0],
                );
                sample.stored += if is_source { 0 } else { stored.iter().sum() };
                for subscriber in
                    channel.subscribers().iter().filter_map(|id| channel.subscriber(id))
                {
                    let metrics = &subscriber.metrics;
                    let given_up =
                        metrics.dead_lettered.get() + metrics.sent_to_dead_letter_sink.get();
                    let counters = [metrics.delivered.get(), metrics.failed.get(), given_up];
                    let [delivered, failed, given_up] =
                        rise(hasher.hash_one((key, subscriber.id())), counters);
                    let is_on_its_way = is_source && subscriber.route().subscriber.is_channel();
                    sample.delivered += if is_on_its_way { 0 } else { delivered };
                    sample.failed += failed;
                    sample.given_up += given_up;
                }
                tokio::task::coop::consume_budget().await;
            }
            latest.retain(|_, sample| {
                sample.stored + sample.delivered + sample.failed + sample.given_up > 0
            });
            let mut all = self.activity.samples.lock();
            for (namespace, sample) in latest {
                all.entry(namespace).or_default().push_back(sample);
            }
            all.retain(|_, samples| {
                samples.retain(|sample| at.duration_since(sample.at).unsigned_abs() < SPAN);
                !samples.is_empty()
            });
        }
    }
}
