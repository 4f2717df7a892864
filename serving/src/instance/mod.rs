//! One running copy of a workload's program.

mod lifecycle;
mod probe;
mod run;
mod state;

pub(crate) use self::state::Instance;
pub use self::state::{InstanceReport, Phase};
