//! Routes each record to the dispatchers of the subscribers whose filters match it.
//!
//! Each partition has one [`PartitionReader`](partition_reader::PartitionReader), which reads every
//! record once and matches it through an index. A subscriber whose dispatcher is full leaves that
//! shared reader, reads at its own pace along with others that are as far behind, and rejoins when
//! it has caught up. It slows no other subscriber, and its backlog stays in the log.

mod audience;
mod cursor;
mod cursors;
mod edit;
mod erasure;
mod filter_history;
mod journal;
mod matching;
mod partition_reader;
mod removals;
mod router;
mod state_writer;
mod subscribing;
mod subscription;
mod succession;
mod takeover;

pub(crate) use edit::EditState;
pub use edit::{Editor, Refusals, SubscriptionConfig};
pub(crate) use filter_history::FilterHistory;
pub(crate) use matching::{Filters, room_to_parse};
pub(crate) use partition_reader::PAGE_RECORDS;
pub(crate) use router::Router;
pub(crate) use subscription::Subscription;
