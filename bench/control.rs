//! How fast the control plane starts and follows, and what a server costs at rest.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::load::{EXACT, manifests, median, pairs, trigger};
use crate::rig::Rig;

const REST: Duration = Duration::from_secs(20);

pub async fn idle(rig: &Rig) -> Result<()> {
    let (sink, mut servers) = (rig.sink.url(), Vec::new());
    for (name, manifests) in [
        ("1 Trigger", manifests(1, EXACT, &sink)),
        ("1,000 Triggers", manifests(1000, EXACT, &sink)),
        ("1,000 Brokers with a Trigger each", pairs(1000, &sink)),
        ("10,000 such pairs", pairs(10_000, &sink)),
    ] {
        let folder = Rig::folder()?;
        let (leat, start) = rig.leat(&folder, &manifests, &[]).await?;
        servers.push((leat.cpu()?, leat, name, start, folder));
    }
    let began = Vec::from_iter(servers.iter().map(|(_, leat, ..)| leat.cpu()));
    tokio::time::sleep(REST).await;
    for ((starting, leat, name, start, _folder), before) in servers.into_iter().zip(began) {
        let share = 100.0 * (leat.cpu()? - before?).div_duration_f64(REST);
        println!(
            "| Idle with {name} | {} MiB, {} threads, {share:.2}% of a core; ready in {start:.2?}, with {starting:.2?} of CPU and {} MiB at the peak |",
            leat.mib("VmRSS")?,
            leat.threads()?,
            leat.mib("VmHWM")?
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
