//! A backlog that builds up behind a sink that is down, and drains after a kill.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::load::{EXACT, Load, manifests, post_backlog};
use crate::rig::{Rig, free_port};

pub const MILLION: u64 = 1_000_000;

pub async fn run(rig: &Rig, millions: u64) -> Result<()> {
    let (folder, down) = (Rig::folder()?, format!("http://127.0.0.1:{}", free_port()?));
    let flags: &[&str] = if millions > 1 { &["--disk-quota=20GiB"] } else { &[] };
    // The Trigger's retries never run out, and its backoff is capped so that no retry is still
    // pending long after the sink is back.
    let patient = manifests(1, EXACT, &down)
        .replace(r#""broker":"#, r#""delivery":{"retry":1000000,"backoffMax":"PT10S"},"broker":"#);
    let (leat, _) = rig.leat(&folder, &patient, flags).await?;
    post_backlog(rig, &leat, millions * MILLION).await?;
    let building = leat.mib("VmHWM")?;
    drop(leat);

    let (mut delivered, mut last) = (0, rig.count().await?);
    let (leat, start) = rig.leat(&folder, &patient.replace(&down, &rig.sink.url()), flags).await?;
    let started = Instant::now();
    while delivered < millions * MILLION {
        ensure!(
            started.elapsed() < Duration::from_secs(120 * millions),
            "only {delivered} events were delivered"
        );
        tokio::time::sleep(Duration::from_millis(100)).await;
        let now = rig.count().await?;
        delivered += now - std::mem::replace(&mut last, now) - 1;
    }
    let (rate, draining) = (delivered as f64 / started.elapsed().as_secs_f64(), leat.mib("VmHWM")?);
    let live = Load::USUAL.run(rig, &leat)? as f64 / f64::from(Load::USUAL.seconds);
    rig.delivered_since(rig.count().await?).await?;
    println!(
        "| Backlog of {millions}M: peak memory as it builds; as it drains | {building} MiB; {draining} MiB |"
    );
    println!("| Backlog of {millions}M: start to ready after SIGKILL | {} ms |", start.as_millis());
    println!(
        "| Backlog of {millions}M: drain | {rate:.0} events/s, {:.2}× live delivery |",
        rate / live
    );
    Ok(())
}
