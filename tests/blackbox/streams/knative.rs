//! Knative's own manifests, and the documented steps for moving from its brokers.

use super::*;

const CLASS: &str = "eventing.knative.dev/broker.class";

#[tokio::test]
#[ignore = "needs NATS"]
async fn the_manifests_of_knatives_nats_extension_work() {
    let (tenant, sink) = (Streams::Nats.shared(), Sink::accepting());
    let (name, nats) = (&tenant.namespace, nats(&tenant.url).await);
    let server_config = json!({"eventing-nats": format!("url: {}\nconnOpts: {{retryOnFailedConnect: true, maxReconnects: 5}}", tenant.url)});
    let defaults = json!({"config": "clusterDefault: {stream: {maxAge: 1h0m0s, replicas: 1}, filter: {replicas: 2}}"});
    let stream = format!(
        "stream: {{overrideName: {name}, config: {{retention: Limits, maxBytes: 1000000, additionalSubjects: [{name}]}}}}"
    );
    let channel = "channel: {apiVersion: messaging.knative.dev/v1alpha1, kind: NatsJetStreamChannel, name: c}";
    let manifests = in_knative("ConfigMap", "config-nats-broker", server_config.clone())
        + &in_knative("ConfigMap", "config-nats", server_config)
        + &in_knative("ConfigMap", "natsjetstream-broker-config", defaults)
        + &annotated(&broker(""), CLASS, "NatsJetStreamBroker")
        + &trigger("t", &sink.at("/trigger"), "")
        + &v1alpha1("messaging.knative.dev", "NatsJetStreamChannel", "c", &stream)
        + &resource(
            "messaging.knative.dev",
            "Subscription",
            "s",
            &format!("{channel}, subscriber: {{uri: '{}'}}", sink.at("/subscription")),
        );
    let server = Server::start_in(name, &manifests, &[]).await;
    assert!(!server.process.stderr().contains("ignores"));
    server.ready("trigger/t").await;
    server.ready("subscription/s").await;
    server.post([1], "t").await;
    let url = server.address_of("natsjsmc/c").await;
    assert_eq!(event(&server.http, &url, 2, "t").send().await.unwrap().status(), 202);
    for body in [structured(3), "no event".into()] {
        nats.publish(name.clone(), body.into()).await.unwrap().await.unwrap();
    }
    sink.gets("/trigger", [1]).await;
    sink.gets("/subscription", [2, 3]).await;
    assert_has(&server.dead_lettered(1).await[0].to_string(), &["not a CloudEvent"]);
    let config = async |stream: &str| {
        call(&nats, &format!("STREAM.INFO.{stream}"), json!({})).await["config"].take()
    };
    assert_eq!(config(&stream_of(&tenant, "3")).await["max_age"], 3_600_000_000_000_u64);
    assert_eq!(config(name).await["max_bytes"], 1_000_000);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn the_manifests_of_knatives_rabbitmq_extension_work_and_keep_its_order() {
    let tenant = Streams::Rabbitmq.shared();
    // The first event fails once, and the others must wait for it.
    let sink = Sink::answering(|received| async move {
        axum::http::StatusCode::from_u16(if received.index == 0 { 500 } else { 200 }).unwrap()
    });
    let port = tenant.url.rsplit(':').next().unwrap();
    let config = "rabbitmqClusterReference: {connectionSecret: {name: rabbit}}, queueType: quorum";
    let manifests = secret(
        "rabbit",
        &format!("uri: 'http://127.0.0.1:15672', username: guest, password: guest, port: '{port}'"),
    ) + &v1alpha1("eventing.knative.dev", "RabbitmqBrokerConfig", "c", config)
        + &annotated(
            &broker(
                "config: {apiVersion: eventing.knative.dev/v1alpha1, kind: RabbitmqBrokerConfig, name: c}",
            ),
            CLASS,
            "RabbitMQBroker",
        )
        + &trigger("t", &sink.url, "");
    let server = Server::start_in(&tenant.namespace, &manifests, &[]).await;
    server.ready("trigger/t").await;
    server.post(0..20, "t").await;
    let numbers = Vec::from_iter(sink.requests("/", 21).await.iter().map(Received::number));
    assert_eq!(numbers, Vec::from_iter([0].into_iter().chain(0..20)));
}

/// Knative's Broker has a pull consumer for each Trigger, and its channel a push consumer for each
/// Subscription. Each has acknowledged some of the events.
#[tokio::test]
#[ignore = "needs NATS"]
async fn a_nats_source_drains_what_knative_has_left() {
    let (tenant, sink) = (Streams::Nats.shared(), Sink::accepting());
    let (name, nats) = (&tenant.namespace, nats(&tenant.url).await);
    let stream = format!("KN_BROKER_{}__DEFAULT", name.to_uppercase());
    create_stream(&nats, &stream, &format!("{name}.default._knative_broker.>")).await;
    for id in 0..10 {
        nats.publish(format!("{name}.default._knative_broker.events"), structured(id).into())
            .await
            .unwrap()
            .await
            .unwrap();
    }
    let mut manifests = String::new();
    for (consumer, path, push_to) in [
        ("KN_TRIGGER_1", "pulled", None),
        ("KN_SUB_1", "pushed", Some(format!("{name}.c._knative_consumer.1"))),
    ] {
        let config = json!({
            "durable_name": consumer, "ack_policy": "explicit", "max_deliver": 3,
            "deliver_policy": "by_start_sequence", "opt_start_seq": 5,
            "deliver_group": push_to.as_ref().map(|_| consumer), "deliver_subject": push_to,
        });
        call(
            &nats,
            &format!("CONSUMER.DURABLE.CREATE.{stream}.{consumer}"),
            json!({"stream_name": stream, "config": config}),
        )
        .await;
        manifests += &nats_source(
            path,
            &sink.at(&format!("/{path}")),
            &format!("stream: {stream}, consumer: {consumer}"),
        );
    }
    let _server = tenant.start(&manifests).await;
    for (consumer, path) in [("KN_TRIGGER_1", "/pulled"), ("KN_SUB_1", "/pushed")] {
        sink.gets(path, 4..10).await;
        until("the consumer to be empty", async || {
            let info: Value = nats
                .get_stream(&stream)
                .await
                .unwrap()
                .consumer_info(consumer)
                .await
                .map(|info| json!([info.num_pending, info.num_ack_pending]))
                .unwrap();
            (info == json!([0, 0])).then_some(())
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_rabbitmq_source_drains_what_knative_has_left() {
    let (tenant, sink) = (Streams::Rabbitmq.shared(), Sink::accepting());
    let (queue, amqp) =
        (format!("{}.orders.0f8fad5b", tenant.namespace), Amqp::connect(&tenant.url).await);
    amqp.queue(&queue).await;
    for id in 0..10 {
        let id = id.to_string();
        let headers = [
            ("specversion", "1.0"),
            ("id", &id),
            ("source", "/shop"),
            ("type", "order"),
            ("content-type", "application/json"),
            ("time", "0001-01-01T00:00:00Z"),
            ("traceparent", ""),
            ("knativearrivaltime", "2030-01-31T12:00:00Z"),
        ];
        amqp.publish(
            ("", &queue),
            with_headers(&headers).with_content_type("application/json".into()),
            "{}",
        )
        .await;
    }
    let mut server = tenant
        .start(&rabbitmq_source(
            "s",
            &sink.url,
            &format!("queueName: {queue}, predeclared: true"),
            "",
        ))
        .await;
    sink.gets("/", 0..10).await;
    assert!(sink.received("/").iter().all(
        |event| event.header("ce-source") == "/shop" && !event.headers.contains_key("ce-time")
    ));
    server.drained().await;
    server.stop(rustix::process::Signal::TERM).await.ok();
    assert_eq!(amqp.queue(&queue).await, 0);
}

#[tokio::test]
async fn mistakes_in_the_settings_are_named_and_no_password_shows() {
    let on = |backend| with(&broker(""), &[("channel", backend)]);
    let borrowed = "rabbitmqClusterReference: {namespace: other, connectionSecret: {name: rabbit}}";
    for (manifests, part) in [
        (on("nats"), "--nats-url"),
        (on("rabbitmq"), "--rabbitmq-url"),
        (
            annotated(
                &on("nats"),
                "natsjetstream.eventing.knative.dev/config",
                r#"{"stream": {"maxByte": 5}}"#,
            ),
            "maxBytes",
        ),
        (
            in_knative(
                "ConfigMap",
                "config-nats",
                json!({"eventing-nats": "url: http://ann:hunter2@host"}),
            ),
            "expected nats://",
        ),
        (
            on("rabbitmq")
                + &in_knative(
                    "Secret",
                    "rabbitmq-connection",
                    json!({"uri": "amqp://ann:hunter2@host?x=1"}),
                ),
            "expected amqp://",
        ),
        (nats_source("s", "http://127.0.0.1:1", "subject: '>'"), "subjects of Leat"),
        (
            nats_source("s", "http://127.0.0.1:1", "stream: LEAT_brokers_other_default_0"),
            "Leat's own",
        ),
        (rabbitmq_source("s", "http://127.0.0.1:1", "queueName: q", ""), "exchangeName"),
        (
            rabbitmq_source("s", "http://127.0.0.1:1", "queueName: q, predeclared: true", borrowed),
            "another namespace",
        ),
    ] {
        let output = run(&mut leat(&["validate", "-f", "-"]), &manifests).await;
        let said = output.stdout + &output.stderr;
        assert!(said.contains(part) && !said.contains("hunter2"), "{said}");
    }
    let said =
        run(&mut leat(&["serve", "--rabbitmq-url", "http://ann:hunter2@host"]), "").await.stderr;
    assert!(said.contains("expected amqp://") && !said.contains("hunter2"), "{said}");
}
