use async_nats::HeaderMap;
use rustix::process::Signal;

use super::*;

fn attributes(received: &Received, names: &[&str]) -> Vec<String> {
    names.iter().map(|name| received.header(name).to_owned()).collect()
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_queues_messages_map_as_in_knative() {
    let (tenant, sink) = (Streams::Rabbitmq.shared(), Sink::accepting());
    let (name, amqp) = (&tenant.namespace, Amqp::connect(&tenant.url).await);
    let resources = format!("queueName: {name}, exchangeName: {name}");
    let server = tenant
        .start(&rabbitmq_source("s", &sink.url, &resources, "ceOverrides: {extensions: {team: a}}"))
        .await;
    server.ready("rabbitmqsource/s").await;
    let plain = BasicProperties::default()
        .with_message_id("m1".into())
        .with_content_type("text/plain".into())
        .with_timestamp(86_400);
    amqp.publish((name, ""), plain, "hello").await;
    for prefix in ["", "ce-", "cloudEvents:", "cloudEvents_"] {
        let names =
            ["specversion", "id", "source", "type", "colour"].map(|name| format!("{prefix}{name}"));
        let headers = Vec::from_iter(
            names
                .iter()
                .map(String::as_str)
                .zip(["1.0", "e", "/shop", "order", "red"])
                .chain([("x-delivery-count", "1")]),
        );
        amqp.publish(
            (name, ""),
            with_headers(&headers).with_content_type("application/json".into()),
            "{}",
        )
        .await;
    }
    let envelope =
        || BasicProperties::default().with_content_type("application/cloudevents+json".into());
    amqp.publish((name, ""), envelope(), &structured(7)).await;
    amqp.publish((name, ""), envelope(), "{").await;
    amqp.publish((name, ""), BasicProperties::default().with_message_id("\n".into()), "").await;

    let received = sink.requests("/", 8).await;
    let source = format!("/apis/v1/namespaces/{name}/rabbitmqsources/s#{name}");
    assert_eq!(
        attributes(
            &received[0],
            &["ce-id", "ce-subject", "ce-type", "ce-source", "ce-time", "content-type", "ce-team"]
        ),
        [
            "m1",
            "m1",
            "dev.knative.rabbitmq.event",
            &source,
            "1970-01-02T00:00:00Z",
            "text/plain",
            "a"
        ]
    );
    assert_eq!(received[0].body, "hello");
    for binary in &received[1..5] {
        assert_eq!(
            attributes(binary, &["ce-id", "ce-source", "ce-type", "ce-colour", "content-type"]),
            ["e", "/shop", "order", "red", "application/json"]
        );
    }
    assert_eq!(attributes(&received[5], &["ce-id", "ce-source"]), ["7", "/old"]);
    assert!(received[6].body == "{" && !received[6].header("ce-leatdecodeerror").is_empty());
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_subjects_messages_become_events_even_without_a_stream() {
    let (tenant, sink) = (Streams::Nats.shared(), Sink::accepting());
    let (name, client) = (&tenant.namespace, async_nats::connect(&tenant.url).await.unwrap());
    let mut server =
        tenant.start(&nats_source("s", &sink.url, &format!("subject: '{name}.*'"))).await;
    server.ready("natssource/s").await;
    server.stop(Signal::TERM).await.ok();
    let publish = async |headers: &[(&str, &str)], body: String| {
        let mut map = HeaderMap::new();
        headers.iter().for_each(|(name, value)| {
            map.insert(
                name.parse::<async_nats::HeaderName>().unwrap(),
                value.parse::<async_nats::HeaderValue>().unwrap(),
            )
        });
        client.publish_with_headers(format!("{name}.orders"), map, body.into()).await.unwrap();
    };
    publish(&[("Nats-Msg-Id", "m1"), ("Content-Type", "text/plain")], "hello".into()).await;
    publish(
        &[("ce-specversion", "1.0"), ("Ce-Id", "e"), ("ce-source", "/shop"), ("ce-type", "order")],
        "{}".into(),
    )
    .await;
    publish(&[], structured(7)).await;
    publish(&[("ce-specversion", "1.0")], "bad".into()).await;
    client.flush().await.unwrap();
    server.start_again().await;

    let received = sink.requests("/", 4).await;
    assert_eq!(
        attributes(&received[0], &["ce-id", "ce-subject", "ce-type", "content-type"]),
        ["m1", &format!("{name}.orders"), "dev.leat.nats.message", "text/plain"]
    );
    assert_eq!(
        attributes(&received[1], &["ce-id", "ce-source", "ce-type"]),
        ["e", "/shop", "order"]
    );
    assert_eq!(attributes(&received[2], &["ce-id", "ce-source"]), ["7", "/old"]);
    assert!(received[3].body == "bad" && !received[3].header("ce-leatdecodeerror").is_empty());
}

on_streams!(a_source_loses_nothing_through_kills_pauses_and_a_sink_that_is_down);
async fn a_source_loses_nothing_through_kills_pauses_and_a_sink_that_is_down(on: Streams) {
    const COUNT: u32 = 3000;
    let (tenant, mut sink) = (on.shared(), Sink::down());
    let name = &tenant.namespace;
    let (resource, manifest) = match on {
        Streams::Nats => ("natssource/s", nats_source("s", &sink.url, &format!("stream: {name}"))),
        Streams::Rabbitmq => (
            "rabbitmqsource/s",
            rabbitmq_source("s", &sink.url, &format!("queueName: {name}, predeclared: true"), ""),
        ),
    };
    let manifest = with(&manifest, &[("hold-when-down", "true"), ("max-concurrency", "16")]);
    let mut server = Server::start_in(name, &manifest, &[&tenant.flags()[1]]).await;
    not_ready(&server, resource, name).await;
    match on {
        Streams::Nats => {
            let nats = nats(&tenant.url).await;
            create_stream(&nats, name, name).await;
            for id in 0..COUNT {
                nats.publish(name.clone(), structured(id).into()).await.unwrap().await.unwrap();
            }
        }
        Streams::Rabbitmq => {
            let amqp = Amqp::connect(&tenant.url).await;
            amqp.queue(name).await;
            for id in 0..COUNT {
                amqp.publish(
                    ("", name),
                    BasicProperties::default().with_message_id(id.to_string().into()),
                    "",
                )
                .await;
            }
        }
    }
    until("it to read ahead", async || {
        (server.metric("events_stored_total", &[]).await > 1000.0).then_some(())
    })
    .await;
    assert!(server.metric("events_stored_total", &[]).await < 2200.0);
    server.crash_and_restart().await;
    sink.accept();
    sink.requests("/", 1500).await;
    server.crash_and_restart().await;
    server.reload(&with(&manifest, &[("paused", "true")])).await;
    until("it to stop", async || {
        server.get(resource).await.to_string().contains("reads nothing").then_some(())
    })
    .await;
    server.reload(&manifest).await;
    sink.gets("/", 0..COUNT).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_subject_is_kept_through_a_pause_and_a_removal_and_is_read_whole_or_not_at_all() {
    let (tenant, sink) = (Streams::Nats.shared(), Sink::accepting());
    let (name, nats) = (&tenant.namespace, nats(&tenant.url).await);
    let source = |source: &str, end: &str| {
        nats_source(source, &sink.at(&format!("/{source}")), &format!("subject: '{name}.{end}'"))
    };
    let publish = async |end: &str, id| {
        nats.client().publish(format!("{name}.{end}"), structured(id).into()).await.unwrap();
        nats.client().flush().await.unwrap();
    };
    let narrow = source("narrow", "a.created");
    let server = tenant.start(&with(&narrow, &[("paused", "true")])).await;
    server.ready("natssource/narrow").await;
    publish("a.created", 0).await;
    server.reload("").await;
    server.gone("natssource/narrow").await;
    publish("a.created", 1).await;

    create_stream(&nats, name, &format!("{name}.b.created")).await;
    server
        .reload(
            &(narrow
                + &source("wide", "a.>")
                + &source("partial", "b.>")
                + &source("whole", "b.created")),
        )
        .await;
    not_ready(&server, "natssource/partial", "only a part").await;
    server.ready("natssource/wide").await;
    publish("a.paid", 2).await;
    sink.gets("/narrow", 0..2).await;
    until("the wider subject", async || sink.numbers("/wide").contains(&2).then_some(())).await;

    // The subject stays free for whoever has deleted its stream.
    server.ready("natssource/whole").await;
    server.leat("delete natssource partial").await.ok();
    nats.delete_stream(name).await.unwrap();
    not_ready(&server, "natssource/whole", "stream not found").await;
    create_stream(&nats, name, &format!("{name}.b.created")).await;
    publish("b.created", 3).await;
    sink.gets("/whole", [3]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn pauses_and_kills_do_not_use_up_a_quorum_queues_delivery_limit() {
    const COUNT: u32 = 2800;
    let (tenant, mut sink) = (Streams::Rabbitmq.shared(), Sink::down());
    let (name, amqp) = (&tenant.namespace, Amqp::connect(&tenant.url).await);
    // The usual limit is 20.
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(2));
    let options = QueueDeclareOptions { durable: true, ..Default::default() };
    amqp.channel.queue_declare(name.as_str().into(), options, arguments).await.unwrap();
    let publish = |id: u32| {
        let properties = BasicProperties::default().with_message_id(id.to_string().into());
        amqp.publish(("", name), properties, "")
    };
    futures_util::future::join_all((0..COUNT).map(publish)).await;

    let source =
        rabbitmq_source("s", &sink.url, &format!("queueName: {name}, predeclared: true"), "");
    let source = with(&source, &[("hold-when-down", "true"), ("max-concurrency", "16")]);
    let paused = with(&source, &[("paused", "true")]);
    let mut server = Server::start_in(name, &paused, &[&tenant.flags()[1]]).await;
    for _ in 0..4 {
        server.condition("rabbitmqsource/s", "Reading", "True").await;
        server.crash_and_restart().await;
    }
    server.reload(&source).await;
    // From the second round on, the outbox is full.
    for least in [1000.0, 64.0, 64.0, 64.0, 64.0] {
        until("it to read", async || {
            (server.metric("events_stored_total", &[]).await >= least).then_some(())
        })
        .await;
        server.crash_and_restart().await;
    }
    sink.accept();
    sink.gets("/", 0..COUNT).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_message_that_is_too_large_for_the_outbox_is_a_dead_letter() {
    let (tenant, sink) = (Streams::Rabbitmq.shared(), Sink::accepting());
    let (name, amqp) = (&tenant.namespace, Amqp::connect(&tenant.url).await);
    amqp.queue(name).await;
    for (id, bytes) in [("0", 9 << 20), ("1", 1)] {
        amqp.publish(
            ("", name),
            BasicProperties::default().with_message_id(id.into()),
            &"x".repeat(bytes),
        )
        .await;
    }
    let (manifest, [channel, url]) = (
        rabbitmq_source("s", &sink.url, &format!("queueName: {name}, predeclared: true"), ""),
        tenant.flags(),
    );
    let server = Server::start_in(name, &manifest, &[&channel, &url, "--installation=shop"]).await;
    sink.gets("/", [1]).await;
    server.leat("dlq redrive rabbitmqsource/s").await.ok();
    assert_eq!(sink.requests("/", 2).await[1].body.len(), 9 << 20);
}
