//! What a transform and a batch cost beside plain delivery.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::load::{EXACT, ROUNDS, manifests, median, post_backlog};
use crate::rig::Rig;

const EVENTS: u64 = 100_000;
const EXPRESSION: &str = r#"{"specversion": "1.0", "id": "made-" & id, "source": source,
    "type": "made", "data": {"text": data}}"#;

pub async fn run(rig: &Rig) -> Result<()> {
    let (sink, folders) = (rig.sink.url(), [Rig::folder()?, Rig::folder()?, Rig::folder()?]);
    let plain = manifests(1, EXACT, &sink);
    let batched =
        plain.replace("{name: t0}", "{name: t0, annotations: {leat.dev/batch-size: '100'}}");
    let spec = json!({"jsonata": {"expression": EXPRESSION}, "sink": {"uri": sink}});
    let head = "apiVersion: eventing.knative.dev/v1alpha1, kind: EventTransform";
    let transformed = plain
        .replace(&json!({"uri": sink}).to_string(), &format!("{{ref: {{{head}, name: x}}}}"))
        + &format!("---\n{{{head}, metadata: {{name: x}}, spec: {spec}}}\n");
    let mut subjects = Vec::new();
    for (manifests, folder) in [plain, transformed, batched].iter().zip(&folders) {
        subjects.push(rig.leat(folder, manifests, &[]).await?.0);
    }
    // Each round posts to a paused Trigger, so that only the deliveries are measured.
    let mut costs = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for ((leat, folder), costs) in subjects.iter().zip(&folders).zip(&mut costs) {
            let client = |words: &[&str]| {
                Ok::<_, anyhow::Error>(Rig::client(folder, words, "")?.wait_with_output()?)
            };
            ensure!(client(&["pause", "t0"])?.status.success(), "cannot pause");
            post_backlog(rig, leat, EVENTS).await?;
            let (cpu, count) = (leat.cpu()?, rig.count().await?);
            ensure!(client(&["resume", "t0"])?.status.success(), "cannot resume");
            rig.delivered_since(count).await?;
            costs.push((leat.cpu()? - cpu).as_secs_f64() * 1e6 / EVENTS as f64);
            ensure!(
                client(&["status", "--wait-drained", "--timeout=1s"])?.status.success(),
                "not all was delivered"
            );
        }
    }
    let [plain, transformed, batched] = costs.map(median);
    println!("| CPU to deliver an event from a backlog: plain | {plain:.1} µs |");
    println!(
        "| The same: through a transform | {transformed:.1} µs, {:.2}× plain |",
        transformed / plain
    );
    println!("| The same: in batches of 100 | {batched:.1} µs, {:.2}× plain |", batched / plain);
    Ok(())
}
