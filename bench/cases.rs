use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::rig::{Process, Rig, free_port};

pub const ROUNDS: usize = 5;
pub const ROUND_SECONDS: u32 = 4;
pub const BACKLOG: u64 = 1_000_000;
const BATCH: u64 = 200;

const HEAD: &str = "---\napiVersion: eventing.knative.dev/v1";

fn trigger(number: usize, uri: &str) -> String {
    let spec = json!({
        "broker": "default",
        "filter": {"attributes": {"type": format!("t{number}")}},
        "subscriber": {"uri": uri},
    });
    format!("{HEAD}\nkind: Trigger\nmetadata: {{name: t{number}}}\nspec: {spec}\n")
}

/// A Broker with Triggers of which the first matches the load.
pub fn manifests(triggers: usize, uri: &str) -> String {
    let triggers: String = (0..triggers).map(|number| trigger(number, uri)).collect();
    format!("{HEAD}\nkind: Broker\nmetadata: {{name: default}}\n{triggers}")
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// CPU for each delivered event, with the subjects taking turns.
pub async fn relay(rig: &Rig) -> Result<()> {
    let (folders, sink) = ([Rig::folder()?, Rig::folder()?, Rig::folder()?], rig.sink.url());
    let subjects = [
        ("nginx reverse proxy", rig.proxy().await?),
        ("sled channel, 1 Trigger", rig.leat(&folders[0], &manifests(1, &sink), &[]).await?.0),
        (
            "sled channel, 1,000 Triggers of which one matches",
            rig.leat(&folders[1], &manifests(1000, &sink), &[]).await?.0,
        ),
        (
            "In-memory channel, 1 Trigger",
            rig.leat(&folders[2], &manifests(1, &sink), &["--default-channel=memory"]).await?.0,
        ),
    ];
    let mut costs = vec![Vec::new(); subjects.len()];
    for _ in 0..ROUNDS {
        for ((_, subject), costs) in subjects.iter().zip(&mut costs) {
            costs.push(micros_per_event(rig, subject).await?);
        }
    }
    let costs: Vec<f64> = costs.into_iter().map(median).collect();
    for ((name, _), cost) in subjects.iter().zip(&costs) {
        println!("| CPU per event: {name} | {cost:.1} µs, {:.2}× nginx |", cost / costs[0]);
    }
    Ok(())
}

pub async fn micros_per_event(rig: &Rig, subject: &Process) -> Result<f64> {
    let (cpu, count) = (subject.cpu()?, rig.count().await?);
    rig.load(subject, ROUND_SECONDS, &[])?;
    let delivered = rig.delivered_since(count).await?;
    ensure!(delivered > 0, "nothing was delivered");
    Ok((subject.cpu()? - cpu).as_secs_f64() * 1e6 / delivered as f64)
}

/// Memory while a backlog builds up behind a sink that is down, and while it drains after a kill.
pub async fn backlog(rig: &Rig) -> Result<()> {
    let (folder, down) = (Rig::folder()?, format!("http://127.0.0.1:{}", free_port()?));
    let (leat, _) = rig.leat(&folder, &manifests(1, &down), &[]).await?;
    post_backlog(rig, &leat, BACKLOG).await?;
    println!("| Peak memory while 1M events of 1 KiB back up on sled | {} MiB |", leat.peak_mib()?);
    drop(leat);

    let before = rig.count().await?;
    let (leat, start) = rig.leat(&folder, &manifests(1, &rig.sink.url()), &[]).await?;
    println!("| Start to ready with that backlog, after SIGKILL | {} ms |", start.as_millis());
    let deadline = Instant::now() + Duration::from_secs(600);
    let mut delivered = rig.delivered_since(before).await?;
    // Parked events come only when they are due.
    while delivered < BACKLOG {
        ensure!(Instant::now() < deadline, "only {delivered} events were delivered");
        delivered += rig.delivered_since(rig.count().await?).await?;
    }
    println!("| Peak memory while it drains | {} MiB |", leat.peak_mib()?);
    Ok(())
}

/// How fast the control plane starts and follows.
pub async fn control(rig: &Rig) -> Result<()> {
    let (folder, sink) = (Rig::folder()?, rig.sink.url());
    let (leat, first) = rig.leat(&folder, &manifests(1000, &sink), &[]).await?;
    println!(
        "| First start with 1,000 Triggers | {} ms, {} MiB at the peak |",
        first.as_millis(),
        leat.peak_mib()?
    );
    drop(leat);
    let (leat, again) = rig.leat(&folder, &manifests(1000, &sink), &[]).await?;
    println!(
        "| Later start with 1,000 Triggers | {} ms, {} MiB at the peak |",
        again.as_millis(),
        leat.peak_mib()?
    );

    let mut watch = Rig::client(&folder, &["get", "triggers", "--watch"], "")?;
    let mut rows = BufReader::new(watch.stdout.take().context("no stdout")?).lines();
    let mut until_ready = |number: usize| {
        let is_it = |row: &String| row.starts_with(&format!("t{number} ")) && row.contains("True");
        rows.by_ref().map_while(Result::ok).find(is_it).context("the watch ended")
    };
    until_ready(999)?;
    let mut delays = Vec::new();
    for number in 1000..1051 {
        let started = Instant::now();
        let mut apply = Rig::client(&folder, &["apply", "-f", "-"], &trigger(number, &sink))?;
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

pub async fn post_backlog(rig: &Rig, leat: &Process, count: u64) -> Result<()> {
    let event = json!({
        "specversion": "1.0", "id": "1", "source": "/bench", "type": "t0",
        "datacontenttype": "text/plain", "data": "x".repeat(1024),
    });
    let batch = json!(vec![event; BATCH as usize]).to_string();
    for _ in 0..count / BATCH {
        let request = rig.http.post(leat.url()).header("content-type", leat_event::http::BATCH);
        request.body(batch.clone()).send().await?.error_for_status()?;
    }
    Ok(())
}
