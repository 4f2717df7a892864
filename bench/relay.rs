//! Measures CPU for each delivered event, compared with nginx. The servers that are compared take
//! turns in each round.

use anyhow::Result;

use crate::load::{
    ALL, CESQL, EXACT, Filter, Load, PREFIX, ROUNDS, manifests, median, pairs, trigger,
};
use crate::rig::{BOTH_CORES, Process, Rig, SUBJECT_CORE, free_port};

/// Returns each case with its ratio to nginx.
pub async fn usual(rig: &Rig) -> Result<Vec<(&'static str, f64)>> {
    // In the cases with this load, Leat accepts events faster than it delivers them, and spends the
    // rest of the round draining the backlog.
    let short = Load { seconds: 1, ..Load::USUAL };
    let cases: [(&str, usize, Filter, &str, Load); 9] = [
        ("sled, 1 Trigger", 1, EXACT, "sled", Load::USUAL),
        ("In memory, 1 Trigger", 1, EXACT, "memory", Load::USUAL),
        ("sled, 10 Triggers that all match, per delivery", 10, ALL, "sled", short),
        ("sled, batches of 100", 1, EXACT, "sled", Load { is_batched: true, ..short }),
        ("sled, spread over 200 Brokers", 1, EXACT, "sled", Load { brokers: 200, ..Load::USUAL }),
        ("1,000 Triggers, one matches by exact type", 1000, EXACT, "sled", Load::USUAL),
        ("1,000 Triggers, one matches by prefix", 1000, PREFIX, "sled", Load::USUAL),
        ("1,000 Triggers, one matches by CESQL", 1000, CESQL, "sled", Load::USUAL),
        ("10,000 Triggers, one matches by exact type", 10_000, EXACT, "sled", Load::USUAL),
    ];
    let (mut subjects, mut folders) = (vec![(rig.proxy().await?, Load::USUAL)], Vec::new());
    for (_, triggers, filter, channel, load) in cases {
        let (folder, sink) = (Rig::folder()?, rig.sink.url());
        let manifests = manifests(triggers, filter, &sink) + &pairs(load.brokers, &sink);
        subjects
            .push((rig.leat(&folder, &manifests, &["--default-channel", channel]).await?.0, load));
        folders.push(folder);
    }
    let costs = costs(rig, &subjects).await?;
    println!("| CPU per request: nginx reverse proxy | {:.1} µs |", costs[0]);
    for ((name, triggers, ..), cost) in cases.iter().zip(&costs[1..]) {
        let beside_one =
            (*triggers >= 1000).then(|| format!(", {:.2}× 1 Trigger", cost / costs[1]));
        println!(
            "| CPU per event: {name} | {cost:.1} µs, {:.2}× nginx{} |",
            cost / costs[0],
            beside_one.unwrap_or_default()
        );
    }
    Ok(cases.iter().zip(&costs[1..]).map(|((name, ..), cost)| (*name, cost / costs[0])).collect())
}

pub async fn unusual() -> Result<()> {
    let large = |bytes: usize| Load { seconds: 1, bytes, ..Load::USUAL };
    for (name, load, cores) in [
        ("events of 64 KiB", large(64 << 10), SUBJECT_CORE),
        ("events of 1 MiB", large(1 << 20), SUBJECT_CORE),
        ("two cores, unpinned", Load { cores: BOTH_CORES, ..Load::USUAL }, BOTH_CORES),
    ] {
        let (rig, folder) = (&Rig::start(cores, load.cores).await?, Rig::folder()?);
        let leat = rig.leat(&folder, &manifests(1, EXACT, &rig.sink.url()), &[]).await?.0;
        let costs = costs(rig, &[(rig.proxy().await?, load), (leat, load)]).await?;
        println!(
            "| CPU per event: sled, {name} | {:.1} µs, {:.2}× nginx |",
            costs[1],
            costs[1] / costs[0]
        );
    }
    Ok(())
}

/// The rate of nine subscribers beside a tenth that never answers, against their rate alone.
pub async fn hung(rig: &Rig) -> Result<()> {
    let (folders, port) = ([Rig::folder()?, Rig::folder()?], free_port()?);
    let _deaf = std::net::TcpListener::bind(("127.0.0.1", port))?;
    let nine = manifests(9, ALL, &rig.sink.url());
    let ten = nine.clone() + &trigger(9, ALL, &format!("http://127.0.0.1:{port}"));
    let subjects =
        [rig.leat(&folders[0], &nine, &[]).await?.0, rig.leat(&folders[1], &ten, &[]).await?.0];
    let mut counts = [const { Vec::new() }; 2];
    for _ in 0..ROUNDS {
        for (subject, counts) in subjects.iter().zip(&mut counts) {
            let before = rig.count().await?;
            Load { seconds: 1, ..Load::USUAL }.run(rig, subject)?;
            counts.push((rig.count().await? - before) as f64);
            rig.delivered_since(rig.count().await?).await?;
        }
    }
    let [alone, beside] = counts.map(median);
    println!(
        "| Nine subscribers beside one that hangs | {:.0}% of their rate alone |",
        100.0 * beside / alone
    );
    Ok(())
}

pub async fn costs(rig: &Rig, subjects: &[(Process, Load)]) -> Result<Vec<f64>> {
    let mut costs = vec![Vec::new(); subjects.len()];
    for _ in 0..ROUNDS {
        for ((subject, load), costs) in subjects.iter().zip(&mut costs) {
            costs.push(load.cost(rig, subject).await?);
        }
    }
    Ok(costs.into_iter().map(median).collect())
}
