//! Removes the events that match from wherever Leat keeps them, and says what it cannot remove.

mod attempts;
pub(crate) mod notes;
mod remains;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_broker::Channel;
use leat_broker::inspect::{DeadLetterScan, Query, Scan, Selection};
use leat_channel::{DeadLetter, FailedDelivery, Failure, Fate, FateKind, Log, Offset};
use leat_event::Event;
use leat_resources::Key;
use leat_resources::kinds::JOB_SINK;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use self::attempts::{Identities, ROUND};
use self::remains::{Kept, Remains};
use crate::jobs::Job;
use crate::names::subscriber_name;
use crate::open_channels::OpenChannel;
use crate::operations::Operations;
use crate::outcome::Outcome;
use crate::reporter::Reporter;
use crate::terms::Terms;
use crate::views::{self, merged};

/// An event that was on its way from one channel to another is found by a later pass, which reads only the newest.
const MOST_PASSES: usize = 10;
const OVERLAP: Duration = Duration::from_secs(30);
const EXAMPLES: usize = 10;
const FATES_AT_ONCE: usize = 1024;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Request {
    namespace: Option<String>,
    channel: Option<String>,
    select: Terms,
    #[serde(default)]
    dry_run: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Counts {
    events: u64,
    dead_letters: u64,
    attempts: u64,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(flatten)]
    erased: Counts,
    remaining: Remains,
    stopped_jobs: BTreeSet<String>,
    /// Some of the matches of a dry run, by which the user can tell whether the filter is too wide.
    examples: Vec<Value>,
}

struct Erasure<'a> {
    operations: &'a Operations,
    reporter: &'a Reporter,
    query: Query,
    reads_data: bool,
    is_dry_run: bool,
    /// A later pass reads only from this time on.
    since: Option<Timestamp>,
    report: Report,
}

/// The matches in one channel that are erased together.
#[derive(Default)]
struct Round {
    offsets: BTreeSet<Offset>,
    identities: Identities,
    purged: Vec<(Option<u64>, Fate)>,
    /// The subscribers whose redrives and replays may have read them.
    subscribers: BTreeSet<String>,
}

impl Operations {
    pub(crate) async fn erase(&self, request: Request, reporter: &Reporter) -> Outcome {
        if request.select.is_empty() {
            return Err("say what to erase, with --id, --filter, --data-filter or --text".into());
        }
        let (namespace, is_dry_run) = (request.namespace.as_deref(), request.dry_run);
        let _alone = (!is_dry_run)
            .then(|| self.erasing.try_lock())
            .transpose()
            .map_err(|_| "a backup or an erasure is under way; try again after it")?;
        let (reads_data, query) = (request.select.has_data_filter(), request.select.query()?);
        let mut erasure = Erasure {
            operations: self,
            reporter,
            query,
            reads_data,
            is_dry_run,
            since: None,
            report: Report::default(),
        };
        let outcome = erasure.run(namespace, request.channel.as_deref()).await;
        let report = erasure.report;
        let is_begun = !is_dry_run && (outcome.is_ok() || report.erased != Counts::default());
        if is_begun {
            let is_complete = outcome.is_ok() && report.remaining.is_empty();
            self.note_erasure(
                namespace,
                merged(json!(report.erased), json!({"complete": is_complete})),
            )
            .await?;
        }
        outcome.map_err(|why| {
            if is_begun {
                format!("{why}; some have been erased, so run it again")
            } else {
                why.to_string()
            }
        })?;
        let uses_servers = self.runtime.settings.default_backend.is_shared
            || self.open_channels(namespace).iter().any(|open| open.channel.log().is_shared());
        let warning = "a channel that has been deleted is not searched on Kafka, NATS or RabbitMQ, where its topics or streams stay until you delete them";
        let warnings =
            Vec::from_iter((uses_servers && request.channel.is_none()).then_some(warning));
        Ok(merged(json!(report), json!({"warnings": warnings})))
    }
}

impl Erasure<'_> {
    async fn run(&mut self, namespace: Option<&str>, within: Option<&str>) -> Outcome<()> {
        for pass in 1..=MOST_PASSES {
            let (before, began) = (self.report.erased, Timestamp::now());
            let (open_channels, deleted, closed) =
                self.operations.channels_to_search(namespace, within).await?;
            if let Some(name) = namespace
                .filter(|_| pass == 1 && open_channels.len() + deleted.len() + closed.len() == 0)
            {
                return Err(
                    format!("the namespace {name} has no channel; check -n, or use -A").into()
                );
            }
            // One channel's trouble does not keep the event in the others.
            for OpenChannel { key, channel } in &open_channels {
                let erased = self.erase_in(key, channel.log(), Some(channel)).await;
                self.unless_erased(key, "whatever matches there", erased)?;
            }
            for key in &deleted {
                let erased = match self.operations.queue(key).await {
                    Ok(Some(queue)) => self.erase_in(key, &queue.log, None).await,
                    other => other.map(drop),
                };
                self.unless_erased(key, "whatever matches there", erased)?;
            }
            for why in closed {
                self.report.remaining.add(None, format!("whatever is in {why}"));
            }
            if self.is_dry_run || self.report.erased == before {
                break;
            } else if pass == MOST_PASSES {
                self.report
                    .remaining
                    .add(None, "events that match keep arriving; stop their producer");
            }
            self.since = began.checked_sub(OVERLAP).ok();
        }
        if let count @ 1.. = self.query.unjudged.get() {
            self.report
                .remaining
                .add(None, format!("{count} event(s) for which the data filter took too long"));
        }
        if self.is_dry_run { Ok(()) } else { self.scrub(namespace).await }
    }

    async fn erase_in(
        &mut self,
        key: &Key,
        log: &Arc<dyn Log>,
        channel: Option<&Channel>,
    ) -> Outcome<()> {
        let (retention, before) = (log.retention().await, self.report.erased);
        let (mut kept, mut kept_attempts) = (Kept::default(), Kept::default());
        let mut scan = Scan::new(log.clone(), self.since, None).await?;
        let (total, mut letters) =
            (scan.left(), Some(DeadLetterScan::new(None, Selection::default())));
        while scan.left() > 0 || letters.is_some() {
            let mut round = Round::default();
            while !round.is_full()
                && let Some((_, records)) = scan.next().await?
            {
                self.go_on(total - scan.left(), total)?;
                for record in self.query.select(records).await {
                    self.note_match(&record.event, &mut round);
                    if retention.is_some() {
                        kept.add(&record)
                    } else {
                        _ = round.offsets.insert(record.offset)
                    }
                }
            }
            while !round.is_full()
                && let Some(unread) = &mut letters
            {
                self.go_on(total, total)?;
                let Some(page) = unread.next(&**log).await? else {
                    letters = None;
                    break;
                };
                for (number, DeadLetter { event, failed_delivery }) in
                    self.query.select_letters(page).await
                {
                    self.note_match(&event, &mut round);
                    round.subscribers.insert(subscriber_name(key, &failed_delivery.subscriber));
                    // The sink's response may quote the event.
                    let failure = Failure {
                        response: String::new(),
                        ..Failure::clone(&failed_delivery.failure)
                    }
                    .into();
                    round.purged.push((
                        Some(number),
                        Fate::new(FateKind::Purged, FailedDelivery { failure, ..failed_delivery }),
                    ));
                }
            }
            self.erase_round(key, (log, channel), round, &mut kept_attempts).await?;
        }
        // An erasure that a crash has cut short may have left the bytes of its dead letters and fates.
        if !self.is_dry_run
            && retention.is_none()
            && self.since.is_none()
            && self.report.erased == before
        {
            log.erase(Arc::default()).await?;
        }
        let (is_found, remaining) = (self.report.erased != before, &mut self.report.remaining);
        if let (Some(retention), count @ 1..) =
            (&retention, self.report.erased.dead_letters - before.dead_letters)
        {
            remaining.add(Some(key), format!("the data of {count} purged dead letter(s), until {}; a redrive on another replica may still send them", retention.of_dead_letters));
        }
        if self.since.is_some() {
            return Ok(());
        }
        let cluster = self.operations.runtime.settings.addresses.cluster.as_ref();
        if let Some(retention) = retention {
            remaining.add_kept(
                key,
                kept,
                "event(s), of which those that wait are still delivered,",
                retention,
            );
        } else if cluster.is_some_and(|cluster| cluster.is_replicated) {
            remaining.add(Some(key), "whatever the other replicas keep of it, until they stop");
        }
        if let Some(count @ 1..) =
            self.operations.runtime.outbox(key).map(|outbox| outbox.state().waiting())
        {
            remaining.add(
                Some(key),
                format!("{count} event(s) that wait to enter its outbox, and cannot be searched"),
            );
        }
        if key.kind == &JOB_SINK && is_found {
            remaining.add(Some(key), "the copies that its Jobs have, until those are deleted");
        }
        let Some(channel) = channel else { return Ok(()) };
        let noted = self.note_attempts(key, channel, kept_attempts).await;
        self.unless_erased(key, "its history", noted)
    }

    async fn erase_round(
        &mut self,
        key: &Key,
        (log, channel): (&Arc<dyn Log>, Option<&Channel>),
        Round { offsets, identities, mut purged, mut subscribers }: Round,
        kept_attempts: &mut Kept,
    ) -> Outcome<()> {
        // The history comes first, since only the event tells whether its data matches.
        self.erase_attempts(key, channel, (&identities, self.since), kept_attempts).await?;
        let (events, dead_letters, began) =
            (offsets.len() as u64, purged.len() as u64, Timestamp::now());
        if !self.is_dry_run && events + dead_letters > 0 {
            if events > 0 {
                subscribers.extend(
                    channel
                        .iter()
                        .flat_map(|channel| channel.subscribers())
                        .map(|id| subscriber_name(key, &id)),
                );
            }
            self.stop_jobs(key, &subscribers).await?;
            while !purged.is_empty() {
                log.record_fates(purged.split_off(purged.len().saturating_sub(FATES_AT_ONCE)))
                    .await?;
            }
            match channel.filter(|_| events > 0) {
                Some(channel) => channel.erase(offsets).await?,
                None if !log.is_shared() => log.erase(offsets.into()).await?,
                None => {}
            }
            // A job may have begun meanwhile, and attempts may have ended.
            self.stop_jobs(key, &subscribers).await?;
            self.erase_attempts(
                key,
                channel,
                (&identities, began.checked_sub(OVERLAP).ok()),
                kept_attempts,
            )
            .await?;
        }
        self.report.erased.events += events;
        self.report.erased.dead_letters += dead_letters;
        Ok(())
    }

    async fn erase_attempts(
        &mut self,
        key: &Key,
        channel: Option<&Channel>,
        (identities, since): (&Identities, Option<Timestamp>),
        kept: &mut Kept,
    ) -> Outcome<()> {
        let Some(channel) = channel else { return Ok(()) };
        let erased =
            attempts::erase(channel, (&self.query, identities), since, self.is_dry_run).await;
        let erased = erased.map(|(count, own)| {
            self.report.erased.attempts += count;
            // Each round counts the entries that match by themselves again.
            *kept = Kept { count: kept.count.max(own.count), newest: kept.newest.max(own.newest) };
        });
        self.unless_erased(key, "its history", erased)
    }

    async fn note_attempts(&mut self, key: &Key, channel: &Channel, kept: Kept) -> Outcome<()> {
        if let Some(history) = channel.history().filter(|_| kept.count > 0)
            && let Some(log) = history.log().await?
            && let Some(retention) = log.retention().await
        {
            self.report.remaining.add_kept(
                key,
                kept,
                "recorded attempt(s), with their events' attributes,",
                retention,
            );
        }
        if self.reads_data
            && let count @ 1.. = attempts::count_orphans(channel).await?
        {
            self.report.remaining.add(Some(key), format!("{count} recorded attempt(s) that a data filter cannot judge, since their events are gone; erase by --filter or --text too"));
        }
        Ok(())
    }

    /// A job has read ahead, and would send what is erased.
    async fn stop_jobs(&mut self, key: &Key, subscribers: &BTreeSet<String>) -> Outcome<()> {
        for name in subscribers {
            if !self.operations.repairs.describe(&key.namespace, name).is_empty() {
                self.operations.repairs.abandon(Job::Replay, &key.namespace, name).await;
                self.operations.cancel_redrive(&key.namespace, name).await?;
                self.report.stopped_jobs.insert(name.clone());
            }
        }
        Ok(())
    }

    /// This is done even if nothing has matched, since an event that has expired may still be in the journal or in a
    /// database's free pages. The sources' events have passed through the database of the resources.
    async fn scrub(&mut self, namespace: Option<&str>) -> Outcome<()> {
        let runtime = &self.operations.runtime;
        for folder in runtime.providers.disk.scrub(namespace).await? {
            self.report
                .remaining
                .add(None, format!("whatever is in {}, until you delete that", folder.display()));
        }
        let (done, rewritten) = oneshot::channel();
        runtime.local.with_database(Box::new(|database| drop(done.send(database.rewrite())))).await;
        Ok(rewritten
            .await?
            .map_err(|cause| format!("cannot write the database of the resources anew: {cause}"))?)
    }

    fn note_match(&mut self, event: &Event, round: &mut Round) {
        round.identities.add(event);
        if self.is_dry_run && self.report.examples.len() < EXAMPLES {
            let example = merged(views::identity(event), json!({"subject": event.text("subject")}));
            if !self.report.examples.contains(&example) {
                self.report.examples.push(example);
            }
        }
    }

    /// Turns a failure into something that remains, unless the erasure is to stop.
    fn unless_erased(&mut self, key: &Key, what: &str, erased: Outcome<()>) -> Outcome<()> {
        if let Err(why) = erased {
            self.check_stop()?;
            self.report
                .remaining
                .add(Some(key), format!("{what}: {why}; run it again once that is mended"));
        }
        Ok(())
    }

    fn go_on(&self, done: u64, total: u64) -> Outcome<()> {
        self.reporter.progress(done, total);
        self.check_stop()
    }

    /// A client that has gone does not stop an erasure, which would leave it half done.
    fn check_stop(&self) -> Outcome<()> {
        let stop =
            if self.is_dry_run { &self.reporter.cancellation } else { &self.operations.stop };
        if stop.is_cancelled() { Err("the server is stopping".into()) } else { Ok(()) }
    }
}

impl Round {
    fn is_full(&self) -> bool {
        self.offsets.len() + self.purged.len() >= ROUND || self.identities.is_full()
    }
}
