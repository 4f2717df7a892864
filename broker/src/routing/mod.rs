//! Gets each record to the lanes of the subscribers that want it.
//!
//! Each partition has one [`PartitionReader`](feed::PartitionReader), which reads every record once and matches it
//! through an index. A subscriber whose lane is full drops out, reads at its own pace, along
//! with others that are as far behind, and rejoins; it slows nobody, and its backlog stays in the log.

mod cursors;
mod edit;
mod filter_history;
mod journal;
mod partition_reader;
mod router;
mod subscription;
mod succession;
mod takeover;

pub(crate) use edit::EditState;
pub use edit::{Editor, Refusals, SubscriptionConfig};
pub(crate) use filter_history::FilterHistory;
pub(crate) use partition_reader::PAGE_RECORDS;
pub(crate) use router::Router;
pub(crate) use subscription::Subscription;
