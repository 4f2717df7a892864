//! Moves a source's events from its spool into its private channel, in order and each once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use leat_broker::{Arrival, Channel};
use leat_channel::{AppendError, Partition, Position};
use leat_event::Event;
use leat_platform::{Backoff, LogThrottle};
use parking_lot::Mutex;

use crate::{Spool, SpoolState};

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
                Err(blocked_reason) => {
                    blocked_reason.into_iter().for_each(|why| self.report(why));
                    backoff.wait().await;
                }
            }
            if state.borrow().waiting() == 0 {
                self.blocked_reason.lock().take();
            }
        }
    }

    /// Moves one batch of events. The error is `None` if the channel is merely closed, as it is for
    /// a moment while it drains.
    async fn move_some(&self, last_id: &mut Option<String>) -> Result<(), Option<String>> {
        let (mut events, mut lost) = (self.spool.peek().await?, None);
        match events.iter().position(|event| Some(&*event.id()) == last_id.as_deref()) {
            Some(last) => events.truncate(last + 1),
            None if events.is_empty() => {}
            None => match self.append_some(&mut events).await {
                Ok(()) => *last_id = events.last().map(|event| event.id().into_owned()),
                Err(AppendError::Closed) => return Err(None),
                Err(error @ AppendError::TooLarge { .. }) => lost = Some(error.to_string()),
                Err(AppendError::Full { limit, .. }) => {
                    return Err(Some(format!("its outbox is full, since {limit}")));
                }
                Err(error) => return Err(Some(error.to_string())),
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

    /// Whether the sink has had every event so far.
    pub(crate) async fn is_empty(&self) -> bool {
        self.state().waiting() == 0 && self.channel.is_drained(&SINK.into()).await.unwrap_or(false)
    }
}

/// Applies Knative's `ceOverrides`.
pub fn extend(event: Event, extensions: &BTreeMap<String, String>) -> Event {
    let set = |event: Event, (name, value): (&String, &String)| {
        event.with_extension(&name.to_ascii_lowercase(), value)
    };
    extensions.iter().fold(event, set)
}
