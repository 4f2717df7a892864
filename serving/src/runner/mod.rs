//! Starts one instance of a program, as a process or in a container.

mod container;
mod engine;
mod environment;
mod group;
mod listener;
mod ports;
mod process;
mod relay;
mod scratch;
mod sockets;

use std::io;
use std::sync::Arc;

use tokio::process::Command;

pub(crate) use self::engine::Engine;
pub use self::engine::Pinned;
pub(crate) use self::group::{Group, exit_code};
pub(crate) use self::listener::{Holder, Listener};
pub(crate) use self::ports::Ports;
pub(crate) use self::process::Processes;
pub(crate) use self::relay::Relay;
pub use self::relay::relay;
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
    /// Starts the relay that the program needs before it starts, if any. This blocks.
    fn start_relay(&self, _: &Launch) -> io::Result<Option<Relay>> {
        Ok(None)
    }

    /// Starts the program. This blocks.
    fn start(&self, launch: &Launch) -> io::Result<Group>;

    /// Who holds the ports of what was started as `group`.
    fn holder(&self, launch: &Launch, group: &Group) -> Holder;

    /// A command that runs beside the program, for a probe.
    fn beside(&self, launch: &Launch, words: &[String]) -> Command;

    /// The image that the reference resolved to, if this runner uses one.
    fn pinned(&self) -> Option<&Pinned> {
        None
    }
}
