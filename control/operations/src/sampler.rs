//! Samples the channels' counters for the console's charts.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_broker::inspect::Effort;
use leat_channel::LogError;
use leat_resources::Role;
use tokio::time::{sleep, timeout};

use crate::Operations;
use crate::activity::{INTERVAL, Sample};

const COUNTING_TIMEOUT: Duration = Duration::from_secs(2);

impl Operations {
    pub(crate) async fn record_activity(self: Arc<Self>) {
        // Each channel's and each subscriber's counters are followed by themselves, since they come and go.
        let (hasher, mut totals) = (RandomState::new(), HashMap::<u64, [u64; 3]>::new());
        // Counting a backlog costs reads, so a channel that had nothing waiting is left alone until its log grows.
        let mut empty_at = HashMap::new();
        while self.stop.run_until_cancelled(sleep(INTERVAL)).await.is_some() {
            let (at, earlier) = (Timestamp::now(), std::mem::take(&mut totals));
            let mut rise = |name: u64, now: [u64; 3]| {
                totals.insert(name, now);
                let before = earlier.get(&name).copied().unwrap_or_default();
                [0, 1, 2].map(|place| now[place].checked_sub(before[place]).unwrap_or(now[place]))
            };
            let mut latest = HashMap::<String, Sample>::new();
            let mut was_empty_at = std::mem::take(&mut empty_at);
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
                let count = async {
                    let (ends, mut counts) = (channel.log().known_ends().await?, [0, 0]);
                    if was_empty_at.remove(key).as_ref() != Some(&ends) {
                        let rows = open_channel.rows(Effort::Glance).await?;
                        counts = rows.iter().fold(counts, |[backlog, dead], row| {
                            [backlog + row.backlog.events, dead + row.dead]
                        });
                    }
                    empty_at.extend((counts == [0, 0]).then(|| (key.clone(), ends)));
                    Ok::<_, LogError>(counts)
                };
                match timeout(COUNTING_TIMEOUT, count).await {
                    Ok(Ok([backlog, dead])) => {
                        (sample.backlog, sample.dead) =
                            (sample.backlog + backlog, sample.dead + dead)
                    }
                    _ => sample.is_partial = true,
                }
                tokio::task::coop::consume_budget().await;
            }
            self.activity.add(at, latest);
        }
    }
}
