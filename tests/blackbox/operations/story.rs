//! Follows an operator from a broken sink to a repaired one, on each kind of channel.

use super::*;

async fn story(start: impl AsyncFnOnce(String) -> Server) {
    let (sink, answer) = switchable(202);
    let orders = |spec: &str| {
        trigger(
            "orders",
            &sink.at("/orders"),
            &format!("filter: {{attributes: {{type: order}}}}, {spec}"),
        )
    };
    let server = start(
        broker("")
            + &orders("delivery: {retry: 1, backoffDelay: PT0.01S}")
            + &trigger("audit", &sink.at("/ok"), "")
            + &trigger("refunds", &sink.at("/ok-refunds"), "filters: [{prefix: {type: refund}}]"),
    )
    .await;
    server.post(0..5, "order").await;
    server.drained().await;
    assert_has(&server.leat("doctor").await.ok(), &["Nothing is wrong", "3 subscriber(s)"]);

    answer(503);
    let mut tail =
        Process::spawn(&mut server.client_command("tail --filter id='7' --count 1 -o json"));
    tail.logged("following").await;
    let broke = jiff::Timestamp::now();
    server.post(5..25, "order").await;
    server.drained().await;
    assert_has(&tail.wait().await.ok(), &[r#""id":"7""#]);
    let row = server.status_row("orders").await;
    assert_eq!(
        (&row["dead"], &row["backlog"], &row["oldest"]),
        (&json!(20), &json!(0), &Value::Null)
    );
    let doctor = server.leat("doctor").await;
    assert_has(
        &doctor.stdout,
        &[
            "data plane: trigger/orders",
            &sink.at("/orders"),
            "503",
            "leat dlq redrive trigger/orders",
        ],
    );
    assert_has(&doctor.refused(), &["2 finding(s)"]);

    let trace = server.leat("trace 7").await.ok();
    assert_has(
        &trace,
        &[
            "broker/default",
            "delivered",
            "dead-lettered",
            "after 2 attempt(s)",
            "answered 503",
            "\\u{1b}[31m",
        ],
    );
    assert_has(&trace, &["not matched", r#"prefix type: "refund", but type is "order""#]);
    assert!(!trace.contains('\x1b'));
    assert_eq!(server.traced(2, "trigger/orders").await["state"], "delivered");
    assert_has(
        &server.leat("trace 99").await.refused(),
        &["never arrived, has aged out", "25 events"],
    );
    assert_has(
        &server.leat("dlq redrive trigger/orders --id 5").await.refused(),
        &["1 failed, and stay in the list"],
    );

    answer(202);
    let attempts = sink.received("/orders").len();
    assert_has(
        &server.leat("dlq redrive trigger/orders --dry-run").await.ok(),
        &["20 event(s) would be sent"],
    );
    assert_has(&server.leat("dlq purge --id 24").await.refused(), &["1 dead letter(s)", "--yes"]);
    assert_has(&server.leat("dlq purge --id 24 --yes").await.ok(), &["purged 1"]);
    assert_has(&server.leat("dlq redrive trigger/orders").await.ok(), &["delivered 19 of 19"]);
    let mut redriven: Vec<_> =
        sink.received("/orders")[attempts..].iter().map(Received::number).collect();
    redriven.sort();
    assert_eq!((redriven, sink.received("/ok").len()), ((5..24).collect(), 25));
    assert!(server.dead_ids("").await.is_empty());
    assert_eq!(server.traced(7, "trigger/orders").await["state"], "redriven");
    assert_eq!(server.traced(24, "trigger/orders").await["state"], "purged");
    server.leat("doctor").await.ok();

    let metric = async |name: &str, part: &str| {
        server.metric(name, &["trigger/orders", part]).await as usize
    };
    let (delivered, failed) =
        (metric("deliveries_total", "delivered").await, metric("deliveries_total", "failed").await);
    assert_eq!((delivered, delivered + failed), (24, sink.received("/orders").len()));
    assert_eq!(
        (
            metric("dead_lettered_total", "queue").await,
            metric("retries_total", "").await,
            metric("dead_letters", "").await
        ),
        (20, 20, 0)
    );
    assert_eq!(server.metric("events_stored_total", &[]).await, 25.0);

    // Kafka's timestamps have millisecond precision. That is enough, since the doctor ran for
    // longer than that between the two batches.
    assert_has(
        &server.leat(&format!("replay audit --since {broke}")).await.ok(),
        &["delivered 20 of 20"],
    );
    assert_has(
        &server.leat(&format!("replay audit --since 1h --until {broke}")).await.ok(),
        &["delivered 5 of 5"],
    );
    assert_has(&server.leat("replay refunds --since 1h").await.ok(), &["delivered 0 of 0"]);
    assert_eq!((sink.received("/ok").len(), sink.received("/orders").len()), (50, attempts + 19));

    let late = |name: &str, start: &str| {
        annotated(&trigger(name, &sink.at(&format!("/ok-{name}")), ""), "leat.dev/start", start)
    };
    server
        .apply(
            &(late("all", "earliest")
                + &late("some", &broke.to_string())
                + &trigger("none", &sink.at("/ok-none"), "")),
        )
        .await
        .ok();
    server.drained().await;
    assert_eq!(sink.numbers("/ok-all"), (0..25).collect());
    assert_eq!((sink.numbers("/ok-some").len(), sink.numbers("/ok-none").len()), (20, 0));
    assert_has(
        &server.traced(1, "trigger/none").await.to_string(),
        &["unknown", "came before this subscriber"],
    );
}

#[tokio::test]
async fn on_sled() {
    story(async |manifests| Server::start(&manifests).await).await;
}

#[tokio::test]
async fn in_memory() {
    story(async |manifests| Server::start_with(&manifests, &["--default-channel=memory"]).await)
        .await;
}

#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Kafka"]
async fn on_kafka() {
    story(async |manifests| {
        Kafka::shared().replica(&annotated(&manifests, "leat.dev/channel", "kafka")).await
    })
    .await;
}

on_streams!(with_streams);
async fn with_streams(on: Streams) {
    story(async |manifests| on.shared().replica(&manifests).await).await;
}
