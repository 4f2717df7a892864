mod order;
mod replies;
mod secrets;
mod webhooks;

use std::time::Duration;

use axum::http::StatusCode;
use futures_util::future::join_all;
use serde_json::json;

use crate::harness::*;

async fn each_takes_effect_live(start: impl AsyncFnOnce(String) -> Server) {
    let (sink, mut down) = (Sink::accepting(), Sink::down());
    let plain = |name: &str| trigger(name, &sink.at(&format!("/{name}")), "");
    let held = with(
        &trigger("held", &down.at("/"), "delivery: {retry: 0}"),
        &[("hold-when-down", "true")],
    );
    let large = with(&plain("large"), &[("data-filter", "data.total > 100")]);
    let server =
        start(with(&broker(""), &[("dedup-window", "PT5M")]) + &plain("a") + &large + &held).await;
    let post = async |id: u32| {
        let response = server.event(id, "t").json(&json!({"total": id * 20})).send().await.unwrap();
        assert_eq!(response.status(), 202);
    };
    server.leat("pause a").await.ok();
    join_all((0..30).map(|number| post(number % 10))).await;
    sink.gets("/large", 6..10).await;
    assert_eq!(server.traced(2, "trigger/large").await["actual"], json!({"data.total": 40}));
    assert_has(&server.leat("explain -t t -d <xml/>").await.ok(), &["the data is not JSON"]);
    assert_has(&server.leat("trace 2").await.ok(), &["paused", "It came 2 more time(s)"]);
    until("the breaker", async || {
        server.leat("status held").await.ok().contains("held while its sink is down").then_some(())
    })
    .await;
    assert_has(
        &server.leat("status").await.ok(),
        &["paused", "filters data", "drops repeats within 5m (20 so far)"],
    );
    assert_has(&server.leat("replay a --since 1h").await.refused(), &["is paused"]);
    assert!(sink.received("/a").is_empty());

    server.apply(&with(&plain("a"), &[("rate-limit", "1/h")])).await.ok();
    server.leat("resume a").await.ok();
    sink.first("/a").await;
    assert_has(&server.leat("status a").await.ok(), &["at most 1/h"]);
    assert_eq!(sink.received("/a").len(), 1);
    let changed = std::time::Instant::now();
    server.apply(&with(&plain("a"), &[("rate-limit", "20/s")])).await.ok();
    down.accept();
    server.drained().await;
    assert!(sink.received("/a")[9].at - changed >= Duration::from_millis(390));
    assert_eq!(
        [sink.received("/a"), sink.received("/large"), down.received("/")].map(|all| all.len()),
        [10, 4, 10]
    );
    assert!(server.dead_letters().await.is_empty());
}

#[tokio::test]
async fn each_takes_effect_live_on_sled() {
    each_takes_effect_live(async |manifests| Server::start(&manifests).await).await;
}

#[tokio::test]
async fn each_takes_effect_live_in_memory() {
    each_takes_effect_live(async |manifests| {
        Server::start(&with(&manifests, &[("channel", "memory")])).await
    })
    .await;
}

#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Kafka"]
async fn each_takes_effect_live_on_kafka() {
    each_takes_effect_live(async |manifests| {
        Kafka::shared().replica(&with(&manifests, &[("channel", "kafka")])).await
    })
    .await;
}

#[tokio::test]
async fn a_window_outlasts_a_crash_and_spares_replies_and_what_was_refused() {
    let sink = Sink::answering(|received| async move {
        let id = received.header("ce-id").to_owned();
        let reply = [
            ("ce-specversion", "1.0".into()),
            ("ce-id", id),
            ("ce-source", "/test".into()),
            ("ce-type", "reply".into()),
        ];
        (StatusCode::OK, (received.header("ce-type") == "t").then_some(reply), ())
    });
    let manifests = |window: &str| {
        with(&broker(""), &[("dedup-window", window)]) + &trigger("t", &sink.at("/"), "")
    };
    let mut server = Server::start_with(&manifests("PT1H"), &["--disk-quota=1MB"]).await;
    assert_eq!(server.event(1, "t").body(vec![0; 900_000]).send().await.unwrap().status(), 413);
    server.post([1, 1], "t").await;
    server.drained().await;
    assert_eq!(sink.received("/").len(), 2);
    server.crash_and_restart().await;
    server.post([1], "t").await;
    let of_source =
        |source: &str| json!({"specversion": "1.0", "id": "1", "source": source, "type": "x"});
    let batch = json!([of_source("/test"), of_source("/other"), of_source("/other")]).to_string();
    server
        .http
        .post(server.broker_url())
        .header("content-type", leat_event::http::BATCH)
        .body(batch)
        .send()
        .await
        .unwrap();
    assert_eq!(
        (
            server.metric("events_stored_total", &["producer"]).await,
            server.metric("events_repeated_total", &[]).await
        ),
        (1.0, 3.0)
    );

    server.reload(&manifests("PT0.2S")).await;
    until("the window to pass", async || {
        server.post([1], "x").await;
        (server.metric("events_stored_total", &["producer"]).await >= 3.0).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_wrong_setting_is_refused_with_what_is_expected() {
    let settings = [
        ("order", "keys"),
        ("rate-limit", "0/s"),
        ("paused", "yes"),
        ("data-filter", "data.a >"),
        ("headers-secret", "Bearer hunter2"),
        ("dedup-window", "PT1M"),
    ];
    let manifests = with(&broker(""), &[("dedup-window", "5m")])
        + &with(&trigger("t", "http://127.0.0.1:1", ""), &settings);
    let said = run(&mut leat(&["validate", "-f", "-"]), &manifests).await.refused();
    assert_has(
        &said,
        &[
            "key or strict",
            "100/s",
            "\"true\" or",
            "not valid CEL",
            "name of a Secret",
            "does not apply to a Trigger",
            "such as PT5M",
        ],
    );
    assert!(!said.contains("hunter2"));
}

on_streams!(each_takes_effect_live_on_streams);
async fn each_takes_effect_live_on_streams(on: Streams) {
    each_takes_effect_live(async |manifests| on.shared().replica(&manifests).await).await;
}
