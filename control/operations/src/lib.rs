//! The operations that a running server offers besides its resources: finding out where events are,
//! and repairing deliveries.

mod activity;
mod controls;
mod dead_letter_summary;
mod dead_letters;
mod doctor;
mod explain;
mod graph;
mod job_control;
mod jobs;
mod losses;
mod mending;
mod metrics;
mod names;
mod open_channels;
mod operations;
mod outcome;
mod prometheus;
mod redrive_claim;
mod repairs;
mod reporter;
mod resource;
mod sampler;
mod search;
mod terms;

mod status;
mod tail;
mod trace;
mod views;

pub use self::doctor::Finding;
pub use self::explain::{explain, explain_transform};
pub use self::names::short_name;
pub use self::operations::{Declarations, Operations};
use self::outcome::{Outcome, parse};
use self::reporter::Reporter;
