//! Brings the data plane into line with the resources, and the resources' status into line with the
//! data plane.
//!
//! ```text
//!           ┌─▶ agent ──(plan)──▶ data plane
//! cache ────┤     │ report
//!   ▲       └─▶ controller ──▶ writer ─┐
//!   └──────────────── store ◀──────────┘
//! ```
//!
//! The agent runs on every replica, and writes no resource. The controller runs only on the replica
//! that holds the lease, and reaches the data plane only to ask whether a resource has drained.

mod agent;
mod conditions;
mod context;
mod controller;
mod kinds;
mod queue;
mod reconciler;
mod reconcilers;
mod reports;
mod worker;

pub use self::agent::{Runtime, Settings};
pub use self::reconcilers::Reconcilers;

#[cfg(test)]
mod tests;
