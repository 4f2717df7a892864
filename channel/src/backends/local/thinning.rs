//! Finds the few events that are still needed among many that are not, so that the room which a log
//! takes follows what is undelivered.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::record_cache::weight;
use crate::{
    Audience, Log, LogError, Offset, ParkedFrom, Partition, Position, ResumeState, SubscriberId,
};

const PAGE_RECORDS: usize = 1024;
/// A stretch is taken for a plain backlog if nine tenths of its first bytes are needed.
const SAMPLE_BYTES: u64 = 1024 * 1024;
const EXAMINATION_LIFETIME: Duration = Duration::from_secs(60);

/// The durable state of every subscriber.
pub(super) type States = Vec<(SubscriberId, ResumeState)>;

/// When a stretch of a log was last examined, and roughly what held it then.
#[derive(Debug, Clone, Copy)]
pub(super) struct Examination {
    at: Instant,
    holders: u64,
}

/// The events of a stretch that are still needed.
#[derive(Debug, Default)]
pub(super) struct Needed {
    pub offsets: BTreeSet<Offset>,
    pub bytes: u64,
    /// The bytes of all the events that were read.
    pub of_bytes: u64,
}

impl Examination {
    pub fn new(states: &States, stretch: &Range<Offset>) -> Self {
        let hold = |(_, ResumeState { progress, parked, .. }): &(SubscriberId, ResumeState)| {
            let is_in_flight = progress.in_flight.iter().any(|offset| stretch.contains(offset));
            let parked = if overlap(&parked.offsets, stretch) { parked.count } else { 0 };
            u64::from(progress.next < stretch.end)
                + u64::from(is_in_flight)
                + u64::from((parked + 1).ilog2())
        };
        Self { at: Instant::now(), holders: states.iter().map(hold).sum() }
    }

    /// Joins this to the examination of the stretch before.
    pub fn since(self, earlier: Self) -> Self {
        Self { at: earlier.at, holders: self.holders.max(earlier.holders) }
    }

    /// Whether another look could find less to keep than the `earlier` one did.
    pub fn supersedes(&self, earlier: Option<Self>) -> bool {
        earlier.is_none_or(|earlier| {
            self.holders < earlier.holders || earlier.at.elapsed() >= EXAMINATION_LIFETIME
        })
    }
}

/// Reads a stretch of the log. If `may_give_up` is set, it returns `None` for a plain backlog.
///
/// `states` must have been taken before this call. A delivery is parked before its progress moves
/// on, so it is then found in at least one of the two.
pub(super) async fn find_needed(
    log: &dyn Log,
    states: &States,
    stretch: Range<Offset>,
    audience: &dyn Audience,
    may_give_up: bool,
) -> Result<Option<Needed>, LogError> {
    let (mut needed, mut next) = (Needed::default(), stretch.start);
    let in_flight: BTreeSet<_> =
        states.iter().flat_map(|(_, state)| &state.progress.in_flight).collect();
    while next < stretch.end {
        let mut page =
            log.read(Position { partition: Partition::FIRST, offset: next }, PAGE_RECORDS).await?;
        if page.next <= next {
            // The rest cannot be read, so nothing is known of it.
            return Ok(None);
        }
        page.records.retain(|record| record.offset < stretch.end);
        let offsets = std::mem::replace(&mut next, page.next)..page.next.min(stretch.end);
        let (mut wanted, mut unread) = (BTreeSet::new(), Vec::new());
        for (id, ResumeState { progress, parked, .. }) in states {
            if overlap(&parked.offsets, &offsets) {
                // One entry more than there are records shows whether the entries reach past them.
                let (mut from, max) = (offsets.start, page.records.len() + 1);
                while from < offsets.end {
                    let entries =
                        log.parked(id, Partition::FIRST, ParkedFrom::Offset(from), max).await?;
                    from = entries.get(max - 1).map_or(Offset::MAX, |(last, _)| *last + 1);
                    wanted.extend(entries.into_iter().map(|(offset, _)| offset));
                }
            }
            unread.extend((progress.next < offsets.end).then(|| (id.clone(), progress.next)));
        }
        if !unread.is_empty() {
            wanted.extend(audience.wanted(page.records.clone(), &unread).await);
        }
        for record in &page.records {
            needed.of_bytes += weight(&record.event);
            if wanted.contains(&record.offset) || in_flight.contains(&record.offset) {
                needed.bytes += weight(&record.event);
                needed.offsets.insert(record.offset);
            }
        }
        if may_give_up && needed.of_bytes >= SAMPLE_BYTES && needed.bytes > needed.of_bytes / 10 * 9
        {
            return Ok(None);
        }
    }
    Ok(Some(needed))
}

fn overlap(one: &Range<Offset>, other: &Range<Offset>) -> bool {
    one.start < other.end && other.start < one.end
}
