use rustix::process::Signal;

use super::*;

#[tokio::test]
#[ignore = "needs Kafka"]
async fn without_kafka_the_server_starts_says_why_and_resumes_by_itself() {
    let (mut cluster, sink) = (OwnKafka::new(), Sink::accepting());
    let kafka = cluster.client();
    let local = resource("eventing.knative.dev", "Broker", "local", "")
        + &trigger("local", &sink.at("/local"), "").replace("broker: default", "broker: local")
        + &resource(
            "sources.knative.dev",
            "PingSource",
            "p",
            &format!("schedule: '* * * * * *', sink: {{uri: '{}'}}", sink.at("/ping")),
        );
    let server =
        kafka.replica(&(kafka_broker("") + &trigger("t", &sink.at("/"), "") + &local)).await;
    for round in 0..2 {
        for resource in ["broker/default", "trigger/t"] {
            let ready = server.condition(resource, "Ready", "False").await;
            assert_has(
                ready["message"].as_str().unwrap(),
                &["cannot reach Kafka", &kafka.bootstrap],
            );
        }
        let refusal = server.event(99, "t").send().await.unwrap();
        assert_eq!(
            (refusal.status().as_u16(), refusal.headers()["retry-after"].to_str().unwrap()),
            (503, "1")
        );
        let url = server.broker_url().replace("/default", "/local");
        assert_eq!(event(&server.http, &url, round, "t").send().await.unwrap().status(), 202);
        sink.gets("/local", [round]).await;
        sink.requests("/ping", sink.received("/ping").len() + 2).await;

        cluster.start().await;
        server.ready("trigger/t").await;
        server.post([round], "t").await;
        sink.gets("/", [round]).await;
        cluster.stop(Signal::KILL).await;
    }
    assert_eq!(sink.numbers("/"), [0, 1].into());
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn nothing_is_lost_and_order_holds_through_a_restart_of_kafka() {
    let (mut cluster, sink) = (OwnKafka::new(), Sink::accepting());
    cluster.start().await;
    let kafka = cluster.client();
    let server = kafka
        .replica(
            &(kafka_broker("") + &annotated(&trigger("t", &sink.at("/"), ""), ORDER, "ordered")),
        )
        .await;
    let restart = async {
        sink.requests("/", 200).await;
        cluster.stop(Signal::KILL).await;
        server.condition("broker/default", "Ready", "False").await;
        cluster.start().await;
    };
    tokio::join!(post_patiently(&server, 0..1000), restart);
    sink.gets("/", 0..1000).await;
    assert_in_order(&sink.received("/"));

    // A Kafka that has lost its data counts from zero again.
    cluster.stop(Signal::KILL).await;
    std::fs::remove_dir_all(cluster.dir.path().join("data")).unwrap();
    server.condition("broker/default", "Ready", "False").await;
    cluster.start().await;
    post_patiently(&server, 1000..1020).await;
    sink.gets("/", 1000..1020).await;
}
