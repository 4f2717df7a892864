//! Tracks which of a dispatcher's parked deliveries are in memory, and where to read on for the
//! others. The log has them all, and there may be millions.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use jiff::{Timestamp, TimestampRound, Unit};
use leat_channel::{Offset, Parked, ParkedFrom, Stage};
use tokio::time::Instant;

use crate::Order;
use crate::delivery::remaining;

/// How many retries are read at a time, and stay in memory, when their order does not matter.
pub(crate) const PAGE: usize = 256;
/// The most deliveries that a dispatcher has in memory. An ordered one needs all its retries there.
pub(crate) const MOST_IN_MEMORY: usize = 10_000;

const EARLIEST: ParkedFrom = ParkedFrom::Due(Timestamp::MIN, Offset::ZERO);

pub(crate) struct RetryPages {
    /// The parked deliveries in memory, each with the stage that the log has.
    resident: HashMap<Offset, Stage>,
    /// Every parked delivery before this is in memory or settled, and none after it is due before the
    /// time. It is `None` when all are in memory.
    next: Option<(ParkedFrom, Instant)>,
    /// While a page is being read, this holds the settled deliveries that it may still list.
    reading: Option<HashSet<Offset>>,
    /// What was parked before this time is due, since a target has moved.
    moved_at: Option<Timestamp>,
    /// Whether the log has yet to be searched for such deliveries.
    needs_sweep: bool,
    /// Whether the reading has to start again once the page under way has come.
    is_outdated: bool,
    is_ordered: bool,
}

impl RetryPages {
    pub fn new(has_parked: bool) -> Self {
        let (resident, reading, moved_at, needs_sweep, is_outdated, is_ordered) =
            Default::default();
        let next = has_parked.then(|| (EARLIEST, Instant::now()));
        Self { resident, next, reading, moved_at, needs_sweep, is_outdated, is_ordered }
    }

    pub fn in_memory(&self) -> usize {
        self.resident.len()
    }

    pub fn are_all_in_memory(&self) -> bool {
        self.next.is_none()
    }

    /// An ordered dispatcher reads by offset, and any other by due time.
    pub fn set_order(&mut self, order: Order) {
        if std::mem::replace(&mut self.is_ordered, order != Order::Unordered) != self.is_ordered {
            self.restart();
        }
    }

    pub fn make_all_due(&mut self) {
        (self.moved_at, self.needs_sweep) = (Some(Timestamp::now()), true);
        self.restart();
    }

    /// The time until a delivery is due.
    pub fn delay_of(&self, parked: &Parked) -> Duration {
        if self.has_moved(parked) { Duration::ZERO } else { remaining(parked) }
    }

    fn has_moved(&self, parked: &Parked) -> bool {
        self.moved_at.is_some_and(|at| parked.parked_at <= at)
    }

    fn restart(&mut self) {
        let is_by_offset = self.is_ordered || self.needs_sweep;
        let start = if is_by_offset { ParkedFrom::Offset(Offset::ZERO) } else { EARLIEST };
        self.next = self.next.map(|_| (start, Instant::now()));
        self.needs_sweep &= self.next.is_some();
        self.is_outdated = self.reading.is_some();
    }

    /// Whether an ordered dispatcher has to read a page before it may start anything.
    pub fn is_needed_for_order(&self) -> bool {
        let is_first = |from| from == ParkedFrom::Offset(Offset::ZERO);
        self.is_ordered
            && self
                .next
                .is_some_and(|(from, _)| is_first(from) || self.in_memory() < MOST_IN_MEMORY / 2)
    }

    /// When the next page is needed, if it can be read at all.
    pub fn due(&self) -> Option<Instant> {
        let has_room = match self.is_ordered {
            true => self.is_needed_for_order(),
            false => self.in_memory() < MOST_IN_MEMORY / 2,
        };
        self.next.filter(|_| has_room && self.reading.is_none()).map(|(_, due)| due)
    }

    /// Returns the page to read. `released` lists the settled deliveries that the log still has.
    pub fn begin(&mut self, released: &[Offset]) -> Option<(ParkedFrom, usize)> {
        let (from, _) = self.next?;
        self.reading = Some(released.iter().copied().collect());
        Some((from, self.page_size()))
    }

    fn page_size(&self) -> usize {
        if self.is_ordered { MOST_IN_MEMORY } else { PAGE }
    }

    /// Takes a page, and returns its deliveries that are new to memory, each with when it is due.
    pub fn end(
        &mut self,
        page: Vec<(Offset, Parked)>,
        is_in_flight: impl Fn(Offset) -> bool,
    ) -> Vec<(Instant, Offset, Parked)> {
        let (settled, now) = (self.reading.take().unwrap_or_default(), Instant::now());
        let Some((from, _)) = self.next.filter(|_| !std::mem::take(&mut self.is_outdated)) else {
            return Vec::new();
        };
        // After a move, an unordered dispatcher goes through all its retries once, for those that
        // have fallen due.
        let is_sweep = !self.is_ordered && self.needs_sweep;
        self.next = match (page.get(self.page_size() - 1), from) {
            (Some((last, _)), ParkedFrom::Offset(_)) => Some((ParkedFrom::Offset(*last + 1), now)),
            (Some((last, parked)), ParkedFrom::Due(..)) => {
                Some((ParkedFrom::Due(parked.due, *last + 1), now + remaining(parked)))
            }
            (None, _) => {
                self.needs_sweep = false;
                is_sweep.then_some((EARLIEST, now))
            }
        };
        let mut new = Vec::new();
        for (offset, parked) in page {
            let is_known = self.resident.contains_key(&offset)
                || settled.contains(&offset)
                || is_in_flight(offset);
            if !is_known && (!is_sweep || self.has_moved(&parked)) {
                self.resident.insert(offset, parked.stage);
                new.push((now + self.delay_of(&parked), offset, parked));
            }
        }
        new
    }

    /// Notes what the log now has of a delivery in memory. Returns the stage that it had before.
    pub fn note_parked(&mut self, offset: Offset, parked: &Parked) -> Option<Stage> {
        self.resident.insert(offset, parked.stage)
    }

    /// Returns the stage at which the log has the delivery.
    pub fn note_settled(&mut self, offset: Offset) -> Option<Stage> {
        if let Some(settled) = &mut self.reading {
            settled.insert(offset);
        }
        self.resident.remove(&offset)
    }

    pub fn may_evict(&self) -> bool {
        !self.is_ordered && self.reading.is_none()
    }

    /// Notes that a delivery which is due at `due` has left memory.
    pub fn evict(&mut self, offset: Offset, parked: &Parked, due: Instant) {
        self.resident.remove(&offset);
        // The log may keep times less exactly, so the reading goes back a little further.
        let floor = TimestampRound::new().smallest(Unit::Millisecond).mode(jiff::RoundMode::Floor);
        let key = (parked.due.round(floor).unwrap_or(Timestamp::MIN), Offset::ZERO);
        self.next = match self.next {
            Some((ParkedFrom::Due(time, offset), at)) => {
                let (time, offset) = key.min((time, offset));
                Some((ParkedFrom::Due(time, offset), at.min(due)))
            }
            sweep @ Some((ParkedFrom::Offset(_), _)) => sweep,
            None => Some((ParkedFrom::Due(key.0, key.1), due)),
        };
    }
}
