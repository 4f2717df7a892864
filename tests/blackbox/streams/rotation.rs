//! On RabbitMQ a partition moves on to a new stream, so that the old one can be deleted.

use rustix::process::Signal;

use super::*;

async fn exists(tenant: &Tenant, suffix: &str) -> bool {
    let (amqp, name) = (Amqp::connect(&tenant.url).await, stream_of(tenant, suffix));
    let options = QueueDeclareOptions { passive: true, ..Default::default() };
    amqp.channel.queue_declare(name.into(), options, Default::default()).await.is_ok()
}

async fn until_deleted(tenant: &Tenant, suffix: &str) {
    until("the old stream to go", async || (!exists(tenant, suffix).await).then_some(())).await;
}

async fn forgetful(tenant: &Tenant, subscribers: &str) -> Server {
    let [channel, url] = tenant.flags();
    let server = Server::start_in(
        &tenant.namespace,
        &manifests(subscribers),
        &[&channel, &url, "--retention=1s"],
    )
    .await;
    server.ready("broker/default").await;
    server
}

fn manifests(subscribers: &str) -> String {
    with(&broker(""), &[("stream-partitions", "1")]) + subscribers
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_replica_that_was_frozen_through_a_rotation_loses_nothing_and_keeps_the_order() {
    let (tenant, sink) = (Streams::Rabbitmq.shared(), Sink::accepting());
    let subscriber = with(&trigger("t", &sink.url, ""), &[("order", "key")]);
    // Its one waiting event keeps the old stream, so the frozen replica can still write there.
    let held = trigger("held", &sink.at("/held"), "filter: {attributes: {type: held}}");
    let subscribers = subscriber.clone() + &with(&held, &[("paused", "true")]);
    let (awake, frozen) =
        (forgetful(&tenant, &subscribers).await, forgetful(&tenant, &subscribers).await);
    post_keyed(&frozen, 0..10).await;
    let kept = frozen.event(10, "held").header("ce-partitionkey", 0);
    assert_eq!(kept.send().await.unwrap().status(), 202);

    frozen.process.signal(Signal::STOP);

    let wake = async {
        until("the rotation", async || {
            let noted = std::fs::read_dir(awake.path("leat-data/stream-ids")).unwrap();
            let mut texts =
                noted.filter_map(|file| std::fs::read_to_string(file.ok()?.path()).ok());
            texts.any(|text| text.contains(r#""number":1"#)).then_some(())
        })
        .await;
        frozen.process.signal(Signal::CONT);
    };
    // The first of these requests waits in the frozen replica's socket.
    tokio::join!(wake, post_patiently(&frozen, 11..20));
    post_patiently(&awake, 20..30).await;
    sink.gets("/", 0..30).await;
    assert_in_order(&sink.received("/"));

    assert!(exists(&tenant, "0").await);
    let all = manifests(&(subscriber + &held));
    tokio::join!(awake.reload(&all), frozen.reload(&all));
    sink.gets("/held", [10]).await;
    until_deleted(&tenant, "0").await;
    awake.diagnosed("Nothing is wrong").await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn after_a_rotation_a_backlog_outlasts_the_state_and_a_deleted_stream_is_a_loss() {
    let (tenant, sink) = (Streams::Rabbitmq.shared(), Sink::accepting());
    let subscriber = trigger("t", &sink.url, "");
    let mut server = forgetful(&tenant, &subscriber).await;
    server.post(0..10, "t").await;
    until("the next stream", async || exists(&tenant, "0-1").await.then_some(())).await;
    server.crash_and_restart().await;
    until_deleted(&tenant, "0").await;

    server.reload(&manifests(&with(&subscriber, &[("paused", "true")]))).await;
    server.ready("trigger/t").await;
    post_patiently(&server, 10..20).await;
    server.stop(Signal::TERM).await.ok();
    delete_stream(&tenant, "state").await;
    server.write_manifests(&manifests(&subscriber));
    server.flags.pop();
    server.start_again().await;
    sink.gets("/", 0..20).await;
    server.drained().await;
    server.leat("doctor --acknowledge").await;

    delete_stream(&tenant, "0-1").await;
    post_patiently(&server, 20..40).await;
    sink.gets("/", 0..40).await;
    server.diagnosed("deleted or cut short").await;
}
