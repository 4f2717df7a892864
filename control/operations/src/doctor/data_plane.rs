//! Checks that events can be stored, are being produced, and can be delivered.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use leat_broker::inspect::Effort;
use leat_channel::Loss;
use leat_dispatcher::Target;
use leat_resources::Lookup;
use leat_resources::settings::PAUSED;
use leat_resources::{Key, Kind, Role};
use tokio::time::timeout;

use super::subscribers::{Unreachable, deliveries};
use super::{Finding, Operations, command, short_name};
use crate::open_channels::OpenChannel;
use crate::status::Row;
use leat_plan::{Address, channel_name, channel_of, flow_of};

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const CONCURRENT_PROBES: usize = 32;
/// A quota is reported as nearly full once this share of it is used.
const NEARLY_FULL: f64 = 0.75;

impl Operations {
    pub(super) async fn examine_data_plane(&self, namespace: Option<&str>) -> Vec<Finding> {
        let (open_channels, mut findings) = (self.open_channels(namespace), Vec::new());
        let unreachable = probe(&open_channels).await;
        for open_channel in &open_channels {
            findings.extend(
                storage_findings(open_channel).into_iter().chain(self.examine_source(open_channel)),
            );
            match open_channel.rows(Effort::Quick).await {
                Ok(rows) => findings.extend(rows.iter().flat_map(|row| {
                    deliveries(
                        open_channel,
                        row,
                        &self.paused_resource(open_channel, row),
                        &unreachable,
                    )
                })),
                Err(why) => findings.push(Finding::data(
                    &open_channel.key,
                    "channel",
                    why.to_string(),
                    "mend its storage; Leat goes on by itself",
                )),
            }
            // Losses are read last, since counting the backlogs may just have discovered one.
            let log = open_channel.channel.log();
            findings.extend(losses(&open_channel.key, log.losses().await, log.is_shared()));
        }
        findings.extend(self.volatile_hops(namespace));
        for key in self.deleted_channels(namespace).await {
            findings.extend(losses(
                &key,
                self.runtime.providers.disk.losses(&channel_name(&key)).await,
                false,
            ));
            let next = format!(
                "see {}, then export or purge them",
                command("dlq list", &short_name(&key), &key.namespace)
            );
            findings.push(Finding::data(
                &key,
                "deadLetters",
                "it was deleted, and has left dead letters",
                next,
            ));
        }
        findings
    }

    /// Names the resource to resume if the row's subscriber is paused: its flow if that is paused,
    /// and otherwise the subscriber itself.
    fn paused_resource(&self, open_channel: &OpenChannel, row: &Row) -> String {
        let part = self.named(Role::Subscriber, &open_channel.key.namespace, &row.name);
        let flow = part
            .and_then(|part| flow_of(&part, &self.cache))
            .filter(|flow| flow.setting(&PAUSED) == Some(true));
        flow.map_or(row.name.clone(), |flow| short_name(&flow.key()))
    }

    fn volatile_hops(&self, namespace: Option<&str>) -> Vec<Finding> {
        let is_volatile =
            |key: &Key| self.runtime.channel(key).map(|channel| channel.is_volatile());
        let mut findings = Vec::new();
        for subscriber in
            Kind::with(Role::Subscriber).flat_map(|kind| self.cache.list(kind, namespace))
        {
            let Some(from) =
                channel_of(&subscriber, &self.cache).filter(|key| is_volatile(key) == Some(false))
            else {
                continue;
            };
            for (_, address) in self.destinations(&subscriber) {
                if let Ok(Address::Internal { endpoint, .. }) = address
                    && is_volatile(&endpoint) == Some(true)
                {
                    let cause = format!(
                        "it leads from the durable {from} to {endpoint}, which loses its events in a crash"
                    );
                    findings.push(Finding::data(
                        &subscriber.key(),
                        "volatile",
                        cause,
                        "make that one with leat.dev/channel: sled",
                    ));
                }
            }
        }
        findings
    }
}

/// Opens a connection to each address, once.
async fn probe(open_channels: &[OpenChannel]) -> Unreachable {
    let mut targets = HashMap::new();
    for OpenChannel { channel, .. } in open_channels {
        for route in
            channel.subscribers().iter().filter_map(|id| Some(channel.subscriber(id)?.route()))
        {
            let others = [route.reply, route.dead_letter_sink].into_iter().flatten();
            let all = others
                .map(|target| (target, false))
                .chain([(route.subscriber, route.controls.is_external)]);
            // A target without an address makes its resource not Ready, and that finding says more.
            targets.extend(
                all.filter(|(target, _)| !target.address().is_empty()).map(
                    |(target, is_external)| ((target.address().to_owned(), is_external), target),
                ),
            );
        }
    }
    let probes: Vec<_> = targets.into_iter().map(try_to_reach).collect();
    let results: Vec<_> = stream::iter(probes).buffer_unordered(CONCURRENT_PROBES).collect().await;
    results.into_iter().flatten().collect()
}

async fn try_to_reach<K>((key, target): (K, Arc<dyn Target>)) -> Option<(K, String)> {
    let late = |_| Err(format!("no connection within {PROBE_TIMEOUT:?}"));
    Some((key, timeout(PROBE_TIMEOUT, target.probe()).await.unwrap_or_else(late).err()?))
}

fn losses(key: &Key, all: Vec<Loss>, is_shared: bool) -> impl Iterator<Item = Finding> {
    let remedy = if is_shared {
        "check the server and its retention, and"
    } else {
        "check the disk; restore a backup, or"
    };
    let next = format!(
        "{remedy} have the producers send them again; {} ends this report",
        command("doctor", "--acknowledge", &key.namespace)
    );
    all.into_iter().map(move |Loss { cause, noticed_at, .. }| {
        Finding::data(key, "loss", format!("{cause} (noticed at {noticed_at:.0})"), next.clone())
    })
}

fn storage_findings(OpenChannel { key, channel }: &OpenChannel) -> Vec<Finding> {
    let mut findings = Vec::from_iter(channel.ingress_stats.failure().map(|why| {
        Finding::data(
            key,
            "storage",
            format!("it refuses events: {why}"),
            "mend its storage; Leat goes on by itself",
        )
    }));
    let warnings = channel.warnings().into_iter();
    findings
        .extend(warnings.map(|warning| Finding::data(key, "storage", warning.cause, warning.next)));
    let Some(usage) = channel.log().usage() else { return findings };
    let flag =
        |disk_flag: &'static str| if channel.is_volatile() { "--memory-quota" } else { disk_flag };
    let of_folder = usage.folder.map(|folder| {
        let next = "this channel holds the most; see `leat status -A`, or raise --total-disk-quota";
        (
            "quota",
            "the undelivered events and dead letters of all channels",
            folder.held,
            folder.ceiling,
            next.into(),
        )
    });
    for (check, what, used, limit, next) in [
        (
            "quota",
            "undelivered events",
            usage.held,
            usage.ceiling,
            format!("see who holds them with `leat status`, or raise {}", flag("--disk-quota")),
        ),
        (
            "deadLetterQuota",
            "dead letters",
            usage.dead_letters,
            usage.dead_letter_quota,
            format!("redrive or purge them, or raise {}", flag("--dead-letter-quota")),
        ),
    ]
    .into_iter()
    .chain(of_folder)
    {
        let share = used as f64 / limit as f64;
        let cause = format!(
            "{what} take {:.0}% of the {limit} bytes at which more are refused",
            share * 100.0
        );
        findings.extend((share >= NEARLY_FULL).then(|| Finding::data(key, check, cause, next)));
    }
    findings
}
