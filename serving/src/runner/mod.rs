//! Starts one instance of a program, as a process or in a container.

mod container;
mod environment;
mod group;
mod ports;
mod process;
mod scratch;

use std::io;
use std::sync::Arc;

use tokio::process::Command;

pub(crate) use self::container::Engine;
pub use self::container::Pinned;
pub(crate) use self::group::{Group, exit_code};
pub(crate) use self::ports::Ports;
pub(crate) use self::process::Processes;
pub(crate) use self::scratch::Scratch;
use crate::program::Program;

/// One run of one instance.
pub(crate) struct Launch {
    pub program: Arc<Program>,
    pub instance: Arc<str>,
    /// How often the instance has been restarted.
    pub run: u32,
    pub ports: Ports,
    pub scratch: Arc<Scratch>,
}

pub(crate) trait Runner: Send + Sync {
    /// This blocks.
    fn start(&self, launch: &Launch) -> io::Result<Group>;

    /// A command that runs beside the program, for a probe.
    fn beside(&self, launch: &Launch, words: &[String]) -> Command;

    /// What the image turned out to be.
    fn pinned(&self) -> Option<&Pinned> {
        None
    }
}
