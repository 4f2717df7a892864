//! The endpoints that receive events, and how a delivery reaches one without leaving the process.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use dashmap::DashMap;
use leat_channel::{AppendError, LogError, SubscriberId};
use leat_dispatcher::{Credentials, Outcome, Request, Retryability, Target};
use leat_event::Event;

use crate::channel::IngressPolicy;
use crate::waits::{Party, Waits};
use crate::{Arrival, Channel, Printer};

/// This many hops are enough for ten of the longest Sequences in a row.
const MAX_HOPS: u16 = 1000;

/// The endpoints, keyed by their path on the main listener.
pub(crate) type Endpoints = DashMap<String, Endpoint>;

#[derive(Debug, Clone)]
pub(crate) enum Endpoint {
    Channel(Arc<Channel>),
    Printer(Arc<Printer>),
    /// A channel that cannot be opened.
    Broken(LogError),
}

impl Endpoint {
    pub fn ingress_policy(&self) -> IngressPolicy {
        if let Self::Channel(channel) = self {
            channel.ingress_policy.lock().clone()
        } else {
            IngressPolicy::default()
        }
    }

    pub async fn accept(&self, events: Vec<Event>, arrival: Arrival) -> Result<(), AppendError> {
        match self {
            Self::Channel(channel) => channel.append(events, arrival).await,
            Self::Broken(why) => Err(why.clone().into()),
            Self::Printer(printer) => printer.print(&events).await.map_err(|error| {
                LogError::new(format!("cannot write to standard output: {error}")).into()
            }),
        }
    }
}

/// A target within this process. It looks its endpoint up for each delivery, so the target and the
/// endpoint can be added and removed independently.
#[derive(Debug)]
pub(crate) struct LocalTarget {
    pub endpoints: Weak<Endpoints>,
    pub waits: Arc<Waits>,
    pub path: String,
    pub url: String,
}

#[async_trait]
impl Target for LocalTarget {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        request.in_time(self, self.enter(request)).await
    }

    async fn probe(&self) -> Result<(), String> {
        match self.endpoint() {
            Some(Endpoint::Broken(why)) => Err(why.to_string()),
            Some(_) => Ok(()),
            None => Err("nothing takes events there".into()),
        }
    }

    fn is_channel(&self) -> bool {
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

    async fn enter(&self, request: Request<'_>) -> Outcome {
        let event = request.event;
        let Some(endpoint) = self.endpoint().filter(|found| !matches!(found, Endpoint::Broken(_)))
        else {
            return Outcome::Unavailable(format!("nothing is ready at {}", self.url));
        };
        if let Some(guard) =
            endpoint.ingress_policy().guard.filter(|guard| !guard.trusts(request.namespace))
            && guard.check(request.credentials.map(Credentials::headers)).is_err()
        {
            return Outcome::Unavailable(format!(
                "{} wants a token from other namespaces; annotate it with leat.dev/trusted-namespaces: {}",
                self.url,
                request.namespace.to_str().unwrap_or_default(),
            ));
        }
        let is_own = matches!(&endpoint, Endpoint::Channel(channel)
            if std::ptr::addr_eq(Arc::as_ptr(channel.log()), request.sender.channel));
        let arrival = match request.is_for_subscriber {
            true => Arrival::Forwarded,
            false => Arrival::ReplyOrDeadLetter { is_own },
        };
        let event = match &endpoint {
            Endpoint::Channel(channel) => count_entry(event.clone(), channel.is_broker()),
            Endpoint::Printer(_) | Endpoint::Broken(_) => Ok(event.clone()),
        };
        let event = match event {
            Ok(event) => event,
            Err(message) => return Outcome::failed(&self.url, message, Retryability::Loop),
        };
        let sender = || Party::new(request.sender.channel, request.sender.id);
        let is_deadlock = |holder: &SubscriberId| {
            matches!(&endpoint, Endpoint::Channel(channel)
                if self.waits.is_deadlock(sender(), Party::new(&**channel.log(), holder)))
        };
        match endpoint.accept(vec![event], arrival).await {
            Ok(()) => {
                self.waits.end(sender);
                Outcome::Accepted(Vec::new())
            }
            Err(AppendError::Closed) => Outcome::Unavailable(format!("{} is closed", self.url)),
            Err(AppendError::Unavailable(why)) if matches!(endpoint, Endpoint::Channel(_)) => {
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
