//! Runs images in containers. Those of one instance join the network of its relay, as in a pod.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;
use tokio::process::Command;

use super::engine::{LABEL, answer_of};
use super::environment::Environment;
use super::relay_program::RelayProgram;
use super::scratch::TRASH;
use super::{Engine, Group, Launch, Runner};
use crate::names::resolv_conf;
use crate::program::{Confinement, Container, Image, Pinned, Program};
use crate::{FailureReason, WorkloadFailure};

/// A script that retries the removal of a relay's container. Podman refuses to remove it while the
/// program's container, which is still stopping, uses its network.
const REMOVE_WITH_RETRIES: &str = r#"for _ in 1 2 3 4 5 6 7 8 9; do "$@" && break; sleep 1; done"#;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const TRASH_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) struct Containers {
    engine: Engine,
    /// The image of each container, by the container's name.
    pinned: Vec<(String, Pinned)>,
    relay: RelayProgram,
}

impl Containers {
    /// Fetches the images if need be, and pins them.
    pub async fn prepare(engine: &Engine, program: &Program) -> Result<Self, WorkloadFailure> {
        let mut pinned = Vec::new();
        for container in &program.containers {
            if let Some(image) = &container.image {
                pinned.push((container.name.clone(), pin(engine, image).await?));
            }
        }
        Ok(Self { engine: engine.clone(), pinned, relay: engine.relay_program().await? })
    }

    /// The relay runs in the image of the first container, for which `name` is `None`.
    fn image_of(&self, name: Option<&str>) -> io::Result<&str> {
        let found =
            self.pinned.iter().find(|(container, _)| name.is_none_or(|name| name == container));
        found.map(|(_, pinned)| &*pinned.id).ok_or_else(|| io::Error::other("it has no image"))
    }

    /// No container of a pod can have the name that stands for the relay.
    fn name(&self, launch: &Launch, container: Option<&Container>) -> String {
        let last = container.map_or("_relay", |container| &container.name);
        format!("leat-{}-{}-{}-{last}", self.engine.server, launch.instance, launch.run)
    }

    fn run(&self, name: &str) -> Command {
        let mut command = Command::new(&self.engine.program);
        command.args(["run", "--rm", "--pull=never", "--stop-timeout=0", "--name", name]);
        // Leat reads the output from the command, so the engine need not keep it too.
        command.args(["--log-driver=none", &format!("--label={LABEL}={}", self.engine.server)]);
        command
    }

    fn removal(&self, name: &str) -> Vec<OsString> {
        let words = ["rm", "--force", "--volumes", name].map(OsString::from);
        std::iter::once(self.engine.program.clone().into()).chain(words).collect()
    }
}

async fn pin(engine: &Engine, image: &Image) -> Result<Pinned, WorkloadFailure> {
    let missing = |cause: String| {
        WorkloadFailure::new(
            FailureReason::ContainerMissing,
            format!("cannot get the image {:?}: {cause}", image.reference),
        )
    };
    let found = engine.fetch(image).await.map_err(missing)?;
    let user = found["Config"]["User"].as_str().unwrap_or_default().split(':').next();
    let is_root =
        image.confinement.user.map_or(matches!(user, Some("" | "0" | "root")), |user| user == 0);
    if image.confinement.refuses_root && is_root {
        let message = "runAsNonRoot is set, and the image would run as root; set runAsUser";
        return Err(WorkloadFailure::new(FailureReason::CreateContainerConfigError, message));
    }
    let id = found["Id"].as_str().unwrap_or_default().trim_start_matches("sha256:");
    let id = format!("sha256:{id}");
    let digests: Vec<_> =
        found["RepoDigests"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let is_of_repository = |digest: &&&str| {
        digest.split('@').next().is_some_and(|name| image.reference.starts_with(name))
    };
    let digest = digests
        .iter()
        .find(is_of_repository)
        .or(digests.first())
        .map_or(id.clone(), |digest| (*digest).to_owned());
    let digest = image.pinned.as_ref().map_or(digest, |pinned| pinned.digest.clone());
    Ok(Pinned { digest, id })
}

#[async_trait]
impl Runner for Containers {
    fn start_relay(&self, launch: &Launch) -> io::Result<Option<Group>> {
        launch.scratch.write(
            "resolv.conf",
            resolv_conf(&launch.program.namespace).as_bytes(),
            0o644,
        )?;
        let name = self.name(launch, None);
        let mut command = self.run(&name);
        command.args(["--cap-add=NET_ADMIN", "--cap-add=NET_BIND_SERVICE"]);
        command.arg(format!("--hostname={:.63}", launch.instance));
        command.args(
            launch.program.host_aliases.iter().map(|(name, ip)| format!("--add-host={name}:{ip}")),
        );
        self.relay.run_in(&mut command, self.image_of(None)?, &launch.relay_folder());
        let with_retries = ["/bin/sh", "-c", REMOVE_WITH_RETRIES, "sh"].map(OsString::from);
        Group::spawn(command, &[&with_retries, &self.removal(&name)[..]].concat()).map(Some)
    }

    fn start(&self, launch: &Launch, container: &Container) -> io::Result<Group> {
        let (name, environment) =
            (self.name(launch, Some(container)), Environment::of(launch, container));
        let mut command = self.run(&name);
        command.arg(format!("--network=container:{}", self.name(launch, None)));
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

        let file = launch.scratch.write(
            &format!("environment-{}", container.name),
            file.as_bytes(),
            0o600,
        )?;
        command.arg("--env-file").arg(file);
        let mut volumes = vec![(launch.scratch.0.join("resolv.conf"), "/etc/resolv.conf", true)];
        for mount in &container.mounts {
            let volume =
                launch.scratch.volume(mount, |variable| environment.value_of(variable, launch))?;
            volumes.retain(|(_, path, _)| *path != mount.path);
            volumes.push((volume, &mount.path, mount.read_only));
        }
        for (volume, path, read_only) in volumes {
            let mut volume = volume.into_os_string();
            volume.push(format!(":{path}:{}z", if read_only { "ro," } else { "" }));
            command.arg("--volume").arg(volume);
        }
        command.args(container.image.iter().flat_map(|image| confine(&image.confinement)));
        command.args(container.working_dir.as_ref().map(|folder| format!("--workdir={folder}")));
        let mut words =
            container.command.iter().chain(&container.args).map(|word| environment.expand(word));
        if !container.command.is_empty() {
            command.args(words.next().map(|first| format!("--entrypoint={first}")));
        }
        command.arg(self.image_of(Some(&container.name))?).args(words);
        Group::spawn(command, &self.removal(&name))
    }

    async fn running(&self, launch: &Launch, container: &Container) {
        while !self.engine.is_running(&self.name(launch, Some(container))).await {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn beside(&self, launch: &Launch, container: &Container, words: &[String]) -> Command {
        let mut command = Command::new(&self.engine.program);
        command.args(["exec", &self.name(launch, Some(container))]).args(words);
        command
    }

    fn pinned(&self) -> Vec<(String, Pinned)> {
        self.pinned.clone()
    }

    async fn empty_trash(&self) {
        let trash = self.engine.folder.join(TRASH);
        let (Ok(image), Ok(true)) = (self.image_of(None), tokio::fs::try_exists(&trash).await)
        else {
            return;
        };
        let mut command =
            self.run(&format!("leat-{}-trash-{}", self.engine.server, fastrand::u32(..)));
        command.args(["--network=none", "--cap-add=DAC_OVERRIDE", "--cap-add=FOWNER"]);
        self.relay.run_in(&mut command, image, &trash);
        command.arg("--empty");
        if let Err(why) = answer_of(command, TRASH_TIMEOUT).await {
            tracing::warn!(folder = %trash.display(), why, "cannot delete what containers have left");
        }
        let _ = tokio::fs::remove_dir(trash).await;
    }
}

fn confine(confinement: &Confinement) -> Vec<String> {
    let Confinement { cores, memory_bytes, user, group, .. } = *confinement;
    let group = group.map(|group| format!(":{group}")).unwrap_or_default();
    let present = std::thread::available_parallelism().map_or(1, usize::from) as f64;
    let mut flags = vec![
        // Docker refuses a limit above what the machine has.
        cores.map(|cores| format!("--cpus={:.3}", cores.min(present))),
        // A rootless engine may have no say over the CPU, and would then refuse to start the container.
        confinement
            .requested_cores
            .filter(|_| rustix::process::geteuid().is_root())
            .map(|cores| format!("--cpu-shares={:.0}", (cores * 1024.0).clamp(2.0, 262_144.0))),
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
