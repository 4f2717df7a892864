//! Asks Docker or Podman about images and containers, through the command line that they share.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use leat_platform::unblock;
use serde_json::Value;
use tokio::process::Command;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::relay_program::RelayProgram;
use super::scratch::{Scratch, discard};
use crate::FailureReason;
use crate::WorkloadFailure;
use crate::program::{Image, Pinned, Pull};

pub(super) const LABEL: &str = "dev.leat.server";
const QUESTION_TIMEOUT: Duration = Duration::from_secs(60);
const PULL_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone)]
pub(crate) struct Engine {
    pub(super) program: PathBuf,
    /// The id that distinguishes this server's containers from all others.
    pub(super) server: String,
    /// The folder that holds those of the instances.
    pub(super) folder: PathBuf,
    relay: Arc<OnceCell<RelayProgram>>,
}

impl Engine {
    /// Finds the first container engine that works, and removes the containers that an earlier run
    /// of this server left in it.
    pub async fn find(
        wanted: Option<PathBuf>,
        server: &str,
        folder: &Path,
    ) -> Result<Self, WorkloadFailure> {
        let mut causes = Vec::new();
        for program in wanted.map_or(vec!["docker".into(), "podman".into()], |wanted| vec![wanted])
        {
            let engine = Self {
                program,
                server: server.to_owned(),
                folder: folder.to_owned(),
                relay: Arc::default(),
            };
            let filter = format!("label={LABEL}={server}");
            match engine
                .ask(&["ps", "--all", "--quiet", "--filter", &filter], QUESTION_TIMEOUT)
                .await
            {
                Ok(left) => {
                    // Removal is tried twice, since a relay can be removed only after the container
                    // that shares its network.
                    let refused = engine.remove(left.split_whitespace().collect()).await;
                    engine.remove(refused).await;
                    return Ok(engine);
                }
                Err(cause) => causes.push(format!("{}: {cause}", engine.program.display())),
            }
        }
        let causes = causes.join("; ");
        Err(WorkloadFailure::new(
            FailureReason::NoContainerEngine,
            format!(
                "an image needs Docker or Podman ({causes}); install one, or give a command and no image"
            ),
        ))
    }

    pub async fn is_running(&self, container: &str) -> bool {
        let question = ["container", "inspect", "--format={{.State.Running}}", container];
        self.ask(&question, QUESTION_TIMEOUT).await.is_ok_and(|answer| answer.trim() == "true")
    }

    /// Removes containers, and returns those that could not be removed.
    async fn remove<'a>(&self, containers: Vec<&'a str>) -> Vec<&'a str> {
        let mut left = Vec::new();
        for container in containers {
            let removed =
                self.ask(&["rm", "--force", "--volumes", container], QUESTION_TIMEOUT).await;
            left.extend(removed.is_err().then_some(container));
        }
        left
    }

    pub(super) async fn relay_program(&self) -> Result<RelayProgram, WorkloadFailure> {
        let folder = self.folder.join(".relay");
        let copy = || async {
            unblock(move || RelayProgram::copy_to(&folder)).await.map_err(io::Error::other)?
        };
        self.relay.get_or_try_init(copy).await.cloned().map_err(|cause| {
            let folder = self.folder.display();
            let message =
                format!("cannot copy Leat to {folder}, as the relay for its network: {cause}");
            WorkloadFailure::new(FailureReason::CreateContainerError, message)
        })
    }

    pub(super) async fn fetch(&self, image: &Image) -> Result<Value, String> {
        let (here, reference, pull) = match &image.pinned {
            Some(Pinned { digest, id }) => {
                (Some(id), digest, image.pull != Pull::Never && digest != id)
            }
            None => (
                Some(&image.reference).filter(|_| image.pull != Pull::Always),
                &image.reference,
                image.pull != Pull::Never,
            ),
        };
        if let Some(here) = here {
            match self.inspect(here).await {
                Err(_) if pull => {}
                found => return found,
            }
        }
        self.pull(reference, image.credentials.clone()).await?;
        self.inspect(reference).await
    }

    async fn pull(&self, reference: &str, credentials: Option<String>) -> Result<(), String> {
        let mut command = Command::new(&self.program);
        command.args(["pull", "--quiet", reference]);
        let Some(credentials) = credentials else {
            return answer_of(command, PULL_TIMEOUT).await.map(drop);
        };
        let folder = self.folder.join(format!(".pull-{}", uuid::Uuid::new_v4()));
        command.env("DOCKER_CONFIG", &folder).env("REGISTRY_AUTH_FILE", folder.join("config.json"));
        let scratch = Scratch(folder.clone());
        let written =
            unblock(move || scratch.write("config.json", credentials.as_bytes(), 0o600)).await;
        let pulled = match written.map_err(io::Error::other).flatten() {
            Ok(_) => answer_of(command, PULL_TIMEOUT).await.map(drop),
            Err(cause) => Err(format!("cannot write its credentials: {cause}")),
        };
        let _ = unblock(move || discard(&folder)).await;
        pulled
    }

    async fn inspect(&self, reference: &str) -> Result<Value, String> {
        let json = self.ask(&["image", "inspect", reference], QUESTION_TIMEOUT).await?;
        let found: Value = serde_json::from_str(&json).map_err(|error| error.to_string())?;
        found.get(0).cloned().ok_or_else(|| "it is not on this machine".into())
    }

    async fn ask(&self, words: &[&str], time_limit: Duration) -> Result<String, String> {
        let mut command = Command::new(&self.program);
        command.args(words);
        answer_of(command, time_limit).await
    }
}

/// Runs an engine command. Returns its standard output, or its standard error if it fails.
pub(super) async fn answer_of(
    mut command: Command,
    time_limit: Duration,
) -> Result<String, String> {
    let output = timeout(time_limit, command.stdin(Stdio::null()).kill_on_drop(true).output());
    let output = output.await.map_err(|_| format!("no answer within {time_limit:?}"))?;
    let output = output.map_err(|error| error.to_string())?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(format!("{:.1000}", Vec::from_iter(said.split_whitespace()).join(" ")))
}
