//! Several replicas on a shared channel.

use rustix::process::Signal;

use super::{gauge, in_namespace};
use crate::harness::*;

struct Pair {
    cluster: Kubernetes,
    namespace: String,
    leader: Server,
    follower: Server,
}

impl Pair {
    async fn start(backend: &str, flag: &str) -> Self {
        let cluster =
            Kubernetes::start(&["serves=eventing", &format!("channel={backend}"), "replicas=2"])
                .await;
        let namespace = format!("n{:x}", fastrand::u64(..));
        cluster.kubectl(&format!("create namespace {namespace}")).await.ok();
        let flags = [flag, &format!("--installation={namespace}"), "--external-allow=127.0.0.1"];
        let (leader, follower) = (
            cluster.replica_for(&namespace, &flags).await,
            cluster.replica_for(&namespace, &flags).await,
        );
        assert!(gauge(&leader, "leader").await && !gauge(&follower, "leader").await);
        Self { cluster, namespace, leader, follower }
    }

    async fn apply(&self, manifests: &str) {
        self.cluster.apply(&in_namespace(manifests, &self.namespace)).await;
    }

    async fn readiness(&self, resource: &str, status: &str, text: &str) {
        self.cluster.readiness(&format!("{resource} -n {}", self.namespace), status, text).await;
    }

    /// Posts to both replicas in turn, with keys that reach every partition.
    async fn post(&self, numbers: std::ops::Range<u32>, kind: &str) {
        for number in numbers {
            let replica = [&self.leader, &self.follower][number as usize % 2];
            assert_eq!(
                replica
                    .event(number, kind)
                    .header("ce-partitionkey", number)
                    .send()
                    .await
                    .unwrap()
                    .status(),
                202
            );
        }
    }
}

fn of_type(sink: &Sink, kind: &str) -> String {
    trigger("t", &sink.at("/"), &format!("filters: [{{exact: {{type: {kind}}}}}]"))
}

async fn every_replica_routes_and_ready_waits_for_all(backend: &str, flag: &str) {
    let (mut pair, sink) = (Pair::start(backend, flag).await, Sink::accepting());
    pair.apply(&(broker("") + &of_type(&sink, "a"))).await;
    pair.readiness("trigger/t", "True", "").await;
    pair.post(0..40, "a").await;
    sink.gets("/", 0..40).await;

    pair.follower.process.signal(Signal::STOP);
    pair.apply(&trigger("new", &sink.at("/new"), "")).await;
    pair.readiness("trigger/new", "Unknown", "has yet to put it in force").await;
    pair.follower.process.signal(Signal::CONT);
    pair.apply(&of_type(&sink, "b")).await;
    pair.readiness("trigger/t", "True", "").await;
    pair.readiness("trigger/new", "True", "").await;
    pair.post(40..80, "b").await;
    sink.gets("/", 40..80).await;
    sink.gets("/new", 40..80).await;

    pair.cluster.route_operations(&pair.leader).await;
    pair.leader.leat("pause t").await.ok();
    pair.post(80..120, "b").await;
    sink.gets("/new", 80..120).await;
    assert_eq!(sink.numbers("/").last(), Some(&79));

    pair.leader.stop(Signal::KILL).await;
    pair.apply(&with(&broker(""), &[("channel", "sled")]).replace("name: default", "name: local"))
        .await;
    pair.readiness("broker/local", "False", "would go with a pod's disk").await;
    pair.cluster.route_operations(&pair.follower).await;
    pair.follower.leat("resume t").await.ok();
    sink.gets("/", 80..120).await;

    // A Trigger that is made again has none of the old one's backlog.
    pair.leader.start_again().await;
    pair.follower.leat("pause t").await.ok();
    pair.post(120..140, "b").await;
    pair.cluster
        .kubectl(&format!("delete trigger/t -n {} --timeout=80s", pair.namespace))
        .await
        .ok();
    pair.apply(&of_type(&sink, "b")).await;
    pair.readiness("trigger/t", "True", "").await;
    pair.post(140..180, "b").await;
    sink.gets("/", 140..180).await;
    assert_eq!(sink.numbers("/").range(120..140).count(), 0);

    // What Knative has left on its in-memory channel outlasts the replica that took the event.
    let channel =
        "channel: {apiVersion: messaging.knative.dev/v1, kind: InMemoryChannel, name: left}";
    let spec = format!("{channel}, subscriber: {{uri: '{}'}}", sink.at("/left"));
    let subscription =
        with(&resource("messaging.knative.dev", "Subscription", "s", &spec), &[("paused", "true")]);
    pair.apply(&(resource("messaging.knative.dev", "InMemoryChannel", "left", "") + &subscription))
        .await;
    pair.readiness("subscription/s", "True", "").await;
    let posted = event(&pair.leader.http, &pair.leader.url_of("inmemorychannels", "left"), 1, "t")
        .send()
        .await;
    assert_eq!(posted.unwrap().status(), 202);
    pair.leader.stop(Signal::TERM).await.ok();
    pair.follower.leat("resume subscription/s").await.ok();
    sink.gets("/left", [1]).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes and NATS"]
async fn a_410_pauses_a_subscriber_whichever_replica_gets_it() {
    let pair = Pair::start("nats", &Streams::Nats.shared().flags()[1]).await;
    let sink = Sink::answering(|_| async { reqwest::StatusCode::GONE });
    let names = Vec::from_iter((0..8).map(|number| format!("t{number}")));
    let outside = |name: &String| {
        with(
            &trigger(name, &sink.at("/"), &format!("filters: [{{exact: {{type: {name}}}}}]")),
            &[("external", "true")],
        )
    };
    pair.apply(&(broker("") + &String::from_iter(names.iter().map(outside)))).await;
    // Each Trigger gets one event, which only the replica that has its partition tries to deliver.
    for (name, number) in names.iter().zip(0..) {
        pair.readiness(&format!("trigger/{name}"), "True", "").await;
        pair.post(number..number + 1, name).await;
    }
    for name in names {
        let words = format!("trigger/{name} -n {}", pair.namespace);
        let paused = pair.cluster.field(&words, "/metadata/annotations/leat.dev~1paused");
        assert_eq!(paused.await, "true");
    }
    assert!(pair.follower.process.stderr().contains("410"));
}

#[tokio::test]
#[ignore = "needs Kubernetes and NATS"]
async fn every_replica_routes_and_ready_waits_for_all_on_nats() {
    every_replica_routes_and_ready_waits_for_all("nats", &Streams::Nats.shared().flags()[1]).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes and RabbitMQ"]
async fn every_replica_routes_and_ready_waits_for_all_on_rabbitmq() {
    every_replica_routes_and_ready_waits_for_all(
        "rabbitmq",
        &Streams::Rabbitmq.shared().flags()[1],
    )
    .await;
}

#[tokio::test]
#[ignore = "needs Kubernetes and Kafka"]
async fn every_replica_routes_and_ready_waits_for_all_on_kafka() {
    let flag = format!(
        "--kafka-bootstrap={}",
        std::env::var("KAFKA_BOOTSTRAP").expect("see CONTRIBUTING.md")
    );
    every_replica_routes_and_ready_waits_for_all("kafka", &flag).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes and NATS"]
async fn a_replica_with_old_rules_undoes_no_edit_while_the_api_server_is_away() {
    let (mut pair, sink) =
        (Pair::start("nats", &Streams::Nats.shared().flags()[1]).await, Sink::accepting());
    pair.apply(&(broker("") + &of_type(&sink, "old"))).await;
    pair.readiness("trigger/t", "True", "").await;
    pair.follower.stop(Signal::TERM).await.ok();
    pair.apply(&of_type(&sink, "new")).await;
    pair.readiness("trigger/t", "True", "").await;

    pair.cluster.api_server("kill").await;
    pair.follower.start_again().await;
    until("the Broker", async || {
        (pair.follower.event(0, "new").send().await.unwrap().status() == 202).then_some(())
    })
    .await;
    pair.leader.stop(Signal::TERM).await.ok();
    for number in 1..40 {
        assert_eq!(
            pair.follower
                .event(number, "new")
                .header("ce-partitionkey", number)
                .send()
                .await
                .unwrap()
                .status(),
            202
        );
    }
    pair.follower.process.logged("has been edited since this replica last heard").await;
    pair.cluster.api_server("resume").await;
    sink.gets("/", 0..40).await;
}
