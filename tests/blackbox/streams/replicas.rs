use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::StatusCode;
use futures_util::future::join_all;
use rustix::process::Signal;

use super::*;

const EVERY_SECOND: &str = "schedule: '* * * * * *'";
const TO_BROKER: &str =
    "sink: {ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}";

/// A sink that fails until the flag is set.
fn mendable() -> (Sink, Arc<AtomicBool>) {
    let is_mended = Arc::new(AtomicBool::new(false));
    let flag = is_mended.clone();
    let status =
        move || if flag.load(Ordering::Relaxed) { StatusCode::OK } else { StatusCode::BAD_GATEWAY };
    (Sink::answering(move |_| std::future::ready(status())), is_mended)
}

on_streams!(nothing_is_lost_and_order_holds_while_replicas_join_and_die);
async fn nothing_is_lost_and_order_holds_while_replicas_join_and_die(on: Streams) {
    let (tenant, sink) = (on.shared(), Sink::accepting());
    let keyed = with(
        &trigger("keyed", &sink.at("/keyed"), "filter: {attributes: {source: /test}}"),
        &[("order", "key")],
    );
    let manifests = broker("") + &keyed + &trigger("all", &sink.at("/all"), "");
    let mut first = tenant.replica(&manifests).await;
    let (second, ()) = tokio::join!(tenant.replica(&manifests), post_keyed(&first, 0..200));
    post_keyed(&second, 200..300).await;
    tokio::join!(post_keyed(&second, 300..500), first.stop(Signal::KILL));
    for path in ["/keyed", "/all"] {
        sink.gets(path, 0..500).await;
    }
    assert_in_order(&sink.received("/keyed"));
    first.start_again().await;
    until_shared(&[&second, &first], 1000).await;
}

on_streams!(another_replica_goes_on_with_the_count_of_attempts);
async fn another_replica_goes_on_with_the_count_of_attempts(on: Streams) {
    let (tenant, (sink, _)) = (on.shared(), mendable());
    let manifests = broker("")
        + &trigger(
            "t",
            &sink.url,
            "delivery: {retry: 2, backoffPolicy: linear, backoffDelay: PT3S}",
        );
    let mut first = tenant.replica(&manifests).await;
    first.post([1], "t").await;
    until("the retry to be stored", async || {
        first.leat("trace 1").await.stdout.contains("retrying").then_some(())
    })
    .await;
    first.stop(Signal::KILL).await;
    let second = tenant.replica(&manifests).await;
    assert_eq!(second.dead_lettered(1).await[0]["attempts"], 3);
    // The kill may have come between an attempt and its record, but the count never starts anew.
    assert!((3..=4).contains(&sink.received("/").len()));
}

on_streams!(a_replica_that_was_frozen_overwrites_nothing);
async fn a_replica_that_was_frozen_overwrites_nothing(on: Streams) {
    let (tenant, (sink, is_mended)) = (on.shared(), mendable());
    let manifests = broker("")
        + &trigger(
            "t",
            &sink.url,
            "delivery: {retry: 1000, backoffPolicy: linear, backoffDelay: PT0.1S}",
        );
    let mut frozen = tenant.replica(&manifests).await;
    frozen.post(0..40, "t").await;
    sink.gets("/", 0..40).await;
    frozen.process.signal(Signal::STOP);
    is_mended.store(true, Ordering::Relaxed);
    let mut successor = tenant.replica(&manifests).await;
    successor.post(40..80, "t").await;
    sink.gets("/", 0..80).await;
    successor.drained().await;
    successor.stop(Signal::TERM).await.ok();

    // It wakes with 40 retries in memory, which fail and would be parked again.
    is_mended.store(false, Ordering::Relaxed);
    frozen.process.signal(Signal::CONT);
    frozen.drained().await;
    frozen.stop(Signal::TERM).await.ok();
    is_mended.store(true, Ordering::Relaxed);
    successor.start_again().await;
    successor.drained().await;
    assert_eq!(successor.metric("deliveries_total", &[]).await, 0.0);
    until_shared(&[&successor], 100).await;
}

on_streams!(one_replica_fires_a_ping_source_and_the_next_makes_up_for_it);
async fn one_replica_fires_a_ping_source_and_the_next_makes_up_for_it(on: Streams) {
    let (tenant, sink) = (on.shared(), Sink::accepting());
    let ping =
        resource("sources.knative.dev", "PingSource", "p", &format!("{EVERY_SECOND}, {TO_BROKER}"));
    let manifests = broker("") + &trigger("t", &sink.url, "") + &ping;
    let mut first = tenant.replica(&manifests).await;
    first.condition("pingsource/p", "Shared", "True").await;
    let second = tenant.replica(&manifests).await;
    sink.requests("/", sink.received("/").len() + 8).await;
    let seconds = || {
        Vec::from_iter(
            sink.received("/")
                .iter()
                .map(|tick| tick.header("ce-time").parse::<jiff::Timestamp>().unwrap().as_second()),
        )
    };
    let mut latest = seconds().into_iter().rev().take(3).collect::<Vec<_>>();
    latest.sort_unstable();
    latest.dedup();
    assert_eq!(latest.len(), 3, "a tick was fired twice");
    first.stop(Signal::KILL).await;
    let end = jiff::Timestamp::now().as_second() + 12;
    until("every tick", async || {
        let fired = seconds();
        (*fired.iter().min()?..end).all(|second| fired.contains(&second)).then_some(())
    })
    .await;
    drop(second);
}

on_streams!(an_outbox_outlasts_its_replicas_disk);
async fn an_outbox_outlasts_its_replicas_disk(on: Streams) {
    let tenant = on.shared();
    outbox_outlasts_the_disk(&tenant.namespace, &tenant.flags().each_ref().map(String::as_str))
        .await;
}

#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Kafka"]
async fn an_outbox_on_kafka_outlasts_its_replicas_disk() {
    let kafka = Kafka::shared();
    outbox_outlasts_the_disk(
        &kafka.namespace,
        &["--default-channel=kafka", "--kafka-bootstrap", &kafka.bootstrap],
    )
    .await;
}

async fn outbox_outlasts_the_disk(namespace: &str, flags: &[&str]) {
    let (mut sink, flags) = (Sink::down(), [flags, &["--installation=shop"]].concat());
    let spec = format!("type: {{value: t}}, id: {{header: x-id}}, sink: {{uri: '{}'}}", sink.url);
    let manifests = resource("leat.dev", "WebhookSource", "hook", &spec);
    let mut first = Server::start_in(namespace, &manifests, &flags).await;
    let url = first.address_of("webhooksource/hook").await;
    for number in 0..5 {
        assert_eq!(
            first.http.post(&url).header("x-id", number).body("{}").send().await.unwrap().status(),
            202
        );
    }
    first.stop(Signal::KILL).await;
    drop(first);
    sink.accept();
    let _second = Server::start_in(namespace, &manifests, &flags).await;
    sink.gets("/", 0..5).await;
}

on_streams!(a_rename_outlasts_the_replica_that_held_its_backlog);
async fn a_rename_outlasts_the_replica_that_held_its_backlog(on: Streams) {
    let tenant = on.shared();
    rename_while_a_replica_dies(&broker(""), async |manifests| tenant.replica(manifests).await)
        .await;
}

#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Kafka"]
async fn on_kafka_a_rename_outlasts_the_replica_that_held_its_backlog() {
    let (kafka, broker) = (Kafka::shared(), with(&broker(""), &[("channel", "kafka")]));
    rename_while_a_replica_dies(&broker, async |manifests| kafka.replica(manifests).await).await;
}

/// One replica dies while the old name drains, and comes back after the other has finished that.
async fn rename_while_a_replica_dies(broker: &str, replica: impl AsyncFn(&str) -> Server) {
    let is_down = Arc::new(AtomicBool::new(false));
    let (flag, taken) = (is_down.clone(), Arc::new(parking_lot::Mutex::new(Vec::new())));
    let record = taken.clone();
    let sink = Sink::answering(move |received| {
        let is_down = flag.load(Ordering::Relaxed);
        record.lock().extend((!is_down).then_some(received));
        std::future::ready(if is_down { StatusCode::BAD_GATEWAY } else { StatusCode::OK })
    });
    let named = |name: &str| {
        let spec = "filter: {attributes: {type: t}}, delivery: {retry: 10000, backoffMax: PT0.3S}";
        broker.to_owned() + &with(&trigger(name, &sink.url, spec), &[("order", "key")])
    };
    let (mut dying, staying) = (replica(&named("old")).await, replica(&named("old")).await);
    let first = until_shared(&[&dying, &staying], 0).await;
    staying.drained().await;
    is_down.store(true, Ordering::Relaxed);
    for number in first..first + 40 {
        let request = staying.event(number, "t").header("ce-partitionkey", number);
        assert_eq!(request.send().await.unwrap().status(), 202);
    }
    for server in [&dying, &staying] {
        server.condition("trigger/old", "SubscriberReachable", "False").await;
        server.reload(&named("new")).await;
        server.condition("trigger/old", "Declared", "False").await;
    }
    dying.stop(Signal::KILL).await;
    is_down.store(false, Ordering::Relaxed);
    staying.gone("trigger/old").await;
    let numbers = || Vec::from_iter(taken.lock().iter().map(Received::number));
    assert!((first..first + 40).all(|number| numbers().contains(&number)), "{:?}", numbers());

    staying.post(first + 40..first + 60, "t").await;
    staying.drained().await;
    let before = numbers().len();
    dying.start_again().await;
    dying.gone("trigger/old").await;
    dying.drained().await;
    // Kafka may repeat the latest deliveries when a partition moves, but not those of the old name.
    assert!(
        numbers()[before..].iter().all(|number| *number >= first + 40),
        "{:?}",
        &numbers()[before..]
    );
}

on_streams!(a_subscriber_that_no_replica_serves_gets_a_warning);
async fn a_subscriber_that_no_replica_serves_gets_a_warning(on: Streams) {
    let (tenant, sink) = (on.shared(), Sink::down());
    let mut first = tenant.replica(&(broker("") + &trigger("t", &sink.url, ""))).await;
    first.ready("trigger/t").await;
    first.stop(Signal::TERM).await.ok();
    tenant.replica(&broker("")).await.diagnosed("no replica serves trigger/t").await;
}

on_streams!(a_redrive_runs_on_one_replica_only);
async fn a_redrive_runs_on_one_replica_only(on: Streams) {
    let tenant = on.shared();
    redrive_runs_once(async |manifests| tenant.replica(manifests).await).await;
}

#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_redrive_on_kafka_runs_on_one_replica_only() {
    let kafka = Kafka::shared();
    redrive_runs_once(async |manifests| {
        kafka
            .replica(&manifests.replace(&broker(""), &with(&broker(""), &[("channel", "kafka")])))
            .await
    })
    .await;
}

async fn redrive_runs_once(start: impl AsyncFn(&str) -> Server) {
    let (sink, is_mended) = mendable();
    let manifests = broker("") + &trigger("t", &sink.url, "delivery: {retry: 0}");
    let first = start(&manifests).await;
    first.post(0..20, "t").await;
    first.dead_lettered(20).await;
    first.drained().await;
    let second = start(&manifests).await;
    is_mended.store(true, Ordering::Relaxed);
    let before = sink.received("/").len();
    let mut slow = Process::spawn(&mut first.client_command("dlq redrive trigger/t --rate 1/m"));
    sink.requests("/", before + 1).await;
    assert_has(
        &second.leat("dlq redrive trigger/t").await.refused(),
        &["another replica is redriving"],
    );
    first.leat("dlq redrive trigger/t --cancel").await.ok();
    slow.wait().await;
    second.leat("dlq redrive trigger/t").await.ok();
    assert_eq!(first.dead_letters().await.len(), 0);
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn on_nats_the_dedup_window_holds_for_repeats_that_reach_two_replicas_at_once() {
    let (tenant, sink) = (Streams::Nats.shared(), Sink::accepting());
    let manifests = with(&broker(""), &[("dedup-window", "PT5M")]) + &trigger("t", &sink.url, "");
    let replicas = [tenant.replica(&manifests).await, tenant.replica(&manifests).await];
    join_all(replicas.iter().map(|replica| replica.post(0..100, "t"))).await;
    let mut other_source = replicas[0].event(0, "t").build().unwrap();
    other_source.headers_mut().insert("ce-source", "/other".parse().unwrap());
    assert_eq!(replicas[0].http.execute(other_source).await.unwrap().status(), 202);
    let (nats, mut stored) = (nats(&tenant.url).await, 0);
    for partition in 0..4 {
        let info = call(
            &nats,
            &format!("STREAM.INFO.{}", stream_of(&tenant, &partition.to_string())),
            json!({}),
        )
        .await;
        stored += info["state"]["messages"].as_u64().unwrap();
    }
    assert_eq!(stored, 101);
    sink.requests("/", 101).await;
}

on_streams!(threads_and_connections_do_not_grow_with_the_triggers);
async fn threads_and_connections_do_not_grow_with_the_triggers(on: Streams) {
    let sink = Sink::accepting();
    let of_type = |number: u32| {
        trigger(
            &format!("t{number}"),
            &sink.url,
            &format!("filter: {{attributes: {{type: t{number}}}}}"),
        )
    };
    let server = on.shared().replica(&(broker("") + &of_type(0))).await;
    server.post([0], "t0").await;
    sink.gets("/", [0]).await;
    let (threads, descriptors) = (server.process.threads(), server.process.descriptors());
    server.reload(&(broker("") + &String::from_iter((0..300).map(of_type)))).await;
    server.ready("trigger/t299").await;
    server.post([1], "t299").await;
    sink.gets("/", 0..2).await;
    until("the threads and descriptors to be as few", async || {
        (server.process.threads() <= threads + 2 && server.process.descriptors() <= descriptors + 4)
            .then_some(())
    })
    .await;
}
