//! The operations that a running server offers besides its resources: finding out where events are,
//! and repairing deliveries.

mod activity;
mod attempts;
mod backup;
mod controls;
mod dead_letter_summary;
mod dead_letters;
mod diff;
mod doctor;
mod erasure;
mod explain;
mod flows;
mod graph;
mod history;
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
mod replicas;
mod reporter;
mod resource;
mod sampler;
mod search;
mod send;
mod terms;

mod status;
mod tail;
mod trace;
mod verdict;
mod views;

pub use self::backup::ARCHIVE_ROOT;
pub use self::doctor::Finding;
pub use self::explain::{explain, explain_transform};
pub use self::names::short_name;
pub use self::operations::{Declarations, Operations};
use self::outcome::{Outcome, parse};
use self::reporter::Reporter;
