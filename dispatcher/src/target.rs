use std::fmt::Debug;
use std::time::Duration;

use async_trait::async_trait;
use http::HeaderValue;
use leat_channel::Failure;
use leat_event::Event;
use leat_event::http::Format;
use tokio_util::sync::CancellationToken;

use crate::Credentials;

/// Somewhere that events go: an HTTP address, or a part of Leat itself.
#[async_trait]
pub trait Target: Debug + Send + Sync {
    /// Makes one attempt, [in time](Request::in_time). It may be cancelled at any point.
    async fn deliver(&self, request: Request<'_>) -> Outcome;

    /// Why an attempt could not even begin, found out without sending an event.
    async fn probe(&self) -> Result<(), String> {
        Ok(())
    }

    /// Called at once after a failed attempt that was the event's last.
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
    /// It is for the subscriber itself, and no reply or dead letter.
    pub is_for_subscriber: bool,
    /// Whether the response is read for events.
    pub wants_reply: bool,
    pub namespace: &'a HeaderValue,
    pub credentials: Option<&'a Credentials>,
    pub timeout: Duration,
    /// Ends a wait for the target's being ready.
    pub stopping: &'a CancellationToken,
}

impl Request<'_> {
    /// Holds an attempt to the timeout. A target does its waiting before that.
    pub async fn in_time(
        self,
        target: &dyn Target,
        attempt: impl Future<Output = Outcome>,
    ) -> Outcome {
        tokio::time::timeout(self.timeout, attempt).await.unwrap_or_else(|_| {
            let message = format!("no answer within the timeout of {:?}", self.timeout);
            Outcome::failed(target.address(), message, Retryability::Unreachable)
        })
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

/// What trying again would bring.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retryability {
    /// It may work, though not before the delay that the target asked for.
    Retry(Option<Duration>),
    /// The same, where there was no answer at all.
    Unreachable,
    Permanent,
    /// The event has gone round a loop, so it must not enter another channel either.
    Loop,
}

impl Outcome {
    /// A failure without an HTTP response.
    pub fn failed(address: &str, message: impl Into<String>, prospect: Retryability) -> Self {
        Self::Failed(Failure::plain(address, message), prospect)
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
