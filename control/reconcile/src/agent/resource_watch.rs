//! An ApiServerSource in a cluster. The replica that holds the lease watches, and stores each event in the outbox.
//! The watches' positions are stored there too, after their events, so that any replica goes on from them.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::StreamExt;
use leat_broker::{Arrival, Channel};
use leat_channel::AppendError;
use leat_cluster::{Bookmark, Host, Sighting};
use leat_event::Event;
use leat_platform::{Backoff, vital};
use leat_resources::{Admitted, ConditionState};
use leat_sources::Spool;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

const METADATA_KEY: &str = "watches";
/// A change can be as large as the API server allows, which is 3 MiB.
const BATCH: usize = 16;

/// This is a stored format.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    /// A shared outbox outlasts its source, and a new source of that name starts anew.
    uid: String,
    reached: Bookmark,
}

#[derive(Clone)]
pub(super) struct ResourceWatch {
    pub host: Arc<dyn Host>,
    pub source: Admitted,
    pub namespaces: Vec<String>,
    pub outbox: Arc<Channel>,
    /// Losses are recorded here.
    pub spool: Arc<dyn Spool>,
}

pub(super) struct Running {
    watch: ResourceWatch,
    /// This is true while no change can be missed.
    pub state: watch::Receiver<ConditionState>,
    _task: AbortOnDropHandle<()>,
}

impl Running {
    pub fn is(&self, wanted: &ResourceWatch) -> bool {
        let ResourceWatch { source, namespaces, outbox, .. } = &self.watch;
        source.content == wanted.source.content
            && *namespaces == wanted.namespaces
            && Arc::ptr_eq(outbox, &wanted.outbox)
    }
}

impl ResourceWatch {
    pub fn start(self) -> Running {
        let starting = || ConditionState::unknown("Starting", "its watches have not begun yet");
        let ((publish, state), watch) = (watch::channel(starting()), self.clone());
        let task = vital::spawn(async move {
            let mut leadership = self.host.leadership();
            while leadership.wait_for(|leads| *leads).await.is_ok() {
                tokio::select! {
                    () = self.run(&publish) => {}
                    _ = leadership.wait_for(|leads| !leads) => {}
                }
                publish.send_replace(starting());
            }
        });
        Running { watch, state, _task: AbortOnDropHandle::new(task) }
    }

    async fn run(&self, state: &watch::Sender<ConditionState>) {
        let (log, uid) = (self.outbox.log(), &self.source.metadata.uid);
        let json = patiently(state, || log.metadata(METADATA_KEY)).await;
        let stored = json.and_then(|json| serde_json::from_str::<Stored>(&json).ok());
        let mut stored = stored
            .filter(|stored| stored.uid == *uid)
            .unwrap_or(Stored { uid: uid.clone(), ..Stored::default() });
        let sightings =
            self.host.watch(&self.source, self.namespaces.clone(), stored.reached.clone());
        let (mut sightings, mut troubles) = (sightings.ready_chunks(BATCH), BTreeMap::new());
        while let Some(batch) = sightings.next().await {
            let (mut events, before) = (Vec::new(), stored.reached.clone());
            for sighting in batch {
                match sighting {
                    Sighting::Watches(all) => {
                        stored.reached.retain(|watch, _| all.contains(watch));
                        troubles.extend(all.into_iter().map(|watch| (watch, None)));
                    }
                    Sighting::Reached { watch, version, event } => {
                        troubles.remove(&watch);
                        stored.reached.extend(version.map(|version| (watch, version)));
                        events.extend(event);
                    }
                    Sighting::Failing { watch, why } => drop(troubles.insert(watch, Some(why))),
                    Sighting::Lost(cause) => self.lose(cause).await,
                }
            }
            self.store(events, state).await;
            if stored.reached != before {
                let json = serde_json::json!(stored).to_string();
                patiently(state, || log.save_metadata(METADATA_KEY, Some(json.clone()))).await;
            }
            match troubles.values().max() {
                None => drop(state.send_replace(ConditionState::TRUE)),
                Some(Some(why)) => {
                    drop(state.send_replace(ConditionState::failed("CannotWatch", why)))
                }
                Some(None) => {}
            }
        }
    }

    async fn store(&self, events: Vec<Event>, state: &watch::Sender<ConditionState>) {
        if events.is_empty() || self.outbox.append(events.clone(), Arrival::Forwarded).await.is_ok()
        {
            return;
        }
        for event in events {
            let append = || async {
                match self.outbox.append(vec![event.clone()], Arrival::Forwarded).await {
                    Err(error @ (AppendError::TooLarge { .. } | AppendError::Unfit(_))) => {
                        Ok(Some(error))
                    }
                    other => other.map(|()| None),
                }
            };
            if let Some(refusal) = patiently(state, append).await {
                self.lose(refusal.to_string()).await;
            }
        }
    }

    async fn lose(&self, cause: String) {
        let _ = self.spool.pop(0, 0, Some(cause)).await;
    }
}

/// Repeats an action on the outbox until it succeeds. The API server keeps the changes for a while.
async fn patiently<T, E: ToString, F: Future<Output = Result<T, E>>>(
    state: &watch::Sender<ConditionState>,
    action: impl Fn() -> F,
) -> T {
    let mut backoff = Backoff::default();
    loop {
        match action().await {
            Ok(value) => return value,
            Err(why) => drop(
                state.send_replace(ConditionState::failed("OutboxUnavailable", why.to_string())),
            ),
        }
        backoff.wait().await;
    }
}
