use jiff::{SignedDuration, Timestamp};

use super::*;

fn in_seconds(seconds: i64) -> String {
    (Timestamp::now() + SignedDuration::from_secs(seconds)).to_string()
}

on_each_backend!(events_go_out_by_their_own_time);
async fn events_go_out_by_their_own_time(on: On) {
    let sink = Sink::answering(|received| async move {
        let due = received.header("ce-sendat").parse().unwrap_or(Timestamp::MIN);
        if Timestamp::now() < due { StatusCode::BAD_REQUEST } else { StatusCode::OK }
    });
    let mut server = on
        .start(
            &(on.broker() + &with(&trigger("t", &sink.at("/"), ""), &[("deliver-at", "sendat")])),
        )
        .await;
    for (id, time) in [
        (1, in_seconds(86_400)),
        (2, in_seconds(3)),
        (3, in_seconds(-60)),
        (4, "tomorrow".into()),
        (5, in_seconds(400 * 86_400)),
    ] {
        assert_eq!(status_of(server.event(id, "t").header("ce-sendat", time)).await, 202);
    }
    server.post([6], "t").await;
    let due = server.traced_as(1, "trigger/t", "delayed").await["due"].clone();
    until("the delay to be stored", async || {
        (server.dead_letters().await.len() == 2).then_some(())
    })
    .await;
    on.crash(&mut server).await;
    sink.gets("/", [2, 3, 6]).await;
    let row = until("one event to be left", async || {
        Some(server.status_row("t").await).filter(|row| row["backlog"] == 1 && row["delayed"] == 1)
    })
    .await;
    assert_eq!((&row["retrying"], &row["dead"]), (&json!(0), &json!(2)));
    assert_eq!(
        server.traced_as(1, "trigger/t", "delayed").await["due"].as_str().unwrap()[..15],
        due.as_str().unwrap()[..15]
    );
    assert_has(
        &json!(server.dead_letters().await).to_string(),
        &["and not a time such as", "over 365 days"],
    );
    assert_eq!(server.metric("delayed_events", &[]).await, 1.0);
    assert_eq!(Vec::from_iter(sink.numbers("/")), [2, 3, 6]);
}

on_each_backend!(a_changed_delay_applies_to_the_backlog);
async fn a_changed_delay_applies_to_the_backlog(on: On) {
    let sink = Sink::accepting();
    let manifests = |delay: &str| {
        let delayed = |name: &str| {
            with(&trigger(name, &sink.at(&format!("/{name}")), ""), &[("delay", delay)])
        };
        on.broker()
            + &delayed("plain")
            + &with(&delayed("ordered"), &[("order", "strict")])
            + &with(&delayed("keyed"), &[("order", "key")])
    };
    let mut server = on.start(&manifests("P2D")).await;
    server.post_batch(0..1500, "t").await;
    until("all to be parked", async || {
        (server.status_row("plain").await["delayed"] == 1500).then_some(())
    })
    .await;
    server.reload(&manifests("P1D")).await;
    let latest = in_seconds(86_400);
    until("an earlier time", async || {
        (server.traced(1499, "trigger/plain").await["due"].as_str()? < &*latest).then_some(())
    })
    .await;
    assert!(["/plain", "/ordered", "/keyed"].iter().all(|path| sink.received(path).is_empty()));
    server.write_manifests(&manifests("PT1S"));
    on.crash(&mut server).await;
    server.reload(&manifests("PT1S")).await;
    server.drained().await;
    assert_eq!(["/plain", "/ordered", "/keyed"].map(|path| sink.received(path).len()), [1500; 3]);
}

/// The stall of a paused Trigger shows that the watch has had its 30 seconds.
#[tokio::test]
async fn events_that_are_not_due_are_no_finding_and_take_little_memory() {
    let sink = Sink::accepting();
    let named = |name: &str, settings: &[(&str, &str)]| {
        with(&trigger(name, &sink.at("/"), &of_type(name)), settings)
    };
    let manifests = broker("")
        + &named("many", &[("delay", "PT1H")])
        + &named("ordered", &[("delay", "PT1H"), ("order", "strict")])
        + &named("timed", &[("deliver-at", "sendat")])
        + &named("gathering", &[("batch-size", "9"), ("batch-wait", "PT1H")])
        + &named("paused", &[("paused", "true")]);
    let server = Server::start(&manifests).await;
    server.post([1, 2], "ordered").await;
    server.post([1, 2], "gathering").await;
    status_of(server.event(1, "timed").header("ce-sendat", in_seconds(3600))).await;
    server.post_batch(0..5000, "many").await;
    let parked = async |count: u32| {
        until("all to be parked", async || {
            (server.metric("delayed_events", &["many"]).await == f64::from(count)).then_some(())
        })
        .await
    };
    parked(5000).await;
    let before = server.process.memory("VmRSS");
    server.post([1], "paused").await;
    for start in (5000..50_000).step_by(5000) {
        server.post_batch(start..start + 5000, "many").await;
        parked(start + 5000).await;
    }
    assert!(server.process.memory("VmRSS") < before + 32 * 1024);
    server.condition("trigger/paused", "EventsFlowing", "False").await;
    let findings = server.json("doctor").await["items"].take();
    assert_eq!(
        Vec::from_iter(findings.as_array().unwrap().iter().map(|finding| &finding["resource"])),
        ["trigger/paused"]
    );
    assert_eq!(server.metric("stalled", &[]).await, 1.0);
    assert_eq!(server.metric("backlog_age_seconds", &["many"]).await, 0.0);
}

#[tokio::test]
async fn new_events_that_are_not_due_do_not_hide_a_failing_sink() {
    let sink = Sink::answering(|_| async { StatusCode::SERVICE_UNAVAILABLE });
    let failing = trigger("t", &sink.at("/"), "delivery: {retry: 1000, backoffDelay: PT10S}");
    let server = Server::start(&(broker("") + &with(&failing, &[("deliver-at", "sendat")]))).await;
    server.post([0], "t").await;
    until("the stall", async || {
        status_of(server.event(1, "t").header("ce-sendat", in_seconds(3600))).await;
        (server.metric("stalled", &[]).await == 1.0).then_some(())
    })
    .await;
}

#[tokio::test]
async fn settings_that_contradict_each_other_are_refused() {
    let settings = [
        ("deliver-at", "sendat"),
        ("order", "key"),
        ("batch-wait", "PT1S"),
        ("external", "true"),
        ("replies", "route"),
        ("delay", "1h"),
    ];
    let said = validated(&(broker("") + &with(&trigger("t", "http://127.0.0.1:1", ""), &settings)))
        .await
        .refused();
    assert_has(
        &said,
        &[
            "cannot keep their order",
            "needs leat.dev/batch-size",
            "replies of an outside endpoint",
            "ISO 8601",
        ],
    );
}
