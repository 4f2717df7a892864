//! The attempts at a channel's subscribers, in a log of their own that is opened when it is first needed. Replicas
//! therefore share it wherever they share the channel, and it is bounded, scanned and erased like any log.
//!
//! An entry is an event with the attributes of the one that was tried. Its data is JSON: `channel`, and the fields of
//! an [`Attempt`]. This is a stored format.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use leat_channel::{
    ChannelName, ChannelSpec, HISTORY_RETENTION, Health, Log, LogError, Origin, Providers, Record,
};
use leat_dispatcher::{Attempt, AttemptKind, AttemptStore};
use leat_event::{Draft, Event};
use leat_platform::vital;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

/// This key in the channel's own metadata says that it has a history, so that no reader has to create one to find out.
const MARK: &str = "history";
/// A delivery waits no longer than this for its record, and after a failure none waits until the pause is over.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(60);

/// Where a channel's events are.
#[derive(Debug, Clone)]
pub struct Place {
    pub providers: Arc<Providers>,
    pub name: ChannelName,
    pub spec: ChannelSpec,
}

#[derive(Debug, Clone)]
pub struct History(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    place: Place,
    events: Arc<dyn Log>,
    state: tokio::sync::Mutex<State>,
    /// When and why the recording has last failed.
    failure: Mutex<Option<(Instant, LogError)>>,
    retention: Arc<Duration>,
    is_written: AtomicBool,
}

#[derive(Debug)]
enum State {
    /// The flag says whether the channel's metadata has been looked at since the start.
    Unopened(bool),
    Open(Arc<dyn Log>),
    Closed,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    /// Several channels can use one Kafka topic, and so one history.
    channel: String,
    #[serde(flatten)]
    attempt: Attempt,
}

impl History {
    pub(crate) fn new(place: Place, events: Arc<dyn Log>) -> Self {
        let (state, retention) = (State::Unopened(false).into(), HISTORY_RETENTION.into());
        Self(Arc::new(Shared {
            place,
            events,
            state,
            failure: Mutex::default(),
            retention,
            is_written: AtomicBool::default(),
        }))
    }

    /// Returns the log, unless nothing has ever been recorded.
    pub async fn log(&self) -> Result<Option<Arc<dyn Log>>, LogError> {
        if self.0.is_written.load(Ordering::Relaxed)
            || self.0.events.metadata(MARK).await?.is_some()
        {
            self.open().await.map(Some)
        } else {
            Ok(None)
        }
    }

    /// Reads an entry of the log, unless it is another channel's.
    pub fn attempt_in(&self, record: &Record) -> Option<Attempt> {
        let entry: Entry = serde_json::from_slice(record.event.data()?).ok()?;
        (entry.channel == self.0.place.name.to_string()).then_some(entry.attempt)
    }

    /// Why attempts are not being recorded, if they are not.
    pub fn failure(&self) -> Option<LogError> {
        self.0.failure.lock().clone().filter(|(at, _)| at.elapsed() < PAUSE).map(|(_, error)| error)
    }

    /// Drops the entries that have expired. A shared history is not opened for that, since opening creates it.
    pub(crate) async fn trim(&self) -> Result<(), LogError> {
        let is_shared = self.0.events.is_shared();
        let (open, is_due) = match &mut *self.0.state.lock().await {
            State::Unopened(is_checked) => (None, !std::mem::replace(is_checked, true)),
            State::Open(log) => (Some(log.clone()), true),
            State::Closed => (None, false),
        };
        let log = if is_due && !is_shared { self.log().await? } else { open };
        match log {
            Some(log) => log.trim().await,
            None => Ok(()),
        }
    }

    pub(crate) async fn close(&self) {
        if let State::Open(log) = std::mem::replace(&mut *self.0.state.lock().await, State::Closed)
        {
            log.close().await;
        }
    }

    /// A task does this, so that a caller who is cancelled leaves no log half open.
    async fn open(&self) -> Result<Arc<dyn Log>, LogError> {
        if let State::Open(log) = &*self.0.state.lock().await
            && log.health() == Health::Good
        {
            return Ok(log.clone());
        }
        let shared = self.0.clone();
        vital::spawn(async move { shared.open().await })
            .await
            .map_err(|_| leat_platform::Stopped)?
    }
}

impl Shared {
    async fn open(&self) -> Result<Arc<dyn Log>, LogError> {
        let mut state = self.state.lock().await;
        match &*state {
            State::Closed => return Err(leat_platform::Stopped.into()),
            State::Open(log) if matches!(log.health(), Health::NeedsReopen(_)) => log.close().await,
            State::Open(log) => return log.health().into_result().map(|()| log.clone()),
            State::Unopened(_) => {}
        }
        *state = State::Unopened(true);
        let log = self.place.providers.open_history(&self.place.name, &self.place.spec).await?;
        log.extend_retention(Arc::downgrade(&self.retention));
        *state = State::Open(log.clone());
        log.health().into_result().map(|()| log)
    }

    /// Without the mark, the history is still read by each process that has written to it.
    async fn mark(&self) {
        if !self.is_written.swap(true, Ordering::Relaxed)
            && self.events.metadata(MARK).await == Ok(None)
            && let Err(error) = self.events.save_metadata(MARK, Some("1".into())).await
        {
            tracing::debug!(channel = %self.place.name, %error, "cannot note that it has a history");
        }
    }
}

#[async_trait]
impl AttemptStore for History {
    async fn record(&self, attempts: Vec<(Attempt, Event)>) {
        if self.failure().is_some() {
            return;
        }
        let (channel, is_wanted) = (
            self.0.place.name.to_string(),
            attempts.iter().any(|(attempt, _)| attempt.is_in_history),
        );
        let entry =
            |(attempt, event): (Attempt, Event)| {
                // Nobody has asked for a history here, so only what identifies the event outlasts it.
                let event = if attempt.is_in_history || attempt.kind == AttemptKind::Redrive {
                    event
                } else {
                    identity_of(&event)?
                };
                Some(event.with_data(
                    serde_json::to_vec(&Entry { channel: channel.clone(), attempt }).ok()?,
                ))
            };
        let entries = attempts.into_iter().filter_map(entry).collect();
        let append = async {
            let log = self.open().await?;
            self.0.mark().await;
            log.append(entries, Origin::Internal)
                .await
                .map_err(|error| LogError::new(error.to_string()))
        };
        if let Err(error) = timeout(PATIENCE, append)
            .await
            .unwrap_or(Err(LogError::new("its storage does not answer")))
        {
            let earlier = self.0.failure.lock().replace((Instant::now(), error.clone()));
            if is_wanted && earlier.is_none_or(|(at, _)| at.elapsed() >= PAUSE) {
                tracing::warn!(channel, %error, "cannot record attempts, so its history has a gap of {PAUSE:?}");
            }
        }
    }
}

fn identity_of(event: &Event) -> Option<Event> {
    Draft::new(&event.id(), &event.text("source")?, &event.text("type")?)
        .and_then(Draft::finish)
        .ok()
}
