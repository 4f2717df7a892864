//! The redrives and replays under way, at most one of each for a subscriber, and the latest that have ended.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_broker::repair::Repair;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Outcome;
use crate::views::{self, merged};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_ENDED: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Job {
    Redrive,
    Replay,
}

/// Identifies a job by its kind, its namespace and its subscriber.
type Name = (Job, String, String);

#[derive(Clone)]
struct Started {
    repair: Arc<Repair>,
    at: Timestamp,
    /// How many dead letters or offsets it has to look at.
    total: u64,
}

#[derive(Default)]
pub(crate) struct Jobs {
    running: Mutex<HashMap<Name, Started>>,
    /// The newest is first.
    ended: Mutex<VecDeque<Value>>,
}

/// The job is listed as running until this is dropped.
pub(crate) struct Listed<'a>(&'a Jobs, Name);

impl Job {
    fn words(self) -> &'static str {
        if self == Self::Redrive { "being redriven" } else { "being replayed" }
    }
}

impl Jobs {
    pub fn list(
        &self,
        (job, namespace, subscriber): (Job, &str, &str),
        repair: &Arc<Repair>,
        total: u64,
    ) -> Outcome<Listed<'_>> {
        let name = (job, namespace.to_owned(), subscriber.to_owned());
        match self.running.lock().entry(name.clone()) {
            Entry::Vacant(slot) => {
                slot.insert(Started { repair: repair.clone(), at: Timestamp::now(), total })
            }
            Entry::Occupied(_) => {
                return Err(
                    format!("{subscriber} is {} already; see `leat jobs`", job.words()).into()
                );
            }
        };
        Ok(Listed(self, name))
    }

    pub fn stop(&self, job: Job, namespace: &str, subscriber: &str) {
        self.get(job, namespace, subscriber).inspect(|repair| repair.stopping.cancel());
    }

    /// Stops the job, abandons its attempts in flight, and waits until it has ended. Returns
    /// whether there was such a job.
    pub async fn abandon(&self, job: Job, namespace: &str, subscriber: &str) -> bool {
        let Some(repair) = self.get(job, namespace, subscriber) else { return false };
        repair.stopping.cancel();
        repair.abandoned.cancel();
        while self
            .get(job, namespace, subscriber)
            .is_some_and(|current| Arc::ptr_eq(&current, &repair))
        {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        true
    }

    pub fn describe(&self, namespace: &str, subscriber: &str) -> Vec<String> {
        let describe = |job: Job| {
            Some(format!(
                "{} ({} so far)",
                job.words(),
                self.get(job, namespace, subscriber)?.delivered.get()
            ))
        };
        [Job::Redrive, Job::Replay].into_iter().filter_map(describe).collect()
    }

    /// Those that run come first, and the newest first among each.
    pub fn all(&self, namespace: Option<&str>) -> Vec<Value> {
        let mut running = Vec::from_iter(self.running.lock().clone());
        running.sort_by_key(|(_, started)| std::cmp::Reverse(started.at));
        let mut all = Vec::from_iter(running.iter().map(|(name, started)| view(name, started)));
        all.extend(self.ended.lock().iter().cloned());
        all.retain(|job| namespace.is_none_or(|wanted| job["namespace"] == wanted));
        all
    }

    fn get(&self, job: Job, namespace: &str, subscriber: &str) -> Option<Arc<Repair>> {
        let name = (job, namespace.to_owned(), subscriber.to_owned());
        Some(self.running.lock().get(&name)?.repair.clone())
    }
}

impl Listed<'_> {
    pub fn end(self, outcome: &Outcome) {
        let Some(started) = self.0.running.lock().get(&self.1).cloned() else { return };
        let state = match outcome {
            Ok(_) => "done",
            Err(_) if started.repair.stopping.is_cancelled() => "stopped",
            Err(_) => "failed",
        };
        let error = outcome.as_ref().err().map(ToString::to_string);
        let end = json!({"state": state, "endedAt": Timestamp::now(), "error": error});
        let mut ended = self.0.ended.lock();
        ended.truncate(MAX_ENDED - 1);
        ended.push_front(merged(view(&self.1, &started), end));
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.running.lock().remove(&self.1);
    }
}

fn view((job, namespace, subscriber): &Name, Started { repair, at, total }: &Started) -> Value {
    let fields = json!({
        "job": job,
        "namespace": namespace,
        "subscriber": subscriber,
        "state": "running",
        "startedAt": at,
        "passed": repair.passed.get(),
        "total": total,
    });
    merged(fields, counts(repair))
}

pub(crate) fn counts(repair: &Repair) -> Value {
    let last_failure = repair.last_failure.lock().clone();
    json!({
        "selected": repair.selected.get(),
        "delivered": repair.delivered.get(),
        "failed": repair.failed.get(),
        "lastFailure": last_failure.map(|(id, failure)| merged(views::failure(&failure, 1), json!({"id": id}))),
    })
}
