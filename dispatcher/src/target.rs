use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use http::HeaderValue;
use leat_channel::{EventStore, Failure, SubscriberId};
use leat_event::Event;
use leat_event::http::Format;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{Credentials, RateTurn, ReplyMemory};

/// Somewhere that events go: an HTTP address, or a part of Leat itself.
#[async_trait]
pub trait Target: Debug + Send + Sync {
    /// Makes one attempt, within the timeout that [`Request::in_time`] applies. It may be cancelled
    /// at any point.
    async fn deliver(&self, request: Request<'_>) -> Outcome;

    /// Checks, without sending an event, whether an attempt could begin. The error says why not.
    async fn probe(&self) -> Result<(), String> {
        Ok(())
    }

    /// The dispatcher calls this right after a failed attempt that was the event's last.
    fn note_given_up(&self, _event_id: &str, _status: Option<u16>) {}

    /// Whether it is one of this process's own channels. An attempt there soon ends by itself, and
    /// may store the event although it is cancelled.
    fn is_channel(&self) -> bool {
        false
    }

    /// The address for logs and dead letters. It holds no secret.
    fn address(&self) -> &str;
}

#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    pub event: &'a Event,
    pub format: Format,
    /// Whether the request is for the subscriber itself, rather than a reply or a dead letter.
    pub is_for_subscriber: bool,
    /// Whether the response is read for events.
    pub wants_reply: bool,
    /// Whether a reply would go back to the channel that the event comes from.
    pub replies_return: bool,
    pub namespace: &'a HeaderValue,
    pub sender: Sender<'a>,
    pub credentials: Option<&'a Credentials>,
    pub timeout: Duration,
    /// See [`unless_withdrawn`](Self::unless_withdrawn) for these two.
    pub stopping: &'a CancellationToken,
    pub tightened: &'a CancellationToken,
    /// The turn under a rate limit is held until the attempt starts, so that attempts which wait
    /// inside their target do not start in a burst.
    pub rate_turn: Option<&'a Mutex<Option<RateTurn>>>,
    pub reply_memory: Option<&'a ReplyMemory<'a>>,
}

/// The subscriber that makes a request, and the channel that it reads.
#[derive(Debug, Clone, Copy)]
pub struct Sender<'a> {
    pub id: &'a SubscriberId,
    pub channel: &'a dyn EventStore,
}

impl Request<'_> {
    /// Runs a wait for the target to become ready. Returns `None` if the attempt must no longer
    /// start, because Leat is stopping or the subscriber was paused or slowed meanwhile.
    pub async fn unless_withdrawn<T>(self, wait: impl Future<Output = T>) -> Option<T> {
        self.stopping.run_until_cancelled(self.tightened.run_until_cancelled(wait)).await?
    }

    /// Applies the timeout to an attempt. A target that has to wait until it is ready does so
    /// before it calls this.
    pub async fn in_time(
        self,
        target: &dyn Target,
        attempt: impl Future<Output = Outcome>,
    ) -> Outcome {
        drop(self.rate_turn.map(|turn| turn.lock().take()));
        let mut attempt = pin!(attempt);
        loop {
            if let Ok(outcome) = tokio::time::timeout(self.timeout, &mut attempt).await {
                return outcome;
            }
            if !self.reply_memory.is_some_and(ReplyMemory::take_excuse) {
                let message = format!("no answer within the timeout of {:?}", self.timeout);
                return Outcome::failed(target.address(), message, Retryability::Unreachable);
            }
        }
    }
}

#[derive(Debug)]
pub enum Outcome {
    /// The target has the event, and replied with these.
    Accepted(Vec<Event>),
    Failed(Failure, Retryability),
    /// There is nowhere to send yet, for the reason given. No attempt is spent.
    Unavailable(String),
}

/// Whether a failed attempt is worth repeating.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retryability {
    /// A retry may work, though not before the delay that the target asked for, if any.
    Retry(Option<Duration>),
    /// The target did not answer at all, and a retry may work.
    Unreachable,
    Permanent,
    /// The event has gone round a loop, so it must not enter another channel either.
    Loop,
}

impl Outcome {
    /// A failure without an HTTP response.
    pub fn failed(address: &str, message: impl Into<String>, retryability: Retryability) -> Self {
        Self::Failed(Failure::plain(address, message), retryability)
    }
}

/// Stands in for a reference that leads nowhere yet, and says why.
#[derive(Debug)]
pub struct Unresolved(pub String);

#[async_trait]
impl Target for Unresolved {
    async fn deliver(&self, _: Request<'_>) -> Outcome {
        Outcome::Unavailable(self.0.clone())
    }

    async fn probe(&self) -> Result<(), String> {
        Err(self.0.clone())
    }

    fn address(&self) -> &str {
        ""
    }
}
