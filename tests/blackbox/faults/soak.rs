use tokio::time::{Instant, interval};

use super::*;

/// Returns the server's memory in KiB, its open descriptors, and its disk use in KiB.
async fn sample(server: &Server) -> [u64; 3] {
    let disk = run(Command::new("du").arg("-sk").arg(server.path("leat-data")), "").await.stdout;
    [
        server.process.memory("VmRSS"),
        server.process.descriptors(),
        disk.split('\t').next().unwrap().parse().unwrap(),
    ]
}

#[tokio::test]
#[ignore = "takes SOAK_SECONDS, or a minute"]
async fn memory_descriptors_and_disk_stay_flat_while_resources_change() {
    let (checker, other) = (Checker::default(), Sink::accepting());
    let (sink, length) = (checker.flaky_sink(1), Duration::from_secs(setting("SOAK_SECONDS", 60)));
    let manifests = |round: u32| {
        let to = |kind: &str, version: &str| {
            format!(
                "{{ref: {{apiVersion: {version}.knative.dev/v1, kind: {kind}, name: n{round}}}}}"
            )
        };
        let sometimes = |name: &str, to: String| {
            resource(
                "eventing.knative.dev",
                "Trigger",
                &format!("{name}{round}"),
                &format!("broker: default, filters: [{{suffix: {{id: '7'}}}}], subscriber: {to}"),
            )
        };
        [
            checked(&sink, PATIENT),
            resource(
                "flows.knative.dev",
                "Sequence",
                &format!("n{round}"),
                &format!("steps: [{{uri: '{}'}}]", other.url),
            ),
            resource(
                "serving.knative.dev",
                "Service",
                &format!("n{round}"),
                "template: {spec: {containers: [{command: [leat, listen]}]}}",
            ),
            sometimes("flow", to("Sequence", "flows")),
            sometimes("served", to("Service", "serving")),
        ]
        .concat()
    };
    let server = Server::start_with(&manifests(0), &["--disk-quota=1MiB"]).await;
    let (started, mut samples, mut ticks) =
        (Instant::now(), Vec::new(), interval(Duration::from_secs(1)));
    for round in (1..).take_while(|_| started.elapsed() < length) {
        ticks.tick().await;
        tokio::join!(checker.post_some(&server, 100), async {
            server.reload(&manifests(round)).await
        });
        server.metrics().await;
        samples.push(sample(&server).await);
    }
    assert_eq!(checker.lost(&server).await, 0);
    let quarters: Vec<_> = samples.chunks(samples.len().div_ceil(4)).collect();
    // Each figure has some slack, since the bounded caches are still filling in a short run.
    for (index, (name, slack)) in
        [("memory", 16 << 10), ("descriptors", 40), ("disk", 4 << 10)].into_iter().enumerate()
    {
        let peaks: Vec<_> = quarters
            .iter()
            .map(|quarter| quarter.iter().map(|sample| sample[index]).max().unwrap())
            .collect();
        println!("{name}, at the peak of each quarter: {peaks:?}");
        assert!(peaks[3] <= peaks[1].max(peaks[2]) + slack, "{name} grows: {peaks:?}");
    }
}
