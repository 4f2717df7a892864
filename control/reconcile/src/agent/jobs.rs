//! The subscriber of a JobSink's channel. An attempt asks for the event's Job and lasts until that has ended, so
//! the event stays stored meanwhile, and becomes a dead letter if the Job fails.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use leat_broker::{JobState, JobTracker};
use leat_cluster::Cache;
use leat_dispatcher::{Outcome, Request, Retryability, Target};
use leat_plan::serving::job_key;
use leat_resources::{Key, Lookup};
use parking_lot::Mutex;
use tokio::sync::watch;

/// The Jobs that attempts are waiting for. The JobSink's controller makes them, and their agent takes the
/// events from here.
#[derive(Default)]
pub(super) struct JobRequests {
    all: Mutex<HashMap<Key, Weak<JobRequest>>>,
    pub changed: watch::Sender<()>,
}

pub(super) struct JobRequest {
    sink: Key,
    /// The event, in the JSON format.
    pub event: Vec<u8>,
    /// The uid of the Job that has failed, if the event is being redriven.
    replaces: Option<String>,
}

impl JobRequests {
    pub fn get(&self, job: &Key) -> Option<Arc<JobRequest>> {
        self.all.lock().get(job)?.upgrade()
    }

    /// Returns each Job that the sink needs, with the uid of the one that it replaces.
    pub fn of(&self, sink: &Key) -> Vec<(Key, Option<String>)> {
        let all = self.all.lock();
        let live = all.iter().filter_map(|(job, request)| Some((job, request.upgrade()?)));
        let mut wanted = Vec::from_iter(
            live.filter(|(_, request)| request.sink == *sink)
                .map(|(job, request)| (job.clone(), request.replaces.clone())),
        );
        wanted.sort();
        wanted
    }

    /// The request stands for as long as what is returned is held. A repeat of an event shares it.
    fn add(&self, job: &Key, request: JobRequest) -> Arc<JobRequest> {
        let mut all = self.all.lock();
        all.retain(|_, request| request.strong_count() > 0);
        let request = all.get(job).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(request));
        all.insert(job.clone(), Arc::downgrade(&request));
        self.changed.send_replace(());
        request
    }
}

pub(super) struct JobTarget {
    pub sink: Key,
    pub url: String,
    pub cache: Cache,
    pub requests: Arc<JobRequests>,
}

#[async_trait]
impl Target for JobTarget {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        let event = request.event;
        let key = job_key(&self.sink, &event.text("source").unwrap_or_default(), &event.id());
        let failed = self.cache.get(&key).filter(|job| matches!(job.job_outcome(), Some(Err(_))));
        let replaces = failed
            .filter(|_| request.sender.is_some_and(|sender| sender.is_redelivery))
            .map(|job| job.metadata.uid.clone());
        let asked = self.requests.add(
            &key,
            JobRequest {
                sink: self.sink.clone(),
                event: leat_event::json::encode(event),
                replaces,
            },
        );
        let outcome = async {
            loop {
                let sequence = self.cache.sequence();
                let job = self
                    .cache
                    .get(&key)
                    .filter(|job| Some(&job.metadata.uid) != asked.replaces.as_ref());
                match job.as_ref().and_then(|job| job.job_outcome()) {
                    Some(Ok(())) => return Outcome::Accepted(Vec::new()),
                    Some(Err(why)) => {
                        return Outcome::failed(
                            &self.url,
                            format!("job/{}: {why}", key.name),
                            Retryability::Permanent,
                        );
                    }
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
