use rustix::process::Signal;

use super::*;

fn one_partition(settings: &[(&str, &str)]) -> String {
    with(&with(&broker(""), &[("stream-partitions", "1")]), settings)
}

fn paused(manifest: &str) -> String {
    with(manifest, &[("paused", "true")])
}

async fn refuses(server: &Server) {
    until("a 503", async || {
        (server.event(u32::MAX, "other").send().await.unwrap().status() == 503).then_some(())
    })
    .await;
}

/// Runs the current test again in a network namespace of its own, unless it is in one. The nodes of a
/// RabbitMQ cluster listen on every address of their machine.
async fn ran_in_own_network() -> bool {
    if std::env::var_os("HAS_OWN_NETWORK").is_some() {
        return false;
    }
    let mut command = tokio::process::Command::new("unshare");
    command.args(["--map-root-user", "--net", "--uts", "sh", "-c"]);
    command.args([
        r#"PATH=$PATH:/usr/sbin ip link set lo up && hostname localhost && exec "$@""#,
        "sh",
    ]);
    command.arg(std::env::current_exe().unwrap()).args([
        "--ignored",
        "--exact",
        std::thread::current().name().unwrap(),
    ]);
    let output = command.env("HAS_OWN_NETWORK", "1").output().await.unwrap();
    assert_has(&String::from_utf8_lossy(&output.stdout), &["test result: ok. 1 passed"]);
    true
}

on_streams!(it_waits_while_the_server_is_away_and_goes_on_by_itself);
async fn it_waits_while_the_server_is_away_and_goes_on_by_itself(on: Streams) {
    let (own, sink) = (OwnStreams::new(on), Sink::accepting());
    let subscriber =
        trigger("t", &sink.url, "filter: {attributes: {type: t}}, delivery: {retry: 0}");
    // The events of the Broker `front` wait for the one that is away, without spending their one attempt.
    let front =
        with(&resource("eventing.knative.dev", "Broker", "front", ""), &[("channel", "sled")]);
    let hop = "broker: front, delivery: {retry: 0}, subscriber: {ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}";
    let manifests = broker("")
        + &subscriber
        + &front
        + &resource("eventing.knative.dev", "Trigger", "hop", hop);
    let server = own.tenant().start(&manifests).await;
    not_ready(&server, "broker/default", "cannot reach").await;
    refuses(&server).await;
    own.start(&[]).await;
    server.ready("trigger/t").await;
    post_patiently(&server, 0..20).await;
    assert_has(&server.diagnosed("Nothing is wrong").await, &["warning", "has one replica"]);

    own.script("stop", 0, &["KILL"]).await;
    refuses(&server).await;
    not_ready(&server, "broker/default", "127.0.0.1").await;
    let front = server.broker_url().replace("/default", "/front");
    assert_eq!(event(&server.http, &front, 100, "t").send().await.unwrap().status(), 202);
    own.script("resume", 0, &[]).await;
    post_patiently(&server, 20..40).await;

    own.signal(0, Signal::STOP);
    refuses(&server).await;
    server.condition("broker/default", "Ready", "False").await;
    own.signal(0, Signal::CONT);
    post_patiently(&server, 40..60).await;
    sink.gets("/", (0..60).chain([100])).await;
    server.diagnosed("Nothing is wrong").await;

    own.script("stop", 0, &["KILL"]).await;
    std::fs::remove_dir_all(own.path("data")).unwrap();
    own.script("resume", 0, &[]).await;
    post_patiently(&server, 60..80).await;
    sink.gets("/", (0..80).chain([100])).await;
    server.diagnosed("not the streams that it had").await;
}

on_streams!(a_cluster_loses_its_leader_under_load_and_nothing_else);
async fn a_cluster_loses_its_leader_under_load_and_nothing_else(on: Streams) {
    if ran_in_own_network().await {
        return;
    }
    let (cluster, sink) = (OwnStreams::cluster(on).await, Sink::accepting());
    let tenant = cluster.tenant();
    let manifests = with(&broker(""), &[("stream-partitions", "2")])
        + &with(&trigger("t", &sink.url, ""), &[("order", "key")]);
    let server = tenant.replica(&manifests).await;
    until("three replicas", async || {
        (!server.diagnosed("Nothing is wrong").await.contains("warning")).then_some(())
    })
    .await;
    let mut posted = 0;
    for suffix in ["0", "state"] {
        let name = stream_of(&tenant, suffix);
        let leader =
            match on {
                Streams::Nats => {
                    call(&nats(&tenant.url).await, &format!("STREAM.INFO.{name}"), json!({})).await
                        ["cluster"]["leader"]
                        .to_string()
                }
                Streams::Rabbitmq => {
                    let queues = cluster.script("ctl", 1, &["list_queues", "name", "leader"]).await;
                    queues.lines().find_map(|line| line.strip_prefix(&name)).unwrap().to_owned()
                }
            };
        let node =
            (1..=3).find(|node| leader.contains(&cluster.port_of(*node).to_string())).unwrap();
        let kill = async {
            sink.requests("/", sink.received("/").len() + 100).await;
            cluster.script("stop", node, &["KILL"]).await;
        };
        tokio::join!(post_patiently(&server, posted..posted + 600), kill);
        posted += 600;
        sink.gets("/", 0..posted).await;
        if suffix == "0" {
            cluster.script("resume", node, &[]).await;
        }
    }
    assert_in_order(&sink.received("/"));
    server.diagnosed("Nothing is wrong").await;
}

on_streams!(a_deleted_stream_is_a_loss_and_its_successor_is_read_from_the_start);
async fn a_deleted_stream_is_a_loss_and_its_successor_is_read_from_the_start(on: Streams) {
    let (tenant, sink) = (on.shared(), Sink::accepting());
    let manifests = one_partition(&[]) + &trigger("t", &sink.url, "");
    let mut server = tenant.replica(&manifests).await;
    server.post(0..10, "t").await;
    server.drained().await;
    server.stop(Signal::TERM).await.ok();
    server.start_again().await;
    delete_stream(&tenant, "0").await;
    post_patiently(&server, 10..30).await;
    sink.gets("/", 0..30).await;
    server.diagnosed("deleted or cut short").await;
    server.leat("doctor --acknowledge").await.ok();

    // Without its state, a subscriber gets the retained events again, and so misses none.
    server.reload(&(one_partition(&[]) + &paused(&trigger("t", &sink.url, "")))).await;
    post_patiently(&server, 30..35).await;
    server.stop(Signal::TERM).await.ok();
    delete_stream(&tenant, "state").await;
    server.write_manifests(&manifests);
    server.start_again().await;
    sink.gets("/", 0..35).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn on_nats_a_full_stream_refuses_until_it_drains_and_a_trimmed_one_is_a_loss() {
    let (tenant, sink) = (Streams::Nats.shared(), Sink::accepting());
    let limited = |settings: &str| {
        annotated(
            &one_partition(&[]),
            "natsjetstream.eventing.knative.dev/config",
            &format!(r#"{{"stream": {{{settings}}}}}"#),
        )
    };
    let (refusing, dropping, subscriber) = (
        limited(r#""maxMsgs": 10"#),
        limited(r#""maxMsgs": 10, "discard": "Old""#),
        trigger("t", &sink.url, ""),
    );
    let mut server = tenant.replica(&(refusing.clone() + &paused(&subscriber))).await;
    server.post(0..10, "t").await;
    refuses(&server).await;
    assert_has(
        &server.condition("broker/default", "StorageHealthy", "False").await.to_string(),
        &["maximum messages"],
    );
    server.reload(&(refusing + &subscriber)).await;
    post_patiently(&server, 10..15).await;
    sink.gets("/", 0..15).await;
    server.drained().await;

    server.stop(Signal::TERM).await.ok();
    server.write_manifests(&(dropping.clone() + &paused(&subscriber)));
    server.start_again().await;
    server.post(15..45, "t").await;
    server.stop(Signal::TERM).await.ok();
    server.write_manifests(&(dropping + &subscriber));
    server.start_again().await;
    sink.gets("/", (0..15).chain(35..45)).await;
    server.diagnosed("trigger/t had not settled, 20 in all").await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn on_rabbitmq_an_alarm_refuses_and_a_trimmed_stream_is_a_loss() {
    let (own, sink) = (OwnStreams::new(Streams::Rabbitmq), Sink::accepting());
    // As in a container, the node calls itself by a name that nobody else knows.
    own.start(&["stream.frame_max = 1048576", "stream.advertised_host = rabbit.invalid"]).await;
    let (tenant, subscriber) =
        (own.tenant(), trigger("t", &sink.url, "filter: {attributes: {type: t}}"));
    // A stream that exists keeps its settings, and this one is trimmed after a few events.
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString("stream".into()));
    arguments.insert("x-max-length-bytes".into(), AMQPValue::LongLongInt(300_000));
    arguments.insert("x-stream-max-segment-size-bytes".into(), AMQPValue::LongLongInt(100_000));
    let options = QueueDeclareOptions { durable: true, ..Default::default() };
    Amqp::connect(&tenant.url)
        .await
        .channel
        .queue_declare(stream_of(&tenant, "0").into(), options, arguments)
        .await
        .unwrap();
    let mut server = tenant.replica(&(one_partition(&[]) + &subscriber)).await;
    let post = async |server: &Server, id: u32, bytes: usize| {
        server.event(id, "t").body(vec![b'x'; bytes]).send().await.unwrap().status()
    };
    assert_eq!(post(&server, 0, 1 << 20).await, 413);

    own.script("ctl", 0, &["set_disk_free_limit", "1000000GB"]).await;
    refuses(&server).await;
    server.diagnosed("disk alarm").await;
    own.script("ctl", 0, &["set_disk_free_limit", "1MB"]).await;
    post_patiently(&server, 0..5).await;
    sink.gets("/", 0..5).await;

    server.stop(Signal::TERM).await.ok();
    server.write_manifests(&(one_partition(&[]) + &paused(&subscriber)));
    server.start_again().await;
    for id in 5..50 {
        assert_eq!(post(&server, id, 60_000).await, 202);
    }
    server.stop(Signal::TERM).await.ok();
    server.write_manifests(&(one_partition(&[]) + &subscriber));
    server.start_again().await;
    until("the last event", async || sink.numbers("/").contains(&49).then_some(())).await;
    server.drained().await;
    server
        .diagnosed(&format!("trigger/t had not settled, {} in all", 50 - sink.numbers("/").len()))
        .await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_nats_server_that_is_full_gets_room_as_its_backlog_drains() {
    let (own, mut sink) = (OwnStreams::new(Streams::Nats), Sink::down());
    let store = format!("jetstream {{ store_dir: {:?}, max_file_store: 2MB }}", own.path("data"));
    own.start(&[&store]).await;
    let subscriber = with(&trigger("t", &sink.url, ""), &[("hold-when-down", "true")]);
    let server = own.tenant().replica(&(one_partition(&[]) + &subscriber)).await;
    let mut accepted = 0;
    // The smaller events leave no room even for state.
    for bytes in [100_000, 2000, 0] {
        while server.event(accepted, "t").body(vec![b'x'; bytes]).send().await.unwrap().status()
            == 202
        {
            accepted += 1;
        }
    }
    server.diagnosed("insufficient").await;
    sink.accept();
    post_patiently(&server, accepted..accepted + 10).await;
    sink.gets("/", 0..accepted + 10).await;
    server.diagnosed("Nothing is wrong").await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn on_nats_a_stream_that_lost_its_end_repeats_nothing_and_skips_nothing() {
    let (own, sink) = (OwnStreams::new(Streams::Nats), Sink::accepting());
    own.start(&[]).await;
    let tenant = own.tenant();
    let server = tenant.replica(&(one_partition(&[]) + &trigger("t", &sink.url, ""))).await;
    let (stream, copy) = (
        own.path(&format!("data/jetstream/$G/streams/{}", stream_of(&tenant, "0"))),
        own.path("copy"),
    );
    for numbers in [0..10, 10..20] {
        post_patiently(&server, numbers).await;
        server.drained().await;
        // Leat is frozen meanwhile, so that it may well append before it knows of the restart.
        server.process.signal(Signal::STOP);
        own.script("stop", 0, &[]).await;
        if copy.exists() {
            std::fs::remove_dir_all(&stream).unwrap();
            std::fs::rename(&copy, &stream).unwrap();
        } else {
            run(tokio::process::Command::new("cp").arg("-r").args([&stream, &copy]), "").await.ok();
        }
        own.script("resume", 0, &[]).await;
        server.process.signal(Signal::CONT);
    }
    post_patiently(&server, 20..25).await;
    sink.gets("/", 0..25).await;
    assert_eq!(sink.received("/").iter().filter(|event| event.number() < 10).count(), 10);
}
