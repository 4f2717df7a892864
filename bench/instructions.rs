//! Counts user-space instructions for each event, which the machine hardly moves.

use anyhow::{Context, Result};

use crate::load::{EXACT, Load, manifests};
use crate::rig::{RIG_CORE, Rig, SUBJECT_CORE};

pub async fn run() -> Result<()> {
    let mut rig = Rig::start(SUBJECT_CORE, RIG_CORE).await?;
    let output = format!("--cachegrind-out-file={}/%p.out", rig.dir.path().display());
    let launcher =
        ["valgrind", "--log-file=/dev/null", "--tool=cachegrind", "--cache-sim=no", &output];
    rig.launcher = launcher.map(str::to_owned).into();
    let (nginx, leat) = (each_event(&rig, false).await?, each_event(&rig, true).await?);
    println!(
        "| User-space instructions for each event: nginx; sled | {nginx:.0}; {leat:.0}, {:.2}× nginx |",
        leat / nginx
    );
    Ok(())
}

/// Takes the difference of a short run and a long one, which leaves out the start and the stop.
async fn each_event(rig: &Rig, is_leat: bool) -> Result<f64> {
    let mut runs = Vec::new();
    for seconds in [2, 12] {
        let (folder, manifests) = (Rig::folder()?, manifests(1, EXACT, &rig.sink.url()));
        let subject =
            if is_leat { rig.leat(&folder, &manifests, &[]).await?.0 } else { rig.proxy().await? };
        let (before, file) = (rig.count().await?, format!("{}.out", subject.id()));
        Load { seconds, ..Load::USUAL }.run(rig, &subject)?;
        let events = rig.delivered_since(before).await?;
        subject.stop()?;
        let counts = std::fs::read_to_string(rig.dir.path().join(file))?;
        let summary = counts.rsplit_once("summary:").context("no count; is valgrind installed?")?.1;
        runs.push((summary.trim().parse::<f64>()?, events as f64));
    }
    Ok((runs[1].0 - runs[0].0) / (runs[1].1 - runs[0].1))
}
