//! The endpoints that receive events, and how a delivery reaches one without leaving the process.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use axum::http::StatusCode;
use dashmap::DashMap;
use leat_channel::{AppendError, Failure, LogError, SubscriberId};
use leat_dispatcher::{Outcome, Request, Retryability, Target};
use leat_event::Event;
use leat_platform::tokens::bearer;

use crate::access::{Claim, Guard, Issuers};
use crate::problem::Problem;
use crate::processors::Processor;
use crate::waits::{Party, Waits};
use crate::{Arrival, Channel, lineage};

/// This many hops are enough for ten of the longest Sequences in a row.
const MAX_HOPS: u16 = 1000;

/// The endpoints, keyed by their path on the main listener.
pub(crate) type Endpoints = DashMap<String, Endpoint>;

#[derive(Debug, Clone)]
pub(crate) enum Endpoint {
    Channel(Arc<Channel>),
    Processor(Arc<Processor>),
    /// A channel that cannot be opened, or a processor that cannot be planned.
    Broken(LogError),
}

impl Endpoint {
    pub fn guard(&self) -> Option<Arc<Guard>> {
        match self {
            Self::Channel(channel) => channel.ingress_policy.lock().guard.clone(),
            Self::Processor(processor) => processor.guard.clone(),
            Self::Broken(_) => None,
        }
    }
}

/// A target within this process. It looks its endpoint up for each delivery, so the target and the
/// endpoint can be added and removed independently.
#[derive(Debug)]
pub(crate) struct LocalTarget {
    pub endpoints: Weak<Endpoints>,
    pub waits: Arc<Waits>,
    pub issuers: Arc<Issuers>,
    pub path: String,
    pub url: String,
}

#[async_trait]
impl Target for LocalTarget {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        let endpoint = self.endpoint();
        let is_own = matches!((&endpoint, request.sender), (Some(Endpoint::Channel(channel)), Some(sender))
            if std::ptr::addr_eq(Arc::as_ptr(channel.log()), sender.channel));
        // A reply to the subscriber's own channel is part of what that has already admitted.
        let is_exempt = is_own && !request.is_for_subscriber && request.depth == 0;
        if let Some(guard) = endpoint.as_ref().and_then(Endpoint::guard).filter(|_| !is_exempt)
            && let Err(problem) = self.check(&guard, request).await
        {
            return self.refusal(problem, request);
        }
        match &endpoint {
            Some(Endpoint::Channel(channel)) => {
                request.in_time(self, self.enter(channel, request, is_own)).await
            }
            Some(Endpoint::Processor(processor)) => processor.process(request).await,
            Some(Endpoint::Broken(_)) | None => {
                Outcome::Unavailable(format!("nothing is ready at {}", self.url))
            }
        }
    }

    async fn probe(&self) -> Result<(), String> {
        match self.endpoint() {
            Some(Endpoint::Broken(why)) => Err(why.to_string()),
            Some(Endpoint::Processor(processor)) => processor.target().probe().await,
            Some(Endpoint::Channel(_)) => Ok(()),
            None => Err("nothing takes events there".into()),
        }
    }

    async fn becomes_available(&self) {
        match self.endpoint() {
            Some(Endpoint::Processor(processor)) => processor.target().becomes_available().await,
            _ => std::future::pending().await,
        }
    }

    fn is_channel(&self) -> bool {
        !matches!(self.endpoint(), Some(Endpoint::Processor(processor)) if !processor.target().is_channel())
    }

    fn is_local(&self) -> bool {
        true
    }

    fn address(&self) -> &str {
        &self.url
    }
}

impl LocalTarget {
    fn endpoint(&self) -> Option<Endpoint> {
        Some(self.endpoints.upgrade()?.get(&self.path)?.clone())
    }

    async fn check(&self, guard: &Guard, request: Request<'_>) -> Result<(), Problem> {
        let token = request.credentials.and_then(|credentials| bearer(credentials.headers()));
        let claim = Claim {
            token: token.or(request.caller_token),
            insider: request.identity.map(|identity| (identity, request.namespace)),
            is_draining: request.sender.is_some_and(|sender| sender.is_draining),
        };
        guard.admit(claim, &self.issuers).await?.check(std::slice::from_ref(request.event))
    }

    /// A caller gets the guard's own answer. A subscriber's events wait, unless a policy forbids them.
    fn refusal(&self, problem: Problem, request: Request<'_>) -> Outcome {
        match problem.status {
            status if request.sender.is_none() || status == StatusCode::FORBIDDEN => {
                self.failure(problem)
            }
            StatusCode::UNAUTHORIZED => Outcome::Unavailable(format!(
                "{} wants a token from other namespaces; annotate it with leat.dev/trusted-namespaces: {}",
                self.url,
                request.namespace.to_str().unwrap_or_default(),
            )),
            _ => Outcome::Unavailable(format!("{}: {}", self.url, problem.detail)),
        }
    }

    fn failure(&self, problem: Problem) -> Outcome {
        let failure = Failure {
            status: Some(problem.status.as_u16()),
            ..Failure::plain(&self.url, problem.detail)
        };
        Outcome::Failed(failure, Retryability::Permanent)
    }

    async fn enter(&self, channel: &Channel, request: Request<'_>, is_own: bool) -> Outcome {
        let event = match count_entry(request.event.clone(), channel.is_broker()) {
            Ok(event) => event,
            Err(message) => return Outcome::failed(&self.url, message, Retryability::Loop),
        };
        let Some(sender) = request.sender else {
            let stored = match channel.admits_producers() {
                true => channel.append(vec![event], Arrival::Posted).await,
                false => Err(AppendError::Closed),
            };
            let refusal = |error| self.failure(Problem::not_stored(channel.label(), &error));
            return stored.map_or_else(refusal, |()| Outcome::Accepted(Vec::new()));
        };
        let event =
            event.with_lineage(sender.cause.map(|cause| lineage::following(sender.id, cause)));
        // A transform's result that returns to its own channel is a reply in all but name.
        let arrival = match request.is_for_subscriber && !(is_own && request.depth > 0) {
            true => Arrival::Forwarded,
            false => Arrival::ReplyOrDeadLetter { is_own },
        };
        let sender = || Party::new(sender.channel, sender.id);
        let is_deadlock = |holder: &SubscriberId| {
            self.waits.is_deadlock(sender(), Party::new(&**channel.log(), holder))
        };
        match channel.append(vec![event], arrival).await {
            Ok(()) => {
                self.waits.end(sender);
                Outcome::Accepted(Vec::new())
            }
            Err(AppendError::Closed) => Outcome::Unavailable(format!("{} is closed", self.url)),
            Err(AppendError::Unavailable(why)) => {
                Outcome::Unavailable(format!("{}: {why}", self.url))
            }
            // A wait that would never end is a failure, so that dead letters make room.
            Err(ref error @ AppendError::Full { ref holder, .. })
                if !holder.as_ref().is_some_and(is_deadlock) =>
            {
                Outcome::Unavailable(format!("{} is full: {error}", self.url))
            }
            Err(error @ (AppendError::TooLarge { .. } | AppendError::Unfit(_))) => {
                Outcome::failed(&self.url, error.to_string(), Retryability::Permanent)
            }
            Err(error) => Outcome::failed(&self.url, error.to_string(), Retryability::Retry(None)),
        }
    }
}

/// As on Knative, only a Broker decrements the event's time to live. A loop among other channels is
/// ended by a separate count of hops.
fn count_entry(event: Event, is_broker: bool) -> Result<Event, String> {
    match (is_broker, event.ttl(), event.hops()) {
        (true, ..=1, _) => Err("knativebrokerttl is used up; break the loop with a filter".into()),
        (true, ttl, _) => Ok(event.with_ttl(ttl - 1).with_hops(0)),
        (false, _, MAX_HOPS..) => Err(format!(
            "it has passed through {MAX_HOPS} channels without a Broker; break the loop"
        )),
        (false, _, hops) => Ok(event.with_hops(hops + 1)),
    }
}
