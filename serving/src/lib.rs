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
mod instance;
mod output;
mod plane;
pub mod program;
mod proxy;
mod routes;
mod runner;
mod target;
mod workload;

pub use autoscaler::{Metric, Scaling};
pub use instance::{InstanceReport, Phase};
pub use output::{Line, Output};
pub use plane::{Serving, Settings};
pub use routes::{Entrance, Split};
pub use runner::{Pinned, relay};
pub use workload::{Report, Timeouts, Workload, WorkloadFailure, WorkloadSpec};
