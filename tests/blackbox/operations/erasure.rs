use rustix::process::Signal;

use super::*;

const NAME: &str = "Annabel Lee";
const ORDER: &str = r#"{"customer": "Annabel Lee"}"#;

/// Takes what comes at `/ok`, and otherwise answers with the status that the path names, quoting the event.
fn quoting(is_mended: Arc<AtomicU16>) -> Sink {
    Sink::answering(move |received| {
        let status =
            received.path[1..].parse().ok().filter(|_| is_mended.load(Ordering::SeqCst) == 0);
        async move { (StatusCode::from_u16(status.unwrap_or(202)).unwrap(), received.body) }
    })
}

/// The forms in which an event or a sink's quotation of it is stored.
fn traces_in(folder: &Path) -> Vec<PathBuf> {
    [NAME, "QW5uYWJlbCBMZW", "IkFubmFiZWwgTGVl", "FubmFiZWwgTGVl", "Bbm5hYmVsIExlZ", "order-4711"]
        .iter()
        .flat_map(|text| files_with(folder, text))
        .collect()
}

#[tokio::test]
async fn an_order_number_leads_to_its_event_its_history_a_repair_and_its_erasure() {
    let is_mended = Arc::new(AtomicU16::new(0));
    let sink = quoting(is_mended.clone());
    let shop = with(&trigger("shop", &sink.at("/422"), ""), &[("history", "true")]);
    let mut server =
        Server::start(&(broker("") + &shop + &trigger("audit", &sink.at("/ok"), ""))).await;
    server.post_about(1, "order-4710", "{}").await;
    server.post_about(2, "order-4711", ORDER).await;
    server.post_about(3, "order-4712", "{}").await;
    server.dead_lettered(3).await;

    let found = server.items("search --filter subject='order-4711'").await;
    assert_eq!(
        (found.len(), &found[0]["id"], &found[0]["deadLetterOf"]),
        (1, &json!("2"), &json!(["trigger/shop"]))
    );
    assert_has(&server.leat("trace 2").await.ok(), &["dead-lettered", "422"]);
    is_mended.store(1, Ordering::SeqCst);
    assert_has(&server.leat("dlq redrive shop --id 2").await.ok(), &["delivered 1 of 1"]);
    let statuses = Value::from_iter(
        server.items("history shop --id 2").await.iter().map(|one| one["status"].clone()),
    );
    assert_eq!(statuses, json!([202, 422]));

    assert!(!traces_in(&server.path("leat-data")).is_empty());
    assert_has(
        &server.leat("erase --filter subject='order-4711'").await.refused(),
        &["1 event(s)", "--yes"],
    );
    assert_has(&server.leat("erase --yes").await.refused(), &["say what to erase"]);
    let said = server.leat("erase --filter subject='order-4711' --yes").await.ok();
    assert_eq!(said, "erased 1 event(s), 0 dead letter(s) and 2 recorded attempt(s)\n");
    assert_eq!(traces_in(&server.path("leat-data")), Vec::<PathBuf>::new());

    server.crash_and_restart().await;
    server.leat("trace 2").await.refused();
    let notes = server.items("erase --list").await;
    assert_eq!(
        (notes.len(), &notes[0]["events"], &notes[0]["complete"]),
        (1, &json!(1), &json!(true))
    );
    assert_eq!(
        (server.dead_ids("").await, server.items("history shop").await.len()),
        (vec![1, 3], 2)
    );
    server.stop(Signal::TERM).await.ok();
    assert_has(&server.leat("verify").await.ok(), &["brokers/default/default: 2 event(s)"]);
}

async fn it_takes_the_event_from_every_backlog_and_leaves_the_others(flags: &[&str]) {
    let is_mended = Arc::new(AtomicU16::new(0));
    let (sink, mut absent) = (quoting(is_mended.clone()), Sink::down());
    let hour = "delivery: {retry: 5, backoffDelay: PT1H, backoffMax: PT1H}";
    let manifests = |retrying: &str, paused: &str, delay: &str| {
        [
            with(&broker(""), &[("history", "true")]),
            trigger("retrying", &sink.at(retrying), hour),
            with(
                &trigger(
                    "ordered",
                    &sink.at(&retrying.replace("503", "500").replace("mended", "ordered")),
                    hour,
                ),
                &[("order", "strict")],
            ),
            trigger("refusing", &sink.at("/422"), ""),
            trigger(
                "diverted",
                &sink.at("/400"),
                &format!("delivery: {{deadLetterSink: {{uri: '{}'}}}}", sink.at("/ok")),
            ),
            with(&trigger("paused", &sink.at("/paused"), ""), &[("paused", paused)]),
            with(&trigger("delayed", &sink.at("/delayed"), ""), &[("delay", delay)]),
            with(&trigger("held", &absent.at("/"), ""), &[("hold-when-down", "true")]),
            resource("messaging.knative.dev", "Channel", "onward", ""),
            routing("hop", ("default", "order"), &to("Channel", "onward")),
        ]
        .concat()
    };
    let (before, after) =
        (manifests("/503", "true", "PT1H"), manifests("/mended", "false", "PT0S"));
    let server = Server::start_with(&before, flags).await;
    server.ready("trigger/hop").await;
    for (id, data) in [(1, ORDER), (2, "{}"), (3, ORDER), (4, "{}")] {
        server.post_about(id, if data == ORDER { "order-4711" } else { "other" }, data).await;
    }
    server.dead_lettered(4).await;
    sink.gets("/ok", 1..5).await;
    server.traced_as(3, "trigger/retrying", "retrying").await;
    until("the hops", async || {
        (server.items("search --in channel/onward").await.len() == 4).then_some(())
    })
    .await;

    let erased = server.json("erase --data-filter data.customer.startsWith('Annabel') --yes").await;
    assert_eq!(
        (&erased["events"], &erased["deadLetters"], &erased["remaining"]),
        (&json!(4), &json!(2), &json!([]))
    );
    assert_eq!(traces_in(&server.path("leat-data")), Vec::<PathBuf>::new());
    for name in ["retrying", "ordered", "paused", "delayed", "held"] {
        assert_eq!(server.status_row(name).await["backlog"], 2, "{name}");
    }

    absent.accept();
    server.reload(&after).await;
    server.post([5], "t").await;
    server.drained().await;
    for (sink, path) in [
        (&sink, "/mended"),
        (&sink, "/ordered"),
        (&sink, "/paused"),
        (&sink, "/delayed"),
        (&absent, "/"),
    ] {
        assert_eq!(sink.numbers(path), [2, 4, 5].into(), "{path}");
    }
    assert_eq!(server.dead_ids("").await, [2, 4, 5]);
    assert!(!server.process.stderr().contains("no longer in the log"));
}

#[tokio::test]
async fn it_takes_the_event_from_every_backlog_on_sled() {
    it_takes_the_event_from_every_backlog_and_leaves_the_others(&[]).await;
}

#[tokio::test]
async fn it_takes_the_event_from_every_backlog_in_memory() {
    it_takes_the_event_from_every_backlog_and_leaves_the_others(&["--default-channel=memory"])
        .await;
}

#[tokio::test]
async fn it_finds_a_quotation_that_has_outlasted_its_event_and_none_is_kept_under_another_event() {
    let is_mended = Arc::new(AtomicU16::new(0));
    let sink = quoting(is_mended.clone());
    let recorded = |name: &str, more: &[(&str, &str)]| {
        with(&trigger(name, &sink.at("/503"), ""), &[&[("history", "true")], more].concat())
    };
    let manifests = broker("delivery: {retry: 1000, backoffPolicy: linear, backoffDelay: PT0.05S}")
        + &recorded("t", &[]);
    let server =
        Server::start_with(&manifests, &["--retention=0s", "--default-channel=memory"]).await;
    server.post_about(1, "order-4711", ORDER).await;
    let failures = async |name: &str| server.items(&format!("history {name} --failed")).await;
    until("a failure", async || failures("t").await.pop()).await;
    is_mended.store(1, Ordering::SeqCst);
    until("the event to expire", async || {
        (!server.leat("search --id 1").await.status.success()).then_some(())
    })
    .await;
    assert_has(&json!(failures("t").await).to_string(), &[NAME]);
    let output = server.leat("erase --data-filter has(data.customer) --yes").await;
    assert_has(&output.stdout, &["attempt(s) that a data filter cannot judge"]);
    output.refused();
    server.leat("erase --text annabel --yes").await.ok();
    assert_eq!(failures("t").await, Vec::<Value>::new());

    is_mended.store(0, Ordering::SeqCst);
    server.apply(&recorded("t", &[("batch-size", "2"), ("batch-wait", "PT1H")])).await.ok();
    server.ready("trigger/t").await;
    server.post_about(2, "order-4711", ORDER).await;
    server.post_about(3, "other", "{}").await;
    until("a failure", async || failures("t").await.pop()).await;
    assert_has(
        &server.leat("erase --id 2 --dry-run").await.ok(),
        &["such as 2 (order from", "about order-4711"],
    );
    server.leat("erase --id 2 --yes").await.ok();
    let left = json!([failures("t").await, server.items("trace 3").await]).to_string();
    assert!(left.contains("503") && !left.contains(NAME), "{left}");
}

#[tokio::test]
async fn a_transforms_error_quotes_the_event_only_where_an_erasure_reaches() {
    let sink = Sink::accepting();
    let spec = format!(
        "jsonata: {{expression: '$number(data.customer)'}}, sink: {{uri: '{}'}}",
        sink.at("/")
    );
    let transform = resource("eventing.knative.dev", "EventTransform", "x", &spec).replacen(
        "/v1,",
        "/v1alpha1,",
        1,
    );
    let mut server = Server::start(
        &(broker("")
            + &transform
            + &routing("t", ("default", "order"), &to("EventTransform", "x"))),
    )
    .await;
    server.post_about(1, "order-4711", ORDER).await;
    server.dead_lettered(1).await;
    server.condition("trigger/t", "SubscriberReachable", "False").await;
    assert_has(&server.leat("dlq list").await.ok(), &[NAME]);
    assert_has(
        &server.leat("erase -n typo --text annabel --yes").await.refused(),
        &["typo has no channel"],
    );
    server.leat("erase --text annabel --yes -A").await.ok();
    let (own, all) = (server.items("erase --list").await, server.items("erase --list -A").await);
    assert_eq!((own.len(), &own[0]["events"], &all[0]["events"]), (1, &Value::Null, &json!(1)));
    assert_eq!(traces_in(&server.path("leat-data")), Vec::<PathBuf>::new());
    let said = server.leat("status -o json").await.ok() + &server.stop(Signal::TERM).await.stderr;
    assert!(!said.contains(NAME), "{said}");
}

#[tokio::test]
async fn an_invalid_reply_is_quoted_only_where_an_erasure_reaches() {
    let sink = Sink::answering(|_| async {
        [("ce-specversion", NAME), ("ce-id", "2"), ("ce-source", "/"), ("ce-type", "t")]
    });
    let mut server = Server::start(&(broker(ONCE) + &trigger("t", &sink.at("/"), ""))).await;
    server.post_about(1, "order-4711", ORDER).await;
    assert_has(&server.dead_lettered(1).await[0].to_string(), &["not a valid event", NAME]);
    server.condition("trigger/t", "SubscriberReachable", "False").await;
    server.leat("erase --text annabel --yes").await.ok();
    assert_eq!(traces_in(&server.path("leat-data")), Vec::<PathBuf>::new());
    assert!(!server.stop(Signal::TERM).await.stderr.contains(NAME));
}

#[tokio::test]
async fn it_stops_a_redrive_that_reads_from_a_former_broker() {
    let is_mended = Arc::new(AtomicU16::new(0));
    let sink = quoting(is_mended.clone());
    let other = resource("eventing.knative.dev", "Broker", "other", "");
    let server = Server::start(&(broker("") + &other + &trigger("t", &sink.at("/422"), ""))).await;
    for id in 1..=3 {
        server.post_about(id, "order-4711", ORDER).await;
    }
    server.dead_lettered(3).await;
    server.leat("delete trigger/t").await.ok();
    server.gone("trigger/t").await;
    server
        .apply(&routing("t", ("other", "order"), &format!("{{uri: '{}'}}", sink.at("/ok"))))
        .await
        .ok();
    server.ready("trigger/t").await;
    server.leat("dlq redrive t --earlier --rate 1/h --detach").await.ok();
    assert_eq!(
        server.json("erase --text annabel --yes").await["stoppedJobs"],
        json!(["trigger/t"])
    );
    assert_eq!(server.items("jobs").await[0]["state"], "stopped");
}

#[tokio::test]
async fn it_empties_whole_segments_under_load_and_reaches_a_deleted_broker() {
    let (sink, answer) = switchable(400);
    let flags = ["--disk-quota=4MiB"];
    let mut server =
        Server::start_with(&(broker("") + &trigger("t", &sink.at("/"), "")), &flags).await;
    server.post_about(1, "order-4711", ORDER).await;
    server.dead_lettered(1).await;
    let old = server.path("leat-data/channels/brokers/default/default");
    server.leat("delete trigger/t broker/default").await.ok();
    until("its events to go", async || (!old.join("events").exists()).then_some(())).await;
    assert_eq!(server.json("erase --text annabel --yes").await["deadLetters"], 1);
    assert_eq!(traces_in(&server.path("leat-data")), Vec::<PathBuf>::new());

    server
        .apply(&(broker("") + &trigger("u", &sink.at("/ok"), "filters: [{exact: {type: t}}]")))
        .await
        .ok();
    server.ready("trigger/u").await;
    for start in (100_000..104_000).step_by(500) {
        server.post_batch(start..start + 500, "order-4711").await;
    }
    let posted = server
        .post_during(async {
            assert_eq!(server.json("erase --filter type='order-4711' --yes").await["events"], 4000)
        })
        .await;
    assert_eq!(traces_in(&server.path("leat-data")), Vec::<PathBuf>::new());
    sink.gets("/ok", 0..posted).await;
    // The restart brings back the Trigger of the manifest file.
    answer(202);
    server.crash_and_restart().await;
    server.post([posted], "t").await;
    sink.gets("/ok", [posted]).await;
    assert_eq!(server.items("search --limit 10000").await.len() as u32, posted + 1);
    server.leat("doctor").await.ok();
}

async fn on_a_server_it_purges_and_says_what_remains(
    start: impl AsyncFn(&str) -> Server,
    days: (i64, i64),
) {
    let sink = quoting(Arc::default());
    let server =
        start(&(broker("") + &with(&trigger("t", &sink.at("/422"), ""), &[("history", "true")])))
            .await;
    server.ready("trigger/t").await;
    server.post_about(1, "order-4711", ORDER).await;
    server.post_about(2, "other", "{}").await;
    server.dead_lettered(2).await;
    assert_has(
        &server.leat("erase --text annabel --dry-run").await.ok(),
        &["would erase 0 event(s), 1 dead letter(s)"],
    );
    let output = server.leat("erase --text annabel --yes -o json").await;
    let erased: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_has(&output.refused(), &["not all could be erased"]);
    assert_has(
        &erased["remaining"].to_string(),
        &["1 purged dead letter(s)", "1 event(s)", "1 recorded attempt(s)"],
    );
    let days_left = |part: usize| {
        let until: jiff::Timestamp =
            erased["remaining"][part]["until"].as_str().unwrap().parse().unwrap();
        (until.duration_since(jiff::Timestamp::now()).as_hours() + 1) / 24
    };
    assert_eq!(((days_left(1), days_left(2)), server.dead_ids("").await), (days, vec![2]));
    assert_has(
        &run(leat(&["backup", "copy"]).current_dir(server.path("")), "").await.stderr,
        &["no events of 1 channel(s)"],
    );
    assert_has(&erased["warnings"].to_string(), &["has been deleted is not searched"]);

    // The note outlasts the folder of the replica that has made it.
    std::fs::remove_file(server.path("leat-data/erasures.jsonl")).unwrap();
    assert_eq!(server.items("erase --list").await[0]["deadLetters"], 1);
}

on_streams!(in_streams_it_purges_and_says_what_remains);
async fn in_streams_it_purges_and_says_what_remains(on: Streams) {
    let days = if on == Streams::Nats { (1, 14) } else { (2, 28) };
    on_a_server_it_purges_and_says_what_remains(
        async |manifests: &str| on.shared().replica(manifests).await,
        days,
    )
    .await;
}

#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Kafka"]
async fn on_kafka_it_purges_and_says_what_remains() {
    on_a_server_it_purges_and_says_what_remains(
        async |manifests: &str| Kafka::shared().for_all(manifests).await,
        (7, 14),
    )
    .await;
}
