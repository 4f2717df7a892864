use axum::http::StatusCode;
use rustix::process::Signal;
use serde_json::json;

use super::*;

fn kafka_sink(name: &str, spec: &str) -> String {
    resource("eventing.knative.dev", "KafkaSink", name, spec)
}

#[tokio::test]
async fn what_a_sink_writes_in_either_mode_a_source_reads() {
    let ((kafka, cluster), sink) = (Kafka::mock(), Sink::accepting());
    let mut manifests = source(
        "s",
        &format!(
            "topics: ['binary,structured'], ceOverrides: {{extensions: {{team: a}}}}, sink: {{uri: '{}'}}",
            sink.at("/")
        ),
    );
    for mode in ["binary", "structured"] {
        cluster.create_topic(mode, 2, 1).unwrap();
        manifests += &kafka_sink(mode, &format!("topic: {mode}, contentMode: {mode}"));
    }
    let server = kafka.replica(&manifests).await;
    for (id, mode) in ["binary", "structured"].iter().enumerate() {
        let url =
            server.get(&format!("kafkasink/{mode}")).await["status"]["address"]["url"].clone();
        let request = event(&server.http, url.as_str().unwrap(), id, "t")
            .header("content-type", "text/plain");
        assert_eq!(request.body("hi").send().await.unwrap().status(), 202);
    }
    sink.gets("/", 0..2).await;
    for received in sink.received("/") {
        assert_eq!(
            ["ce-source", "ce-team", "content-type"].map(|name| received.header(name)),
            ["/test", "a", "text/plain"]
        );
        assert_eq!(received.body, "hi");
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_sink_creates_its_topic_and_kcat_reads_its_structured_records() {
    let kafka = Kafka::shared();
    let topic = &kafka.namespace;
    let spec = format!(
        "topic: {topic}, numPartitions: 2, contentMode: structured, bootstrapServers: ['{}']",
        kafka.bootstrap
    );
    let uri = format!("http://kafka-sink-ingress.knative-eventing.svc.cluster.local/{topic}/out");
    let server = Server::start_in(
        topic,
        &(broker("") + &kafka_sink("out", &spec) + &trigger("t", &uri, "")),
        &[],
    )
    .await;
    let request = server
        .event(1, "t")
        .header("ce-partitionkey", "k")
        .header("content-type", "application/json");
    request.body(r#"{"a":1}"#).send().await.unwrap();
    let record = kafka.read(topic, 1).await.remove(0);
    assert_eq!(
        (&record["key"], &record["headers"]["content-type"]),
        (&json!("k"), &json!("application/cloudevents+json"))
    );
    assert_has(record["payload"].as_str().unwrap(), &[r#""id":"1""#, r#""data":{"a":1}"#]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn plain_records_map_as_in_knative_from_where_the_source_says() {
    let kafka = Kafka::shared();
    let sink = Sink::answering(async |received| {
        if received.body == "poison" && received.path != "/dead" {
            StatusCode::BAD_GATEWAY
        } else {
            StatusCode::OK
        }
    });
    let topic = &kafka.namespace;
    kafka.tool("TopicCommand", &format!("--create --topic {topic}")).await;
    let headers = [
        "-H",
        "Content-Type=Text/Plain",
        "-H",
        "X-My_Header.1=é",
        "-H",
        "ce_id=half an event",
        "-H",
        "null",
        "-K",
        ":",
    ];
    kafka.write(topic, &headers, "\0\0\x01\x02:before").await;
    let spec = |name: &str, rest: &str| {
        source(name, &format!("topics: [{topic}], sink: {{uri: '{}/{name}'}}, {rest}", sink.url))
    };
    let delivery = format!(
        "delivery: {{retry: 2, backoffDelay: PT0.1S, deadLetterSink: {{uri: '{}'}}}}",
        sink.at("/dead")
    );
    let earliest = spec("earliest", &format!("initialOffset: earliest, {delivery}")).replace(
        "metadata: {",
        "metadata: {labels: {kafkasources.sources.knative.dev/key-type: int}, ",
    );
    let latest = |consumers: u32| {
        spec(
            "latest",
            &format!(
                "ordering: unordered, consumers: {consumers}, delivery: {{retry: 1, backoffDelay: PT1H}}"
            ),
        )
    };
    let mut server = kafka.replica(&(earliest.clone() + &latest(1))).await;
    kafka.write(topic, &[], "poison\nafter").await;

    let received = sink.requests("/earliest", 5).await;
    assert_eq!(
        received.iter().map(|r| r.body.clone()).collect::<Vec<_>>(),
        ["before", "poison", "poison", "poison", "after"]
    );
    for (name, value) in [
        ("ce-id", "partition:0/offset:0"),
        ("ce-source", &format!("/apis/v1/namespaces/{topic}/kafkasources/earliest#{topic}")),
        ("ce-subject", "partition:0#0"),
        ("ce-type", "dev.knative.kafka.event"),
        ("content-type", "text/plain"),
        ("ce-key", "258"),
        ("ce-partitionkey", "258"),
        ("ce-kafkaheaderxmyheader1", "%C3%A9"),
        ("ce-kafkaheaderceid", "half an event"),
    ] {
        assert_eq!(received[0].header(name), value);
    }
    assert!(received[0].header("ce-time").parse::<jiff::Timestamp>().is_ok());
    assert_eq!(
        (received[1].header("ce-key"), sink.first("/dead").await.body),
        ("", "poison".into())
    );
    sink.requests("/latest", 2).await;

    server.reload(&(earliest.clone() + &latest(0))).await;
    until("it to stop", async || {
        (server.condition("kafkasource/latest", "ConsumerGroup", "True").await["reason"]
            == "Stopped")
            .then_some(())
    })
    .await;
    kafka.write(topic, &[], "meanwhile").await;
    sink.requests("/earliest", 6).await;
    assert_eq!(sink.received("/latest").len(), 2);
    server.stop(Signal::TERM).await.ok();
    let _other = kafka.replica(&(earliest + &latest(1))).await;
    assert_eq!(sink.requests("/latest", 3).await[2].body, "meanwhile");
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_source_skips_nothing_when_its_topic_comes_late_or_its_group_is_forgotten() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let topic = &kafka.namespace;
    let spec =
        format!("topics: [{topic}], consumerGroup: {topic}, sink: {{uri: '{}'}}", sink.at("/"));
    let mut server = kafka.replica(&source("s", &spec)).await;
    server.condition("kafkasource/s", "Ready", "False").await;
    for (tool, words, record) in [
        ("TopicCommand", format!("--create --topic {topic}"), "first"),
        ("consumer.group.ConsumerGroupCommand", format!("--delete --group {topic}"), "second"),
    ] {
        server.stop(Signal::TERM).await.ok();
        assert!(!kafka.tool(tool, &words).await.contains("failed"));
        kafka.write(topic, &[], record).await;
        server.start_again().await;
        let has_come = || sink.received("/").iter().any(|received| received.body == record);
        until(record, async || has_come().then_some(())).await;
    }
}
