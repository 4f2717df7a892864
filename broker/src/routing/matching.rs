//! Matches records against filters. No lock is held meanwhile, and filters that may be slow run on
//! a blocking thread, so that no filter and no event can occupy the async runtime.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use leat_channel::{Offset, Record};
use leat_filter::{BUDGET, Candidate, Index, Verdict};
use leat_platform::memory::{PARSING, Reservation};
use leat_platform::{unblock, vital};

use super::filter_history::{FilterHistory, takes_defects};

/// Slow filters stop at the first record after this time, so that what they have matched is
/// delivered.
const TIME_SLICE: Duration = Duration::from_millis(100);
/// Parsed data can take about this many times its size.
const PARSED_FACTOR: usize = 32;
/// Smaller data is not counted, so that it never waits behind large data.
const LARGE_DATA_BYTES: usize = 64 * 1024;

/// The filters of some subscribers, each known by its place in the list.
pub(crate) enum Filters {
    Current(Arc<Index>),
    /// Each history applies from its offset on.
    Histories(Vec<(FilterHistory, Offset)>),
}

#[derive(Default)]
pub(crate) struct Matches {
    /// The records that were judged.
    pub records: Vec<Record>,
    /// The records for which there was no time. The first is always judged.
    pub rest: Vec<Record>,
    /// The hits are in the order of their records.
    hits: Vec<Hit>,
}

struct Hit {
    record: usize,
    subscriber: usize,
    is_over_budget: bool,
}

/// Waits for the memory to parse data of that size.
pub(crate) async fn room_to_parse(bytes: usize) -> Reservation {
    let mut memory = PARSING.take(0);
    if bytes > LARGE_DATA_BYTES {
        Box::pin(memory.grow_to(PARSED_FACTOR * bytes, PARSING.limit())).await;
    }
    memory
}

impl Filters {
    pub async fn apply(self, records: Vec<Record>) -> Matches {
        let may_be_slow = match &self {
            Self::Current(index) => index.may_be_slow(),
            Self::Histories(all) => all.iter().any(|(history, _)| history.may_be_slow()),
        };
        if !may_be_slow || records.is_empty() {
            return self.judge(records, None);
        }
        let largest = records.iter().map(|record| record.event.stored_len()).max();
        let memory = room_to_parse(largest.unwrap_or(0)).await;
        let judge = move || (self.judge(records, Some(Instant::now() + TIME_SLICE)), memory).0;
        match unblock(|| vital::run(judge)).await {
            Ok(matches) => matches,
            // The runtime is shutting down, and the records must not pass for unmatched.
            Err(_) => std::future::pending().await,
        }
    }

    fn judge(&self, mut records: Vec<Record>, deadline: Option<Instant>) -> Matches {
        let (mut hits, mut matched, mut judged) =
            (Vec::with_capacity(records.len()), Vec::new(), 0);
        for (place, record) in records.iter().enumerate() {
            let mut add = |subscriber: usize, is_over_budget: bool| {
                hits.push(Hit { record: place, subscriber, is_over_budget });
            };
            match self {
                Self::Current(index) if record.defect.is_none() => {
                    let over_budget = index.matches(&record.event, &mut matched);
                    matched.iter().for_each(|subscriber| add(*subscriber, false));
                    over_budget.into_iter().for_each(|subscriber| add(subscriber, true));
                }
                Self::Current(index) => {
                    let all = index.filters().iter().enumerate();
                    all.filter(|(_, filter)| takes_defects(filter))
                        .for_each(|(subscriber, _)| add(subscriber, false));
                }
                Self::Histories(all) => {
                    let (candidate, all) = (Candidate::new(&record.event), all.iter().enumerate());
                    for (subscriber, (history, _)) in
                        all.filter(|(_, (_, from))| record.offset >= *from)
                    {
                        match history.judge(record, &candidate) {
                            Verdict::NoMatch => {}
                            verdict => add(subscriber, verdict == Verdict::OverBudget),
                        }
                    }
                }
            }
            judged += 1;
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                break;
            }
        }
        Matches { rest: records.split_off(judged), records, hits }
    }
}

impl Matches {
    /// Where to read on, given where the page ended.
    pub fn next(&self, page_end: Offset) -> Offset {
        self.rest.first().map_or(page_end, |record| record.offset)
    }

    /// Each subscriber with each record that it is to get. A record that its filter could not judge
    /// comes with a defect, which makes it a dead letter.
    pub fn iter(&self) -> impl Iterator<Item = (usize, Cow<'_, Record>)> {
        self.hits.iter().map(|hit| {
            let mut record = Cow::Borrowed(&self.records[hit.record]);
            if hit.is_over_budget {
                let defect = format!(
                    "its data filter took over {BUDGET:?} for this event; simplify the filter, then redrive"
                );
                record.to_mut().defect = Some(defect.into());
            }
            (hit.subscriber, record)
        })
    }

    pub fn unmatched(&self) -> u64 {
        let matched = self.hits.chunk_by(|one, other| one.record == other.record).count();
        (self.records.len() - matched) as u64
    }
}
