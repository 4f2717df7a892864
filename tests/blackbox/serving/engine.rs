//! A container engine with its own storage, in a folder of the test's. The images are made here.

use std::os::unix::fs::PermissionsExt;

use rustix::process::{Signal, kill_process};
use tokio::process::Command;

use super::*;

/// Makes a module of tests that run the function with each engine.
macro_rules! on_each_engine {
    ($name:ident) => {
        mod $name {
            use crate::serving::engine::Engine;

            #[tokio::test]
            #[ignore = "needs podman and runc, as root"]
            async fn on_podman() {
                super::$name(Engine::podman().await).await;
            }

            #[tokio::test]
            #[ignore = "needs dockerd, as root"]
            async fn on_docker() {
                super::$name(Engine::docker().await).await;
            }
        }
    };
}
pub(super) use on_each_engine;

pub struct Engine {
    daemon: Option<Process>,
    folder: tempfile::TempDir,
}

impl Engine {
    pub async fn podman() -> Self {
        let engine = Self { daemon: None, folder: tempfile::tempdir().unwrap() };
        let dir = engine.folder.path().display();
        let config = "[containers]\ndefault_ulimits = ['nofile=4096:4096', 'nproc=4096:4096']\n[engine]\nruntime = 'runc'\n";
        std::fs::write(engine.folder.path().join("containers.conf"), config).unwrap();
        engine.set_up(&format!("env CONTAINERS_CONF={dir}/containers.conf podman --root {dir}/root --runroot {dir}/run --tmpdir {dir}/tmp --storage-driver vfs")).await;
        engine
    }

    /// The daemon gets a network namespace with no way out, so that it changes nothing on this machine.
    pub async fn docker() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let dir = folder.path().display().to_string();
        let start = format!(
            "PATH=/usr/sbin:/usr/bin exec unshare --net --mount dockerd --host=unix://{dir}/socket --data-root={dir}/root \
             --exec-root={dir}/run --pidfile={dir}/pid --iptables=false --ip-masq=false --storage-driver=vfs \
             --default-ulimit=nofile=4096:4096"
        );
        let daemon = Process::spawn(Command::new("sh").args(["-c", &start]));
        daemon.logged("API listen on").await;
        let engine = Self { daemon: Some(daemon), folder };
        engine.set_up(&format!("docker --host=unix://{dir}/socket")).await;
        engine
    }

    async fn set_up(&self, command: &str) {
        let script = format!("#!/bin/sh\nexport PATH=/usr/sbin:/usr/bin\nexec {command} \"$@\"\n");
        std::fs::write(self.script(), script).unwrap();
        std::fs::set_permissions(self.script(), PermissionsExt::from_mode(0o755)).unwrap();
        self.pack(&format!(
            "mkdir files && strip -o files/app {0} && cp -L --parents $(ldd {0} | grep -o '/[^ ]*') files \
             && chmod -R a+rX files && tar -cf image.tar -C files .",
            app().display()
        ))
        .await;
        self.import("1").await;
    }

    /// Runs a script that makes `image.tar`.
    pub async fn pack(&self, script: &str) {
        run(Command::new("sh").args(["-c", script]).current_dir(&self.folder), "").await.ok();
    }

    pub fn script(&self) -> String {
        format!("{}/engine", self.folder.path().display())
    }

    pub async fn serve(&self, manifests: &str) -> Server {
        Server::start_with(manifests, &["--container-engine", &self.script()]).await
    }

    pub async fn run(&self, words: &[&str]) -> String {
        run(Command::new("sh").arg(self.script()).args(words).current_dir(&self.folder), "")
            .await
            .ok()
    }

    pub async fn import(&self, build: &str) {
        let build = format!("ENV BUILD={build}");
        let changes =
            [&*build, "ENV HOST=0.0.0.0", r#"ENTRYPOINT ["/app"]"#].map(|change| ["-c", change]);
        self.run(&[&["import"], changes.as_flattened(), &["image.tar", "only-here"]].concat())
            .await;
    }

    pub async fn has_no_containers(&self) {
        until("no containers", async || self.run(&["ps", "-aq"]).await.is_empty().then_some(()))
            .await;
    }
}

/// A daemon that was killed would leave its containerd behind.
impl Drop for Engine {
    fn drop(&mut self) {
        if let Some(daemon) = &mut self.daemon {
            let _ = kill_process(daemon.id(), Signal::TERM);
            while !daemon.has_ended() {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
    }
}
