use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::*;

/// Writes an authority and a server's certificate beside the server. Returns the entries of a Secret
/// for a client whose name is `ann`.
fn certify(own: &OwnStreams) -> Value {
    let named = |name: &str, hosts: &[&str]| {
        let mut params =
            CertificateParams::new(Vec::from_iter(hosts.iter().map(|host| host.to_string())))
                .unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params
    };
    let mut params = named("authority", &[]);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let [server, client] = [named("server", &["127.0.0.1"]), named("ann", &[])].map(|params| {
        let key = KeyPair::generate().unwrap();
        (params.signed_by(&key, &authority).unwrap().pem(), key.serialize_pem())
    });
    for (name, text) in [("ca.crt", authority.pem()), ("tls.crt", server.0), ("tls.key", server.1)]
    {
        std::fs::write(own.path(name), text).unwrap();
    }
    json!({"ca.crt": authority.pem(), "tls.crt": client.0, "tls.key": client.1})
}

async fn works(server: &Server, sink: &Sink, manifests: &str, number: u32) {
    server.reload(manifests).await;
    server.ready("broker/default").await;
    post_patiently(server, number..number + 1).await;
    sink.gets("/", 0..=number).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn nats_takes_mutual_tls_passwords_and_keys_and_a_changed_secret_takes_effect() {
    let (own, sink) = (OwnStreams::new(Streams::Nats), Sink::accepting());
    let (client, key) = (certify(&own), nkeys::KeyPair::new_user());
    let [authority, certificate, private] =
        ["ca.crt", "tls.crt", "tls.key"].map(|name| own.path(name));
    own.start(&[
        &format!("tls {{ ca_file: {authority:?}, cert_file: {certificate:?}, key_file: {private:?}, verify: true }}"),
        &format!("authorization {{ users: [{{user: ann, password: hunter2}}, {{nkey: {}}}] }}", key.public_key()),
        "max_payload: 1MB",
    ])
    .await;
    let config = format!(
        "url: 'tls://127.0.0.1:{}'\nauth: {{secret: {{name: login}}, tls: {{secret: {{name: client}}}}}}",
        own.port
    );
    let common = with(&broker(""), &[("channel", "nats")])
        + &trigger("t", &sink.url, "")
        + &in_knative("ConfigMap", "config-nats-broker", json!({"eventing-nats": config}))
        + &in_knative("Secret", "client", client);
    let signing_in = |entries| common.clone() + &in_knative("Secret", "login", entries);
    let server = Server::start(&signing_in(json!({"user": "ann", "password": "hunter1"}))).await;
    not_ready(&server, "broker/default", "uthorization").await;
    works(&server, &sink, &signing_in(json!({"user": "ann", "password": "hunter2\n"})), 0).await;
    assert_eq!(server.event(9, "t").body(vec![0; 1 << 20]).send().await.unwrap().status(), 413);
    works(&server, &sink, &signing_in(json!({"nkey": key.seed().unwrap()})), 1).await;
    assert!(!server.process.stderr().contains("hunter"));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn rabbitmq_takes_tls_passwords_and_certificates_and_a_changed_secret_takes_effect() {
    let (own, sink) = (OwnStreams::new(Streams::Rabbitmq), Sink::accepting());
    let (client, port) = (certify(&own), own.port + 4);
    let file =
        |setting: &str, name| format!("ssl_options.{setting} = {}", own.path(name).display());
    own.start(&[
        &format!("listeners.ssl.1 = 127.0.0.1:{port}"),
        &format!("stream.listeners.ssl.1 = 127.0.0.1:{}", port - 120),
        "stream.advertised_tls_host = 127.0.0.1",
        &file("cacertfile", "ca.crt"),
        &file("certfile", "tls.crt"),
        &file("keyfile", "tls.key"),
        "ssl_options.verify = verify_peer",
        "ssl_options.fail_if_no_peer_cert = false",
        "ssl_cert_login_from = common_name",
        "auth_mechanisms.1 = PLAIN",
        "auth_mechanisms.2 = EXTERNAL",
        "default_user = ann",
        "default_pass = hunter2",
    ])
    .await;
    let common = with(&broker(""), &[("channel", "rabbitmq")])
        + &trigger("t", &sink.url, "")
        + &rabbitmq_source("s", &sink.url, "queueName: q, exchangeName: x", "");
    let signing_in = |mut entries: Value| {
        (entries["uri"], entries["port"]) =
            (json!("https://127.0.0.1:15671"), json!(port.to_string()));
        common.clone() + &in_knative("Secret", "rabbitmq-connection", entries)
    };
    let password = |text| json!({"username": "ann", "password": text, "ca.crt": client["ca.crt"]});
    let server =
        Server::start(&signing_in(json!({"username": "ann", "password": "hunter2"}))).await;
    not_ready(&server, "broker/default", "certificate").await;
    server.reload(&signing_in(password("hunter1"))).await;
    not_ready(&server, "broker/default", "password is wrong").await;
    not_ready(&server, "rabbitmqsource/s", "REFUSED").await;
    works(&server, &sink, &signing_in(password("hunter2")), 0).await;
    server.ready("rabbitmqsource/s").await;
    server.reload(&signing_in(password("hunter1"))).await;
    not_ready(&server, "rabbitmqsource/s", "REFUSED").await;
    works(&server, &sink, &signing_in(client.clone()), 1).await;
    server.ready("rabbitmqsource/s").await;
    assert!(!server.process.stderr().contains("hunter"));
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_channel_gets_no_event_by_naming_anothers_stream_as_its_source() {
    let ([owner, other], sink) = ([(); 2].map(|()| Streams::Nats.shared()), Sink::accepting());
    let channel = |stream: String| {
        v1alpha1(
            "messaging.knative.dev",
            "NatsJetStreamChannel",
            "c",
            &format!("stream: {{{stream}}}"),
        )
    };
    let private = owner.start(&channel(format!("overrideName: {}", owner.namespace))).await;
    let url = private.address_of("natsjsmc/c").await;
    let spec = format!(
        "channel: {{apiVersion: messaging.knative.dev/v1alpha1, kind: NatsJetStreamChannel, name: c}}, subscriber: {{uri: '{}'}}",
        sink.url
    );
    let manifests = channel(format!("config: {{sources: [{{name: {}}}]}}", owner.namespace))
        + &resource("messaging.knative.dev", "Subscription", "s", &spec);
    let copying = other.start(&manifests).await;
    copying.ready("subscription/s").await;
    assert_eq!(
        event(&private.http, &url, 1, "t").body("private").send().await.unwrap().status(),
        202
    );
    let letter = copying.dead_lettered(1).await[0].to_string();
    assert!(sink.received("/").is_empty() && !letter.contains("data_base64\":\"A"), "{letter}");
}

/// Signs claims as NATS's own tools do.
fn nats_jwt(issuer: &nkeys::KeyPair, subject: &nkeys::KeyPair, mut nats: Value) -> String {
    nats["version"] = json!(2);
    let claims =
        json!({"iss": issuer.public_key(), "sub": subject.public_key(), "iat": 1, "nats": nats});
    let header = json!({"typ": "JWT", "alg": "ed25519-nkey"});
    let signed =
        [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn nats_takes_a_credentials_file_with_the_documented_permissions_and_names_one_that_is_missing()
 {
    let (own, sink) = (OwnStreams::new(Streams::Nats), Sink::accepting());
    let (operator, user) = (nkeys::KeyPair::new_operator(), nkeys::KeyPair::new_user());
    let [system, account] = [(); 2].map(|()| nkeys::KeyPair::new_account());
    let mut limits = json!({"subs": -1, "data": -1, "payload": -1, "conn": -1, "wildcards": true, "imports": -1, "exports": -1});
    let system_jwt = nats_jwt(&operator, &system, json!({"type": "account", "limits": limits}));
    for name in ["mem_storage", "disk_storage", "streams", "consumer"] {
        limits[name] = json!(-1);
    }
    let account_jwt = nats_jwt(&operator, &account, json!({"type": "account", "limits": limits}));
    own.start(&[
        &format!("operator: {}", nats_jwt(&operator, &operator, json!({"type": "operator"}))),
        &format!("system_account: {}", system.public_key()),
        "resolver: MEMORY",
        &format!(
            "resolver_preload: {{{}: {system_jwt}, {}: {account_jwt}}}",
            system.public_key(),
            account.public_key()
        ),
    ])
    .await;
    let config = format!(
        "url: 127.0.0.1:{}\nauth: {{credentialFile: {{secret: {{name: user}}}}}}",
        own.port
    );
    let allowed_to = |publish: &[&str]| {
        let rights = json!({"type": "user", "subs": -1, "data": -1, "payload": -1, "pub": {"allow": publish}, "sub": {"allow": ["_INBOX.>"]}});
        let block = |name: &str, text: String| {
            format!("-----BEGIN {name}-----\r\n{text}\r\n------END {name}------\r\n")
        };
        let file = block("NATS USER JWT", nats_jwt(&account, &user, rights))
            + "\r\n"
            + &block("USER NKEY SEED", user.seed().unwrap());
        with(&broker(""), &[("channel", "nats")])
            + &trigger("t", &sink.url, "")
            + &in_knative("ConfigMap", "config-nats", json!({"eventing-nats": config}))
            + &in_knative("Secret", "user", json!({"nats.creds": file}))
    };
    let server = Server::start(&allowed_to(&["$JS.API.>"])).await;
    not_ready(&server, "broker/default", "ermissions Violation").await;
    works(&server, &sink, &allowed_to(&["$JS.API.>", "_leat.>"]), 0).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn nats_takes_a_token_in_its_url() {
    let (own, sink) = (OwnStreams::new(Streams::Nats), Sink::accepting());
    own.start(&["authorization { token: 'hunter/2' }"]).await;
    let tenant = Streams::Nats.at(format!("nats://hunter%2F2@127.0.0.1:{}", own.port));
    let server = tenant.replica(&(broker("") + &trigger("t", &sink.url, ""))).await;
    server.post([0], "t").await;
    sink.gets("/", [0]).await;
    own.script("stop", 0, &[]).await;
    let said = server.diagnosed("cannot reach NATS").await + &server.process.stderr();
    assert!(!said.contains("hunter"), "{said}");
}
