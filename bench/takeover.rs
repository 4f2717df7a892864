use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::load::TYPE;
use crate::rig::{Process, Rig};

/// Measures how long the events in a killed replica's partitions wait for the other replica.
pub async fn run(
    rig: &Rig,
    server: &str,
    manifests: &str,
    flags: &[&str],
    doomed: Process,
) -> Result<()> {
    let folder = Rig::folder()?;
    let (survivor, _) = rig.leat(&folder, manifests, flags).await?;
    // After this wait, each replica has been assigned its share of the partitions.
    tokio::time::sleep(Duration::from_secs(5)).await;
    drop(doomed);
    let (killed, mut expected) = (Instant::now(), rig.count().await? + 100);
    for key in 0..100 {
        let request = rig.http.post(survivor.url()).header("ce-partitionkey", key);
        let request = request.header("ce-specversion", "1.0").header("ce-id", key);
        request
            .header("ce-source", "/bench")
            .header("ce-type", TYPE)
            .send()
            .await?
            .error_for_status()?;
    }
    // The sink also counts each request for its count.
    while rig.count().await? <= expected {
        ensure!(killed.elapsed() < Duration::from_secs(120), "nobody took over");
        expected += 1;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    println!(
        "| On {server}, from a replica's SIGKILL until another has delivered its share | {:.1} s |",
        killed.elapsed().as_secs_f64()
    );
    Ok(())
}
