//! Other programs that use Leat's topics and groups, or change them.

use std::time::Duration;

use rdkafka::admin::{AdminOptions, AlterConfig, NewPartitions, ResourceSpecifier};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

fn reading(topics: &str, sink: &Sink, spec: &str) -> String {
    source("s", &format!("topics: [{topics}], sink: {{uri: '{}'}}, {spec}", sink.url))
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn another_consumer_in_the_group_makes_the_trigger_not_ready_until_it_leaves() {
    for (strategy, cause) in
        [("roundrobin", "Inconsistent group protocol"), ("range", "another consumer, rdkafka")]
    {
        let (kafka, sink) = (Kafka::shared(), Sink::accepting());
        kafka.create(&kafka.topic(), 2, &[]).await;
        let mut kcat = tokio::process::Command::new("kcat");
        kcat.args([
            "-b",
            &kafka.bootstrap,
            "-G",
            &format!("knative-trigger-{}-t", kafka.namespace),
            &kafka.topic(),
        ]);
        let mut other = Process::spawn(kcat.args([
            "-X",
            "heartbeat.interval.ms=500",
            "-X",
            &format!("partition.assignment.strategy={strategy}"),
        ]));
        other.logged("assigned:").await;
        let server = kafka.replica(&(kafka_broker("") + &trigger("t", &sink.url, ""))).await;
        assert_has(
            &server.condition("trigger/t", "Ready", "False").await.to_string(),
            &[cause, "stop the other consumer"],
        );
        server.diagnosed(cause).await;
        assert_eq!(server.metric("subscriber_warnings", &[]).await, 1.0);
        other.signal(rustix::process::Signal::TERM);
        other.wait().await;
        post_keyed(&server, 0..10).await;
        sink.gets("/", 0..10).await;
        server.ready("trigger/t").await;
        assert_eq!(server.metric("losses", &[]).await, f64::from(strategy == "range"));
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_commit_within_an_open_transaction_is_kept_and_the_transaction_is_reported() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let name = &kafka.namespace;
    kafka.create(name, 1, &[]).await;
    kafka.write(name, &[], &"old\n".repeat(50)).await;
    let mut config = kafka.config();
    let producer: BaseProducer = config
        .set("transactional.id", name)
        .set("transaction.timeout.ms", "300000")
        .create()
        .unwrap();
    producer.init_transactions(PATIENCE).and_then(|()| producer.begin_transaction()).unwrap();
    for value in ["passed", "new"] {
        producer.send(BaseRecord::<(), _>::to(name).payload(value)).unwrap();
    }
    producer.flush(PATIENCE).unwrap();
    let (consumer, mut offsets): (BaseConsumer, _) =
        (kafka.config().set("group.id", name).create().unwrap(), TopicPartitionList::new());
    offsets
        .add_partition_offset(name, 0, Offset::Offset(51))
        .and_then(|()| consumer.commit(&offsets, CommitMode::Sync))
        .unwrap();

    let server = kafka.replica(&reading(name, &sink, &format!("consumerGroup: {name}"))).await;
    let condition = server.condition("kafkasource/s", "StorageHealthy", "False").await;
    assert_has(&condition.to_string(), &["an open transaction"]);
    producer.commit_transaction(PATIENCE).unwrap();
    assert_eq!(sink.first("/").await.body, "new");
    server.drained().await;
    assert_eq!(sink.received("/").len(), 1);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_topics_own_settings_decide_what_is_refused_also_when_they_change() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let topic = kafka.topic();
    kafka.create(&topic, 1, &[("cleanup.policy", "compact")]).await;
    let server = kafka.replica(&(kafka_broker("") + &trigger("t", &sink.url, ""))).await;
    let refusal = server.event(0, "t").send().await.unwrap();
    assert_eq!(refusal.status(), 400);
    assert_has(&refusal.text().await.unwrap(), &["compacted", "partitionkey"]);
    post_keyed(&server, [1]).await;
    server.diagnosed("is compacted").await;

    for (limit, size, expected) in [("100000", 200_000, 413), ("2000000", 1_500_000, 202)] {
        let change =
            AlterConfig::new(ResourceSpecifier::Topic(&topic)).set("max.message.bytes", limit);
        kafka
            .admin()
            .alter_configs([&change], &AdminOptions::new())
            .await
            .unwrap()
            .remove(0)
            .unwrap();
        until("the new limit", async || {
            let status = server.event(2, "t").body(vec![0; size]).send().await.unwrap().status();
            (status == expected).then_some(())
        })
        .await;
    }
    sink.gets("/", [1, 2]).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_topic_that_grows_under_an_ordered_trigger_draws_a_warning() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let server = kafka
        .replica(
            &(kafka_broker("") + &annotated(&trigger("t", &sink.url, ""), "leat.dev/order", "key")),
        )
        .await;
    let topic = kafka.topic();
    kafka
        .admin()
        .create_partitions([&NewPartitions::new(&topic, 17)], &AdminOptions::new())
        .await
        .unwrap();
    server.diagnosed("has grown from 10 to 17 partitions").await;
    server.process.logged("may overtake").await;
    assert_eq!(server.metric("channel_warnings", &[]).await, 1.0);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn topics_that_come_late_are_read_from_their_first_records() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let topics = ["a", "b"].map(|name| format!("{}-{name}", kafka.namespace));
    let server = kafka.replica(&reading(&topics.join(", "), &sink, "")).await;
    for (count, topic) in (1..).zip(&topics) {
        assert_has(
            &server.condition("kafkasource/s", "Ready", "False").await.to_string(),
            &["does not exist"],
        );
        kafka.create(topic, 2, &[]).await;
        kafka.write(topic, &[], topic).await;
        assert_eq!(sink.requests("/", count).await[count - 1].body, *topic);
    }
    server.ready("kafkasource/s").await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_topic_that_is_replaced_at_once_is_read_from_its_start() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let name = &kafka.namespace;
    kafka.create(name, 1, &[]).await;
    let server = kafka.replica(&reading(name, &sink, "")).await;
    kafka.write(name, &[], &"old\n".repeat(100)).await;
    sink.requests("/", 100).await;
    server.drained().await;
    // The server does not see the moment at which the topic is missing.
    server.process.signal(rustix::process::Signal::STOP);
    kafka.admin().delete_topics(&[name], &AdminOptions::new()).await.unwrap();
    kafka.create(name, 1, &[]).await;
    kafka.write(name, &[], &"new\n".repeat(150)).await;
    server.process.signal(rustix::process::Signal::CONT);
    sink.requests("/", 250).await;
}
