//! Erases from a channel's history.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};

use jiff::Timestamp;
use leat_broker::Channel;
use leat_broker::inspect::{AttemptScan, Query, Scan};
use leat_broker::repair::source_and_id;
use leat_channel::{Offset, Partition, Record};
use leat_dispatcher::{Attempt, AttemptKind};
use leat_event::Event;

use super::remains::Kept;
use crate::outcome::Outcome;

/// So many matches are gathered before they are erased, which bounds the memory.
pub(super) const ROUND: usize = 200_000;

/// Events, by a hash of their source and id.
#[derive(Debug, Default)]
pub(super) struct Identities(RandomState, HashSet<u64>);

impl Identities {
    pub fn add(&mut self, event: &Event) {
        self.1.insert(self.0.hash_one(source_and_id(event)));
    }

    pub fn is_full(&self) -> bool {
        self.1.len() >= ROUND
    }

    fn has(&self, event: &Event) -> bool {
        self.1.contains(&self.0.hash_one(source_and_id(event)))
    }
}

/// Erases the attempts that match by themselves, and those of these events. Returns how many it has erased, and those
/// that the log cannot erase.
pub(super) async fn erase(
    channel: &Channel,
    (query, identities): (&Query, &Identities),
    since: Option<Timestamp>,
    is_dry_run: bool,
) -> Outcome<(u64, Kept)> {
    let (mut erased, mut kept, mut offsets) = (0, Kept::default(), BTreeSet::new());
    if let Some(history) = channel.history()
        && let Some(log) = history.log().await?
        && let Some(mut scan) = AttemptScan::new(channel, since, None).await?
    {
        while let Some(page) = scan.next(|_| true).await? {
            let entries = page.into_iter().rev().map(|(attempt, entry)| match query.text {
                Some(_) => with_failure(entry, &attempt),
                None => entry,
            });
            let (known, others): (Vec<_>, _) =
                entries.partition(|entry| identities.has(&entry.event));
            for entry in known.iter().chain(&query.select(others).await) {
                if log.is_shared() { kept.add(entry) } else { _ = offsets.insert(entry.offset) }
            }
            if offsets.len() >= ROUND || (scan.left() == 0 && !offsets.is_empty()) {
                erased += offsets.len() as u64;
                let offsets = std::mem::take(&mut offsets);
                if !is_dry_run {
                    log.erase(offsets.into()).await?;
                }
            }
        }
    }
    Ok((erased, kept))
}

/// What the sink has answered may quote the event, and outlast it.
fn with_failure(entry: Record, attempt: &Attempt) -> Record {
    let Some(failure) = &attempt.failure else { return entry };

    let text = [failure.message.as_bytes(), b"\n", &failure.decoded_response()].concat();
    Record { event: entry.event.clone().with_data(text), ..entry }
}

/// Counts the attempts that tell more of their event than its identity, and whose event has left the channel.
pub(super) async fn count_orphans(channel: &Channel) -> Outcome<u64> {
    let Some(mut attempts) = AttemptScan::new(channel, None, None).await? else { return Ok(0) };
    // Each run of offsets has its end under its start. Past the bound, a run takes in the gap before the next.
    let mut runs = BTreeMap::<(Partition, Offset), Offset>::new();
    let mut events = Scan::new(channel.log().clone(), None, None).await?;
    while let Some((partition, records)) = events.next().await? {
        for offset in records.iter().map(|record| record.offset) {
            let is_full = runs.len() >= ROUND;
            match runs.range_mut((partition, Offset::ZERO)..(partition, offset)).next_back() {
                Some((_, end)) if *end == offset || is_full => *end = offset + 1,
                _ => _ = runs.insert((partition, offset), offset + 1),
            }
        }
    }
    let is_orphan = |Attempt { position, is_in_history, kind, .. }: &Attempt| {
        let run = runs
            .range((position.partition, Offset::ZERO)..=(position.partition, position.offset))
            .next_back();
        (*is_in_history || *kind == AttemptKind::Redrive)
            && run.is_none_or(|(_, end)| *end <= position.offset)
    };
    let mut count = 0;
    while let Some(page) = attempts.next(|_| true).await? {
        count += page.iter().filter(|(attempt, _)| is_orphan(attempt)).count() as u64;
    }
    Ok(count)
}
