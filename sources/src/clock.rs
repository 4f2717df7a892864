//! Works out which of a PingSource's ticks are due. A [`Clock`] is saved as the source's bookmark,
//! so it is a stored format.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// Gives a schedule's first tick after a time.
pub type Ticks = Box<dyn Fn(Timestamp) -> Option<Timestamp> + Send + Sync>;

/// Parses a schedule, and returns `None` if it is not valid.
pub type Parser = fn(&str) -> Option<Ticks>;

/// The most ticks that are stored in one step.
const BATCH: usize = 256;
/// If the wall clock goes back by less than this, the source waits for it to catch up, so that no
/// tick fires twice.
const LONGEST_REWIND: SignedDuration = SignedDuration::from_hours(1);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Clock {
    pub current: Period,
    /// The schedule before the last edit, which still decides the ticks up to that edit.
    pub earlier: Option<Period>,
    /// The last tick that this replica stored.
    pub fired: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Period {
    /// The schedule is empty while the source is being removed.
    pub schedule: String,
    pub since: Timestamp,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Due {
    pub ticks: Vec<Timestamp>,
    /// The first of the missed ticks that are skipped, all of which precede `ticks`.
    pub skipped: Option<Timestamp>,
    /// The tick that follows `ticks`, which may be due as well.
    pub next: Option<Timestamp>,
}

impl Clock {
    pub fn new(schedule: &str, since: Timestamp) -> Self {
        Self {
            current: Period { schedule: schedule.to_owned(), since },
            earlier: None,
            fired: None,
        }
    }

    /// Adjusts the clock to an edit of the schedule, or to a wall clock that was set back.
    pub fn adjust(&mut self, schedule: &str, now: Timestamp) {
        if self.reached().duration_since(now) > LONGEST_REWIND {
            *self = Self::new(schedule, now);
        } else if self.current.schedule != schedule {
            let new = Period { schedule: schedule.to_owned(), since: now };
            let old = std::mem::replace(&mut self.current, new);
            self.earlier = (!schedule.is_empty()).then_some(old);
        }
    }

    /// Returns the time up to which every tick has been handled, provided that none is still due.
    pub fn reached(&self) -> Timestamp {
        self.fired.map_or(self.current.since, |fired| fired.max(self.current.since))
    }

    /// The ticks up to `now` that follow `after` and the last one fired. Of those up to
    /// `missed_until`, only the latest counts.
    pub fn due(
        &self,
        parse: Parser,
        after: Option<Timestamp>,
        missed_until: Timestamp,
        now: Timestamp,
    ) -> Due {
        let (current, edited) = (parse(&self.current.schedule), self.current.since);
        let earlier =
            self.earlier.as_ref().and_then(|old| Some((parse(&old.schedule)?, old.since)));
        let next = |time: Timestamp| {
            let old = earlier.as_ref().filter(|_| time < edited);
            let old = old.and_then(|(ticks, since)| ticks(time.max(*since)));
            old.filter(|tick| *tick <= edited).or_else(|| current.as_ref()?(time.max(edited)))
        };
        let first = next(after.max(self.fired).unwrap_or(Timestamp::MIN));
        let mut due = Due { next: first, ..Due::default() };
        if let Some(first) = first.filter(|first| *first <= missed_until) {
            let latest = latest_until(next, first, missed_until);
            (due.next, due.skipped) = (Some(latest), (latest != first).then_some(first));
        }
        while let Some(tick) = due.next.filter(|tick| *tick <= now && due.ticks.len() < BATCH) {
            due.ticks.push(tick);
            due.next = next(tick);
        }
        due
    }
}

/// Finds the latest tick up to `end` by binary search, since a long stop may span millions of
/// ticks.
fn latest_until(
    next: impl Fn(Timestamp) -> Option<Timestamp>,
    first: Timestamp,
    end: Timestamp,
) -> Timestamp {
    // No tick lies after `bound` and up to `end`.
    let (mut latest, mut bound) = (first, end.as_second());
    while latest.as_second() < bound {
        let middle = latest.as_second() + (bound - latest.as_second()) / 2;
        let found = Timestamp::from_second(middle).ok().and_then(&next);
        match found.filter(|tick| *tick > latest && *tick <= end) {
            Some(tick) => latest = tick,
            None => bound = middle,
        }
    }
    latest
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 86_400;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// A schedule is the number of seconds between its ticks.
    fn every(text: &str) -> Option<Ticks> {
        let step: i64 = text.parse().ok()?;
        Some(Box::new(move |time| Some(at((time.as_second() / step + 1) * step))))
    }

    fn due(clock: &Clock, missed_until: i64, now: i64) -> Vec<i64> {
        let due = clock.due(every, None, at(missed_until), at(now));
        due.ticks.iter().map(|tick| tick.as_second()).collect()
    }

    #[test]
    fn of_the_ticks_missed_in_a_stop_only_the_latest_is_due() {
        let mut clock = Clock::new("10", at(5));
        for start in 10..200 {
            assert_eq!(due(&clock, start, start + 10), [start / 10 * 10, start / 10 * 10 + 10]);
        }
        let after_years = clock.due(every, None, at(999 * DAY + 7), at(999 * DAY + 7));
        assert_eq!((after_years.ticks, after_years.skipped), (vec![at(999 * DAY)], Some(at(10))));
        assert_eq!(clock.due(every, None, at(15), at(15)).skipped, None);
        clock.fired = Some(at(10));
        assert_eq!(due(&clock, 19, 19), [0; 0]);
    }

    #[test]
    fn an_edit_divides_the_ticks_between_the_two_schedules() {
        let mut clock = Clock::new("10", at(5));
        clock.adjust("3", at(20));
        assert_eq!(due(&clock, 0, 25), [10, 20, 21, 24]);
        clock.adjust("", at(26));
        clock.adjust("3", at(100));
        assert_eq!(due(&clock, 0, 103), [102]);
    }

    #[test]
    fn a_wall_clock_that_was_far_ahead_does_not_stop_the_ticks() {
        let mut clock = Clock { fired: Some(at(400 * DAY)), ..Clock::new("10", at(0)) };
        clock.adjust("10", at(400 * DAY - 30));
        assert_eq!(due(&clock, 0, 400 * DAY), [0; 0]);
        clock.adjust("10", at(15));
        assert_eq!(due(&clock, 0, 20), [20]);
    }
}
