//! Answers to an operator's questions. All are worked out from the log, the subscribers' progress
//! and the records of failures, so they add no cost to a delivery.

mod attempts;
mod backlog;
mod dead_letters;
mod query;
mod scan;
mod snapshot;
mod trace;
mod verdicts;

pub use attempts::AttemptScan;
pub use backlog::{Backlog, Effort};
pub use dead_letters::{DeadLetterScan, Incarnation, Selection, name_of_letter};
pub use query::{Query, Text};
pub use scan::{Scan, follow};
pub(crate) use snapshot::SubscriberSnapshot;
pub(crate) use trace::by_progress;
pub use trace::{DeliveryState, TracedArrival};
pub use verdicts::Verdicts;
