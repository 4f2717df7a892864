//! Runs an image under Docker or Podman, through the command line that they share.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;
use tokio::process::Command;
use tokio::time::timeout;

use super::environment::Environment;
use super::{Group, Launch, Runner};
use crate::Trouble;
use crate::program::{Confinement, Image, Pull};

const LABEL: &str = "dev.leat.server";
const QUESTION_TIMEOUT: Duration = Duration::from_secs(60);
const PULL_TIMEOUT: Duration = Duration::from_secs(3600);

/// One image, whatever its tag comes to name later.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pinned {
    /// `name@sha256:…`, or the id of an image that is in no registry.
    pub digest: String,
    pub id: String,
}

#[derive(Debug, Clone)]
pub(crate) struct Engine {
    program: PathBuf,
    /// Tells this server's containers from all others.
    server: String,
}

impl Engine {
    /// Takes the first that works, and removes the containers that an earlier run left in it.
    pub async fn find(wanted: Option<PathBuf>, server: &str) -> Result<Self, Trouble> {
        let mut causes = Vec::new();
        for program in wanted.map_or(vec!["docker".into(), "podman".into()], |wanted| vec![wanted])
        {
            let engine = Self { program, server: server.to_owned() };
            let filter = format!("label={LABEL}={server}");
            match engine
                .ask(&["ps", "--all", "--quiet", "--filter", &filter], QUESTION_TIMEOUT)
                .await
            {
                Ok(left) => {
                    for container in left.split_whitespace() {
                        let _ = engine
                            .ask(&["rm", "--force", "--volumes", container], QUESTION_TIMEOUT)
                            .await;
                    }
                    return Ok(engine);
                }
                Err(cause) => causes.push(format!("{}: {cause}", engine.program.display())),
            }
        }
        let causes = causes.join("; ");
        Err(Trouble::new(
            "NoContainerEngine",
            format!(
                "an image needs Docker or Podman ({causes}); install one, or give a command and no image"
            ),
        ))
    }

    pub async fn runner(&self, image: &Image) -> Result<Containers, Trouble> {
        let missing = |cause: String| {
            Trouble::new(
                "ContainerMissing",
                format!("cannot get the image {:?}: {cause}", image.reference),
            )
        };
        let found = self.fetch(image).await.map_err(missing)?;
        let user = found["Config"]["User"].as_str().unwrap_or_default().split(':').next();
        let is_root = image
            .confinement
            .user
            .map_or(matches!(user, Some("" | "0" | "root")), |user| user == 0);
        if image.confinement.refuses_root && is_root {
            let message = "runAsNonRoot is set, and the image would run as root; set runAsUser";
            return Err(Trouble::new("CreateContainerConfigError", message));
        }
        let id = found["Id"].as_str().unwrap_or_default().trim_start_matches("sha256:");
        let id = format!("sha256:{id}");
        let digests: Vec<_> = found["RepoDigests"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect();
        let is_own = |digest: &&&str| {
            digest.split('@').next().is_some_and(|name| image.reference.starts_with(name))
        };
        let digest = digests
            .iter()
            .find(is_own)
            .or(digests.first())
            .map_or(id.clone(), |own| (*own).to_owned());
        let digest = image.pinned.as_ref().map_or(digest, |pinned| pinned.digest.clone());
        Ok(Containers { engine: self.clone(), pinned: Pinned { digest, id } })
    }

    async fn fetch(&self, image: &Image) -> Result<Value, String> {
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
        self.ask(&["pull", "--quiet", reference], PULL_TIMEOUT).await?;
        self.inspect(reference).await
    }

    async fn inspect(&self, reference: &str) -> Result<Value, String> {
        let json = self.ask(&["image", "inspect", reference], QUESTION_TIMEOUT).await?;
        let found: Value = serde_json::from_str(&json).map_err(|error| error.to_string())?;
        found.get(0).cloned().ok_or_else(|| "it is not on this machine".into())
    }

    /// Returns what it prints, or the last line of its complaint.
    async fn ask(&self, words: &[&str], patience: Duration) -> Result<String, String> {
        let mut command = Command::new(&self.program);
        let output =
            timeout(patience, command.args(words).stdin(Stdio::null()).kill_on_drop(true).output());
        let output = output.await.map_err(|_| format!("no answer within {patience:?}"))?;
        let output = output.map_err(|error| error.to_string())?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        Err(format!(
            "{:.500}",
            String::from_utf8_lossy(&output.stderr).trim().lines().last().unwrap_or("it failed")
        ))
    }
}

pub(crate) struct Containers {
    engine: Engine,
    pinned: Pinned,
}

impl Containers {
    fn name(&self, launch: &Launch) -> String {
        format!("leat-{}-{}-{}", self.engine.server, launch.instance, launch.run)
    }
}

impl Runner for Containers {
    fn start(&self, launch: &Launch) -> io::Result<Group> {
        let (program, name, environment) =
            (&launch.program, self.name(launch), Environment::of(launch));
        let image = program.image.as_ref().ok_or_else(|| io::Error::other("it has no image"))?;
        let mut command = Command::new(&self.engine.program);
        command.args(["run", "--rm", "--pull=never", "--stop-timeout=0", "--name", &name]);
        command.arg(format!("--label={LABEL}={}", self.engine.server));
        if image.host_network {
            command.arg("--network=host");
        } else {
            command.args(
                launch
                    .ports
                    .all()
                    .map(|(own, outside)| format!("--publish=127.0.0.1:{outside}:{own}")),
            );
        }
        // No value goes on the command line, where other users could read it. The file cannot hold a
        // line break, and the engine's own environment could mistake a name such as HOME for its own.
        let mut file = String::new();
        for (name, value) in &environment.0 {
            if value.contains(['\n', '\r']) {
                command.env(name, value).arg(format!("--env={name}"));
            } else {
                file += &format!("{name}={value}\n");
            }
        }
        command.arg("--env-file").arg(launch.scratch.write(
            "environment",
            file.as_bytes(),
            0o600,
        )?);
        for mount in &image.mounts {
            let mut volume = launch.scratch.volume(mount)?.into_os_string();
            volume.push(format!(":{}:{}z", mount.path, if mount.read_only { "ro," } else { "" }));
            command.arg("--volume").arg(volume);
        }
        command.args(confine(&image.confinement));
        command.args(program.working_dir.as_ref().map(|folder| format!("--workdir={folder}")));
        let mut words =
            program.command.iter().chain(&program.args).map(|word| environment.expand(word));
        if !program.command.is_empty() {
            command.args(words.next().map(|first| format!("--entrypoint={first}")));
        }
        command.arg(&self.pinned.id).args(words);
        let remove = ["rm", "--force", "--volumes", &name].map(OsString::from);
        Group::spawn(command, &[&[self.engine.program.clone().into()], &remove[..]].concat())
    }

    fn beside(&self, launch: &Launch, words: &[String]) -> Command {
        let mut command = Command::new(&self.engine.program);
        command.args(["exec", &self.name(launch)]).args(words);
        command
    }

    fn pinned(&self) -> Option<&Pinned> {
        Some(&self.pinned)
    }
}

fn confine(confinement: &Confinement) -> Vec<String> {
    let Confinement { cores, memory_bytes, user, group, .. } = *confinement;
    let group = group.map(|group| format!(":{group}")).unwrap_or_default();
    let mut flags = vec![
        cores.map(|cores| format!("--cpus={cores:.3}")),
        memory_bytes.map(|bytes| format!("--memory={bytes}")),
        user.map(|user| format!("--user={user}{group}")),
        confinement.read_only_root.then(|| "--read-only".into()),
        confinement.no_new_privileges.then(|| "--security-opt=no-new-privileges".into()),
    ];
    flags.extend(
        confinement.dropped_capabilities.iter().map(|name| Some(format!("--cap-drop={name}"))),
    );
    flags.extend(
        confinement.added_capabilities.iter().map(|name| Some(format!("--cap-add={name}"))),
    );
    flags.into_iter().flatten().collect()
}
