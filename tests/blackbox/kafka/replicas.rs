use std::collections::BTreeSet;

use axum::http::StatusCode;
use rustix::process::Signal;

use super::*;

#[tokio::test]
#[ignore = "needs Kafka"]
async fn nothing_is_lost_and_order_holds_while_replicas_join_and_die() {
    let kafka = Kafka::shared();
    let sink = Sink::answering(async |received| {
        if received.index % 23 == 5 { StatusCode::BAD_GATEWAY } else { StatusCode::ACCEPTED }
    });
    let retries = "delivery: {retry: 100, backoffDelay: PT0.05S, backoffPolicy: linear}";
    let manifests = kafka_broker(retries)
        + &annotated(&trigger("ordered", &sink.at("/ordered"), ""), ORDER, "ordered")
        + &trigger("any", &sink.at("/any"), "");
    let mut first = kafka.replica(&manifests).await;
    post_keyed(&first, 0..300).await;
    let (mut second, ()) = tokio::join!(kafka.replica(&manifests), post_keyed(&first, 300..900));
    // Both take part only once the second has failed some delivery of its own.
    let mut posted = 900;
    until("the second replica to deliver", async || {
        post_keyed(&second, posted..posted + 20).await;
        posted += 20;
        second.process.stderr().contains("delivery failed").then_some(())
    })
    .await;
    tokio::join!(post_keyed(&second, posted..posted + 300), first.stop(Signal::KILL));
    drop(first);
    let third = kafka.replica(&manifests).await;
    tokio::join!(post_keyed(&third, posted + 300..posted + 600), async {
        second.stop(Signal::TERM).await.ok()
    });

    for path in ["/ordered", "/any"] {
        let accepted =
            || sink.received(path).into_iter().filter(|received| received.index % 23 != 5);
        let numbers = || accepted().map(|received| received.number()).collect::<BTreeSet<_>>();
        until(path, async || (numbers() == (0..posted + 600).collect()).then_some(())).await;
        if path == "/ordered" {
            assert_in_order(&accepted().collect::<Vec<_>>());
        }
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_trigger_that_one_replica_drops_loses_nothing_on_the_other() {
    let (kafka, mut sink) = (Kafka::shared(), Sink::down());
    let manifests = kafka_broker("delivery: {retry: 1000, backoffMax: PT0.5S}")
        + &trigger("t", &sink.at("/"), "");
    let (first, second) = tokio::join!(kafka.replica(&manifests), kafka.replica(&manifests));
    let post = async |numbers: std::ops::Range<u32>| {
        for number in numbers {
            let request = second.event(number, "t").header("ce-partitionkey", number);
            assert_eq!(request.send().await.unwrap().status(), 202);
        }
    };
    post(0..40).await;
    first.condition("trigger/t", "SubscriberReachable", "False").await;
    first.reload(&kafka_broker("")).await;
    first.condition("trigger/t", "Declared", "False").await;
    post(40..80).await;
    first.reload(&manifests).await;
    first.ready("trigger/t").await;
    first.reload(&kafka_broker("")).await;
    first.condition("trigger/t", "Declared", "False").await;
    post(80..120).await;
    sink.accept();
    first.gone("trigger/t").await;
    sink.gets("/", 0..120).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn another_replica_goes_on_with_the_count_of_attempts() {
    let kafka = Kafka::shared();
    let sink = Sink::answering(async |received| match &*received.path {
        "/dead" => (StatusCode::OK, ""),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "no"),
    });
    let delivery = format!(
        "delivery: {{retry: 3, backoffDelay: PT2S, backoffMax: PT2S, deadLetterSink: {{uri: '{}'}}}}",
        sink.at("/dead")
    );
    let manifests = kafka_broker("") + &trigger("t", &sink.at("/"), &delivery);
    let mut first = kafka.replica(&manifests).await;
    first.post([1], "t").await;
    sink.requests("/", 3).await;
    first.stop(Signal::KILL).await;
    drop(first);
    let _second = kafka.replica(&manifests).await;
    assert_eq!(sink.first("/dead").await.header("ce-knativeerrorcode"), "500");
    // The kill may come between an attempt and its record.
    assert!((4..=5).contains(&sink.received("/").len()), "{}", sink.received("/").len());
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn one_replica_fires_a_ping_source_and_the_next_makes_up_for_it() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let source = |replica: usize| {
        let spec = format!(
            "schedule: '* * * * * *', data: '{replica}', sink: {{uri: '{}'}}",
            sink.at("/")
        );
        resource("sources.knative.dev", "PingSource", "p", &spec)
    };
    let mut replicas = [kafka.replica(&source(0)).await, kafka.replica(&source(1)).await];
    let settled = sink.requests("/", sink.received("/").len() + 5).await.len();
    let steady = sink.requests("/", settled + 3).await.split_off(settled);
    assert!(steady.iter().all(|ping| ping.body == steady[0].body));

    let leader = steady[0].json().as_u64().unwrap() as usize;
    replicas[leader].stop(Signal::KILL).await;
    let second =
        |ping: &Received| ping.header("ce-time").parse::<jiff::Timestamp>().unwrap().as_second();
    let (from, to) = (second(&steady[0]), jiff::Timestamp::now().as_second() + 2);
    until("every tick", async || {
        let seconds: BTreeSet<_> = sink.received("/").iter().map(second).collect();
        (from..=to).all(|tick| seconds.contains(&tick)).then_some(())
    })
    .await;
    assert_eq!(sink.received("/").iter().filter(|ping| second(ping) == from).count(), 1);
}
