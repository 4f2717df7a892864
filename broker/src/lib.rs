//! The data plane: ingress, and routing from channels to their subscribers.
//!
//! It is handed plain configuration and never asks for any, so traffic follows the last good
//! configuration whatever becomes of the control plane.

pub mod access;
mod channel;
mod dedup;
mod endpoint;
mod error;
mod history;
pub mod ingress;
mod ingress_stats;
pub mod inspect;
pub mod lineage;
mod plane;
mod problem;
pub mod processors;
pub mod repair;
mod routing;
mod seen_types;
mod stall;
mod stall_watch;
mod ticks;
mod waits;

pub use channel::{Channel, ChannelOptions, JobState, JobTracker};
pub use error::SubscribeError;
pub use history::{History, Place};
pub use ingress_stats::{Arrival, IngressStats};
pub use plane::DataPlane;
pub use processors::Printer;
pub use routing::{Editor, Refusals, SubscriptionConfig};
pub use seen_types::{EventType, MOST_TYPES};
pub use stall::{Stall, StallReason};

#[cfg(test)]
mod tests;
