//! The agent applies each resource's plan to this replica's data plane, and reports what it sees.

mod backlogs;
mod channels;
mod drift;
mod error;
mod jobs;
pub(crate) mod kinds;
mod logs;
mod outdated;
mod pods;
mod processors;
mod reporting;
mod resource_watch;
mod routing;
mod runtime;
mod sources;

pub use self::runtime::{Runtime, Settings};
pub(crate) use self::sources::Sources;
