//! Kafka with small limits, with few rights, and behind OAuth.

use axum::http::StatusCode;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rustix::process::Signal;
use serde_json::json;

use super::*;

/// Starts a Kafka with a second listener for one SASL mechanism, and returns that listener's
/// address. The first listener takes anyone for a super user.
async fn with_sasl(mechanism: &str, login: &str, settings: &[&str]) -> (OwnKafka, String) {
    let mut cluster = OwnKafka::new();
    let [plain, sasl, .., controller] = cluster.ports;
    let listener = format!("listener.name.sasl.{}", mechanism.to_lowercase());
    cluster.settings = vec![
        format!("listeners=PLAINTEXT://127.0.0.1:{plain},SASL://127.0.0.1:{sasl},CONTROLLER://127.0.0.1:{controller}"),
        "listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL:SASL_PLAINTEXT".into(),
        format!("sasl.enabled.mechanisms={mechanism}"),
        format!("{listener}.sasl.jaas.config=org.apache.kafka.common.security.{login};"),
        settings.join("\n"),
    ];
    cluster.start().await;
    (cluster, format!("127.0.0.1:{sasl}"))
}

fn broker_at(bootstrap: &str) -> String {
    let data = format!(
        "bootstrap.servers: '{bootstrap}', auth.secret.ref.name: s, default.topic.partitions: '2'"
    );
    format!("---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: c}}, data: {{{data}}}}}\n")
        + &kafka_broker("config: {apiVersion: v1, kind: ConfigMap, name: c}")
}

fn source_at(bootstrap: &str, spec: &str) -> String {
    let fields = [("user", "user"), ("password", "password"), ("type", "sasl.mechanism")];
    let fields =
        fields.map(|(field, key)| format!("{field}: {{secretKeyRef: {{name: s, key: {key}}}}}"));
    let net = format!("net: {{sasl: {{enable: true, {}}}}}", fields.join(", "));
    source(
        "s",
        &format!("bootstrapServers: ['{bootstrap}'], initialOffset: earliest, {net}, {spec}"),
    )
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn the_limits_of_a_managed_service_are_met_or_named() {
    let mut cluster = OwnKafka::new();
    cluster.settings =
        vec!["offset.metadata.max.bytes=1024\ngroup.min.session.timeout.ms=9000".into()];
    cluster.start().await;
    let kafka = cluster.client();
    kafka.create(&kafka.topic(), 2, &[]).await;
    let sink = Sink::answering(|received| async move {
        if received.number() < 60 { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }
    });
    let types: Vec<_> =
        (0..12).map(|n| format!("{{exact: {{type: t{}}}}}", "x".repeat(n))).collect();
    let spec = format!(
        "delivery: {{retry: 9, backoffDelay: PT1H}}, filters: [{{any: [{}]}}]",
        types.join(", ")
    );
    let patient = trigger("t", &sink.url, &spec);
    let mut server = kafka.replica(&(kafka_broker("") + &patient)).await;
    not_ready(&server, "trigger/t", "session.timeout.ms").await;
    server.diagnosed("group.min.session.timeout.ms").await;

    server
        .reload(
            &(annotated(&kafka_broker(""), "leat.dev/kafka-settings", "session.timeout.ms=9000")
                + &patient),
        )
        .await;
    server.ready("trigger/t").await;
    let data =
        format!("bootstrap.servers: '{}', librdkafka.session.timeout.ms: '9000'", kafka.bootstrap);
    let configured = |data: &str| {
        format!(
            "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: c}}, data: {{{data}}}}}\n"
        ) + &kafka_broker("config: {apiVersion: v1, kind: ConfigMap, name: c}")
            .replace("name: default", "name: other")
    };
    server.apply(&configured(&data.replace("session", "sesion"))).await.ok();
    not_ready(&server, "broker/other", "No such configuration property").await;
    server.apply(&configured(&data)).await.ok();
    server.ready("broker/other").await;
    for number in 0..260 {
        let request = server.event(number, "t").header("ce-partitionkey", "one");
        assert_eq!(request.send().await.unwrap().status(), 202);
    }
    let failed_only = async |server: &Server| {
        until("the good events", async || {
            (server.metric("backlog_events", &[]).await == 60.0).then_some(())
        })
        .await;
    };
    sink.gets("/", 0..260).await;
    failed_only(&server).await;
    server.stop(Signal::TERM).await.ok();
    server.start_again().await;
    server.post([260], "t").await;
    sink.gets("/", [260]).await;
    failed_only(&server).await;
    assert_eq!(sink.received("/").iter().filter(|received| received.number() >= 60).count(), 201);
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn with_few_rights_it_goes_on_or_names_the_one_that_it_lacks() {
    let authorizer = [
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users=User:ANONYMOUS",
    ];
    let (cluster, sasl) =
        with_sasl("PLAIN", "plain.PlainLoginModule required user_ann=\"pw\"", &authorizer).await;
    let kafka = cluster.client();
    let allow = async |rights: &str| {
        kafka
            .tool("AclCommand", &format!("--add --allow-principal User:ann --operation {rights}"))
            .await;
    };
    for topic in ["in", &kafka.topic()] {
        kafka.create(topic, 1, &[]).await;
    }
    allow(&format!("Read --topic in --topic {} --group g --group allowed", kafka.topic())).await;
    kafka.write("in", &[], "bad\ngood\n").await;
    let sink = Sink::answering(|received| async move {
        if received.path == "/" && received.body == "bad" {
            StatusCode::BAD_REQUEST
        } else {
            StatusCode::OK
        }
    });
    let in_group = |name: &str| {
        annotated(&trigger(name, &sink.at(&format!("/{name}")), ""), "leat.dev/kafka-group", name)
    };
    let manifests = |more: &str| {
        secret("s", "protocol: SASL_PLAINTEXT, sasl.mechanism: PLAIN, user: ann, password: pw")
            + &source_at(
                &sasl,
                &format!("topics: [in], consumerGroup: g, sink: {{uri: '{}'}}, {more}", sink.url),
            )
            + &broker_at(&sasl)
            + &in_group("allowed")
            + &in_group("denied")
    };
    let server = Server::start_in(&kafka.namespace, &manifests(""), &[]).await;
    server.diagnosed("g.leat-dead-letters").await;
    assert_has(
        &server.leat("status").await.ok(),
        &["kafkasource/s", "grant Leat Create, Read and Write"],
    );
    server
        .reload(&manifests(&format!(
            "delivery: {{deadLetterSink: {{uri: '{}'}}}}",
            sink.at("/dead")
        )))
        .await;
    assert_eq!(
        (sink.first("/dead").await.body, sink.requests("/", 2).await.pop().unwrap().body),
        ("bad".into(), "good".into())
    );

    assert_eq!(server.event(0, "t").send().await.unwrap().status(), 503);
    server.diagnosed("grant Leat Write on it").await;
    allow(&format!("Write --topic {}", kafka.topic())).await;
    post_patiently(&server, 1..4).await;
    sink.gets("/allowed", 1..4).await;
    not_ready(&server, "trigger/denied", "grant Leat Read on the group").await;
    allow("Read --group denied").await;
    sink.gets("/denied", 1..4).await;
    server.ready("trigger/denied").await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn tokens_come_from_client_credentials_and_are_renewed() {
    let login =
        "oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"broker\"";
    let (cluster, sasl) =
        with_sasl("OAUTHBEARER", login, &["connections.max.reauth.ms=5000"]).await;
    let issuer = Sink::answering(|received| async move {
        if received.header("authorization") != "Basic aWQ6cmlnaHQ=" {
            return (StatusCode::UNAUTHORIZED, json!({"error": "invalid_client"}).to_string());
        }
        let now = jiff::Timestamp::now().as_second();
        let parts =
            [json!({"alg": "none"}), json!({"sub": "leat", "iat": now - 1, "exp": now + 10})];
        let [head, claims] = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
        (
            StatusCode::OK,
            json!({"access_token": format!("{head}.{claims}."), "expires_in": 8}).to_string(),
        )
    });
    let (kafka, sink) = (cluster.client(), Sink::accepting());
    let manifests = |password: &str| {
        let entries = format!(
            "protocol: SASL_PLAINTEXT, sasl.mechanism: OAUTHBEARER, user: id, password: {password}, \
             sasl.oauthbearer.token.endpoint.url: '{}', sasl.oauthbearer.scope: 'a b', sasl.oauthbearer.extensions: pool=p",
            issuer.url
        );
        secret("s", &entries)
            + &broker_at(&sasl)
            + &trigger("t", &sink.url, "")
            + &source_at(
                &sasl,
                &format!("topics: [{}], sink: {{uri: '{}'}}", kafka.topic(), sink.at("/source")),
            )
    };
    let server = Server::start_in(&kafka.namespace, &manifests("wrong"), &[]).await;
    not_ready(&server, "broker/default", "invalid_client").await;
    server.reload(&manifests("right")).await;
    server.ready("trigger/t").await;
    // Both clients ask every 4 s, so the first tokens have expired by the end.
    let enough = issuer.received("/").len() + 8;
    let posted = server.post_during(async { drop(issuer.requests("/", enough).await) }).await;
    sink.gets("/", 0..posted).await;
    sink.gets("/source", [0]).await;
    assert_eq!(sink.received("/").len(), posted as usize);
    assert_eq!(issuer.first("/").await.body, "grant_type=client_credentials&scope=a+b");
    assert!(!server.process.stderr().contains("eyJ"));
}
