//! The channels and Subscriptions of a Sequence or a Parallel, which are called its parts.
//!
//! Each part has a number, which ends its names. A new flow numbers its parts by position, as
//! Knative does. After that a part keeps its number wherever it moves, and no number is used twice,
//! so a backlog never passes to another part. A part that is no longer wanted drains.

mod draining;
mod edit;
mod fields;
mod matching;
mod names;
mod parallel;
mod parts;
mod sequence;

pub use self::fields::without_passwords;
pub(crate) use self::names::{fan_out_name, step_name};
pub(crate) use self::parts::predecessor;
pub use self::parts::{
    DRAINED, FlowParts, OPENED, WITH_CHANNEL, flow_of, is_part_of_flow, is_step_of, next_number,
    parts_of,
};
