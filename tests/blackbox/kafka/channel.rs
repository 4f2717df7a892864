use axum::http::StatusCode;
use rustix::process::Signal;
use serde_json::json;

use super::*;

#[tokio::test]
async fn a_new_trigger_gets_all_that_follows_its_being_ready_and_no_history() {
    let ((kafka, _cluster), sink) = (Kafka::mock(), Sink::accepting());
    let server = kafka.replica(&(kafka_broker("") + &trigger("old", &sink.at("/old"), ""))).await;
    server.post(0..20, "t").await;
    server.apply(&trigger("new", &sink.at("/new"), "")).await.ok();
    server.ready("trigger/new").await;
    server.post(20..40, "t").await;
    sink.gets("/old", 0..40).await;
    sink.gets("/new", 20..40).await;
    assert_eq!(sink.numbers("/new"), (20..40).collect());
    let group = &server.get("trigger/new").await["status"]["annotations"]["group.id"];
    assert_eq!(*group, format!("knative-trigger-{}-new", kafka.namespace));
}

#[tokio::test]
async fn bytes_types_and_the_loop_guard_survive_the_topic() {
    let (kafka, _cluster) = Kafka::mock();
    let sink = Sink::accepting();
    let triggers = trigger("binary", &sink.at("/binary"), "filters: [{exact: {subject: a b}}]")
        + &trigger(
            "json",
            &sink.at("/json"),
            "delivery: {format: json}, filters: [{cesql: 'n = 7'}]",
        );
    let server = kafka.replica(&(kafka_broker("") + &triggers)).await;
    let binary = server.event(1, "t").header("ce-subject", "a%20b").header("x-request-id", "r");
    binary.body(vec![0, 255]).send().await.unwrap();
    let event =
        json!({"specversion": "1.0", "id": "2", "source": "/s", "type": "t", "n": 7, "data": [1]});
    let structured = server
        .http
        .post(server.broker_url())
        .header("content-type", "application/cloudevents+json");
    structured.body(event.to_string()).send().await.unwrap();

    let received = sink.first("/binary").await;
    assert_eq!(["ce-subject", "x-request-id"].map(|name| received.header(name)), ["a%20b", "r"]);
    assert_eq!(received.body, [0, 255][..]);
    assert_ne!(received.header("ce-knativekafkaoffset"), "");
    let received = sink.first("/json").await.json();
    assert_eq!((&received["n"], &received["data"]), (&json!(7), &json!([1])));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn kcat_reads_what_leat_wrote_and_leat_what_kcat_wrote() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let dead = format!("delivery: {{deadLetterSink: {{uri: '{}'}}}}", sink.at("/dead"));
    let triggers = trigger("a", &sink.at("/a"), &dead)
        + &trigger("b", &sink.at("/b"), "filter: {attributes: {type: other}}");
    let server = kafka.replica(&(kafka_broker("") + &triggers)).await;
    let request = server
        .event(1, "t")
        .header("ce-partitionkey", "order-7")
        .header("content-type", "text/plain");
    assert_eq!(request.body("hello").send().await.unwrap().status(), 202);
    let record = kafka.read(&kafka.topic(), 1).await.remove(0);
    assert_eq!((&record["key"], &record["payload"]), (&json!("order-7"), &json!("hello")));
    for (name, value) in
        [("ce_id", "1"), ("ce_partitionkey", "order-7"), ("content-type", "text/plain")]
    {
        assert_eq!(record["headers"][name], value);
    }

    // Kafka's own producer must choose the same partition for the key.
    let mut java = tokio::process::Command::new(KAFKA_SCRIPT);
    java.args([
        "tool",
        "org.apache.kafka.tools.ConsoleProducer",
        "--bootstrap-server",
        &kafka.bootstrap,
    ]);
    java.args(["--topic", &kafka.topic(), "--property", "parse.key=true"]);
    run(&mut java, "order-7\tnot an event\n").await.ok();
    let letter = sink.first("/dead").await;
    assert_eq!(letter.header("ce-id"), format!("partition:{}/offset:1", record["partition"]));
    assert_eq!(
        (letter.header("ce-type"), &letter.body[..]),
        ("dev.leat.kafka.undecodable", &b"not an event"[..])
    );
    server.process.logged("the built-in queue").await;
    // On a slow machine, the tombstone that follows a start may come first.
    let mut dead_letter = kafka.read(&kafka.dead_letter_topic(), 1).await.remove(0);
    if dead_letter["payload"].is_null() {
        dead_letter = kafka.read(&kafka.dead_letter_topic(), 2).await.remove(1);
    }
    assert_has(
        dead_letter["payload"].as_str().unwrap(),
        &["trigger/b", "not a CloudEvent", "not an event"],
    );

    let binary = ["ce_specversion=1.0", "ce_id=2", "ce_source=/kcat", "ce_type=t"]
        .map(|header| ["-H", header]);
    kafka.write(&kafka.topic(), binary.as_flattened(), "two").await;
    let structured = r#"{"specversion":"1.0","id":"3","source":"/kcat","type":"t"}"#;
    kafka
        .write(
            &kafka.topic(),
            &["-H", "content-type=application/cloudevents+json; charset=UTF-8"],
            structured,
        )
        .await;
    sink.gets("/a", 1..4).await;
    assert_eq!((sink.received("/a").len(), sink.received("/b").len()), (3, 0));
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn it_takes_over_an_export_at_the_offsets_that_another_consumer_committed() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let (topic, group) =
        (format!("templated.{}", kafka.namespace), format!("group-{}", kafka.namespace));
    kafka.tool("TopicCommand", &format!("--create --topic {topic} --partitions 1")).await;
    let events: String = (0..10)
        .map(|id| {
            json!({"specversion": "1.0", "id": id.to_string(), "source": "/s", "type": "t"})
                .to_string()
                + "\n"
        })
        .collect();
    kafka.write(&topic, &["-H", "content-type=application/cloudevents+json"], &events).await;
    let consume = format!("--topic {topic} --group {group} --from-beginning --max-messages 4");
    kafka.tool("consumer.ConsoleConsumer", &consume).await;

    let exported = |manifest: String, name: &str, value: &str| {
        manifest
            .replace("spec: {", &format!("status: {{annotations: {{{name}: {value}}}}}, spec: {{"))
    };
    let config = format!(
        "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: kafka}}, data: {{bootstrap.servers: '{}'}}}}\n",
        kafka.bootstrap
    );
    let manifests = config
        + &exported(
            kafka_broker("config: {apiVersion: v1, kind: ConfigMap, name: kafka}"),
            "default.topic",
            &topic,
        )
        + &exported(trigger("t", &sink.at("/"), ""), "group.id", &group);
    let mut server = Server::start_in(&kafka.namespace, &manifests, &[]).await;
    sink.gets("/", 4..10).await;
    server.stop(Signal::TERM).await.ok();
    assert_eq!(sink.numbers("/"), (4..10).collect());
    let described = kafka
        .tool("consumer.group.ConsumerGroupCommand", &format!("--describe --group {group}"))
        .await;
    let row: Vec<_> =
        described.lines().find(|line| line.contains(&topic)).unwrap().split_whitespace().collect();
    assert_eq!(row[3..6], ["10", "10", "0"]);

    server.start_again().await;
    let refusal = server
        .apply(&annotated(&trigger("t", &sink.at("/"), ""), "leat.dev/kafka-group", "other"))
        .await;
    assert_has(&refusal.refused(), &[&group, "in use"]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn an_external_topic_is_waited_for_and_its_size_limit_holds() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let topic = format!("external-{}", kafka.namespace);
    let broker = annotated(&kafka_broker(""), "kafka.eventing.knative.dev/external.topic", &topic);
    let server = kafka.replica(&(broker + &trigger("t", &sink.at("/"), ""))).await;
    let ready = server.condition("broker/default", "Ready", "False").await;
    assert_has(ready["message"].as_str().unwrap(), &[&topic, "does not exist"]);
    kafka
        .tool("TopicCommand", &format!("--create --topic {topic} --config max.message.bytes=20000"))
        .await;
    server.ready("trigger/t").await;
    let post = async |id: u32, size: usize| {
        server.event(id, "t").body(vec![b'x'; size]).send().await.unwrap().status()
    };
    assert_eq!(post(100, 20_000).await, 413);
    // Together these events pass the size limit, which Kafka applies to a whole batch.
    assert!(
        futures_util::future::join_all((0..30).map(|id| post(id, 15_000)))
            .await
            .iter()
            .all(|s| *s == 202)
    );
    sink.gets("/", 0..30).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_hung_sink_keeps_its_group_and_then_gets_its_backlog_of_large_events() {
    let kafka = Kafka::shared();
    let (open, gate) = tokio::sync::watch::channel(false);
    let sink = Sink::answering(move |received| {
        let mut gate = gate.clone();
        async move { drop(gate.wait_for(|open| *open || received.path == "/fast").await) }
    });
    let triggers = trigger("hung", &sink.at("/hung"), "") + &trigger("fast", &sink.at("/fast"), "");
    let server = kafka.replica(&(kafka_broker("") + &triggers)).await;
    for id in 0..600 {
        let size = if id % 100 == 0 { 3 << 20 } else { 40_000 };
        let request =
            server.event(id, "t").header("ce-partitionkey", id % 2).body(vec![b'x'; size]);
        assert_eq!(request.send().await.unwrap().status(), 202);
    }
    sink.gets("/fast", 0..600).await;
    open.send_replace(true);
    sink.gets("/hung", 0..600).await;
    assert_eq!(sink.received("/hung").len(), 600);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_sequence_runs_over_kafka_channels_in_order() {
    let kafka = Kafka::shared();
    let sink = Sink::answering(async |received| {
        let id = received.header("ce-id").to_owned();
        let status = if received.index % 7 == 3 { StatusCode::BAD_GATEWAY } else { StatusCode::OK };
        (
            status,
            [
                ("ce-specversion", "1.0".into()),
                ("ce-id", id),
                ("ce-source", "/step".into()),
                ("ce-type", "t".into()),
            ],
        )
    });
    let template = "{apiVersion: messaging.knative.dev/v1beta1, kind: KafkaChannel, spec: {retentionDuration: PT1H}}";
    let spec = format!(
        "channelTemplate: {template}, steps: [{{uri: '{0}/1'}}, {{uri: '{0}/2'}}]",
        sink.url
    );
    let server = kafka.replica(&resource("flows.knative.dev", "Sequence", "s", &spec)).await;
    let url =
        server.get("sequence/s").await["status"]["address"]["url"].as_str().unwrap().to_owned();
    for id in 0..20 {
        assert_eq!(event(&server.http, &url, id, "t").send().await.unwrap().status(), 202);
    }
    sink.gets("/2", 0..20).await;
    assert!(sink.received("/2").iter().map(Received::number).is_sorted());
    let topic = format!("knative-messaging-kafka.{}.s-kn-sequence-1", kafka.namespace);
    let described = kafka.tool("TopicCommand", &format!("--describe --topic {topic}")).await;
    assert_has(&described, &["PartitionCount: 1", "retention.ms=3600000"]);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_backlog_keeps_its_filter_and_a_removed_trigger_drains() {
    let (kafka, mut sink) = (Kafka::shared(), Sink::down());
    let manifests = |kind: &str| {
        let spec = format!(
            "filter: {{attributes: {{type: {kind}}}}}, delivery: {{retry: 1000, backoffMax: PT0.5S}}"
        );
        kafka_broker("") + &annotated(&trigger("t", &sink.at("/"), &spec), ORDER, "ordered")
    };
    let (first, second) = (manifests("a"), manifests("b"));
    let mut server = kafka.replica(&first).await;
    server.post(0..10, "a").await;
    server.post(10..20, "b").await;
    server.condition("trigger/t", "SubscriberReachable", "False").await;
    server.stop(Signal::TERM).await.ok();
    server.write_manifests(&second);
    server.start_again().await;
    server.post(20..30, "a").await;
    server.post(30..40, "b").await;
    server.condition("trigger/t", "SubscriberReachable", "False").await;
    server.write_manifests(&kafka_broker(""));
    server.crash_and_restart().await;
    server.post(40..50, "b").await;
    sink.accept();
    server.gone("trigger/t").await;
    assert_eq!(sink.numbers("/"), (0..10).chain(30..40).collect());
}
