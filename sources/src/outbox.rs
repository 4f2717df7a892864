//! Moves a source's events from its spool into its private channel, in order and each once.

use std::sync::Arc;
use std::time::Duration;

use leat_broker::{Arrival, Channel};
use leat_channel::{AppendError, Partition, Position};
use leat_event::Event;
use leat_platform::{Backoff, LogThrottle};
use parking_lot::Mutex;

use crate::{Spool, SpoolError, SpoolState};

/// The id of a source's one subscriber.
pub const SINK: &str = "sink";

/// A source's private channel, whose one subscriber is its sink.
#[derive(Debug)]
pub struct Outbox {
    pub(crate) channel: Arc<Channel>,
    pub spool: Arc<dyn Spool>,
    blocked_reason: Mutex<Option<String>>,
    wait_log: LogThrottle,
}

/// Why events stay in the spool for now.
#[derive(Debug, thiserror::Error)]
enum Blocked {
    /// This is no fault: a channel is closed for a moment while it drains.
    #[error("its outbox is closed")]
    Closed,
    #[error("its outbox is full, since {0}")]
    Full(&'static str),
    #[error(transparent)]
    Outbox(#[from] AppendError),
    #[error(transparent)]
    Spool(#[from] SpoolError),
}

impl Outbox {
    pub fn new(channel: Arc<Channel>, spool: Arc<dyn Spool>) -> Self {
        Self { channel, spool, blocked_reason: Mutex::default(), wait_log: LogThrottle::default() }
    }

    pub fn state(&self) -> SpoolState {
        self.spool.state().borrow().clone()
    }

    /// Returns why events are waiting outside the channel. The reason is kept until all of them are
    /// in it.
    pub fn blocked_reason(&self) -> Option<String> {
        self.blocked_reason.lock().clone()
    }

    /// Moves events from the spool into the channel, until the source is deleted.
    pub async fn fill(&self) {
        // A crash can come between storing events and removing them from the spool, so the id of
        // the last stored event is used to skip those.
        let mut last_id = self.last_event().await.map(|event| event.id().into_owned());
        let mut state = self.spool.state();
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
        while state.wait_for(|state| state.waiting() > 0).await.is_ok() {
            match self.move_some(&mut last_id).await {
                Ok(()) => backoff.reset(),
                Err(blocked) => {
                    if !matches!(blocked, Blocked::Closed) {
                        self.report(blocked.to_string());
                    }
                    backoff.wait().await;
                }
            }
            if state.borrow().waiting() == 0 {
                self.blocked_reason.lock().take();
            }
        }
    }

    /// Moves one batch of events.
    async fn move_some(&self, last_id: &mut Option<String>) -> Result<(), Blocked> {
        let (mut events, mut lost) = (self.spool.peek().await?, None);
        match events.iter().position(|event| Some(&*event.id()) == last_id.as_deref()) {
            Some(last) => events.truncate(last + 1),
            None if events.is_empty() => {}
            None => match self.append_some(&mut events).await {
                Ok(()) => *last_id = events.last().map(|event| event.id().into_owned()),
                Err(AppendError::Closed) => return Err(Blocked::Closed),
                Err(error @ AppendError::TooLarge { .. }) => lost = Some(error.to_string()),
                Err(AppendError::Full { limit, .. }) => return Err(Blocked::Full(limit)),
                Err(error) => return Err(error.into()),
            },
        }
        let bytes = events.iter().map(|event| event.stored_len() as u64).sum();
        Ok(self.spool.pop(events.len().max(1) as u64, bytes, lost).await?)
    }

    /// Appends all the events, or only the first if they do not fit together. Afterwards, `events`
    /// holds those that the result is about.
    async fn append_some(&self, events: &mut Vec<Event>) -> Result<(), AppendError> {
        match self.channel.append(events.clone(), Arrival::Forwarded).await {
            Err(AppendError::Full { .. } | AppendError::TooLarge { .. }) if events.len() > 1 => {
                events.truncate(1);
                self.channel.append(events.clone(), Arrival::Forwarded).await
            }
            other => other,
        }
    }

    pub(crate) fn report(&self, why: String) {
        *self.blocked_reason.lock() = Some(why.clone());
        let (source, events) = (self.channel.label().to_owned(), self.state().waiting());
        self.wait_log.log(move |_| tracing::warn!(source, why, events, "a source's events wait"));
    }

    /// The newest event in the channel, unless it has expired.
    pub(crate) async fn last_event(&self) -> Option<Event> {
        let log = self.channel.log();
        let offset = log.end(Partition::FIRST).await.ok()?.checked_sub(1)?;
        Some(
            log.read(Position { partition: Partition::FIRST, offset }, 1)
                .await
                .ok()?
                .records
                .pop()?
                .event,
        )
    }

    /// Whether no event so far depends on this replica: the sink has had them all, or they are in a shared channel.
    pub(crate) async fn holds_nothing_alone(&self) -> bool {
        self.state().waiting() == 0
            && (self.channel.log().is_shared()
                || self.channel.is_drained(&SINK.into()).await.unwrap_or(false))
    }
}
