//! The Prometheus metrics. Every label value comes from a resource or a fixed list, so the number
//! of series is bounded.

use leat_broker::inspect::Effort;
use leat_broker::processors::Work;
use leat_plan::path_of;
use leat_platform::memory;
use leat_resources::kinds::serving::labels;
use leat_resources::kinds::{self, REVISION};
use leat_resources::{Kind, Lookup, Role};

use crate::Operations;
use crate::names::short_name;
use crate::open_channels::OpenChannel;
use crate::prometheus::{Families, Labels};
use crate::status::Row;

impl Families {
    fn add_channel(&mut self, OpenChannel { channel, .. }: &OpenChannel, labels: Labels<'_>) {
        let stats = &channel.ingress_stats;
        for (origin, counter) in
            [("producer", &stats.from_producers), ("internal", &stats.from_within)]
        {
            self.add(
                "events_stored_total",
                "Events that were stored.",
                &[labels, &[("origin", origin)]].concat(),
                counter.get(),
            );
        }
        self.add(
            "events_refused_total",
            "Events that a channel could not store.",
            labels,
            stats.refused.get(),
        );
        self.add(
            "events_unmatched_total",
            "Events that no subscriber wanted.",
            labels,
            channel.unmatched(),
        );
        self.add(
            "events_repeated_total",
            "Repeats that dedup-window dropped.",
            labels,
            stats.repeats.get(),
        );
        if channel.log().is_shared() {
            let help = "Problems with parts of its storage; `leat doctor` lists them.";
            self.add("channel_warnings", help, labels, channel.warnings().len() as u64);
        }
        let Some(usage) = channel.log().usage() else { return };
        if let Some(folder) = usage.folder {
            self.add("total_held_bytes", "What all sled channels cannot delete.", &[], folder.held);
            self.add(
                "total_limit_bytes",
                "The held bytes at which all refuse producers.",
                &[],
                folder.ceiling,
            );
        }
        for (name, help, bytes) in [
            ("channel_bytes", "The disk or memory that events take.", usage.events),
            ("channel_held_bytes", "The part of that which undelivered events hold.", usage.held),
            (
                "channel_limit_bytes",
                "The held bytes at which producers are refused.",
                usage.ceiling,
            ),
            ("dead_letter_bytes", "The disk or memory that dead letters take.", usage.dead_letters),
            (
                "dead_letter_limit_bytes",
                "The most that dead letters may take.",
                usage.dead_letter_quota,
            ),
        ] {
            self.add(name, help, labels, bytes);
        }
    }

    fn add_subscriber(
        &mut self,
        OpenChannel { channel, .. }: &OpenChannel,
        row: &Row,
        labels: Labels<'_>,
    ) {
        self.add("dead_letters", "Letters in the built-in queue.", labels, row.dead);
        let Some(subscriber) = &row.subscriber else { return };
        let (metrics, backlog) = (&subscriber.metrics, &row.backlog);
        let errors = channel.filter(subscriber.id()).map_or(0, |filter| filter.evaluation_errors());
        for (name, help, value) in [
            (
                "events_matched_total",
                "Events that were taken up for delivery.",
                metrics.matched.get(),
            ),
            ("filter_errors_total", "Events on which the filter failed.", errors),
            ("retries_total", "Attempts after an event's first.", metrics.retries.get()),
            (
                "backlog_events",
                "Events that are not settled; a long backlog is estimated.",
                backlog.events,
            ),
            ("in_flight_events", "First attempts under way.", backlog.in_flight),
            ("retrying_events", "Events that have failed and are tried again.", backlog.retrying),
            ("delayed_events", "Events that are parked until they are due.", backlog.delayed),
            ("events_dropped_total", "Events that a transform has dropped.", metrics.dropped.get()),
        ] {
            self.add(name, help, labels, value);
        }
        let age = backlog
            .due_since
            .map_or(0.0, |due| jiff::Timestamp::now().duration_since(due).as_secs_f64().max(0.0));
        self.add_seconds(
            "backlog_age_seconds",
            "How long the oldest event that is not settled has been due.",
            labels,
            age,
        );
        let stall = channel.stall(subscriber.id());
        let reason = stall.as_ref().map_or("", |stall| stall.reason.name());
        self.add(
            "stalled",
            "Whether nothing of the backlog has been settled for 30 s.",
            &[labels, &[("reason", reason)]].concat(),
            u64::from(stall.is_some()),
        );
        if channel.log().is_shared() {
            self.add(
                "subscriber_warnings",
                "Problems with its consumer group; `leat doctor` lists them.",
                labels,
                u64::from(channel.log().subscriber_warning(subscriber.id()).is_some()),
            );
            self.add(
                "kafka_lag_offsets",
                "Offsets from the oldest unsettled one to the ends.",
                labels,
                backlog.lag,
            );
        }
        for (outcome, counter) in [("delivered", &metrics.delivered), ("failed", &metrics.failed)] {
            self.add(
                "deliveries_total",
                "Attempts, by how they ended.",
                &[labels, &[("outcome", outcome)]].concat(),
                counter.get(),
            );
        }
        for (to, counter) in
            [("sink", &metrics.sent_to_dead_letter_sink), ("queue", &metrics.dead_lettered)]
        {
            self.add(
                "dead_lettered_total",
                "Events that were given up.",
                &[labels, &[("to", to)]].concat(),
                counter.get(),
            );
        }
        self.add_histogram(
            "delivery_duration_seconds",
            "The time of one attempt.",
            labels,
            &metrics.attempt_time,
        );
        self.add_histogram(
            "event_latency_seconds",
            "From being stored until being delivered.",
            labels,
            &metrics.latency,
        );
    }
}

impl Operations {
    pub async fn metrics(&self) -> String {
        let (mut all, answers) = (Families::default(), &self.runtime.plane.answers);
        if let Some(host) = &self.runtime.host {
            all.add(
                "cluster_connected",
                "Whether this replica follows the API server.",
                &[],
                host.is_live().into(),
            );
            all.add(
                "cluster_leader",
                "Whether this replica holds the Lease.",
                &[],
                (*host.leadership().borrow()).into(),
            );
        }
        for (status, count) in answers.by_status() {
            all.add(
                "ingress_requests_total",
                "Requests to ingress, by status.",
                &[("code", &status.to_string())],
                count,
            );
        }
        all.add_histogram(
            "ingress_duration_seconds",
            "The time to answer a producer.",
            &[],
            &answers.time,
        );
        for open_channel in self.open_channels(None) {
            let name = short_name(&open_channel.key);
            let labels: Labels<'_> =
                &[("namespace", &open_channel.key.namespace), ("channel", &name)];
            all.add_channel(&open_channel, labels);
            let spool = self.runtime.outbox(&open_channel.key).map(|outbox| outbox.state());
            if let Some(spool) = &spool {
                let help = "Events that wait to enter a source's outbox.";
                all.add("source_waiting_events", help, labels, spool.waiting());
            }
            let rows = open_channel.rows(Effort::Quick).await;
            let is_up = rows.is_ok() && open_channel.channel.ingress_stats.failure().is_none();
            all.add("channel_up", "Whether its storage works.", labels, u64::from(is_up));
            // Losses are read last, since counting the backlogs may just have discovered one.
            let mut losses = open_channel.channel.log().losses().await;
            losses.extend(spool.and_then(|spool| spool.loss));
            all.add(
                "losses",
                "Losses of stored data that are not acknowledged.",
                labels,
                losses.len() as u64,
            );
            let records = losses.iter().fold(0, |sum, loss| loss.records.saturating_add(sum));
            all.add(
                "lost_records",
                "The events and dead letters known to be in them.",
                labels,
                records,
            );
            for row in rows.unwrap_or_default() {
                all.add_subscriber(
                    &open_channel,
                    &row,
                    &[labels, &[("subscriber", &row.name)]].concat(),
                );
            }
            tokio::task::yield_now().await;
        }
        self.add_revisions(&mut all);
        self.add_processors(&mut all);
        for pool in memory::POOLS {
            let labels = &[("use", pool.name)];
            all.add("memory_bytes", "The memory budget in use.", labels, pool.used() as u64);
            all.add("memory_limit_bytes", "Its share of the budget.", labels, pool.limit() as u64);
        }
        for kind in kinds::ALL.iter().filter(|kind| !kind.is_transient && **kind != &REVISION) {
            let objects = self.cache.list(kind, None);
            let conditions: Vec<_> =
                objects.iter().filter_map(|object| object.status.ready()).collect();
            if !conditions.is_empty() {
                let failing = conditions.iter().filter(|ready| !ready.is_true()).count();
                all.add(
                    "resources_not_ready",
                    "Resources that are not Ready.",
                    &[("kind", kind.name)],
                    failing as u64,
                );
            }
        }
        all.into_text()
    }

    fn add_processors(&self, all: &mut Families) {
        for key in Kind::with(Role::Processor)
            .flat_map(|kind| self.cache.list(kind, None))
            .map(|object| object.key())
        {
            let Some(processor) = self.runtime.plane.processor(&path_of(&key)) else { continue };
            let (name, counts) = (short_name(&key), &processor.counts);
            let labels: Labels<'_> = &[("namespace", &key.namespace), ("resource", &name)];
            for (outcome, counter) in [
                ("accepted", &counts.accepted),
                ("dropped", &counts.dropped),
                ("failed", &counts.failed),
            ] {
                let help = "Events that a resource which stores none has handled.";
                all.add(
                    "processed_events_total",
                    help,
                    &[labels, &[("outcome", outcome)]].concat(),
                    counter.get(),
                );
            }
            if let Work::Pull(sink, _) = &processor.work {
                let (leases, polls) = sink.activity();
                all.add("pull_leases", "Events that consumers have leased.", labels, leases as u64);
                all.add(
                    "pull_requests_waiting",
                    "Consumers that wait for an event.",
                    labels,
                    polls as u64,
                );
            }
        }
    }

    fn add_revisions(&self, all: &mut Families) {
        for revision in self.cache.list(&REVISION, None) {
            let (key, status) = (revision.key(), &revision.status);
            let Some(workload) = self.runtime.serving.workload(&key.to_string()) else { continue };
            let labels: Labels<'_> = &[
                ("namespace", &key.namespace),
                ("configuration", revision.label(labels::CONFIGURATION)),
                ("revision", &key.name),
            ];
            let (requests, errors) = workload.request_counts();
            all.add(
                "revision_replicas",
                "Instances that are ready.",
                labels,
                status.number("actualReplicas"),
            );
            all.add(
                "revision_desired_replicas",
                "Instances that are wanted.",
                labels,
                status.number("desiredReplicas"),
            );
            all.add(
                "revision_requests_total",
                "Requests and events that it was given.",
                labels,
                requests,
            );
            all.add("revision_errors_total", "Those that got a 5xx or no answer.", labels, errors);
            all.add_histogram(
                "cold_start_seconds",
                "From a wake-up until an instance is ready.",
                labels,
                &workload.cold_starts,
            );
        }
    }
}
