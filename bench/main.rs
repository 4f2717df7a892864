//! Measures Leat beside nginx, and prints a table. `docs/performance.md` gives the method.
//!
//! `cargo bench` runs every part; `cargo bench -- PART...` runs those.

mod backlog;
mod control;
mod failures;
mod instructions;
mod kafka;
mod kubernetes;
mod latency;
mod load;
mod peer;
mod pipelines;
mod plot;
mod relay;
mod rig;
mod serving;
mod streams;
mod takeover;
mod throughput;
mod trace;

use anyhow::{Result, bail};

use self::rig::{RIG_CORE, Rig, SUBJECT_CORE};

const PARTS: [&str; 21] = [
    "instructions",
    "relay",
    "peer",
    "throughput",
    "retries",
    "delayed",
    "redrive",
    "pipelines",
    "unusual",
    "latency",
    "hung",
    "backlog",
    "backlog-10m",
    "idle",
    "control",
    "kubernetes",
    "trace",
    "serving",
    "kafka",
    "nats",
    "rabbitmq",
];
const PLOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/performance.svg");

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match &std::env::args().collect::<Vec<_>>()[..] {
        [_, flag, bootstrap] if flag == kafka::BARE => return kafka::bare_client(bootstrap).await,
        [_, flag, nats, port, sink] if flag == peer::BRIDGE => {
            return peer::bridge(nats, port, sink).await;
        }
        _ => {}
    }
    let mut parts: Vec<_> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    if parts.is_empty() {
        parts = PARTS.map(str::to_owned).into();
    }
    std::process::Command::new("taskset")
        .args(["-pc", RIG_CORE, &std::process::id().to_string()])
        .output()?;
    let rig = &Rig::start(SUBJECT_CORE, RIG_CORE).await?;
    println!("| Case | Result |\n|---|---|");
    for part in parts {
        match &*part {
            "relay" => std::fs::write(PLOT, plot::svg(&relay::usual(rig).await?))?,
            "instructions" => instructions::run().await?,
            "peer" => peer::run(rig).await?,
            "throughput" => throughput::run().await?,
            "retries" => failures::retries(rig).await?,
            "delayed" => failures::delayed(rig).await?,
            "pipelines" => pipelines::run(rig).await?,
            "redrive" => failures::redrive(rig).await?,
            "unusual" => relay::unusual().await?,
            "latency" => latency::run(rig).await?,
            "hung" => relay::hung(rig).await?,
            "backlog" => backlog::run(rig, 1).await?,
            "backlog-10m" => backlog::run(rig, 10).await?,
            "idle" => control::idle(rig).await?,
            "control" => control::run(rig).await?,
            "kubernetes" => kubernetes::run(rig).await?,
            "trace" => trace::run(rig).await?,
            "serving" => serving::run(rig).await?,
            "kafka" => kafka::run(rig).await?,
            "nats" => streams::run(rig, "NATS", "nats").await?,
            "rabbitmq" => streams::run(rig, "RabbitMQ", "amqp").await?,
            _ => bail!("there is no part {part:?}; expected one of {PARTS:?}"),
        }
    }
    Ok(())
}
