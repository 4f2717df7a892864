use super::*;

/// The sleeps choose the moment of a kill; nothing waits on them.
#[tokio::test]
async fn sigkill_at_any_moment_loses_nothing() {
    let (seed, checker) = (setting("SEED", 1), Checker::default());
    let (sink, other, mut random) =
        (checker.flaky_sink(seed), Sink::accepting(), fastrand::Rng::with_seed(seed));
    let manifests = |round: u64| {
        let delivery = "delivery: {retry: 1, backoffDelay: PT0.01S}";
        broker("")
            + &trigger("t", &sink.at(&format!("/{}", round % 2)), delivery)
            + &trigger(&format!("other-{}", round % 3), &other.url, "")
    };
    // A small quota, so that segments are started and trimmed all the time.
    let mut server = Server::start_with(&manifests(0), &["--disk-quota=512KiB"]).await;
    for round in 0..setting("KILLS", 16) {
        let (producers, enough) =
            (checker.load(&server), checker.accepted() + random.usize(1..600));
        until("more events", async || (checker.accepted() >= enough).then_some(())).await;
        let _beside = match round % 4 {
            1 => Some(Process::spawn(&mut server.client_command("dlq redrive t"))),
            2 => {
                server.write_manifests(&manifests(round / 4 + 1));
                server.process.signal(Signal::HUP);
                None
            }
            _ => None,
        };
        tokio::time::sleep(Duration::from_millis(random.u64(..150))).await;
        server.stop(Signal::KILL).await;
        producers.join_all().await;
        if round % 4 == 3 {
            let mut recovering = Process::spawn(&mut server.command());
            tokio::time::sleep(Duration::from_millis(random.u64(..150))).await;
            recovering.signal(Signal::KILL);
            recovering.wait().await;
        }
        server.start_again().await;
    }
    assert_eq!(checker.lost(&server).await, 0, "with SEED={seed}");
}
