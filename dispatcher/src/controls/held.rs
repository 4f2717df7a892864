//! The deliveries that wait for a sink that is down, and the choice of the next probe among them.
//!
//! The failures may come from the events and not from the sink. If probes went oldest first, a run
//! of such events would keep all later ones waiting, so most probes take the newest event.

use std::collections::{BTreeMap, VecDeque};

use leat_channel::Offset;
use tokio::time::Instant;

use super::ProbeTimes;
use crate::delivery::Job;

/// Every so many probes take an event at random, in case the newest ones fail too.
const RANDOM_EVERY: u64 = 3;

#[derive(Default)]
pub(crate) struct Held {
    untried: BTreeMap<Offset, Job>,
    retries: VecDeque<Job>,
    probes: u64,
}

impl Held {
    pub fn push(&mut self, job: Job) {
        match job.parked {
            None => drop(self.untried.insert(job.offset, job)),
            Some(_) => self.retries.push_back(job),
        }
    }

    /// When [`take_probe`](Self::take_probe) has a job that may be sent.
    pub fn probe_due(&self, times: ProbeTimes) -> Option<Instant> {
        match (self.untried.is_empty(), self.retries.is_empty()) {
            (false, _) => Some(times.untried),
            (true, false) => Some(times.retry),
            (true, true) => None,
        }
    }

    /// An event that has failed before is used only when there is no other.
    pub fn take_probe(&mut self) -> Option<Job> {
        self.probes += 1;
        let count = self.untried.len();
        let skipped = match self.probes % RANDOM_EVERY {
            0 if count > 0 => fastrand::Rng::with_seed(self.probes).usize(..count),
            _ => 0,
        };
        match self.untried.keys().nth_back(skipped).copied() {
            Some(offset) => self.untried.remove(&offset),
            None => self.retries.pop_front(),
        }
    }

    /// Takes the next job once the sink is up. For the same reason as with probes, the newest of the
    /// untried goes first.
    pub fn take_next(&mut self) -> Option<Job> {
        self.untried.pop_last().map(|(_, job)| job).or_else(|| self.retries.pop_front())
    }

    pub fn release(&mut self) -> impl Iterator<Item = Job> + use<> {
        std::mem::take(&mut self.untried).into_values().chain(std::mem::take(&mut self.retries))
    }
}
