//! Runs programs, scales them with their load, and carries requests and events to them.
//!
//! ```text
//! proxy ──┐                       ┌─▶ instance ─▶ runner: a process or a container
//!         ├─▶ routes ─▶ workload ─┤
//! target ─┘                ▲      └─▶ instance
//!                      autoscaler
//! ```
//!
//! Like the rest of the data plane, this crate is given plain configuration, and keeps working if
//! no update comes.

mod autoscaler;
mod failure;
mod instance;
mod output;
mod plane;
pub mod program;
mod proxy;
mod routes;
mod runner;
mod shared;
mod tables;
mod target;
mod workload;

pub use autoscaler::{Metric, Scaling};
pub use failure::{FailureReason, WorkloadFailure};
pub use instance::{InstanceReport, Phase};
pub use output::{Line, Output};
pub use plane::Serving;
pub use program::Pinned;
pub use routes::{Entrance, Split};
pub use runner::relay;
pub use shared::Settings;
pub use workload::{Report, Timeouts, Workload, WorkloadSpec};
