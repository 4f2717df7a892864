//! Delivers one subscriber's events: pace, retries, replies and dead letters.
//!
//! A [`Subscriber`] has a [`PartitionDispatcher`] for each partition that this process owns. The
//! caller decides which records to offer to a dispatcher, and the dispatcher sees each of them
//! through to a durable outcome.

mod address;
mod allowance;
mod attempt;
mod batch;
mod controls;
mod dead_letters;
mod deliverer;
mod delivery;
mod history;
mod http;
mod metrics;
mod next;
mod partition_dispatcher;
mod policy;
mod queue;
mod recording;
mod redelivery;
mod replies;
mod retry_pages;
mod scheduler;
mod shared_records;
mod spans;
mod storage;
mod subscriber;
mod target;

pub use self::allowance::ReplyMemory;
pub use self::http::{
    AddressRule, ClientIdentity, ConnectOptions, Exchange, Fetcher, HttpClient, OAuthClient,
    SendError, TokenIssuer, Transport, is_retryable,
};
pub use controls::{BatchLimits, Controls, Credentials, Pacer, RateTurn, Schedule};
pub use history::{Attempt, AttemptKind, AttemptOutcome, AttemptStore};
pub use metrics::SubscriberMetrics;
pub use partition_dispatcher::{DispatcherSnapshot, PartitionDispatcher};
pub use policy::{BackoffPolicy, Policy, Retryability};
pub use spans::{in_span, span_for};
pub use storage::{RetryStore, Storage};
pub use subscriber::{DEFAULT_CONCURRENCY, Order, Reachability, Route, Subscriber};
pub use target::{Outcome, Request, Sender, Target, Unresolved};

#[cfg(test)]
mod tests;
