//! What waiting and failing deliveries cost: retries, delayed events, and a redrive of dead letters.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::backlog::MILLION;
use crate::load::{EXACT, manifests, post_backlog};
use crate::rig::{Rig, free_port};

const LETTERS: u64 = 500_000;

/// One Trigger with that `delivery`, whose sink refuses connections.
fn failing(delivery: &str, down: &str) -> String {
    manifests(1, EXACT, down)
        .replace(r#""broker":"#, &format!(r#""delivery":{delivery},"broker":"#))
}

/// Waits until the Trigger's row in `leat status` has that count.
async fn until_count(folder: &TempDir, column: &str, count: u64) -> Result<()> {
    let started = Instant::now();
    loop {
        let status = Rig::client(folder, &["status", "-o", "json"], "")?.wait_with_output()?;
        let status: Value = serde_json::from_slice(&status.stdout)?;
        if status["items"][0][column] == count {
            return Ok(());
        }
        ensure!(started.elapsed().as_secs() < 900, "{column} does not reach {count}: {status}");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub async fn retries(rig: &Rig) -> Result<()> {
    let down = format!("http://127.0.0.1:{}", free_port()?);
    waiting(rig, &failing(r#"{"retry":9,"backoffDelay":"PT2H"}"#, &down), "retrying").await
}

pub async fn delayed(rig: &Rig) -> Result<()> {
    let plain = manifests(1, EXACT, &rig.sink.url());
    waiting(
        rig,
        &plain.replace("{name: t0}", "{name: t0, annotations: {leat.dev/delay: P1D}}"),
        "delayed",
    )
    .await
}

async fn waiting(rig: &Rig, manifests: &str, column: &str) -> Result<()> {
    let folder = Rig::folder()?;
    let (leat, _) = rig.leat(&folder, manifests, &[]).await?;
    post_backlog(rig, &leat, MILLION).await?;
    until_count(&folder, column, MILLION).await?;
    let peak = leat.mib("VmHWM")?;
    drop(leat);
    let (leat, start) = rig.leat(&folder, manifests, &[]).await?;
    until_count(&folder, column, MILLION).await?;
    println!(
        "| A million events {column}: peak memory; after SIGKILL; start to ready | {peak} MiB; {} MiB; {} ms |",
        leat.mib("VmHWM")?,
        start.as_millis()
    );
    Ok(())
}

pub async fn redrive(rig: &Rig) -> Result<()> {
    let (folder, down) = (Rig::folder()?, format!("http://127.0.0.1:{}", free_port()?));
    let hasty = failing(r#"{"retry":0}"#, &down);
    let (leat, _) = rig.leat(&folder, &hasty, &[]).await?;
    post_backlog(rig, &leat, LETTERS).await?;
    until_count(&folder, "dead", LETTERS).await?;
    leat.stop()?;
    let (leat, _) = rig.leat(&folder, &hasty.replace(&down, &rig.sink.url()), &[]).await?;
    let (memory, cpu) = (leat.mib("VmRSS")?, leat.cpu()?);
    let redriven = Rig::client(&folder, &["dlq", "redrive", "t0"], "")?.wait_with_output()?;
    ensure!(redriven.status.success(), "the redrive failed");
    let (peak, redriving, count) = (leat.mib("VmHWM")?, leat.cpu()? - cpu, rig.count().await?);
    post_backlog(rig, &leat, LETTERS).await?;
    rig.delivered_since(count).await?;
    println!(
        "| A redrive of 500,000 letters: memory before; at the peak; CPU | {memory} MiB; {peak} MiB; {:.2}× delivering them |",
        redriving.div_duration_f64(leat.cpu()? - cpu - redriving)
    );
    Ok(())
}
