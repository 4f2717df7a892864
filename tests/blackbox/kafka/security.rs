use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::{Value, json};

use super::*;

const PASSWORD: &str = "c0rrect-h0rse";

fn secret(name: &str, entries: Value) -> String {
    format!(
        "---\n{{apiVersion: v1, kind: Secret, metadata: {{name: {name}}}, stringData: {entries}}}\n"
    )
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn mutual_tls_and_sasl_over_tls_work_and_no_password_shows() {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let issue = || {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
        (params.signed_by(&key, &authority).unwrap().pem(), key.serialize_pem())
    };
    let (ca, (broker_certificate, broker_key), (certificate, key)) =
        (authority.pem(), issue(), issue());

    let mut cluster = OwnKafka::new();
    let ([plain, mutual, sasl, _, controller], dir) = (cluster.ports, cluster.dir.path().display());
    std::fs::write(format!("{dir}/broker.pem"), broker_key + &broker_certificate).unwrap();
    std::fs::write(format!("{dir}/ca.pem"), &ca).unwrap();
    let module =
        |name: &str| format!("org.apache.kafka.common.security.{name}LoginModule required");
    cluster.settings = vec![
        format!(
            "listeners=PLAINTEXT://127.0.0.1:{plain},SSL://127.0.0.1:{mutual},SASL_SSL://127.0.0.1:{sasl},CONTROLLER://127.0.0.1:{controller}"
        ),
        format!("ssl.keystore.type=PEM\nssl.keystore.location={dir}/broker.pem"),
        format!("ssl.truststore.type=PEM\nssl.truststore.location={dir}/ca.pem"),
        "listener.name.ssl.ssl.client.auth=required\nsasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512"
            .into(),
        format!(
            "listener.name.sasl_ssl.plain.sasl.jaas.config={} user_ann=\"{PASSWORD}\";",
            module("plain.Plain")
        ),
        format!("listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={};", module("scram.Scram")),
    ];
    cluster.start().await;
    let (kafka, sink) = (cluster.client(), Sink::accepting());
    let mut add_user = tokio::process::Command::new(KAFKA_SCRIPT);
    add_user.args([
        "tool",
        "kafka.admin.ConfigCommand",
        "--bootstrap-server",
        &kafka.bootstrap,
        "--alter",
    ]);
    add_user.args([
        "--user",
        "bob",
        "--add-config",
        &format!("SCRAM-SHA-512=[password={PASSWORD}]"),
    ]);
    run(&mut add_user, "").await.ok();

    // The Broker, over SCRAM, feeds a KafkaSink over mutual TLS, which a KafkaSource reads over PLAIN.
    let scram = |password: &str| {
        secret(
            "scram",
            json!({"protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512", "user": "bob", "password": password, "ca.crt": ca}),
        )
    };
    let from = |key: &str| format!("{{secretKeyRef: {{name: plain, key: {key}}}}}");
    let net = format!(
        "sasl: {{enable: true, user: {}, password: {}}}, tls: {{enable: true, caCert: {}}}",
        from("user"),
        from("password"),
        from("ca")
    );
    let manifests = [
        scram("wr0ng-passw0rd"),
        secret(
            "mutual",
            json!({"protocol": "SSL", "ca.crt": ca, "user.crt": certificate, "user.key": key}),
        ),
        secret("nameless", json!({"protocol": "SSL", "ca.crt": ca, "user.skip": "true"})),
        secret("distrust", json!({"protocol": "SSL", "user.crt": certificate, "user.key": key})),
        secret("plain", json!({"user": "ann", "password": format!("{PASSWORD}\n"), "ca": ca})),
        format!(
            "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: c}}, data: {{bootstrap.servers: '127.0.0.1:{sasl}', auth.secret.ref.name: scram}}}}\n"
        ),
        kafka_broker("config: {apiVersion: v1, kind: ConfigMap, name: c}"),
        resource(
            "eventing.knative.dev",
            "Trigger",
            "t",
            "broker: default, subscriber: {ref: {apiVersion: eventing.knative.dev/v1alpha1, kind: KafkaSink, name: mutual}}",
        ),
        resource(
            "sources.knative.dev",
            "KafkaSource",
            "s",
            &format!(
                "bootstrapServers: ['127.0.0.1:{sasl}'], topics: [out], initialOffset: earliest, net: {{{net}}}, sink: {{uri: '{}'}}",
                sink.at("/")
            ),
        ),
    ];
    let sinks = ["mutual", "nameless", "distrust"].map(|name| {
        let spec = format!("topic: out, numPartitions: 1, bootstrapServers: ['127.0.0.1:{mutual}'], auth: {{secret: {{ref: {{name: {name}}}}}}}");
        resource("eventing.knative.dev", "KafkaSink", name, &spec)
    });
    let server = Server::start_in(
        &kafka.namespace,
        &(manifests.concat() + &sinks.concat()),
        &["--log-level=trace"],
    )
    .await;
    let mut said = String::new();
    for (resource, cause) in [
        ("broker/default", "uthentication"),
        ("kafkasink/nameless", "cannot reach"),
        ("kafkasink/distrust", "certificate verify failed"),
    ] {
        said += &until(cause, async || {
            Some(server.condition(resource, "Ready", "False").await.to_string())
                .filter(|ready| ready.contains(cause))
        })
        .await;
    }
    server.apply(&scram(PASSWORD)).await.ok();
    server.ready("trigger/t").await;
    server.post(0..5, "t").await;
    sink.gets("/", 0..5).await;

    said += &(server.leat("get all,events -o yaml").await.ok() + &server.process.stderr());
    for hidden in [PASSWORD, "wr0ng-passw0rd", key.lines().nth(1).unwrap()] {
        assert!(!said.contains(hidden));
    }
}
