use rustix::process::Signal;

use super::*;

#[tokio::test]
async fn letters_are_selected_and_an_export_can_be_sent_unchanged() {
    let (sink, answer) = switchable(500);
    let server = Server::start(
        &(broker(ONCE)
            + &trigger("a", &sink.at("/a"), "")
            + &trigger("b", &Sink::down().url, "filter: {attributes: {type: y}}")),
    )
    .await;
    let bodies: [(&str, &[u8]); 3] = [
        ("application/json", b"{\n  \"n\": 12345678901234567890123\n}\n"),
        ("application/json", b"{\"z\":1.10,\"a\":2}"),
        ("image/png", b"\xff\x00"),
    ];
    for (id, (media_type, body)) in bodies.into_iter().enumerate() {
        server.event(id, "x").header("content-type", media_type).body(body).send().await.unwrap();
    }
    server.drained().await;
    let between = jiff::Timestamp::now();
    answer(400);
    server.post([3], "y").await;
    server.drained().await;
    for (words, ids) in [
        ("", &[0, 1, 2, 3][..]),
        ("trigger/b", &[3]),
        ("broker/default --type x", &[0, 1, 2]),
        ("a --status 400", &[3]),
        ("--status 0 --status 418", &[3]),
        ("--id 1 --id 2", &[1, 2]),
        (&format!("--since {between}"), &[3]),
        ("--older-than 1h", &[]),
    ] {
        assert_eq!(server.dead_ids(words).await, ids, "{words}");
    }
    assert_has(&server.leat("dlq list typo").await.refused(), &["does not exist"]);
    assert_has(&server.leat("dlq purge a -A").await.refused(), &["cannot be combined"]);
    let list = server.leat("dlq list --limit 1").await;
    assert_has(&(list.stdout + &list.stderr), &["LAST ERROR", "answered 500", "There are more"]);
    assert_has(
        &server.leat("dlq show --id 1").await.ok(),
        &["trigger/a of broker/default", "  type: x"],
    );

    let export = server.leat("dlq export a --type x").await.ok();
    assert_eq!(export.lines().count(), 3);
    run(&mut leat(&["send", &sink.at("/ok"), "-f", "-"]), &export).await.ok();
    for received in sink.requests("/ok", 3).await {
        assert_eq!(received.body, bodies[received.number() as usize].1);
    }
}

#[tokio::test]
async fn a_redrive_goes_on_after_a_crash_and_ends_with_its_client() {
    let (sink, answer) = switchable(500);
    let mut server = Server::start(&(broker(ONCE) + &trigger("a", &sink.at("/"), ""))).await;
    server.post(0..60, "t").await;
    server.drained().await;
    answer(202);
    let slow = Process::spawn(&mut server.client_command("dlq redrive a --rate 1/h"));
    sink.requests("/", 61).await;
    assert_has(&server.leat("dlq redrive a").await.refused(), &["being redriven already"]);
    assert_has(
        &server.leat("status --wait-drained --timeout 0s").await.stdout,
        &["being redriven (1 so far)"],
    );
    drop(slow);
    until("it to end", async || {
        server.leat("dlq redrive a --id none").await.status.success().then_some(())
    })
    .await;
    assert_eq!(server.dead_ids("").await.len(), 59);

    let mut slow = Process::spawn(&mut server.client_command("dlq redrive a --rate 1/h"));
    sink.requests("/", 62).await;
    server.leat("dlq redrive a --cancel").await.ok();
    assert_has(&slow.wait().await.refused(), &["stopped after 1 event(s)"]);

    let mut client = Process::spawn(&mut server.client_command("dlq redrive a --rate 20/s"));
    sink.requests("/", 70).await;
    server.stop(Signal::KILL).await;
    assert_has(&client.wait().await.refused(), &["the server has gone"]);
    server.start_again().await;
    until("an empty list", async || server.dead_ids("").await.is_empty().then_some(())).await;
    let redriven: std::collections::BTreeSet<_> =
        sink.received("/")[60..].iter().map(Received::number).collect();
    assert_eq!(redriven.len(), 60);
    server.crash_and_restart().await;
    assert_eq!(server.traced(30, "trigger/a").await["state"], "redriven");
    assert_eq!(server.metric("dead_letter_bytes", &[]).await, 0.0);
}

#[tokio::test]
async fn the_letters_of_a_deleted_broker_can_still_be_reached() {
    let server = Server::start("").await;
    server.apply(&(broker(ONCE) + &trigger("a", &Sink::down().url, ""))).await.ok();
    server.ready("trigger/a").await;
    server.post(0..2, "t").await;
    server.drained().await;
    server.leat("delete trigger/a").await.ok();
    until("the note", async || {
        server.leat("status").await.ok().contains("it has been deleted").then_some(())
    })
    .await;
    assert_has(&server.leat("dlq redrive a").await.refused(), &["no subscriber"]);
    server.leat("delete broker/default").await.ok();
    until("the finding", async || {
        server.leat("doctor").await.stdout.contains("it was deleted").then_some(())
    })
    .await;
    assert_has(
        &server.leat("trace 1").await.ok(),
        &["dead-lettered", "nothing is known of other subscribers"],
    );
    assert_has(&server.leat("dlq purge broker/default -y").await.ok(), &["purged 2"]);
    until("the folder to go", async || {
        (!server.path("leat-data/channels/brokers/default/default").exists()).then_some(())
    })
    .await;
}

#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Kafka"]
async fn brokers_that_share_a_topic_do_not_share_their_letters() {
    let (kafkas, (sink, _)) = ([Kafka::shared(), Kafka::shared()], switchable(500));
    let shared = annotated(
        &annotated(&broker(ONCE), "leat.dev/channel", "kafka"),
        "leat.dev/kafka-topic",
        &kafkas[0].topic(),
    );
    let failing = kafkas[0].replica(&(shared.clone() + &trigger("t", &sink.at("/"), ""))).await;
    let sound = kafkas[1].replica(&(shared + &trigger("t", &sink.at("/ok"), ""))).await;
    failing.post([1], "t").await;
    tokio::join!(failing.drained(), sound.drained());
    assert_eq!((failing.dead_ids("").await, sound.dead_ids("").await), (vec![1], vec![]));
    assert_eq!(sound.traced(1, "trigger/t").await["state"], "delivered");
}

#[tokio::test]
async fn a_cancelled_redrive_ends_at_once_and_for_good() {
    let hanging = Sink::answering(|_| std::future::pending::<()>());
    let (down, mut mended) = (Sink::down(), Sink::down());
    let mut server = Server::start(&(broker(ONCE) + &trigger("t", &down.url, ""))).await;
    server.post(0..100, "t").await;
    server.drained().await;
    server.reload(&(broker(ONCE) + &trigger("t", &hanging.at("/"), ""))).await;
    server.ready("trigger/t").await;
    let mut redrive = Process::spawn(&mut server.client_command("dlq redrive t"));
    hanging.first("/").await;
    server.leat("dlq redrive t --cancel").await.ok();
    assert_has(&server.leat("dlq redrive t --id none").await.ok(), &["delivered 0 of 0"]);
    assert_has(&redrive.wait().await.refused(), &["stopped after 0 event(s)"]);

    mended.accept();
    server.write_manifests(&(broker(ONCE) + &trigger("t", &mended.at("/"), "")));
    server.crash_and_restart().await;
    assert_has(&server.leat("dlq redrive t --cancel").await.refused(), &["not being redriven"]);
    assert_eq!((server.dead_ids("").await.len(), mended.received("/").len()), (100, 0));
}

#[tokio::test]
async fn a_new_trigger_gets_the_letters_of_an_earlier_one_only_when_they_are_asked_for() {
    let (sink, answer) = switchable(500);
    let mut server = Server::start(&broker(ONCE)).await;
    for (path, numbers) in [("/old", 0..3), ("/new", 3..5)] {
        server.leat("delete trigger t").await;
        server.apply(&trigger("t", &sink.at(path), "")).await.ok();
        server.ready("trigger/t").await;
        server.post(numbers, "t").await;
        server.drained().await;
    }
    server.crash_and_restart().await;
    answer(202);
    assert_eq!(server.dead_ids("t --earlier").await, [0, 1, 2]);
    assert_eq!(server.leat("dlq list").await.ok().matches("trigger/t (earlier)").count(), 3);
    let redrive = server.leat("dlq redrive t").await;
    assert_has(&redrive.stderr, &["3 dead letter(s) belong to an earlier subscriber"]);
    assert_has(&redrive.ok(), &["delivered 2 of 2"]);
    assert_eq!(sink.numbers("/new"), [3, 4].into());
    assert_has(&server.leat("dlq redrive t --earlier").await.ok(), &["delivered 3 of 3"]);
}
