//! How long it takes to find one event among many.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::backlog::MILLION;
use crate::load::{EXACT, TYPE, manifests, median, post_backlog};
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
    Ok(())
}
