//! On RabbitMQ a partition moves on to a new stream, so that the old one can be deleted.

use std::sync::Arc;

use rustix::process::Signal;

use super::*;

async fn exists(tenant: &Tenant, name: &str) -> bool {
    let amqp = Amqp::connect(&tenant.url).await;
    let options = QueueDeclareOptions { passive: true, ..Default::default() };
    amqp.channel.queue_declare(name.into(), options, Default::default()).await.is_ok()
}

async fn until_deleted(tenant: &Tenant, suffix: &str) {
    until("the old stream to go", async || {
        (!exists(tenant, &stream_of(tenant, suffix)).await).then_some(())
    })
    .await;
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
    let subscriber = with(&trigger("t", &sink.url, ""), &[("order", "strict")]);
    // Its one waiting event keeps the old stream, so the frozen replica can still write there.
    let held = trigger("held", &sink.at("/held"), "filter: {attributes: {id: '9'}}");
    let subscribers = subscriber.clone() + &with(&held, &[("paused", "true")]);
    let (awake, frozen) =
        (forgetful(&tenant, &subscribers).await, forgetful(&tenant, &subscribers).await);
    frozen.post_batch(0..10, "t").await;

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
    tokio::join!(wake, post_patiently(&frozen, 10..20));
    post_patiently(&awake, 20..30).await;
    sink.gets("/", 0..30).await;
    assert_in_order(&sink.received("/"));

    assert!(exists(&tenant, &stream_of(&tenant, "0")).await);
    let all = manifests(&(subscriber + &held));
    tokio::join!(awake.reload(&all), frozen.reload(&all));
    sink.gets("/held", [9]).await;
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
    until("the next stream", async || {
        exists(&tenant, &stream_of(&tenant, "0-1")).await.then_some(())
    })
    .await;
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

#[tokio::test]
#[ignore = "needs RabbitMQ and libfaketime"]
async fn a_step_that_is_kept_for_its_dead_letters_has_no_backlog_and_keeps_no_stream() {
    let (tenant, sink, down) = (Streams::Rabbitmq.shared(), Sink::accepting(), Sink::down());
    let (failing, working) = (
        format!("{{uri: '{}', delivery: {{retry: 0}}}}", down.url),
        format!("{{uri: '{}'}}", sink.url),
    );
    let flow = |steps: String| {
        resource("flows.knative.dev", "Sequence", "s", &format!("steps: [{steps}]"))
    };
    let mut server = tenant.start(&flow(format!("{failing}, {working}"))).await;
    server.on_a_false_clock("+0").await;
    let address = server.address_of("sequence/s").await;
    assert_eq!(event(&server.http, &address, 0, "t").send().await.unwrap().status(), 202);
    server.dead_lettered(1).await;
    server.reload(&flow(format!("{working}, {failing}"))).await;
    until("it to be kept", async || {
        server
            .get("subscription/s-kn-sequence-0")
            .await
            .to_string()
            .contains("/drained")
            .then_some(())
    })
    .await;

    // The large ones fill a page, so that a count of what follows them would be an estimate.
    for id in 1..4 {
        assert_eq!(
            event(&server.http, &address, id, "t")
                .body(vec![0; 600_000])
                .send()
                .await
                .unwrap()
                .status(),
            202
        );
    }
    for first in (10..1500).step_by(500) {
        let one = |id: u32| json!({"specversion": "1.0", "id": id.to_string(), "source": "/", "type": "t"});
        let request = server.http.post(&address).header("content-type", leat_event::http::BATCH);
        assert_eq!(
            request
                .json(&Vec::from_iter((first..first + 500).map(one)))
                .send()
                .await
                .unwrap()
                .status(),
            202
        );
    }
    server.drained().await;

    let stream = format!("leat.channels.{}.s-kn-sequence-0.0", tenant.namespace);
    assert!(exists(&tenant, &stream).await);
    let mut hours = 0;
    until("the old stream to go", async || {
        hours += 1;
        server.set_clock(&format!("+{hours}h"));
        (!exists(&tenant, &stream).await).then_some(())
    })
    .await;
    server.dead_lettered(1).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_replay_fails_if_its_events_expire_under_it() {
    let (tenant, is_held) = (Streams::Rabbitmq.shared(), Arc::new(tokio::sync::RwLock::new(())));
    let (holding, gate) = (is_held.write().await, is_held.clone());
    let sink = Sink::answering(move |received| {
        let gate = gate.clone();
        async move {
            if !received.header("leat-replay").is_empty() {
                drop(gate.read().await);
            }
        }
    });
    let delivering =
        with(&trigger("t", &sink.url, "delivery: {timeout: PT2M}"), &[("max-concurrency", "2")]);
    let held = trigger("held", &sink.at("/held"), "filter: {attributes: {id: '1'}}");
    let paused = with(&held, &[("paused", "true")]);
    let server = forgetful(&tenant, &(delivering.clone() + &paused)).await;
    // They fill more pages than the log keeps in memory.
    for id in 0..80 {
        assert_eq!(
            server.event(id, "t").body(vec![0; 100_000]).send().await.unwrap().status(),
            202
        );
    }
    sink.gets("/", 0..80).await;
    let expire = async {
        let is_replay = |received: &Received| !received.header("leat-replay").is_empty();
        until("the replay", async || sink.received("/").iter().any(is_replay).then_some(())).await;
        server.reload(&manifests(&(delivering.clone() + &held))).await;
        until_deleted(&tenant, "0").await;
        drop(holding);
    };
    let (replayed, ()) = tokio::join!(server.leat("replay t --since 1h"), expire);
    assert_has(&replayed.refused(), &["expired before it came to them"]);
}
