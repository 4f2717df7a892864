//! Runs an image in a container, which always has a network of its own.

use std::ffi::OsString;
use std::io;

use serde_json::Value;
use tokio::process::Command;

use super::engine::LABEL;
use super::environment::Environment;
use super::relay::RelayProgram;
use super::{Engine, Group, Holder, Launch, Relay, Runner};
use crate::FailureReason;
use crate::WorkloadFailure;
use crate::program::{Confinement, Image, Pinned};

/// A script that retries the removal of a relay's container. Podman refuses to remove it while the
/// program's container, which is still stopping, uses its network.
const REMOVE_WITH_RETRIES: &str = r#"for _ in 1 2 3 4 5 6 7 8 9; do "$@" && break; sleep 1; done"#;

pub(crate) struct Containers {
    engine: Engine,
    pinned: Pinned,
    relay: Option<RelayProgram>,
}

impl Containers {
    /// Fetches the image if need be, and pins it.
    pub async fn prepare(engine: &Engine, image: &Image) -> Result<Self, WorkloadFailure> {
        let missing = |cause: String| {
            WorkloadFailure::new(
                FailureReason::ContainerMissing,
                format!("cannot get the image {:?}: {cause}", image.reference),
            )
        };
        let found = engine.fetch(image).await.map_err(missing)?;
        let user = found["Config"]["User"].as_str().unwrap_or_default().split(':').next();
        let is_root = image
            .confinement
            .user
            .map_or(matches!(user, Some("" | "0" | "root")), |user| user == 0);
        if image.confinement.refuses_root && is_root {
            let message = "runAsNonRoot is set, and the image would run as root; set runAsUser";
            return Err(WorkloadFailure::new(FailureReason::CreateContainerConfigError, message));
        }
        let id = found["Id"].as_str().unwrap_or_default().trim_start_matches("sha256:");
        let id = format!("sha256:{id}");
        let digests: Vec<_> = found["RepoDigests"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect();
        let is_of_repository = |digest: &&&str| {
            digest.split('@').next().is_some_and(|name| image.reference.starts_with(name))
        };
        let digest = digests
            .iter()
            .find(is_of_repository)
            .or(digests.first())
            .map_or(id.clone(), |digest| (*digest).to_owned());
        let digest = image.pinned.as_ref().map_or(digest, |pinned| pinned.digest.clone());
        let relay = if image.relay.is_some() { Some(engine.relay_program().await?) } else { None };
        Ok(Self { engine: engine.clone(), pinned: Pinned { digest, id }, relay })
    }

    fn name(&self, launch: &Launch) -> String {
        format!("leat-{}-{}-{}", self.engine.server, launch.instance, launch.run)
    }

    fn relay_name(&self, launch: &Launch) -> String {
        format!("{}-relay", self.name(launch))
    }

    fn run(&self, name: &str) -> Command {
        let mut command = Command::new(&self.engine.program);
        command.args(["run", "--rm", "--pull=never", "--stop-timeout=0", "--name", name]);
        command.arg(format!("--label={LABEL}={}", self.engine.server));
        command
    }

    fn removal(&self, name: &str) -> Vec<OsString> {
        let words = ["rm", "--force", "--volumes", name].map(OsString::from);
        std::iter::once(self.engine.program.clone().into()).chain(words).collect()
    }
}

impl Runner for Containers {
    fn start_relay(&self, launch: &Launch) -> io::Result<Option<Relay>> {
        let Some(image) = &launch.program.image else { return Ok(None) };
        let Some((relayed, program)) = image.relay.as_ref().zip(self.relay.as_ref()) else {
            return Ok(None);
        };
        let relay = Relay::start(launch, relayed, |sockets| {
            let name = self.relay_name(launch);
            let mut command = self.run(&name);
            let Confinement { user, group, .. } = image.confinement;
            command.args(publish(launch));
            command.args(confine(&Confinement { user, group, ..Confinement::default() }));
            program.run_in(&mut command, &self.pinned.id, relayed.port, sockets);
            let with_retries = ["/bin/sh", "-c", REMOVE_WITH_RETRIES, "sh"].map(OsString::from);
            Group::spawn(command, &[&with_retries, &self.removal(&name)[..]].concat())
        });
        relay.map(Some)
    }

    fn start(&self, launch: &Launch) -> io::Result<Group> {
        let (program, name, environment) =
            (&launch.program, self.name(launch), Environment::of(launch));
        let image = program.image.as_ref().ok_or_else(|| io::Error::other("it has no image"))?;
        let mut command = self.run(&name);
        if image.relay.is_some() {
            command.arg(format!("--network=container:{}", self.relay_name(launch)));
        } else {
            command.args(publish(launch));
        }
        // Values go in a file, since other users could read them on the command line. Only a value
        // with a line break, which the file cannot hold, goes through the engine's environment,
        // where the engine could mistake a name such as HOME for its own.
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
        Group::spawn(command, &self.removal(&name))
    }

    fn holder(&self, launch: &Launch, _: &Group) -> Holder {
        Holder::Container(self.engine.clone(), self.name(launch))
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

fn publish(launch: &Launch) -> impl Iterator<Item = String> {
    launch.ports.all().map(|(inside, outside)| format!("--publish=127.0.0.1:{outside}:{inside}"))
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
