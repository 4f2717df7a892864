//! The deliveries that wait for their batch to fill.

use std::time::Duration;

use leat_platform::memory::CACHES;
use tokio::time::Instant;

use super::BatchLimits;
use crate::delivery::Job;

#[derive(Default)]
pub(crate) struct Gathering {
    jobs: Vec<Job>,
    bytes: usize,
    since: Option<Instant>,
    is_overdue: bool,
}

impl Gathering {
    /// Adds a job, and returns whether the batch is full.
    pub fn push(&mut self, mut job: Job, limits: BatchLimits) -> bool {
        self.since.get_or_insert_with(Instant::now);
        self.is_overdue |= std::mem::take(&mut job.has_gathered);
        self.bytes += job.kept_bytes();
        job.cached = CACHES.try_reserve(job.kept_bytes());
        if job.cached.is_none() && job.needs_subscriber() {
            job.record = None;
        }
        self.jobs.push(job);
        self.jobs.len() >= limits.events || self.bytes >= limits.bytes
    }

    pub fn count(&self) -> usize {
        self.jobs.len()
    }

    pub fn due(&self, limits: BatchLimits) -> Option<Instant> {
        Some(self.since? + if self.is_overdue { Duration::ZERO } else { limits.wait })
    }

    pub fn take(&mut self) -> Vec<Job> {
        std::mem::take(self).jobs
    }
}
