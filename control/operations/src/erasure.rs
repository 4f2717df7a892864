//! Removes the events that match from wherever Leat keeps them, and says what it cannot remove.

use std::collections::{BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_broker::Channel;
use leat_broker::inspect::{AttemptScan, DeadLetterScan, Query, Scan, Selection};
use leat_broker::repair::source_and_id;
use leat_channel::{
    DeadLetter, FailedDelivery, Failure, Fate, FateKind, Log, Offset, Record, Retention,
};
use leat_resources::Key;
use leat_resources::kinds::JOB_SINK;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::jobs::Job;
use crate::names::{short_name, subscriber_name};
use crate::open_channels::OpenChannel;
use crate::operations::Operations;
use crate::outcome::Outcome;
use crate::reporter::Reporter;
use crate::terms::Terms;
use crate::views::merged;

/// So many matches are gathered before they are erased, which bounds the memory.
const ROUND: usize = 200_000;
/// An event that was on its way from one channel to another is found by a later pass, which reads only the newest.
const MOST_PASSES: usize = 10;
const OVERLAP: Duration = Duration::from_secs(30);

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

struct Erasure<'a> {
    operations: &'a Operations,
    reporter: &'a Reporter,
    query: Query,
    is_dry_run: bool,
    /// A later pass reads only from this time on.
    since: Option<Timestamp>,
    hasher: RandomState,
    erased: Counts,
    remaining: Vec<Value>,
    stopped_jobs: BTreeSet<String>,
}

/// Matches in a log that cannot erase them.
#[derive(Default)]
struct Kept {
    count: u64,
    newest: Option<Timestamp>,
}

impl Operations {
    pub(crate) async fn erase(&self, request: Request, reporter: &Reporter) -> Outcome {
        if request.select.is_empty() {
            return Err("say what to erase, with --id, --filter, --data-filter or --text".into());
        }
        let _alone = self
            .erasing
            .try_lock()
            .map_err(|_| "a backup or an erasure is under way; try again after it")?;
        let (namespace, is_dry_run) = (request.namespace.as_deref(), request.dry_run);
        let (since, hasher, erased, remaining, stopped_jobs) = Default::default();
        let query = request.select.query()?;
        let mut erasure = Erasure {
            operations: self,
            reporter,
            query,
            is_dry_run,
            since,
            hasher,
            erased,
            remaining,
            stopped_jobs,
        };
        let outcome = erasure.run(namespace, request.channel.as_deref()).await;
        let Erasure { erased, remaining, stopped_jobs, .. } = erasure;
        if !is_dry_run {
            self.note_erasure(
                namespace,
                merged(json!(erased), json!({"complete": outcome.is_ok() && remaining.is_empty()})),
            )
            .await?;
        }
        outcome.map_err(|why| format!("{why}; some may have been erased, so run it again"))?;
        Ok(merged(json!(erased), json!({"remaining": remaining, "stoppedJobs": stopped_jobs})))
    }
}

impl Erasure<'_> {
    async fn run(&mut self, namespace: Option<&str>, within: Option<&str>) -> Outcome<()> {
        for pass in 1..=MOST_PASSES {
            let (before, began) = (self.erased, Timestamp::now());
            let (open_channels, deleted, closed) =
                self.operations.channels_to_search(namespace, within).await?;
            for OpenChannel { key, channel } in &open_channels {
                let erased = self.erase_in(key, channel.log(), Some(channel)).await;
                erased.map_err(|why| format!("{key}: {why}"))?;
            }
            for key in &deleted {
                if let Some(queue) = self.operations.queue(key).await? {
                    self.erase_in(key, &queue.log, None)
                        .await
                        .map_err(|why| format!("{key}: {why}"))?;
                }
            }
            for why in closed.into_iter().filter(|_| pass == 1) {
                self.note_remaining(None, format!("whatever is in {why}"), None);
            }
            if self.is_dry_run || self.erased == before {
                break;
            } else if pass == MOST_PASSES {
                self.note_remaining(
                    None,
                    "events that match keep arriving; stop their producer".into(),
                    None,
                );
            }
            self.since = began.checked_sub(OVERLAP).ok();
        }
        if let count @ 1.. = self.query.unjudged.get() {
            self.note_remaining(
                None,
                format!("{count} event(s) for which the data filter took too long"),
                None,
            );
        }
        if self.is_dry_run { Ok(()) } else { self.scrub().await }
    }

    async fn erase_in(
        &mut self,
        key: &Key,
        log: &Arc<dyn Log>,
        channel: Option<&Channel>,
    ) -> Outcome<()> {
        let (retention, before) = (log.retention().await, self.erased);
        let (mut kept, mut kept_attempts) = (Kept::default(), Kept::default());
        let mut scan = Scan::new(log.clone(), self.since, None).await?;
        let (total, mut letters) =
            (scan.left(), Some(DeadLetterScan::new(None, Selection::default())));
        while scan.left() > 0 || letters.is_some() {
            let (mut offsets, mut identities, mut purged) =
                (BTreeSet::new(), HashSet::new(), Vec::new());
            while offsets.len().max(identities.len()) < ROUND
                && let Some((_, records)) = scan.next().await?
            {
                self.go_on(total - scan.left(), total)?;
                for record in self.query.select(records).await {
                    identities.insert(self.hasher.hash_one(source_and_id(&record.event)));
                    if retention.is_some() {
                        kept.add(&record)
                    } else {
                        _ = offsets.insert(record.offset)
                    }
                }
            }
            while offsets.len() + purged.len() < ROUND
                && identities.len() < ROUND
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
                    identities.insert(self.hasher.hash_one(source_and_id(&event)));
                    // The sink's response may quote the event.
                    let failure = Failure {
                        response: String::new(),
                        ..Failure::clone(&failed_delivery.failure)
                    }
                    .into();
                    purged.push((
                        Some(number),
                        Fate::new(FateKind::Purged, FailedDelivery { failure, ..failed_delivery }),
                    ));
                }
            }
            // The history comes first, since only the event tells whether its data matches.
            if let Some(channel) = channel {
                self.erase_attempts(channel, &identities, None, &mut kept_attempts).await?;
            }
            let (counted, began) = ((offsets.len() as u64, purged.len() as u64), Timestamp::now());
            if !self.is_dry_run && counted != (0, 0) {
                if let Some(channel) = channel {
                    self.stop_jobs(key, channel).await?;
                }
                while !purged.is_empty() {
                    log.record_fates(purged.split_off(purged.len().saturating_sub(1024))).await?;
                }
                match channel.filter(|_| !offsets.is_empty()) {
                    Some(channel) => {
                        channel.erase(offsets).await?;
                        self.erase_attempts(
                            channel,
                            &identities,
                            began.checked_sub(OVERLAP).ok(),
                            &mut kept_attempts,
                        )
                        .await?;
                    }
                    None if retention.is_none() => log.erase(offsets.into()).await?,
                    None => {}
                }
            }
            self.erased.events += counted.0;
            self.erased.dead_letters += counted.1;
        }
        // An erasure that a crash has cut short may have left the bytes of its dead letters and fates.
        if !self.is_dry_run && retention.is_none() && self.since.is_none() && self.erased == before
        {
            log.erase(Arc::default()).await?;
        }
        if let (Some(retention), count @ 1..) =
            (&retention, self.erased.dead_letters - before.dead_letters)
        {
            self.note_remaining(
                Some(key),
                format!(
                    "the data of {count} purged dead letter(s), until {}",
                    retention.of_dead_letters
                ),
                None,
            );
        }
        if self.since.is_some() {
            return Ok(());
        }
        if let Some(retention) = retention {
            self.note_kept(
                key,
                kept,
                "event(s), of which those that wait are still delivered,",
                retention,
            );
        }
        if let Some(history) =
            channel.and_then(Channel::history).filter(|_| kept_attempts.count > 0)
            && let Some(log) = history.log().await?
            && let Some(retention) = log.retention().await
        {
            self.note_kept(
                key,
                kept_attempts,
                "recorded attempt(s), with their events' attributes,",
                retention,
            );
        }
        if let Some(count @ 1..) =
            self.operations.runtime.outbox(key).map(|outbox| outbox.state().waiting())
        {
            self.note_remaining(
                Some(key),
                format!("{count} event(s) that wait to enter its outbox, and cannot be searched"),
                None,
            );
        }
        if key.kind == &JOB_SINK && self.erased != before {
            self.note_remaining(
                Some(key),
                "the copies that its Jobs have, until those are deleted".into(),
                None,
            );
        }
        Ok(())
    }

    /// Erases the attempts whose attributes match, and those of the events with these identities.
    async fn erase_attempts(
        &mut self,
        channel: &Channel,
        identities: &HashSet<u64>,
        since: Option<Timestamp>,
        kept: &mut Kept,
    ) -> Outcome<()> {
        let Some((history, mut scan)) =
            channel.history().zip(AttemptScan::new(channel, since.or(self.since), None).await?)
        else {
            return Ok(());
        };
        let Some(log) = history.log().await? else { return Ok(()) };
        let (mut offsets, mut own) = (BTreeSet::<Offset>::new(), Kept::default());
        while let Some(page) = scan.next(|_| true).await? {
            let entries = page.into_iter().rev().map(|(_, entry)| entry);
            let (known, others): (Vec<_>, _) = entries.partition(|entry| {
                identities.contains(&self.hasher.hash_one(source_and_id(&entry.event)))
            });
            for entry in known.iter().chain(&self.query.select(others).await) {
                if log.is_shared() { own.add(entry) } else { _ = offsets.insert(entry.offset) }
            }
            if offsets.len() >= ROUND || (scan.left() == 0 && !offsets.is_empty()) {
                self.erased.attempts += offsets.len() as u64;
                let offsets = std::mem::take(&mut offsets);
                if !self.is_dry_run {
                    log.erase(offsets.into()).await?;
                }
            }
        }
        // Each round counts the entries whose attributes match again.
        *kept = Kept { count: kept.count.max(own.count), newest: kept.newest.max(own.newest) };
        Ok(())
    }

    /// A job has read ahead, and would send what is about to be erased.
    async fn stop_jobs(&mut self, key: &Key, channel: &Channel) -> Outcome<()> {
        for name in channel.subscribers().iter().map(|id| subscriber_name(key, id)) {
            if !self.operations.repairs.describe(&key.namespace, &name).is_empty() {
                self.operations.repairs.abandon(Job::Replay, &key.namespace, &name).await;
                self.operations.cancel_redrive(&key.namespace, &name).await?;
                self.stopped_jobs.insert(name);
            }
        }
        Ok(())
    }

    /// The sources' events have passed through the database of the resources, so that is written anew too.
    async fn scrub(&mut self) -> Outcome<()> {
        let runtime = &self.operations.runtime;
        for folder in runtime.providers.disk.scrub().await? {
            self.note_remaining(
                None,
                format!("whatever is in {}, until you delete that", folder.display()),
                None,
            );
        }
        let (done, rewritten) = oneshot::channel();
        runtime.local.with_database(Box::new(|database| drop(done.send(database.rewrite())))).await;
        Ok(rewritten
            .await?
            .map_err(|cause| format!("cannot write the database of the resources anew: {cause}"))?)
    }

    /// A client that has gone does not stop an erasure, which would leave it half done.
    fn go_on(&self, done: u64, total: u64) -> Outcome<()> {
        self.reporter.progress(done, total);
        let is_stopped =
            if self.is_dry_run { &self.reporter.cancellation } else { &self.operations.stop }
                .is_cancelled();
        if is_stopped { Err("the server is stopping".into()) } else { Ok(()) }
    }

    fn note_kept(
        &mut self,
        key: &Key,
        Kept { count, newest }: Kept,
        what: &str,
        Retention { place, time, condition, .. }: Retention,
    ) {
        let Some(newest) = newest else { return };
        let until = time.and_then(|time| newest.checked_add(time).ok());
        let end = until.map_or("with no known end".into(), |until| format!("until {until:.0}"));
        self.note_remaining(
            Some(key),
            format!("{count} {what} in {place}, {end}; {condition}"),
            until,
        );
    }

    fn note_remaining(&mut self, key: Option<&Key>, what: String, until: Option<Timestamp>) {
        let (namespace, channel) = key.map(|key| (&key.namespace, short_name(key))).unzip();
        self.remaining.push(
            json!({"namespace": namespace, "channel": channel, "what": what, "until": until}),
        );
    }
}

impl Kept {
    fn add(&mut self, record: &Record) {
        (self.count, self.newest) = (self.count + 1, self.newest.max(Some(record.stored_at)));
    }
}
