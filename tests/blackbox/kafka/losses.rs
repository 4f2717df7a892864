//! Tests of records that Kafka deletes while Leat still needs them, and of purged dead letters that
//! it should delete.

use super::*;

#[tokio::test]
#[ignore = "needs Kafka"]
async fn what_retention_takes_from_a_backlog_is_reported_until_it_is_acknowledged() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    kafka.tool("TopicCommand", &format!("--create --topic {} --partitions 1", kafka.topic())).await;
    let prompt = kafka_broker("") + &trigger("prompt", &sink.at("/prompt"), "");
    let late = trigger("late", &sink.at("/late"), "");
    let mut server = kafka.replica(&(prompt.clone() + &late)).await;
    server.ready("trigger/late").await;
    server.ready("trigger/prompt").await;
    server.reload(&(prompt.clone() + &annotated(&late, "leat.dev/paused", "true"))).await;
    server.crash_and_restart().await;
    server.post(0..10, "t").await;
    let is_drained = async || server.metric("backlog_events", &["trigger/prompt"]).await == 0.0;
    until("one Trigger's deliveries", async || is_drained().await.then_some(())).await;
    server.stop(rustix::process::Signal::TERM).await.ok();

    let cut =
        serde_json::json!({"partitions": [{"topic": kafka.topic(), "partition": 0, "offset": 7}]});
    std::fs::write(server.path("cut.json"), cut.to_string()).unwrap();
    let words = format!("--offset-json-file {}", server.path("cut.json").display());
    kafka.tool("DeleteRecordsCommand", &words).await;
    server.write_manifests(&(prompt + &late));
    server.start_again().await;
    sink.gets("/late", 7..10).await;
    server.drained().await;
    server.leat("trace 8").await.ok();

    server.process.logged("retention has deleted").await;
    server.crash_and_restart().await;
    server.ready("trigger/late").await;
    assert_has(&server.leat("doctor").await.stdout, &["7 record(s) that trigger/late"]);
    assert_eq!(server.metric("lost_records", &[]).await, 7.0);
    server.leat("doctor --acknowledge").await.ok();
    server.crash_and_restart().await;
    server.ready("trigger/late").await;
    assert_eq!(server.metric("losses", &[]).await, 0.0);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_purged_letter_is_compacted_away_through_a_kill() {
    let (kafka, sink) = (Kafka::shared(), Sink::down());
    let manifests = kafka_broker("") + &trigger("t", &sink.url, "delivery: {retry: 0}");
    let mut server = kafka.replica(&manifests).await;
    server.ready("trigger/t").await;
    for number in 0..2 {
        let request = server.event(number, "t").body(format!("secret-{number};"));
        assert_eq!(request.send().await.unwrap().status(), 202);
    }
    server.drained().await;
    server.leat("dlq purge --id 0 --yes").await.ok();
    server.crash_and_restart().await;
    let stored = until("the compaction", async || {
        let mut kcat = tokio::process::Command::new("kcat");
        kcat.args(["-b", &kafka.bootstrap, "-C", "-e", "-t", &kafka.dead_letter_topic()]);
        Some(run(&mut kcat, "").await.ok()).filter(|stored| !stored.contains("secret-0;"))
    });
    assert_has(&stored.await, &["secret-1;"]);
    assert_eq!(server.dead_letters().await.len(), 1);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_backlog_that_goes_with_its_topic_is_a_loss() {
    let (kafka, sink) = (Kafka::shared(), Sink::accepting());
    let paused = annotated(&trigger("paused", &sink.at("/paused"), ""), "leat.dev/paused", "true");
    let server = kafka.replica(&(kafka_broker("") + &paused)).await;
    server.ready("trigger/paused").await;
    server.post(0..5, "t").await;
    kafka.tool("TopicCommand", &format!("--delete --topic {}", kafka.topic())).await;
    server.diagnosed("5 record(s) that trigger/paused").await;
    server.leat("resume paused").await.ok();
    post_patiently(&server, 5..8).await;
    sink.gets("/paused", 5..8).await;
}
