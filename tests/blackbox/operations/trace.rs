use super::*;

#[tokio::test]
async fn it_tells_each_state_also_after_a_filter_has_changed() {
    let ((sink, _), hung) = (switchable(500), Sink::answering(|_| std::future::pending::<()>()));
    let picky = |kind: &str| {
        trigger("picky", &sink.at("/ok"), &format!("filter: {{attributes: {{type: {kind}}}}}"))
    };
    let manifests = [
        broker(""),
        annotated(&trigger("slow", &hung.url, ""), "leat.dev/max-concurrency", "1"),
        trigger("later", &sink.at("/"), "delivery: {retry: 3, backoffDelay: PT1H}"),
        trigger(
            "sunk",
            &sink.at("/"),
            &format!("delivery: {{deadLetterSink: {{uri: '{}'}}}}", sink.at("/ok-dead")),
        ),
    ];
    let mut server = Server::start(&(manifests.concat() + &picky("a"))).await;
    server.post(0..3, "a").await;
    server.traced_as(2, "trigger/picky", "delivered").await;
    server.traced_as(0, "trigger/slow", "in flight").await;
    assert_eq!(server.traced(1, "trigger/slow").await["state"], "waiting");
    let retrying = server.traced_as(1, "trigger/later", "retrying").await;
    let due: jiff::Timestamp = retrying["due"].as_str().unwrap().parse().unwrap();
    assert_eq!((&retrying["attempts"], &retrying["status"]), (&json!(1), &json!(500)));
    assert!(due.duration_since(jiff::Timestamp::now()).as_mins() >= 50);
    let sunk = server.traced_as(1, "trigger/sunk", "dead-lettered").await;
    assert_eq!(
        (&sunk["note"], &sunk["response"]),
        (&json!("the dead-letter sink has it"), &json!(HOSTILE))
    );
    let row = server.status_row("slow").await;
    assert_eq!(
        (&row["backlog"], &row["inFlight"], row["oldest"].is_string()),
        (&json!(3), &json!(1), true)
    );
    assert_has(
        &server.leat("status --wait-drained --timeout 0s").await.refused(),
        &["still waiting"],
    );
    server.leat("status picky --wait-drained").await.ok();

    server.write_manifests(&(manifests.concat() + &picky("b")));
    server.process.signal(rustix::process::Signal::TERM);
    server.process.logged("stopping").await;
    server.stop(rustix::process::Signal::TERM).await;
    server.start_again().await;
    server.post([3], "a").await;
    assert_eq!(server.traced(1, "trigger/picky").await["state"], "delivered");
    assert_eq!(server.traced(3, "trigger/picky").await["actual"], json!({"type": "a"}));
    assert_eq!(server.traced(1, "trigger/sunk").await["state"], "dead-lettered");
}

#[tokio::test]
async fn it_follows_an_event_through_a_channel_and_past_its_retention() {
    let to_channel = "broker: default, subscriber: {ref: {apiVersion: messaging.knative.dev/v1, kind: Channel, name: c}}";
    let from_channel = format!(
        "channel: {{apiVersion: messaging.knative.dev/v1, kind: Channel, name: c}}, subscriber: {{uri: '{}'}}, {ONCE}",
        Sink::down().url
    );
    let manifests = broker("")
        + &resource("eventing.knative.dev", "Trigger", "t", to_channel)
        + &resource("messaging.knative.dev", "Channel", "c", "")
        + &resource("messaging.knative.dev", "Subscription", "s", &from_channel);
    let server = Server::start_with(&manifests, &["--retention=5s"]).await;
    server.post([1], "t").await;
    server.drained().await;
    assert_eq!(server.dead_ids("channel/c").await, [1]);
    assert_has(
        &server.leat("trace 1").await.ok(),
        &["sledchannel/c", "subscription/s", "dead-lettered"],
    );
    let aged = until("it to age out", async || {
        Some(server.json("trace 1").await).filter(|trace| trace["searched"] == 0)
    })
    .await;
    assert_eq!((&aged["found"], &aged["items"][0]["retained"]), (&json!(1), &json!(false)));
}

#[tokio::test]
async fn explain_says_the_same_with_and_without_a_server_and_sends_nothing() {
    let sink = Sink::accepting();
    let filtered =
        |name: &str, filter: &str| trigger(name, &sink.url, &format!("filters: [{filter}]"));
    let server = Server::start(
        &(broker("")
            + &filtered("a", "{exact: {type: t}}")
            + &filtered("b", "{suffix: {subject: .png}}")
            + &filtered("c", "{cesql: size > 5}")),
    )
    .await;
    let live = server.leat("explain -t t -e size=big").await.ok();
    assert_has(&live, &["yes", "subject is absent", "cesql size > 5, but", "size is \"big\""]);
    assert_eq!(
        server.leat("explain -t t -e size=big -f manifests.yaml --data-dir none").await.ok(),
        live
    );
    let event = r#"{"specversion": "1.0", "id": "1", "source": "/", "type": "x", "size": 6}"#;
    let explained: Value = serde_json::from_str(
        &run(&mut server.client_command("explain - -o json"), event).await.ok(),
    )
    .unwrap();
    assert_eq!(
        [0, 1, 2].map(|index| explained["items"][index]["matches"] == true),
        [false, false, true]
    );
    assert_has(&server.leat("explain -t t -b other").await.refused(), &["does not exist"]);
    assert_eq!(server.metric("events_stored_total", &[]).await, 0.0);
}

#[tokio::test]
async fn it_narrows_to_one_subscriber_and_counts_no_error_of_a_filter() {
    let sink = Sink::accepting();
    let erring = trigger("erring", &sink.url, "filters: [{any: [{cesql: size > 5}]}]");
    let server = Server::start(&(broker("") + &erring + &trigger("other", &sink.url, ""))).await;
    server.post([1], "t").await;
    server.drained().await;
    let errors = server.metric("filter_errors_total", &["erring"]).await;
    let trace = server.leat("trace 1 --to erring").await.ok();
    assert!(trace.contains("not matched") && !trace.contains("other"), "{trace}");
    assert_has(&server.leat("trace 1 --to typo").await.refused(), &["no subscriber"]);
    assert_eq!(server.metric("filter_errors_total", &["erring"]).await, errors);
}

#[tokio::test]
async fn a_pipeline_can_insist_on_the_matching_triggers_and_on_no_warning() {
    let filtered = |name: &str, kind: &str| {
        trigger(name, "http://a", &format!("filters: [{{exact: {{type: {kind}}}}}]"))
    };
    let homeless = filtered("homeless", "z").replace("broker: default", "broker: none");
    let sound = broker("") + &filtered("a", "t") + &filtered("b", "t") + &filtered("c", "u");
    let server = Server::start(&(sound.clone() + &homeless)).await;
    for words in
        ["-t t --expect b,trigger/a", "-t u --expect c -f manifests.yaml", "-t z --expect="]
    {
        server.leat(&format!("explain {words}")).await.ok();
    }
    assert_has(
        &server.leat("explain -t z --expect= -n typo").await.refused(),
        &["no Trigger to judge"],
    );
    assert_has(
        &server.leat("explain -t t --expect a,c").await.refused(),
        &["c was expected to match; b matches, and was not expected to"],
    );
    let validate = async |manifests: &str| {
        run(&mut leat(&["validate", "--strict", "-f", "-"]), manifests).await
    };
    validate(&sound).await.ok();
    assert_has(&validate(&(sound + &homeless)).await.refused(), &["--strict refuses"]);
}
