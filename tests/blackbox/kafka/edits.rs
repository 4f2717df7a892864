//! Edits whose history has to be kept in Kafka, since the next process may have another data folder.

use std::collections::BTreeSet;

use rustix::process::Signal;

use super::*;

/// A paused Trigger that takes `count` types with that prefix. Their numbers hardly compress.
fn many_types(count: u64, prefix: &str, sink: &Sink) -> String {
    let mut random = fastrand::Rng::with_seed(prefix.bytes().map(u64::from).sum());
    let numbers = (1..count).map(|_| random.u64(..)).chain([7]);
    let types = numbers.map(|n| format!("{{exact: {{type: com.example.{prefix}.{n}}}}}"));
    let filters = format!("filters: [{{any: [{}]}}]", types.collect::<Vec<_>>().join(", "));
    kafka_broker("") + &annotated(&trigger("t", &sink.at("/"), &filters), "leat.dev/paused", "true")
}

fn of_type(name: &str, event_type: &str, sink: &Sink) -> String {
    trigger(
        name,
        &sink.at(&format!("/{name}")),
        &format!("filter: {{attributes: {{type: {event_type}}}}}"),
    )
}

async fn a_filter_history_outlives_the_data_folder(kafka: Kafka, types: u64) {
    let sink = Sink::accepting();
    let mut first = kafka.replica(&many_types(types, "old", &sink)).await;
    first.post(0..20, "com.example.old.7").await;
    first.post([100], "com.example.new.7").await;
    first.reload(&many_types(types, "new", &sink)).await;
    first.ready("trigger/t").await;
    first.post(20..40, "com.example.new.7").await;
    first.post([101], "com.example.old.7").await;
    first.stop(Signal::TERM).await.ok();

    let second = kafka.replica(&many_types(types, "new", &sink)).await;
    second.leat("resume t").await.ok();
    sink.gets("/", 0..40).await;
    second.drained().await;
    assert_eq!(sink.numbers("/"), (0..40).collect());
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_filter_history_too_long_for_a_commit_is_kept_in_the_state_topic() {
    a_filter_history_outlives_the_data_folder(Kafka::shared(), 500).await;
}

#[tokio::test]
async fn without_the_state_topic_a_filter_history_is_kept_in_the_commit() {
    let (kafka, _cluster) = Kafka::mock();
    a_filter_history_outlives_the_data_folder(kafka, 50).await;
}

#[tokio::test]
async fn a_filter_history_that_fits_nowhere_is_reported_until_the_backlog_has_drained() {
    let ((kafka, _cluster), sink) = (Kafka::mock(), Sink::accepting());
    let server = kafka.replica(&many_types(200, "old", &sink)).await;
    server.ready("trigger/t").await;
    server.post(0..5, "com.example.old.7").await;
    server.reload(&many_types(200, "new", &sink)).await;
    not_ready(&server, "trigger/t", "more than a Kafka commit holds").await;
    not_ready(&server, "trigger/t", ".leat-state").await;
    server.process.logged("a crash in the next seconds could split it").await;

    server.post(5..10, "com.example.new.7").await;
    server.leat("resume t").await.ok();
    sink.gets("/", 0..10).await;
    server.ready("trigger/t").await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn no_event_falls_between_swapped_filters_in_a_rollout() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let lagging = annotated(&of_type("b", "y", &sink), "leat.dev/paused", "true");
    let mut old = kafka.replica(&(kafka_broker("") + &of_type("a", "x", &sink) + &lagging)).await;
    let swapped = kafka_broker("") + &of_type("a", "y", &sink) + &of_type("b", "x", &sink);
    let new = kafka.replica(&swapped).await;
    // Each event has its own key, so that the events land in the partitions of both replicas.
    for number in 0..100 {
        let event = old.event(number, ["x", "y"][number % 2]).header("ce-partitionkey", number);
        assert_eq!(event.send().await.unwrap().status(), 202);
    }
    old.leat("status a --wait-drained").await.ok();
    old.stop(Signal::TERM).await.ok();
    new.drained().await;
    assert_eq!(&sink.numbers("/a") | &sink.numbers("/b"), (0..100).collect());
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_replica_with_a_new_folder_finds_which_step_a_backlog_waits_for() {
    let (kafka, mut pack) = (Kafka::shared(), Sink::down());
    let steps = Sink::answering(|received| async move {
        let id = received.header("ce-id").to_owned();
        [
            ("ce-specversion", "1.0".into()),
            ("ce-source", "/s".into()),
            ("ce-type", "t".into()),
            ("ce-id", id),
        ]
    });
    let sequence = |uris: &[String]| {
        let step =
            |uri| format!("{{uri: '{uri}', delivery: {{retry: 10000, backoffMax: PT0.2S}}}}");
        let spec = format!("steps: [{}]", uris.iter().map(step).collect::<Vec<_>>().join(", "));
        annotated(
            &resource("flows.knative.dev", "Sequence", "s", &spec),
            "leat.dev/channel",
            "kafka",
        )
    };
    let mut first = kafka.replica(&sequence(&[steps.at("/charge"), pack.at("/")])).await;
    let url = first.address_of("sequence/s").await;
    for number in 0..3 {
        assert_eq!(event(&first.http, &url, number, "t").send().await.unwrap().status(), 202);
    }
    first.leat("status subscription/s-kn-sequence-0 --wait-drained").await.ok();
    first.stop(Signal::TERM).await.ok();

    let edited = sequence(&[steps.at("/fraud"), steps.at("/charge"), pack.at("/")]);
    let second = kafka.replica(&edited).await;
    let url = second.address_of("sequence/s").await;
    assert_eq!(event(&second.http, &url, 3, "t").send().await.unwrap().status(), 202);
    pack.accept();
    pack.gets("/", 0..4).await;
    assert_eq!((steps.numbers("/fraud"), steps.received("/charge").len()), ([3].into(), 4));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_new_trigger_of_an_old_name_starts_afresh_and_a_forgotten_group_does_not() {
    let (kafka, sink, down) = (Kafka::shared(), Sink::accepting(), Sink::down());
    let mut server = kafka.replica(&kafka_broker("")).await;
    server.apply(&trigger("t", &down.url, "")).await.ok();
    server.ready("trigger/t").await;
    server.post(0..5, "t").await;
    assert_has(&server.leat("delete trigger t").await.stderr, &["discards 5 undelivered"]);
    server.post(5..10, "t").await;
    let paused = annotated(&trigger("t", &sink.at("/"), ""), "leat.dev/paused", "true");
    server.apply(&paused).await.ok();
    server.ready("trigger/t").await;
    server.post(10..15, "t").await;
    server.leat("resume t").await.ok();
    server.drained().await;
    assert_eq!(sink.numbers("/"), BTreeSet::from_iter(10..15));

    server.leat("pause t").await.ok();
    server.post(15..20, "t").await;
    server.stop(Signal::TERM).await.ok();
    let group = format!("--delete --group knative-trigger-{}-t", kafka.namespace);
    assert_has(&kafka.tool("consumer.group.ConsumerGroupCommand", &group).await, &["successful"]);
    server.start_again().await;
    server.leat("resume t").await.ok();
    sink.gets("/", 15..20).await;
}
