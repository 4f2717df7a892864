use std::fmt::Debug;
use std::pin::pin;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU16;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::HeaderValue;
use leat_channel::{EventStore, Failure, Record, SubscriberId};
use leat_event::Event;
use leat_event::http::Format;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{Credentials, Policy, RateTurn, ReplyMemory, Retryability};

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

    /// Returns when a target that was unavailable is worth asking again at once. It is also asked every
    /// few seconds.
    async fn becomes_available(&self) {
        std::future::pending().await
    }

    /// The dispatcher calls this right after a failed attempt that was the event's last.
    fn note_given_up(&self, _event_id: &str, _status: Option<u16>) {}

    /// Whether an attempt may well take hours, and is then no sign of trouble.
    fn takes_long(&self) -> bool {
        false
    }

    /// Whether it is one of this process's own channels. An attempt there soon ends by itself, and
    /// may store the event although it is cancelled.
    fn is_channel(&self) -> bool {
        false
    }

    /// Whether it is any of this process's own endpoints.
    fn is_local(&self) -> bool {
        false
    }

    /// Whether it fetches a token for its deliveries.
    fn has_oauth(&self) -> bool {
        false
    }

    /// The address for logs and dead letters. It holds no secret.
    fn address(&self) -> &str;
}

#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    /// The event, or the first of a batch.
    pub event: &'a Event,
    /// The body of a request in batch mode.
    pub batch: Option<&'a Bytes>,
    pub format: Format,
    /// Whether the target is someone else's, and must see nothing of Leat's or Knative's own.
    pub is_external: bool,
    /// Whether the request is for the subscriber itself, rather than a reply or a dead letter.
    pub is_for_subscriber: bool,
    /// Whether the response is read for events.
    pub wants_reply: bool,
    /// Whether a body that is not an event is a reply too, of the type [`BARE`](leat_event::http::BARE).
    pub takes_bare_reply: bool,
    /// Whether a reply has anywhere to go.
    pub routes_replies: bool,
    /// Whether a reply would go back to the channel that the event comes from.
    pub replies_return: bool,
    pub namespace: &'a HeaderValue,
    /// A request that has come over HTTP has no sender.
    pub sender: Option<Sender<'a>>,
    /// The name by which an EventPolicy knows the part of Leat that makes the request. It is `None` while
    /// the request is made for an unknown caller.
    pub identity: Option<&'a str>,
    /// That caller's bearer token. Only Leat's own endpoints get to see it.
    pub caller_token: Option<&'a str>,
    /// How many endpoints that store nothing have passed the request on.
    pub depth: u8,
    pub credentials: Option<&'a Credentials>,
    pub timeout: Duration,
    /// See [`unless_withdrawn`](Self::unless_withdrawn) for these two.
    pub stopping: &'a CancellationToken,
    pub tightened: &'a CancellationToken,
    /// The turn under a rate limit is held until the attempt starts, so that attempts which wait
    /// inside their target do not start in a burst.
    pub rate_turn: Option<&'a Mutex<Option<RateTurn>>>,
    pub reply_memory: Option<&'a ReplyMemory<'a>>,
    /// A target that speaks HTTP notes the status of the answer here.
    pub status: Option<&'a AtomicU16>,
}

/// The subscriber that makes a request, and the channel that it reads.
#[derive(Debug, Clone, Copy)]
pub struct Sender<'a> {
    pub id: &'a SubscriberId,
    pub channel: &'a dyn EventStore,
    pub is_draining: bool,
    /// Whether the event is a dead letter that is being redriven.
    pub is_redrive: bool,
    pub is_replay: bool,
    /// The record that is being delivered, or the first of a batch.
    pub cause: Option<&'a Record>,
}

impl<'a> Request<'a> {
    /// A request on behalf of an unknown caller, which is never withdrawn.
    pub fn for_caller(event: &'a Event, namespace: &'a HeaderValue) -> Self {
        static NEVER: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);
        let Policy { format, timeout, .. } = Policy::default();
        Self {
            event,
            batch: None,
            format,
            is_external: false,
            is_for_subscriber: true,
            wants_reply: true,
            takes_bare_reply: false,
            routes_replies: true,
            replies_return: false,
            namespace,
            sender: None,
            identity: None,
            caller_token: None,
            depth: 0,
            credentials: None,
            timeout,
            stopping: &NEVER,
            tightened: &NEVER,
            rate_turn: None,
            reply_memory: None,
            status: None,
        }
    }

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
    /// The target has chosen to pass nothing on, for the reason given.
    Dropped(String),
    Failed(Failure, Retryability),
    /// There is nowhere to send yet, for the reason given. No attempt is spent.
    Unavailable(String),
}

impl Outcome {
    /// The outcome when [`Request::unless_withdrawn`] has returned `None`.
    pub fn withdrawn() -> Self {
        Self::Unavailable("the delivery was withdrawn".into())
    }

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
