//! Resources that change while events flow.

use rustix::process::Signal;

use crate::harness::*;

const PATIENT: &str = "delivery: {retry: 10000, backoffMax: PT0.2S}";

#[tokio::test]
async fn churn_under_load_loses_nothing_for_the_triggers_that_stay() {
    let sink = Sink::accepting();
    let moving = |round: u32| {
        trigger(
            "moving",
            &sink.at("/moving"),
            &format!("filters: [{{not: {{exact: {{type: x{round}}}}}}}]"),
        )
    };
    let server = Server::start(&(broker("") + &trigger("steady", &sink.at("/steady"), ""))).await;
    server.apply(&moving(0)).await.ok();
    server.ready("trigger/moving").await;
    let churn = async {
        for round in 1..=8 {
            server
                .apply(&(moving(round) + &trigger("passing", &sink.at("/passing"), "")))
                .await
                .ok();
            server.ready("trigger/passing").await;
            server.post([1_000_000 + round], "t").await;
            sink.gets("/passing", [1_000_000 + round]).await;
            server.leat("delete trigger passing").await.ok();
        }
    };
    let posted = server.post_during(churn).await;
    sink.gets("/steady", 0..posted).await;
    sink.gets("/moving", 0..posted).await;
}

#[tokio::test]
async fn resources_come_in_any_order_and_survive_a_kill() {
    let (sink, mut server) = (Sink::accepting(), Server::start("").await);
    server.apply(&trigger("t", &sink.at("/"), "")).await.ok();
    assert_eq!(
        server.condition("trigger/t", "Ready", "False").await["reason"],
        "BrokerDoesNotExist"
    );
    server.apply(&broker("")).await.ok();
    server.crash_and_restart().await;
    server.post([1], "t").await;
    sink.gets("/", [1]).await;
    let before = server.get("broker/default").await;
    assert_eq!(before["status"]["triggers"][0], "t");
    assert_has(&server.apply(&broker("")).await.ok(), &["unchanged"]);
    assert_eq!(server.get("broker/default").await, before);
}

#[tokio::test]
async fn an_event_waits_while_its_subscriber_is_deleted() {
    let sink = resource("leat.dev", "LogSink", "out", "");
    let spec = "broker: default, delivery: {retry: 0}, subscriber: {ref: {apiVersion: leat.dev/v1, kind: LogSink, name: out}}";
    let server = Server::start(
        &(broker("") + &sink + &resource("eventing.knative.dev", "Trigger", "t", spec)),
    )
    .await;
    server.leat("delete logsink/out").await.ok();
    server.condition("trigger/t", "SubscriberResolved", "False").await;
    server.post([41], "t").await;
    server.process.logged("events are waiting").await;
    server.apply(&sink).await.ok();
    server.process.printed("id: 41").await;
}

#[tokio::test]
async fn parked_retries_and_the_backlog_follow_a_new_address_and_outlive_a_new_filter() {
    let (down, sink) = (Sink::down(), Sink::accepting());
    let server = Server::start(&(broker(PATIENT) + &trigger("t", &down.at("/"), ""))).await;
    server.post(0..30, "old").await;
    assert_has(
        server.condition("trigger/t", "SubscriberReachable", "False").await["message"]
            .as_str()
            .unwrap(),
        &["refused"],
    );
    server.ready("trigger/t").await;
    server.apply(&trigger("t", &sink.at("/"), "filter: {attributes: {type: new}}")).await.ok();
    server.condition("trigger/t", "SubscriberReachable", "True").await;
    server.post([30], "old").await;
    server.post([31], "new").await;
    sink.gets("/", (0..30).chain([31])).await;
    assert!(!sink.numbers("/").contains(&30));
}

#[tokio::test]
async fn a_trigger_that_leaves_the_files_drains_first_even_through_a_restart() {
    let mut sink = Sink::down();
    let mut server = Server::start(&(broker(PATIENT) + &trigger("t", &sink.at("/"), ""))).await;
    server.post(0..20, "t").await;
    server.reload(&broker(PATIENT)).await;
    server.condition("trigger/t", "Declared", "False").await;
    server.post(20..30, "t").await;
    server.crash_and_restart().await;
    server.post(30..40, "t").await;
    sink.accept();
    server.gone("trigger/t").await;
    assert_eq!(sink.numbers("/"), (0..20).collect());
}

#[tokio::test]
async fn a_broker_that_leaves_the_files_drains_and_keeps_its_dead_letters() {
    let (mut sink, rejecting) =
        (Sink::down(), Sink::answering(|_| async { axum::http::StatusCode::BAD_REQUEST }));
    let triggers = trigger("slow", &sink.at("/"), "") + &trigger("bad", &rejecting.at("/"), "");
    let server = Server::start(&(broker(PATIENT) + &triggers)).await;
    server.post(0..5, "t").await;
    server.reload("").await;
    server.condition("broker/default", "Declared", "False").await;
    assert_eq!(server.event(9, "t").send().await.unwrap().status(), 404);
    sink.accept();
    server.gone("broker/default").await;
    assert_eq!(sink.numbers("/"), (0..5).collect());
    until("its letters", async || (server.dead_letters().await.len() == 5).then_some(())).await;
}

#[tokio::test]
async fn deleting_warns_of_what_it_discards_and_a_new_trigger_starts_afresh() {
    let mut sink = Sink::down();
    let declared = trigger("t", &sink.at("/"), "filter: {attributes: {type: t}}");
    let server = Server::start(&(broker(PATIENT) + &declared)).await;
    server.post(0..7, "t").await;
    server.post(7..9, "other").await;
    assert_has(
        &server.leat("delete broker default --dry-run").await.stderr,
        &["discards 7 undelivered"],
    );
    assert_has(&server.leat("delete trigger t").await.stderr, &["discards 7 undelivered"]);
    server.apply(&declared).await.ok();
    server.ready("trigger/t").await;
    sink.accept();
    server.post([9], "t").await;
    assert_eq!(sink.first("/").await.number(), 9);
}

#[tokio::test]
async fn watch_takes_a_good_edit_and_keeps_running_through_a_bad_one() {
    let sink = Sink::accepting();
    let server = Server::start_with(&broker(""), &["--watch"]).await;
    server.write_manifests(&(broker("") + &trigger("t", &sink.at("/"), "")));
    server.process.logged("reloaded the manifests").await;
    server.ready("trigger/t").await;
    server.write_manifests(
        &(broker("delivery: {retry: 1}") + &trigger("t", &sink.at("/"), "filtre: {}")),
    );
    server.process.logged("kept the last good manifests").await;
    assert_has(&server.process.stderr(), &["manifests.yaml:4: error", "did you mean"]);
    server.write_manifests("");
    server.process.logged("the manifests are empty").await;
    assert_eq!(server.get("broker/default").await["metadata"]["generation"], 1);
    server.post([1], "t").await;
    sink.gets("/", [1]).await;
}

#[tokio::test]
async fn a_broker_keeps_its_backend() {
    let mut sink = Sink::down();
    let mut server = Server::start(&(broker(PATIENT) + &trigger("t", &sink.at("/"), ""))).await;
    server.post([1], "t").await;
    let in_memory = annotated(&broker(PATIENT), "leat.dev/channel", "memory");
    assert_has(&server.apply(&in_memory).await.refused(), &["cannot be changed in place"]);
    server.stop(Signal::TERM).await.ok();
    server.flags.extend(
        ["--default-channel=memory", "--external-url=https://events.test"].map(String::from),
    );
    sink.accept();
    server.start_again().await;
    sink.gets("/", [1]).await;
    assert_eq!(
        server.get("broker/default").await["status"]["address"]["url"],
        "https://events.test/default/default"
    );
}

#[tokio::test]
async fn knatives_config_maps_choose_the_defaults() {
    let config = "
{apiVersion: v1, kind: ConfigMap, metadata: {name: config-br-defaults, namespace: knative-eventing}, data: {default-br-config:
  'clusterDefault: {apiVersion: v1, kind: ConfigMap, name: imc, namespace: knative-eventing, delivery: {retry: 2}}'}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: imc, namespace: knative-eventing}, data: {channel-template-spec:
  '{apiVersion: messaging.knative.dev/v1, kind: InMemoryChannel}'}}
";
    let server = Server::start(&(broker("") + "---" + config)).await;
    // The Broker keeps the defaults that it already has when their ConfigMap is removed.
    server.reload(&broker("")).await;
    server.gone("cm/imc -n knative-eventing").await;
    server.reload(&broker("")).await;
    let broker = server.get("broker/default").await;
    assert_eq!(broker["spec"]["delivery"]["retry"], 2);
    assert_eq!(broker["status"]["annotations"]["leat.dev/channel"], "memory");
}

#[tokio::test]
async fn a_draining_trigger_is_not_ready_until_it_is_applied_again() {
    let mut sink = Sink::down();
    let declared = trigger("t", &sink.at("/"), "");
    let server = Server::start(&(broker(PATIENT) + &declared)).await;
    server.post([1], "t").await;
    server.reload(&broker(PATIENT)).await;
    assert_eq!(server.condition("trigger/t", "Ready", "False").await["reason"], "Draining");
    assert_has(&server.apply(&declared).await.ok(), &["configured"]);
    server.reload(&broker(PATIENT)).await;
    server.ready("trigger/t").await;
    server.post([2], "t").await;
    sink.accept();
    sink.gets("/", [1, 2]).await;
}

#[tokio::test]
async fn a_broker_that_cannot_open_says_try_later_and_can_be_removed() {
    let broken = broker("config: {apiVersion: v1, kind: ConfigMap, name: missing}");
    let server = Server::start(&(broken + &trigger("t", "http://x", ""))).await;
    let refusal = server.event(1, "t").send().await.unwrap();
    assert_eq!(refusal.status(), 503);
    let said = refusal.text().await.unwrap();
    assert!(said.contains("leat doctor") && !said.contains("missing"), "{said}");
    assert_has(&server.leat("doctor").await.stdout, &["ConfigMap default/missing"]);
    server.reload("").await;
    server.gone("broker/default").await;
    server.gone("trigger/t").await;
}
