use std::io;

use async_trait::async_trait;
use tokio::process::Command;

use super::{Group, Launch};
use crate::program::{Container, Pinned};

/// A way to start a program: as local processes, or in containers.
#[async_trait]
pub(crate) trait Runner: Send + Sync {
    /// Starts the relay that holds the instance's own network, if it gets one. The relay connects to
    /// the socket in the launch's [`relay_folder`](Launch::relay_folder). This blocks.
    fn start_relay(&self, _: &Launch) -> io::Result<Option<Group>> {
        Ok(None)
    }

    /// Starts one container. This blocks.
    fn start(&self, launch: &Launch, container: &Container) -> io::Result<Group>;

    /// Returns once a container that was started is really running.
    async fn running(&self, _: &Launch, _: &Container) {}

    /// A command that runs beside a container, for a probe or a hook.
    fn beside(&self, launch: &Launch, container: &Container, words: &[String]) -> Command;

    /// The image that each container's reference resolved to, by the container's name.
    fn pinned(&self) -> Vec<(String, Pinned)> {
        Vec::new()
    }

    /// Deletes what instances have left that Leat's user may not delete.
    async fn empty_trash(&self) {}
}
