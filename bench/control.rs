//! How fast the control plane starts and follows, and what a server costs at rest.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::load::{EXACT, manifests, median, trigger};
use crate::rig::Rig;

const REST: Duration = Duration::from_secs(20);

pub async fn idle(rig: &Rig) -> Result<()> {
    let (folders, mut servers) = ([Rig::folder()?, Rig::folder()?], Vec::new());
    for (folder, triggers) in folders.iter().zip([1, 1000]) {
        let (leat, _) = rig.leat(folder, &manifests(triggers, EXACT, &rig.sink.url()), &[]).await?;
        servers.push((leat.cpu()?, leat, triggers));
    }
    tokio::time::sleep(REST).await;
    for (before, leat, triggers) in servers {
        let share = 100.0 * (leat.cpu()? - before).div_duration_f64(REST);
        println!(
            "| Idle with {triggers} Trigger(s) | {} MiB, {share:.2}% of a core |",
            leat.mib("VmRSS")?
        );
    }
    Ok(())
}

pub async fn run(rig: &Rig) -> Result<()> {
    let (folder, sink) = (Rig::folder()?, rig.sink.url());
    let first = rig.leat(&folder, &manifests(1000, EXACT, &sink), &[]).await?.1;
    let (_leat, again) = rig.leat(&folder, &manifests(1000, EXACT, &sink), &[]).await?;
    println!(
        "| Start with 1,000 Triggers: the first; a later one | {} ms; {} ms |",
        first.as_millis(),
        again.as_millis()
    );

    let mut watch = Rig::client(&folder, &["get", "triggers", "--watch"], "")?;
    let mut rows = BufReader::new(watch.stdout.take().context("no stdout")?).lines();
    let mut until_ready = |number: usize| {
        let is_ready_row =
            |row: &String| row.starts_with(&format!("t{number} ")) && row.contains("True");
        rows.by_ref().map_while(Result::ok).find(is_ready_row).context("the watch ended")
    };
    until_ready(999)?;
    let mut delays = Vec::new();
    for number in 1000..1051 {
        let started = Instant::now();
        let mut apply =
            Rig::client(&folder, &["apply", "-f", "-"], &trigger(number, EXACT, &sink))?;
        until_ready(number)?;
        delays.push(started.elapsed().as_secs_f64() * 1e3);
        apply.wait()?;
    }
    watch.kill().and_then(|()| watch.wait())?;
    let worst = delays.iter().copied().fold(0.0, f64::max);
    println!(
        "| From `leat apply` to Ready, beside 1,000 Triggers | {:.0} ms median, {worst:.0} ms worst of 51 |",
        median(delays)
    );
    Ok(())
}
