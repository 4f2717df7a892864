//! The redrives and replays under way: at most one of each for a subscriber.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use leat_broker::repair::Repair;
use parking_lot::Mutex;

use crate::Outcome;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Job {
    Redrive,
    Replay,
}

/// Identifies a job by its kind, its namespace and its subscriber.
type Name = (Job, String, String);

#[derive(Default)]
pub(crate) struct Running(Mutex<HashMap<Name, Arc<Repair>>>);

/// The job is listed until this is dropped.
pub(crate) struct Listed<'a>(&'a Running, Name);

impl Job {
    fn words(self) -> &'static str {
        if self == Self::Redrive { "being redriven" } else { "being replayed" }
    }
}

impl Running {
    pub fn list(
        &self,
        job: Job,
        namespace: &str,
        subscriber: &str,
        repair: &Arc<Repair>,
    ) -> Outcome<Listed<'_>> {
        let name = (job, namespace.to_owned(), subscriber.to_owned());
        match self.0.lock().entry(name.clone()) {
            Entry::Vacant(slot) => slot.insert(repair.clone()),
            Entry::Occupied(_) => {
                return Err(
                    format!("{subscriber} is {} already; see `leat status`", job.words()).into()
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

    fn get(&self, job: Job, namespace: &str, subscriber: &str) -> Option<Arc<Repair>> {
        self.0.lock().get(&(job, namespace.to_owned(), subscriber.to_owned())).cloned()
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
