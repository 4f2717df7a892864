//! The channels on NATS and RabbitMQ beside the sled channel. Their server shares the rig's core.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::load::{EXACT, Load, ROUNDS, manifests, median};
use crate::rig::{RIG_CORE, Rig, pinned};
use crate::takeover;

/// The server also takes ports near this one, so it lies below those that the system hands out.
const PORT: u16 = 19_872;

struct Server {
    script: String,
    dir: TempDir,
}

impl Server {
    fn start(name: &str) -> Result<Self> {
        let server = Self {
            script: format!("{}/scripts/{name}", env!("CARGO_MANIFEST_DIR")),
            dir: Rig::folder()?,
        };
        let mut start = pinned(RIG_CORE, &server.script);
        ensure!(
            start.arg("start").arg(server.dir.path()).arg(PORT.to_string()).status()?.success(),
            "no {name}"
        );
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = Command::new(&self.script).arg("stop").arg(self.dir.path()).status();
    }
}

pub async fn run(rig: &Rig, title: &str, scheme: &str) -> Result<()> {
    let name = title.to_lowercase();
    let (_server, folders) =
        (Server::start(&name)?, [Rig::folder()?, Rig::folder()?, Rig::folder()?]);
    let flags =
        [format!("--default-channel={name}"), format!("--{name}-url={scheme}://127.0.0.1:{PORT}")];
    let (flags, one) = (flags.each_ref().map(String::as_str), manifests(1, EXACT, &rig.sink.url()));
    let (sled, shared) =
        (rig.leat(&folders[0], &one, &[]).await?.0, rig.leat(&folders[1], &one, &flags).await?.0);
    let mut costs = [const { Vec::new() }; 2];
    for _ in 0..ROUNDS {
        costs[0].push(Load::USUAL.cost(rig, &sled).await?);
        costs[1].push(Load::USUAL.cost(rig, &shared).await?);
    }
    let [sled, leat] = costs.map(median);
    println!(
        "| CPU per event: {title} channel, 1 Trigger | {leat:.1} µs, {:.2}× the sled channel |",
        leat / sled
    );
    takeover::run(rig, title, &one, &flags, shared).await?;
    let many = manifests(200, EXACT, &rig.sink.url()).replace("default", "many");
    let (leat, _) = rig.leat(&folders[2], &many, &flags).await?;
    // After this wait, the threads that the start needed have ended.
    tokio::time::sleep(Duration::from_secs(12)).await;
    println!(
        "| 200 Triggers on {title} | {} threads, {} MiB |",
        leat.threads()?,
        leat.mib("VmRSS")?
    );
    Ok(())
}
