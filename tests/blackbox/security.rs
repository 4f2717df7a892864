use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::harness::*;

fn guarded(manifest: &str) -> String {
    annotated(manifest, "leat.dev/token-secret", "tokens")
}

#[tokio::test]
async fn a_token_is_demanded_on_every_road_and_a_missing_secret_admits_nobody() {
    let channel = guarded(&resource("messaging.knative.dev", "Channel", "c", ""));
    let server = Server::start(&(guarded(&broker("")) + &channel)).await;
    assert_eq!(server.event(1, "t").bearer_auth("").send().await.unwrap().status(), 503);
    assert_eq!(
        server.condition("broker/default", "Ready", "False").await["reason"],
        "SecretUnusable"
    );
    server.apply(&secret("tokens", "old: one, new: \"two\\n\"")).await.ok();
    tokio::join!(server.ready("broker/default"), server.ready("channel/c"));
    let (h2c, inner) = (
        client().http2_prior_knowledge().build().unwrap(),
        server.get("channel/c").await["status"]["address"]["url"].take(),
    );
    for (http, url) in [
        (&server.http, &*server.broker_url()),
        (&h2c, &(server.broker_url() + "/")),
        (&server.http, inner.as_str().unwrap()),
    ] {
        for (header, status) in [
            ("", 401),
            ("Bearer on", 401),
            ("Basic one", 401),
            ("Bearer one", 202),
            ("bearer two", 202),
        ] {
            assert_eq!(
                event(http, url, 1, "t")
                    .header("authorization", header)
                    .send()
                    .await
                    .unwrap()
                    .status(),
                status,
                "{url} {header}"
            );
        }
    }
    run(leat(&["send", &server.broker_url(), "-t", "t"]).env("LEAT_TOKEN", "one"), "").await.ok();

    // A Trigger in another namespace needs the token too, and cannot name this namespace's Secret.
    let elsewhere =
        |manifest: String| manifest.replace("metadata: {", "metadata: {namespace: other, ");
    let hop = trigger("hop", &server.broker_url(), "");
    server.apply(&elsewhere(broker("") + &hop)).await.ok();
    server.ready("trigger/hop -n other").await;
    event(&server.http, &server.broker_url().replacen("/default/", "/other/", 1), 7, "t")
        .send()
        .await
        .unwrap();
    until("the wait", async || {
        server.leat("status -n other").await.ok().contains("wants a token").then_some(())
    })
    .await;
    server.apply(&elsewhere(annotated(&hop, "leat.dev/headers-secret", "tokens"))).await.ok();
    assert_has(
        &server.condition("trigger/hop -n other", "Ready", "False").await.to_string(),
        &["other/tokens does not exist"],
    );
    server.leat("trace 7").await.refused();
    server.apply(&elsewhere(secret("tokens", "Authorization: Bearer two"))).await.ok();
    server.leat("status -A --wait-drained").await.ok();
    server.leat("trace 7").await.ok();
}

#[tokio::test]
async fn a_broker_cannot_borrow_another_namespaces_kafka_secret() {
    let config = "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: c, namespace: other}, data: {bootstrap.servers: '127.0.0.1:1', auth.secret.ref.name: s}}\n";
    let borrower = broker("config: {apiVersion: v1, kind: ConfigMap, name: c, namespace: other}");
    let server = Server::start(
        &(annotated(&borrower, "eventing.knative.dev/broker.class", "Kafka") + config),
    )
    .await;
    assert_has(
        &server.condition("broker/default", "Ready", "False").await.to_string(),
        &["names a Secret of its own namespace"],
    );
}

#[tokio::test]
async fn the_listener_has_tls_takes_a_renewed_certificate_and_still_serves_its_own_programs() {
    let dir = tempfile::tempdir().unwrap();
    let [certificate, key] =
        ["tls.crt", "tls.key"].map(|name| dir.path().join(name).to_str().unwrap().to_owned());
    let pairs = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    fs::write(&certificate, pairs[0].cert.pem())
        .and(fs::write(&key, pairs[0].signing_key.serialize_pem()))
        .unwrap();
    let program = "template: {spec: {containers: [{command: [sh, -c, 'leat send $K_SINK -t t --id inside && exec sleep 600']}]}}";
    let source = resource(
        "sources.knative.dev",
        "ContainerSource",
        "s",
        &format!(
            "{program}, sink: {{ref: {{apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}}}"
        ),
    );
    let server = Server::start_with(
        &(broker("") + &source),
        &["--tls-cert", &certificate, "--tls-key", &key],
    )
    .await;
    let url = server.broker_url().replace("http:", "https:");
    assert_eq!(server.get("broker/default").await["status"]["address"]["url"], url);
    assert!(server.event(1, "t").send().await.is_err());
    let send =
        async || run(&mut leat(&["send", &url, "-t", "t", "--ca-file", &certificate]), "").await;
    send().await.ok();
    until("the program's event", async || {
        server.leat("trace inside").await.status.success().then_some(())
    })
    .await;

    fs::write(&certificate, pairs[1].cert.pem()).unwrap();
    server.process.logged("kept the last good certificate").await;
    send().await.refused();
    fs::write(&key, pairs[1].signing_key.serialize_pem()).unwrap();
    server.process.logged("reloaded the certificate").await;
    send().await.ok();
}

#[tokio::test]
async fn the_read_only_token_changes_nothing_and_rotation_ends_every_old_one() {
    let mut server = Server::start(
        &(broker("") + &trigger("t", "http://127.0.0.1:1", "") + &secret("s", "a: hunter2")),
    )
    .await;
    let reader = |words: &str| format!("{words} --kubeconfig leat-data/kubeconfig-read-only");
    for words in ["get all", "status", "dlq list", "describe trigger/t"] {
        server.leat(&reader(words)).await.ok();
    }
    for words in [
        "get secrets -A",
        "get secret/s",
        "get secrets -w",
        "delete trigger/t",
        "pause t",
        "dlq purge -y",
        "replay t --since 1h",
        "rotate-tokens",
    ] {
        assert_has(&server.leat(&reader(words)).await.refused(), &["read-only"]);
    }
    let link = server.leat(&reader("console")).await.ok();
    let (base, token) = link.trim().trim_end_matches("&read-only").split_once("/#token=").unwrap();
    let console = |operation: &str| {
        server.http.post(format!("{base}/leat/v1/{operation}")).bearer_auth(token).json(&json!({}))
    };
    for (request, status) in [
        (console("graph"), 200),
        (console("purge"), 403),
        (console("graph").header("host", "rebound.example"), 403),
    ] {
        let response = request.header("origin", "https://other.example").send().await.unwrap();
        assert_eq!(
            (response.status().as_u16(), response.headers().get("access-control-allow-origin")),
            (status, None)
        );
    }

    fs::copy(server.path("leat-data/kubeconfig"), server.path("stolen")).unwrap();
    let mut tail = Process::spawn(&mut server.client_command("tail --kubeconfig stolen"));
    tail.logged("following").await;
    let mut slow =
        BufReader::new(TcpStream::connect(base.trim_start_matches("http://")).await.unwrap());
    let head = format!(
        "POST /leat/v1/graph HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {token}\r\n"
    );
    slow.write_all((head + "expect: 100-continue\r\ncontent-length: 2\r\n\r\n").as_bytes())
        .await
        .unwrap();
    let mut answers = slow.lines();
    assert_eq!(answers.next_line().await.unwrap().unwrap(), "HTTP/1.1 100 Continue");
    server.leat("rotate-tokens").await.ok();
    answers.next_line().await.unwrap();
    assert_eq!(answers.next_line().await.unwrap().unwrap(), "HTTP/1.1 503 Service Unavailable");
    tail.wait().await.refused();
    assert_eq!(console("graph").send().await.unwrap().status(), 401);
    server.crash_and_restart().await;
    server.leat(&reader("status")).await.ok();
    let [old, new] = ["stolen", "leat-data/kubeconfig"]
        .map(|name| fs::read_to_string(server.path(name)).unwrap());
    let address =
        |config: &str| config.lines().find(|line| line.contains("server:")).unwrap().to_owned();
    fs::write(server.path("stolen"), old.replace(&address(&old), &address(&new))).unwrap();
    assert_has(
        &server.leat("status --kubeconfig stolen").await.refused(),
        &["token is missing or wrong"],
    );
}

#[tokio::test]
async fn the_data_folder_is_private_also_if_it_was_made_beforehand() {
    let dir = tempfile::tempdir().unwrap();
    fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let _server =
        Server::start_with(&broker(""), &["--data-dir", dir.path().to_str().unwrap()]).await;
    for path in fs::read_dir(dir.path())
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([dir.path().into()])
    {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[tokio::test]
#[ignore = "needs root, for a network of its own"]
async fn listening_beyond_loopback_without_a_token_earns_a_warning() {
    let mut server = Server::start(
        &(broker("") + &guarded(&resource("eventing.knative.dev", "Broker", "shut", ""))),
    )
    .await;
    server.stop(rustix::process::Signal::TERM).await;
    let mut isolated = tokio::process::Command::new("unshare");
    isolated.args([
        "--net",
        env!("CARGO_BIN_EXE_leat"),
        "serve",
        "--listen=0.0.0.0:8080",
        "--admin-listen=0.0.0.0:8081",
        "--api-listen=0.0.0.0:8443",
    ]);
    let process = Process::spawn(isolated.current_dir(server.path("")));
    process.logged(" ready ").await;
    let warnings: Vec<_> = process
        .stderr()
        .lines()
        .filter(|line| line.contains("from anyone"))
        .map(str::to_owned)
        .collect();
    assert!(warnings.len() == 1 && warnings[0].contains("default/default"), "{warnings:?}");
}

#[tokio::test]
async fn a_password_in_a_url_reaches_its_sink_and_never_the_read_only_token() {
    let sink = Sink::answering(async |received| match &*received.path {
        "/changes" => axum::http::StatusCode::OK,
        _ => axum::http::StatusCode::BAD_REQUEST,
    });
    let uri = sink.at("/").replace("//", "//ann:hunter2@");
    let watcher = format!(
        "mode: Resource, resources: [{{apiVersion: eventing.knative.dev/v1, kind: Trigger}}], \
         sink: {{uri: '{uri}changes'}}"
    );
    let server = Server::start(
        &(broker("") + &resource("sources.knative.dev", "ApiServerSource", "s", &watcher)),
    )
    .await;
    let reader = |words: &str| format!("{words} --kubeconfig leat-data/kubeconfig-read-only");
    let watch = Process::spawn(&mut server.client_command(&reader("get triggers -w -o json")));
    let applied = json!({"spec": {"subscriber": {"uri": uri}}}).to_string();
    let copy = "kubectl.kubernetes.io/last-applied-configuration";
    let config = "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: c}, \
                  data: {a: 'db: postgres://ann:hunter2@db/shop'}}\n";
    server.apply(&(annotated(&trigger("t", &uri, ""), copy, &applied) + config)).await.ok();
    server.ready("trigger/t").await;
    server.post([1], "t").await;
    assert_eq!(sink.first("/").await.header("authorization"), "Basic YW5uOmh1bnRlcjI=");
    assert_eq!(server.get("trigger/t").await["spec"]["subscriber"]["uri"], uri);
    server.drained().await;
    server.write_manifests(&trigger("t", &uri.replace("http", "ftp"), ""));
    watch.printed("***@").await;

    let mut seen = vec![watch.stdout(), sink.first("/changes").await.json().to_string()];
    for words in [
        "get all -o yaml",
        "get trigger/t -o json",
        "get configmaps -o json",
        "describe trigger/t",
        "status -o json",
        "trace 1",
        "dlq show",
        "doctor",
    ] {
        seen.push(server.leat(&reader(words)).await.stdout);
    }
    for text in seen {
        assert!(!text.is_empty() && !text.contains("hunter2"), "{text}");
    }
}
