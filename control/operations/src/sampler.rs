//! Samples the channels' counters for the console's charts.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use jiff::Timestamp;
use leat_resources::Role;
use tokio::time::sleep;

use crate::Operations;
use crate::activity::{INTERVAL, Sample};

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
            self.activity.add(at, latest);
        }
    }
}
