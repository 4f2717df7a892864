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
    // A failed delivery in the second replica's log shows that both replicas are delivering.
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
    let mut replicas =
        [replica_of(&kafka, "a", &source(0)).await, replica_of(&kafka, "a", &source(1)).await];
    let settled = sink.requests("/", sink.received("/").len() + 5).await.len();
    let steady = sink.requests("/", settled + 3).await.split_off(settled);
    assert!(steady.iter().all(|ping| ping.body == steady[0].body));

    let leader = steady[0].json().as_u64().unwrap() as usize;
    replicas[leader].stop(Signal::KILL).await;
    let (from, to) = (second(&steady[0]), jiff::Timestamp::now().as_second() + 2);
    until("every tick", async || {
        let seconds: BTreeSet<_> = sink.received("/").iter().map(second).collect();
        (from..=to).all(|tick| seconds.contains(&tick)).then_some(())
    })
    .await;
    assert_eq!(sink.received("/").iter().filter(|ping| second(ping) == from).count(), 1);
}

async fn replica_of(kafka: &Kafka, installation: &str, manifests: &str) -> Server {
    let flags = ["--kafka-bootstrap", &kafka.bootstrap, "--installation", installation];
    Server::start_in(&kafka.namespace, manifests, &flags).await
}

fn ping(schedule: &str, data: &str, sink: &str) -> String {
    let spec = format!("schedule: '{schedule}', data: '{data}', sink: {sink}");
    resource("sources.knative.dev", "PingSource", "p", &spec)
}

fn second(ping: &Received) -> i64 {
    ping.header("ce-time").parse::<jiff::Timestamp>().unwrap().as_second()
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn installations_that_have_only_a_kafka_in_common_each_fire_their_own_ping_source() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let to_uri = |name: &str| ping("* * * * * *", name, &format!("{{uri: '{}/{name}'}}", sink.url));
    let topic = |name: &str| format!("{}-{name}", kafka.namespace);
    let out = |name: &str| {
        let spec = format!("topic: {}, numPartitions: 1", topic(name));
        resource("eventing.knative.dev", "KafkaSink", "out", &spec)
    };
    let to_topic = "{ref: {apiVersion: eventing.knative.dev/v1alpha1, kind: KafkaSink, name: out}}";
    let mut servers = Vec::new();
    for name in ["staging", "production"] {
        servers.push(kafka.replica(&(out(name) + &to_uri(name))).await);
        servers.push(kafka.replica(&(out(name) + &ping("* * * * * *", name, to_topic))).await);
        servers.push(replica_of(&kafka, name, &to_uri(&format!("named-{name}"))).await);
    }
    // This waits long enough that a consumer group shared by two servers would have settled on one
    // of them.
    for name in ["staging", "production"] {
        for path in [format!("/{name}"), format!("/named-{name}")] {
            sink.requests(&path, sink.received(&path).len() + 4).await;
        }
        let records = kafka.read(&topic(name), sink.received(&format!("/{name}")).len()).await;
        assert!(records.iter().all(|record| record["payload"] == name));
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn replicas_that_share_the_sinks_channel_fire_each_tick_once_also_while_it_is_edited() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let to_broker = "{ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}";
    let version = |edit: usize| {
        let source = ping("* * * * * *", &edit.to_string(), to_broker);
        kafka_broker("") + &trigger("t", &sink.at("/"), "") + &source
    };
    let replicas = [kafka.replica(&version(0)).await, kafka.replica(&version(0)).await];
    let now = || jiff::Timestamp::now().as_second();
    let from = now() + 2;
    for edit in (1..).take_while(|_| now() < from + 6) {
        replicas[edit % 2].reload(&version(edit)).await;
    }
    let wanted = from..now() + 2;
    // A rebalance may repeat a delivery, but only a tick that fired twice has two records.
    let records = until("every tick", async || {
        let mut pings = sink.received("/");
        pings.retain(|ping| wanted.contains(&second(ping)));
        let position = |ping: &Received| {
            ["partition", "offset"]
                .map(|suffix| ping.header(&format!("ce-knativekafka{suffix}")).to_owned())
        };
        let has_all = wanted.clone().all(|tick| pings.iter().any(|ping| second(ping) == tick));
        has_all.then(|| pings.iter().map(position).collect::<BTreeSet<_>>())
    })
    .await;
    assert_eq!(records.len(), wanted.count());
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_new_replica_fires_the_tick_that_passed_while_there_was_none() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let source = ping("*/15 * * * * *", "", &format!("{{uri: '{}'}}", sink.at("/")));
    let mut first = replica_of(&kafka, "a", &source).await;
    // By the second tick, the leader has noted in the lease how far it has come.
    sink.requests("/", 2).await;
    first.stop(Signal::KILL).await;
    let now = || jiff::Timestamp::now().as_second();
    let missed = now() / 15 * 15 + 15;
    until("the tick to pass", async || (now() > missed).then_some(())).await;
    let _second = replica_of(&kafka, "a", &source).await;
    let has_come = || sink.received("/").iter().any(|ping| second(ping) == missed);
    until("the missed tick", async || has_come().then_some(())).await;
}

#[tokio::test]
async fn a_repeat_is_dropped_also_by_another_replica() {
    let ((kafka, _cluster), sink) = (Kafka::mock(), Sink::accepting());
    let deduplicating = annotated(&kafka_broker(""), "leat.dev/dedup-window", "PT1H");
    let first = kafka.replica(&(deduplicating.clone() + &trigger("t", &sink.at("/"), ""))).await;
    let second = kafka.replica(&deduplicating).await;
    second.post([0], "t").await;
    // A repeat that comes within moments may pass, so each round has ids of its own.
    let mut round = 0;
    until("a dropped repeat", async || {
        round += 1;
        first.post([round], "t").await;
        sink.gets("/", [round]).await;
        second.post([round], "t").await;
        (second.metric("events_repeated_total", &[]).await > 0.0).then_some(())
    })
    .await;
    first.drained().await;
    assert_eq!(sink.received("/").iter().filter(|received| received.number() == round).count(), 1);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn retries_beyond_a_commit_stop_no_new_event_and_move_to_another_replica() {
    let (kafka, mended) = (Kafka::shared(), Sink::accepting());
    kafka.create(&kafka.topic(), 1, &[]).await;
    let sink = Sink::answering(|received| async move {
        if received.header("ce-type") == "bad" {
            StatusCode::SERVICE_UNAVAILABLE
        } else {
            StatusCode::OK
        }
    });
    let manifests = |url: &str| {
        kafka_broker("") + &trigger("t", url, "delivery: {retry: 9, backoffDelay: PT1H}")
    };
    let all_are_parked = async |server: &Server| {
        until("the retries", async || {
            let row = server.status_row("t").await;
            (row["retrying"] == 3000 && row["backlog"] == 3000).then_some(())
        })
        .await;
    };
    let mut first = kafka.replica(&manifests(&sink.url)).await;
    first.ready("trigger/t").await;
    first.post_batch(0..3000, "bad").await;
    first.post([3000], "good").await;
    all_are_parked(&first).await;
    first.stop(Signal::TERM).await.ok();

    let second = kafka.replica(&manifests(&sink.url)).await;
    second.post([3001], "good").await;
    sink.gets("/", [3001]).await;
    all_are_parked(&second).await;
    assert_eq!(sink.received("/").len(), 3002);
    second.reload(&manifests(&mended.url)).await;
    second.drained().await;
    assert_eq!(mended.numbers("/"), (0..3000).collect());
}
