//! The subscriber of a JobSink's channel. An attempt asks for the event's Job and lasts until that has ended, so
//! the event stays stored meanwhile, and becomes a dead letter if the Job fails.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use leat_broker::{JobState, JobTracker};
use leat_cluster::Cache;
use leat_cluster::Host;
use leat_dispatcher::{Outcome, Request, Retryability, Target};
use leat_plan::kubernetes::event_job;
use leat_plan::serving::job_key;
use leat_resources::{Key, Lookup};
use parking_lot::Mutex;
use tokio::sync::watch;

const MAX_SECRET_BYTES: usize = 1024 * 1024;

/// The Jobs that attempts are waiting for. The JobSink's controller makes them, and their agent takes the
/// events from here.
#[derive(Default)]
pub(super) struct JobRequests {
    all: Mutex<HashMap<Key, Arc<JobRequest>>>,
    pub changed: watch::Sender<()>,
}

pub(super) struct JobRequest {
    sink: Key,
    /// The event, in the JSON format.
    pub event: Vec<u8>,
    /// The uid of the Job that has failed, if the event is being redriven.
    replaces: Option<String>,
    /// The uid of the Job, once the attempt has seen that. It is then not made again.
    job: OnceLock<String>,
}

/// Withdraws a request when its attempt ends.
struct Standing<'a>(&'a JobRequests, &'a Key);

impl Drop for Standing<'_> {
    fn drop(&mut self) {
        self.0.all.lock().remove(self.1);
    }
}

impl JobRequests {
    pub fn get(&self, job: &Key) -> Option<Arc<JobRequest>> {
        self.all.lock().get(job).cloned()
    }

    pub fn jobs(&self) -> HashSet<Key> {
        self.all.lock().keys().cloned().collect()
    }

    /// Returns each Job that the sink has yet to make, with the uid of the one that it replaces.
    pub fn of(&self, sink: &Key) -> Vec<(Key, Option<String>)> {
        let all = self.all.lock();
        let open =
            all.iter().filter(|(_, request)| request.sink == *sink && request.job.get().is_none());
        let mut wanted =
            Vec::from_iter(open.map(|(job, request)| (job.clone(), request.replaces.clone())));
        wanted.sort();
        wanted
    }

    /// Returns `None` if another attempt has asked for the Job.
    fn add<'a>(&'a self, job: &'a Key, request: &Arc<JobRequest>) -> Option<Standing<'a>> {
        let is_first =
            Arc::ptr_eq(self.all.lock().entry(job.clone()).or_insert(request.clone()), request);
        self.changed.send_replace(());
        is_first.then(|| Standing(self, job))
    }
}

pub(super) struct JobTarget {
    pub sink: Key,
    pub url: String,
    pub cache: Cache,
    pub requests: Arc<JobRequests>,
    /// In a cluster, the attempt makes its Job itself.
    pub host: Option<Arc<dyn Host>>,
}

#[async_trait]
impl Target for JobTarget {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        let event = request.event;
        let key = job_key(&self.sink, &event.text("source").unwrap_or_default(), &event.id());
        let failed = self.cache.get(&key).filter(|job| matches!(job.job_outcome(), Some(Err(_))));
        let replaces = failed
            .filter(|_| request.sender.is_some_and(|sender| sender.is_redrive))
            .map(|job| job.metadata.uid.clone());
        let asked = Arc::new(JobRequest {
            sink: self.sink.clone(),
            event: leat_event::json::encode(event),
            replaces,
            job: OnceLock::new(),
        });
        // A repeat need not take a place of its own, since the first copy stays stored until the Job has ended.
        let Some(_standing) = self.requests.add(&key, &asked) else {
            return Outcome::Accepted(Vec::new());
        };
        let failed = |why: &str| {
            Outcome::failed(&self.url, format!("job/{}: {why}", key.name), Retryability::Permanent)
        };
        let outcome = async {
            if let Some((host, sink)) = self.host.as_ref().zip(self.cache.get(&self.sink)) {
                if asked.event.len() > MAX_SECRET_BYTES {
                    return failed(
                        "the event is larger than the 1 MiB that a Secret can hand to it",
                    );
                }
                // A Job that replaces another must not share its Secret, which goes with that one.
                let secret = format!("{}-{:x}", key.name, jiff::Timestamp::now().as_millisecond());
                let job = event_job(&sink, &key, &secret);
                if let Err(why) = host.start_job(job, &asked.event, asked.replaces.as_deref()).await
                {
                    return Outcome::Unavailable(format!("cannot make job/{}: {why}", key.name));
                }
            }
            loop {
                let sequence = self.cache.sequence();
                let job = self
                    .cache
                    .get(&key)
                    .filter(|job| Some(&job.metadata.uid) != asked.replaces.as_ref());
                let uid = job.as_ref().map(|job| &job.metadata.uid);
                if uid.map(|uid| asked.job.get_or_init(|| uid.clone())).or(asked.job.get()) != uid {
                    return failed("it was deleted before it had ended");
                }
                match job.as_ref().and_then(|job| job.job_outcome()) {
                    Some(Ok(())) => return Outcome::Accepted(Vec::new()),
                    Some(Err(why)) => return failed(why),
                    None => drop(self.cache.changes_after(sequence).await),
                }
            }
        };
        request.unless_withdrawn(outcome).await.unwrap_or_else(Outcome::withdrawn)
    }

    fn takes_long(&self) -> bool {
        true
    }

    fn address(&self) -> &str {
        &self.url
    }
}

impl JobTracker for JobTarget {
    fn sink(&self) -> (&str, &str) {
        (&self.sink.namespace, &self.sink.name)
    }

    fn state(&self, source: &str, id: &str) -> Option<JobState> {
        Some(match self.cache.get(&job_key(&self.sink, source, id))?.job_outcome() {
            None => JobState::Running,
            Some(Ok(())) => JobState::Complete,
            Some(Err(_)) => JobState::Failed,
        })
    }
}

impl std::fmt::Debug for JobTarget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.sink.fmt(f)
    }
}
