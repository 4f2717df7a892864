//! Gets each record to the lanes of the subscribers that want it.
//!
//! Each partition has one [`Feed`](feed::Feed), which reads every record once and matches it
//! through an index. A subscriber whose lane is full drops out, reads at its own pace, along
//! with others that are as far behind, and rejoins; it slows nobody, and its backlog stays in the log.

mod edit;
mod feed;
mod feeds;
mod journal;
mod member;
mod rules;
mod seats;
mod succession;
mod takeover;

pub(crate) use edit::EditState;
pub use edit::{Editor, Refusals, Subscription};
pub(crate) use feed::PAGE_RECORDS;
pub(crate) use feeds::Feeds;
pub(crate) use member::Member;
pub(crate) use rules::Rules;
