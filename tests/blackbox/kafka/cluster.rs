//! A cluster of three brokers, one of which is killed.

use std::collections::BTreeSet;
use std::time::Duration;

use rustix::process::Signal;

use super::*;

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_broker_that_is_killed_under_load_costs_no_event_and_no_replica() {
    let (cluster, sink) = (KafkaCluster::start().await, Sink::accepting());
    let kafka = cluster.client();
    let manifests =
        kafka_broker("") + &annotated(&trigger("t", &sink.at("/"), ""), ORDER, "ordered");
    let server = kafka.replica(&manifests).await;
    server.ready("trigger/t").await;
    let kill = async {
        sink.requests("/", 200).await;
        cluster.kill(1);
    };
    tokio::join!(post_patiently(&server, 0..1000), kill);
    sink.gets("/", 0..1000).await;
    assert_in_order(&sink.received("/"));

    server.reload(&(manifests + &kafka_broker("").replace("name: default", "name: later"))).await;
    server.ready("broker/later").await;
    let topic = kafka.topic().replace("-default", "-later");
    let metadata =
        kafka.admin().inner().fetch_metadata(Some(&topic), Duration::from_secs(60)).unwrap();
    assert!(
        metadata.topics()[0].partitions().iter().all(|partition| partition.replicas().len() == 3)
    );
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn only_the_partitions_without_a_leader_wait_and_an_edit_meanwhile_holds_for_them_too() {
    let (cluster, sink) = (KafkaCluster::start().await, Sink::accepting());
    let kafka = cluster.client();
    kafka.create(&kafka.topic(), 6, &[]).await;
    let of_type = |name: &str, kind: &str| {
        trigger(
            name,
            &sink.at(&format!("/{name}")),
            &format!("filter: {{attributes: {{type: {kind}}}}}"),
        )
    };
    let post = async |server: &Server, numbers: std::ops::Range<u32>| {
        for number in numbers {
            let request = server.event(number, ["old", "new"][number as usize % 2]);
            assert_eq!(
                request.header("ce-partitionkey", number).send().await.unwrap().status(),
                202
            );
        }
    };
    let paused = annotated(&of_type("edited", "old"), "leat.dev/paused", "true");
    let mut server = kafka.replica(&(kafka_broker("") + &paused)).await;
    server.ready("trigger/edited").await;
    post(&server, 0..100).await;
    server.stop(Signal::TERM).await.ok();

    cluster.kill(2);
    server.write_manifests(
        &(kafka_broker("") + &of_type("edited", "new") + &of_type("added", "old")),
    );
    server.start_again().await;
    server.ready("trigger/added").await;
    sink.requests("/edited", 20).await;
    server.diagnosed("no leader answers for the partition(s)").await;
    server.condition("broker/default", "StorageHealthy", "False").await;
    assert_eq!(server.json("status").await["items"].as_array().unwrap().len(), 2);
    server.post(100..110, "old").await;
    sink.gets("/added", 100..110).await;
    assert!(sink.numbers("/edited").len() < 50);
    server.stop(Signal::TERM).await.ok();
    server.start_again().await;

    cluster.resume(2).await;
    server.condition("broker/default", "StorageHealthy", "True").await;
    post(&server, 200..300).await;
    server.drained().await;
    let every_other = |numbers: std::ops::Range<u32>| numbers.step_by(2).collect::<BTreeSet<_>>();
    assert_eq!(sink.numbers("/edited"), &every_other(0..100) | &every_other(201..300));
    assert_eq!(sink.numbers("/added"), &(100..110).collect() | &every_other(200..300));
}
