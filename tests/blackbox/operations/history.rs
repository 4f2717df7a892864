use rustix::process::Signal;

use super::*;

const QUICKLY: &str = "delivery: {retry: 3, backoffDelay: PT0.01S}";

/// Fails the first two requests at each path.
fn recovering() -> Sink {
    let seen = Arc::new(parking_lot::Mutex::new(Vec::new()));
    Sink::answering(move |received| {
        seen.lock().push(received.path.clone());
        let is_up = seen.lock().iter().filter(|path| **path == received.path).count() > 2;
        async move {
            if is_up { (StatusCode::NO_CONTENT, "") } else { (StatusCode::BAD_GATEWAY, "not yet") }
        }
    })
}

on_every_backend!(it_has_each_attempt_of_one_subscriber_and_a_trace_keeps_the_retries_of_any);
async fn it_has_each_attempt_of_one_subscriber_and_a_trace_keeps_the_retries_of_any(
    start: impl AsyncFn(&str) -> Server,
) {
    let sink = recovering();
    let keeping = |name: &str| {
        with(&trigger(name, &sink.at(&format!("/{name}")), ""), &[("history", "true")])
    };
    let server = start(
        &(broker(QUICKLY)
            + &keeping("acme")
            + &keeping("rival")
            + &trigger("plain", &sink.at("/plain"), "")),
    )
    .await;
    for name in ["acme", "rival", "plain"] {
        server.ready(&format!("trigger/{name}")).await;
    }
    server.post_about(1, "4711", "{}").await;
    server.drained().await;
    server.leat("replay acme --id 1").await.ok();

    let attempts = server.items("history acme").await;
    let brief = |one: &Value| json!([one["kind"], one["attempt"], one["status"], one["response"]]);
    assert_eq!(
        Value::from_iter(attempts.iter().map(brief)),
        json!([
            ["replay", 1, 204, null],
            ["delivery", 3, 204, null],
            ["delivery", 2, 502, "not yet"],
            ["delivery", 1, 502, "not yet"]
        ])
    );
    assert!(
        attempts
            .iter()
            .all(|one| one["milliseconds"].as_f64() > Some(0.0) && one["subject"] == "4711")
    );
    let text = server.leat("history acme --failed --limit 1").await.ok();
    assert_has(&text, &["4711", "502", "not yet"]);
    assert_eq!((text.lines().count(), json!(attempts).to_string().contains("rival")), (2, false));

    let plain = server.traced_as(1, "trigger/plain", "delivered").await;
    assert_eq!(
        (&plain["attempts"], &plain["earlierError"]),
        (&json!(3), &json!("answered 502 Bad Gateway"))
    );
    assert_eq!(server.traced(1, "trigger/acme").await["history"].as_array().unwrap().len(), 4);
    assert_has(
        &server.leat("history plain").await.stderr,
        &["No attempt is recorded", "leat.dev/history"],
    );
}

#[tokio::test]
async fn it_costs_nothing_while_off_and_outlasts_a_kill_a_rename_and_its_events() {
    let sink = Sink::accepting();
    let flags = ["--external-allow=127.0.0.1", "--retention=0s"];
    let mut server =
        Server::start_with(&(broker("") + &trigger("t", &sink.at("/"), "")), &flags).await;
    server.post([1], "t").await;
    server.drained().await;
    let folder = server.path("leat-data/channels/brokers-history/default/default");
    assert!(server.items("history t").await.is_empty() && !folder.exists());

    let outside = |name: &str| {
        broker("")
            + &with(&trigger(name, &sink.at("/"), ""), &[("external", "true"), ("batch-size", "2")])
    };
    server.reload(&outside("t")).await;
    until("the edit", async || {
        server.status_row("t").await["controls"].to_string().contains("outside").then_some(())
    })
    .await;
    server.post_batch(2..4, "t").await;
    server.drained().await;
    server.crash_and_restart().await;
    server.reload(&outside("renamed")).await;
    server.gone("trigger/t").await;
    let ids = async |words: &str| {
        std::collections::BTreeSet::from_iter(
            server.items(words).await.iter().map(|one| one["id"].to_string()),
        )
    };
    // The kill may have had the first event sent again.
    assert_eq!(ids("history t --id 2 --id 3").await.len(), 2);

    // Another customer may get the name.
    let last = server.items("history t").await[0]["at"]
        .as_str()
        .unwrap()
        .parse::<jiff::Timestamp>()
        .unwrap();
    until("the next second", async || {
        (jiff::Timestamp::now().as_second() > last.as_second()).then_some(())
    })
    .await;
    server.reload(&outside("t")).await;
    server.ready("trigger/t").await;
    assert!(ids("history t").await.is_empty());
    server.post_batch(4..6, "t").await;
    server.drained().await;
    server.leat("delete trigger/t").await.ok();
    server.gone("trigger/t").await;
    assert_eq!(Vec::from_iter(ids("history t").await), [r#""4""#, r#""5""#]);

    server.leat("delete broker/default").await.ok();
    until("the history to go with its Broker", async || (!folder.exists()).then_some(())).await;
}

on_every_backend!(a_trace_follows_hops_flows_and_transforms);
async fn a_trace_follows_hops_flows_and_transforms(start: impl AsyncFn(&str) -> Server) {
    let sink = Sink::accepting();
    let server = start(&pipeline(&sink)).await;
    for name in ["sequence/billing", "trigger/orders", "trigger/invoices"] {
        server.ready(name).await;
    }
    server.post([7, 8], "order").await;
    sink.gets("/ok", [17, 18]).await;
    server.drained().await;
    assert!(sink.first("/ok").await.headers.keys().all(|name| !name.as_str().contains("lineage")));

    let link =
        |one: &Value| json!([one["id"], one["causedBy"]["arrival"], one["causedBy"]["subscriber"]]);
    let step = "subscription/billing-kn-sequence-0";
    assert_eq!(
        Value::from_iter(server.items("trace 7").await.iter().map(link)),
        json!([["7", null, null], ["7", 0, "trigger/orders"], ["17", 1, step]])
    );
    assert_eq!(
        Value::from_iter(server.items("trace 17").await.iter().map(link)),
        json!([["17", null, step]])
    );
    assert_eq!(server.items("trace 7 --to invoices").await[0]["id"], "17");
    assert_has(
        &server.leat("trace 7").await.ok(),
        &["\n  └─ 7 (order", "\n       └─ 17 (invoice", "            trigger/refunds"],
    );
}

#[tokio::test]
async fn an_error_outlasts_a_restart_and_a_failed_redrive_shows_its_own() {
    let (sink, answer) = switchable(422);
    let slowly = "delivery: {retry: 5, backoffDelay: PT1H, backoffMax: PT1H}";
    let mut server = Server::start(&(broker(slowly) + &trigger("t", &sink.at("/"), ""))).await;
    server.post([1], "t").await;
    server.dead_lettered(1).await;
    let said = server.diagnosed("1 dead letter(s); the last was refused").await;
    assert!(said.contains("leat dlq list") && !said.contains("mend the sink"), "{said}");

    answer(503);
    server.leat("dlq redrive t").await.refused();
    server.post([2], "t").await;
    server.traced_as(2, "trigger/t", "retrying").await;
    server.stop(Signal::TERM).await.ok();
    server.start_again().await;
    let row = server.status_row("t").await;
    assert!(row["failing"] == true && row["error"].as_str().unwrap().contains("503"), "{row}");
    assert_has(&server.leat("dlq list").await.ok(), &["in a redrive, answered 503"]);
}
