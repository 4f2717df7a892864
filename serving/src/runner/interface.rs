use std::io;

use tokio::process::Command;

use super::{Group, Holder, Launch, Relay};
use crate::program::Pinned;

/// A way to start a program: as a local process, or in a container.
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
