//! Keeps the last hour's counts of events for each namespace, in memory, for the console's charts.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

pub(crate) const INTERVAL: Duration = Duration::from_secs(10);
const SPAN: Duration = Duration::from_secs(3600);

/// What was counted in the interval that ended at `at`.
#[derive(Debug, Default, Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Sample {
    pub at: Timestamp,
    pub stored: u64,
    pub delivered: u64,
    pub failed: u64,
    pub given_up: u64,
    /// This field and the next are what stood at the end. They fall short if `is_partial` is set.
    pub backlog: u64,
    pub dead: u64,
    pub is_partial: bool,
}

/// An interval in which nothing happened and nothing waited has no sample.
pub(crate) struct Activity {
    since: Timestamp,
    samples: Mutex<HashMap<String, VecDeque<Sample>>>,
}

impl Activity {
    pub fn new() -> Self {
        Self { since: Timestamp::now(), samples: Mutex::default() }
    }

    pub fn of(&self, namespace: &str) -> Value {
        let samples = self.samples.lock().get(namespace).cloned().unwrap_or_default();
        json!({"since": self.since, "now": Timestamp::now(), "seconds": INTERVAL.as_secs(), "samples": samples})
    }

    /// Takes each namespace's sample of the interval that ended at `at`.
    pub fn add(&self, at: Timestamp, mut latest: HashMap<String, Sample>) {
        latest.retain(|_, sample| {
            sample.stored
                + sample.delivered
                + sample.failed
                + sample.given_up
                + sample.backlog
                + sample.dead
                > 0
                || sample.is_partial
        });
        let mut all = self.samples.lock();
        for (namespace, sample) in latest {
            all.entry(namespace).or_default().push_back(sample);
        }
        all.retain(|_, samples| {
            samples.retain(|sample| at.duration_since(sample.at).unsigned_abs() < SPAN);
            !samples.is_empty()
        });
    }
}
