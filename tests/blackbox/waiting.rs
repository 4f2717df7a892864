//! Waiting is not failing, and events never stand still in silence.

use std::future::pending;

use axum::http::StatusCode;
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;
use tokio::net::TcpStream;

use crate::harness::*;

fn other_broker(name: &str) -> String {
    resource("eventing.knative.dev", "Broker", name, "")
}

fn on(broker: &str, trigger: &str) -> String {
    trigger.replace("broker: default", &format!("broker: {broker}"))
}

#[tokio::test]
async fn events_that_draw_a_503_do_not_keep_healthy_ones_behind_hold_when_down() {
    let sink = Sink::answering(|received| async move {
        if received.number() < 2000 { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
    });
    let held = annotated(&trigger("t", &sink.url, ""), "leat.dev/hold-when-down", "true");
    let mut server = Server::start(&(broker("") + &held)).await;
    join_all((0..20).map(|part| server.post(part * 100..(part + 1) * 100, "t"))).await;
    server.crash_and_restart().await;
    server.post(2000..2100, "t").await;
    sink.gets("/", 2000..2100).await;
    assert!(server.dead_letters().await.is_empty());
}

#[tokio::test]
async fn a_hop_waits_for_a_full_channel_which_can_still_drain_with_replies() {
    for channel in ["--default-channel=sled", "--default-channel=memory"] {
        let sink = Sink::answering(|received| async move {
            let id = received.header("ce-id").to_owned();
            [
                ("ce-specversion", "1.0".into()),
                ("ce-id", id),
                ("ce-source", "/s".into()),
                ("ce-type", "reply".into()),
            ]
        });
        let spec = "broker: default, delivery: {retry: 0}, subscriber: {ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: b}}";
        let last = on(
            "b",
            &trigger("last", &sink.url, "delivery: {retry: 0}, filter: {attributes: {type: t}}"),
        );
        let manifests = broker("")
            + &other_broker("b")
            + &resource("eventing.knative.dev", "Trigger", "hop", spec)
            + &annotated(&last, "leat.dev/paused", "true");
        let server =
            Server::start_with(&manifests, &[channel, "--disk-quota=2MB", "--memory-quota=2MB"])
                .await;
        let mut posted = 0;
        until("the first Broker to push back for the second", async || {
            let status =
                server.event(posted, "t").body(vec![0; 20_000]).send().await.unwrap().status();
            posted += u32::from(status == 202);
            (status == 429 && server.process.stderr().contains("is full")).then_some(())
        })
        .await;
        server.diagnosed("trigger/last holds the most").await;
        server.leat("resume last").await.ok();
        server.drained().await;
        assert_eq!(
            (sink.numbers("/"), server.dead_letters().await),
            ((0..posted).collect(), vec![])
        );
    }
}

#[tokio::test]
async fn two_full_brokers_that_forward_to_each_other_do_not_wait_for_ever() {
    let hop = |from: &str, to: &str, is_paused: &str| {
        let spec = format!(
            "broker: {from}, delivery: {{retry: 0}}, subscriber: {{ref: {{apiVersion: eventing.knative.dev/v1, kind: Broker, name: {to}}}}}"
        );
        let trigger = resource("eventing.knative.dev", "Trigger", from, &spec);
        other_broker(from) + &annotated(&trigger, "leat.dev/paused", is_paused)
    };
    let manifests = |is_paused| hop("a", "b", is_paused) + &hop("b", "a", is_paused);
    let flags = ["--default-channel=memory", "--memory-quota=1MB"];
    let server = Server::start_with(&manifests("true"), &flags).await;
    for name in ["a", "b"] {
        let url = server.broker_url().replace("default/default", &format!("default/{name}"));
        let posted = event(&server.http, &url, 1, "t").body(vec![0; 700_000]).send().await;
        assert_eq!(posted.unwrap().status(), 202);
    }
    server.reload(&manifests("false")).await;
    assert_has(&server.dead_lettered(1).await[0]["error"].to_string(), &["quota is used up"]);
}

#[tokio::test]
async fn idle_producers_do_not_use_up_the_descriptors() {
    let sink = Sink::answering(|_| async { [("connection", "close")] });
    let triggers: String =
        (0..10).map(|n| trigger(&format!("t{n}"), &sink.at(&format!("/{n}")), "")).collect();
    let mut server = Server::start(&(broker("delivery: {retry: 0}") + &triggers)).await;
    server.stop(Signal::TERM).await.ok();
    server.start_as(limited(&server.command(), "ulimit -n 256")).await;
    let _idle = join_all((0..300).map(|_| TcpStream::connect(server.address("events")))).await;
    let events = (0..100)
        .map(|id| json!({"specversion": "1.0", "id": id.to_string(), "source": "/", "type": "t"}));
    let request =
        server.http.post(server.broker_url()).header("content-type", leat_event::http::BATCH);
    assert_eq!(request.json(&Vec::from_iter(events)).send().await.unwrap().status(), 202);
    let health = server.http.get(format!("http://{}/healthz", server.address("admin")));
    assert_eq!(health.send().await.unwrap().status(), 200);
    for n in 0..10 {
        sink.gets(&format!("/{n}"), 0..100).await;
    }
    assert_eq!(server.metric("deliveries_total", &["failed"]).await, 0.0);
}

#[tokio::test]
async fn a_slow_data_filter_holds_up_no_other_channel_and_makes_a_dead_letter() {
    let sink = Sink::accepting();
    let filtered = |broker: &str, filter: &str| {
        let trigger = on(broker, &trigger(broker, &sink.at("/slow"), ""));
        other_broker(broker) + &annotated(&trigger, "leat.dev/data-filter", filter)
    };
    let manifests = |filter: &str| {
        broker("") + &trigger("t", &sink.url, "") + &filtered("a", filter) + &filtered("b", filter)
    };
    let mut server =
        Server::start(&manifests(r#"data.exists(x, data.exists(y, y.matches("^z")))"#)).await;
    server.stop(Signal::TERM).await.ok();
    server.start_as(limited(&server.command(), "true")).await;
    for (name, id) in [("a", 1), ("a", 2), ("b", 3), ("b", 4)] {
        let url = server.broker_url().replace("default/default", &format!("default/{name}"));
        assert_eq!(
            event(&server.http, &url, id, "t")
                .json(&vec!["a"; 100_000])
                .send()
                .await
                .unwrap()
                .status(),
            202
        );
    }
    server.post([5], "t").await;
    sink.gets("/", [5]).await;
    server.crash_and_restart().await;
    for letter in server.dead_lettered(4).await {
        assert_has(&letter["error"].to_string(), &["its data filter took over"]);
    }
    assert_has(&server.leat("trace 1").await.ok(), &["dead-lettered"]);
    server.leat("dlq redrive a").await.refused();
    assert!(sink.received("/slow").is_empty());

    server.reload(&manifests(r#"data.all(y, y.matches("^a")) || true"#)).await;
    until("a redrive under the new filter", async || {
        server.leat("dlq redrive a").await.status.success().then_some(())
    })
    .await;
    assert_eq!(sink.numbers("/slow"), [1, 2].into());
}

#[tokio::test]
async fn a_reply_to_a_broker_with_a_token_goes_on_once_the_doctors_advice_is_followed() {
    let sink = Sink::answering(|_| async {
        [("ce-specversion", "1.0"), ("ce-id", "7"), ("ce-source", "/s"), ("ce-type", "reply")]
    });
    let far = |manifest: &str| manifest.replace("metadata: {", "metadata: {namespace: far, ");
    let guarded = annotated(&broker(""), "leat.dev/token-secret", "s");
    let spec = format!(
        "steps: [{{uri: '{}'}}], reply: {{ref: {{apiVersion: eventing.knative.dev/v1, kind: Broker, name: default, namespace: far}}}}",
        sink.url
    );
    let rest =
        resource("flows.knative.dev", "Sequence", "q", &spec) + &far(&secret("s", "a: token"));
    let server = Server::start(&(far(&guarded) + &rest)).await;
    event(&server.http, &server.address_of("sequence/q").await, 1, "t").send().await.unwrap();
    server.diagnosed("leat.dev/trusted-namespaces: default").await;
    server
        .reload(
            &(far(&annotated(&guarded, "leat.dev/trusted-namespaces", "other, default")) + &rest),
        )
        .await;
    server.drained().await;
    assert_eq!(server.metric("events_stored_total", &["far", "internal"]).await, 1.0);
    assert_eq!(sink.received("/").len(), 1);
}

#[tokio::test]
async fn a_stall_shows_in_a_condition_the_doctor_the_log_and_a_metric() {
    let (hung, up) = (Sink::answering(|_| pending::<()>()), Sink::accepting());
    let paused = annotated(&trigger("paused", &up.url, ""), "leat.dev/paused", "true");
    let others = broker("") + &trigger("up", &up.url, "") + &paused;
    let server = Server::start(&(others.clone() + &trigger("hung", &hung.url, ""))).await;
    server.post([1], "t").await;
    for (name, reason) in [("hung", "NoAnswer"), ("paused", "Paused")] {
        let condition =
            server.condition(&format!("trigger/{name}"), "EventsFlowing", "False").await;
        assert_eq!(condition["reason"], reason);
        assert_eq!(server.metric("stalled", &[name, reason]).await, 1.0);
        server.ready(&format!("trigger/{name}")).await;
    }
    assert_eq!(server.metric("stalled", &[]).await, 2.0);
    assert_has(&server.leat("doctor").await.stdout, &["trigger/hung", "has not answered"]);
    server.process.logged("events stand still").await;

    server.reload(&(others + &trigger("hung", &up.url, ""))).await;
    server.condition("trigger/hung", "EventsFlowing", "True").await;
    assert!(!server.leat("doctor").await.stdout.contains("trigger/hung"));
}
