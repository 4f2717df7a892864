use std::sync::Arc;

use axum::http::HeaderValue;
use leat_dispatcher::{Outcome, Request, Retryability, Target};
use leat_platform::metrics::Counter;

use super::PullSink;
use crate::access::Guard;

/// Processors that pass an event on call each other, so a loop among them has to end soon.
const MAX_DEPTH: u8 = 16;

#[derive(Debug)]
pub struct Processor {
    pub work: Work,
    pub url: String,
    pub guard: Option<Arc<Guard>>,
    /// The processor passes events on under this identity and namespace.
    pub identity: String,
    pub namespace: HeaderValue,
    /// These are handed on from one version of a processor to the next.
    pub counts: Arc<ProcessorCounts>,
}

#[derive(Debug, Clone)]
pub enum Work {
    /// Callers may post events to it.
    Events(Arc<dyn Target>),
    /// They may also post JSON that is no event.
    EventsOrJson(Arc<dyn Target>),
    /// Callers are its consumers, for whom it has another guard.
    Pull(Arc<PullSink>, Option<Arc<Guard>>),
}

#[derive(Debug, Default)]
pub struct ProcessorCounts {
    pub accepted: Counter,
    pub dropped: Counter,
    pub failed: Counter,
}

impl Processor {
    pub(crate) fn target(&self) -> &dyn Target {
        match &self.work {
            Work::Events(target) | Work::EventsOrJson(target) => &**target,
            Work::Pull(sink, _) => &**sink,
        }
    }

    /// Handles a request that the guard has admitted. A processor without a guard lends its identity only
    /// within its namespace, or it would be a way round its sink's guard.
    pub(crate) async fn process(&self, request: Request<'_>) -> Outcome {
        if request.depth >= MAX_DEPTH {
            let message =
                format!("it has passed through {MAX_DEPTH} transforms in a row; break the loop");
            return Outcome::failed(&self.url, message, Retryability::Loop);
        }
        let is_neighbour = request.identity.is_some() && request.namespace == self.namespace;
        let (identity, namespace) = match self.guard.is_some() || is_neighbour {
            true => (Some(&*self.identity), &self.namespace),
            false => (request.identity, request.namespace),
        };
        let request =
            Request { identity, namespace, depth: request.depth + 1, credentials: None, ..request };
        let mut outcome = self.target().deliver(request).await;
        match &mut outcome {
            Outcome::Accepted(_) => self.counts.accepted.add(1),
            Outcome::Dropped(_) => self.counts.dropped.add(1),
            Outcome::Failed(failure, _) => {
                self.counts.failed.add(1);
                // The sender knows only this address, and a retry has to be recognised as bound for it.
                let behind = std::mem::replace(&mut failure.destination, self.url.clone());
                if !behind.is_empty() && request.sender.is_some() {
                    failure.message = format!("its sink {behind}: {}", failure.message);
                }
            }
            Outcome::Unavailable(_) => {}
        }
        outcome
    }
}
