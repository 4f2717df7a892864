//! How long it takes to find one event among many, and what the operator's other tools cost.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::backlog::MILLION;
use crate::load::{EXACT, Load, ROUNDS, TYPE, manifests, median, post_backlog};
use crate::rig::Rig;

pub async fn run(rig: &Rig) -> Result<()> {
    let folder = Rig::folder()?;
    let (leat, _) = rig.leat(&folder, &manifests(1, EXACT, &rig.sink.url()), &[]).await?;
    post_backlog(rig, &leat, MILLION).await?;
    let client = |words: &[&str]| {
        Ok::<_, anyhow::Error>(Rig::client(&folder, words, "")?.wait_with_output()?)
    };
    client(&["send", &leat.url(), "--type", TYPE, "--id=needle"])?;
    client(&["status", "--wait-drained"])?;
    let mut times = Vec::new();
    for _ in 0..5 {
        let (started, trace) = (Instant::now(), client(&["trace", "needle"])?);
        times.push(started.elapsed().as_secs_f64());
        ensure!(String::from_utf8(trace.stdout)?.contains("delivered"), "the event was not found");
    }
    println!("| `leat trace` among 1M retained events | {:.2} s |", median(times));
    for terms in ["--filter=id = 'needle'", "--text=needle"] {
        let mut times = Vec::new();
        for _ in 0..5 {
            let (started, search) = (Instant::now(), client(&["search", terms])?);
            times.push(started.elapsed().as_secs_f64());
            ensure!(search.status.success(), "the event was not found");
        }
        println!("| `leat search {terms}` among them | {:.2} s |", median(times));
    }

    let (load, mut ratios) = (Load { seconds: 1, ..Load::USUAL }, Vec::new());
    for _ in 0..ROUNDS {
        let mut counts = Vec::new();
        for is_searched in [false, true] {
            let (before, is_over) = (rig.count().await?, AtomicBool::new(!is_searched));
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    while !is_over.load(Ordering::Relaxed) {
                        client(&["search", "--text=needle"]).expect("cannot run leat search");
                    }
                });
                (load.run(rig, &leat), is_over.store(true, Ordering::Relaxed)).0
            })?;
            counts.push(rig.delivered_since(before).await? as f64);
        }
        ratios.push(counts[1] / counts[0]);
    }
    println!(
        "| Deliveries under full load while a search runs | {:.0}% of their rate alone |",
        100.0 * median(ratios)
    );

    for (command, words) in
        [("backup", &["backup", "copy"][..]), ("erase", &["erase", "--id=needle", "--yes"])]
    {
        let (started, output) = (Instant::now(), client(words)?);
        ensure!(output.status.success(), "{command} failed");
        println!("| `leat {command}` there | {:.1} s |", started.elapsed().as_secs_f64());
    }

    leat.stop()?;
    history(rig).await
}

async fn history(rig: &Rig) -> Result<()> {
    let plain = manifests(1, EXACT, &rig.sink.url());
    let recorded = plain.replace("name: t0}", "name: t0, annotations: {leat.dev/history: 'true'}}");
    let folders = [Rig::folder()?, Rig::folder()?];
    let (plain, _) = rig.leat(&folders[0], &plain, &[]).await?;
    let (recorded, _) = rig.leat(&folders[1], &recorded, &[]).await?;
    let mut ratios = Vec::new();
    for _ in 0..ROUNDS {
        ratios.push(Load::USUAL.cost(rig, &recorded).await? / Load::USUAL.cost(rig, &plain).await?);
    }
    println!("| CPU per event with a history | {:.2}× that without |", median(ratios));
    Ok(())
}
