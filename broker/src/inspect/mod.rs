//! Answers to an operator's questions. All are worked out from the log, the subscribers' progress
//! and the records of failures, so they add no cost to a delivery.

mod backlog;
mod dead_letters;
mod scan;
mod snapshot;
mod trace;

pub use backlog::{Backlog, Effort};
pub use dead_letters::{DeadLetterScan, Incarnation, Selection};
pub use scan::{Scan, follow};
pub(crate) use snapshot::SubscriberSnapshot;
pub use trace::{DeliveryState, TracedArrival};
