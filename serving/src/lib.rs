//! Runs programs, scales them with their load, and carries requests and events to them.
//!
//! ```text
//! proxy ──┐                       ┌─▶ instance ─▶ runner: processes or containers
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
mod names;
mod network;
mod output;
mod plane;
pub mod program;
mod proxy;
mod routes;
mod runner;
mod shared;
pub mod source;
mod tables;
mod target;
mod workload;

pub use autoscaler::{Metric, Scaling};
pub use failure::{FailureReason, WorkloadFailure};
pub use instance::{InstanceReport, Phase};
pub use names::{Directory, Place, Stream};
pub use network::{empty_relay_folder, relay};
pub use output::{Line, Origin, Output};
pub use plane::Serving;
pub use program::Pinned;
pub use routes::{Domain, Entrance, Split, Tags};
pub use shared::Settings;
pub use workload::{JobLimits, JobReport, Report, Timeouts, Workload, WorkloadSpec};
