use serde_json::Value;

use crate::harness::*;

const QUICKSTART: &str = include_str!("../../examples/quickstart/quickstart.yaml");

#[tokio::test]
async fn the_readmes_curl_shows_up_in_the_quickstart() {
    let server = Server::start(QUICKSTART).await;
    server
        .process
        .logged(&format!("post events for Broker default/default to {}", server.broker_url()))
        .await;
    let readme = include_str!("../../README.md");
    let curl: Vec<_> = readme
        .lines()
        .skip_while(|line| !line.starts_with("curl"))
        .take_while(|line| *line != "```")
        .collect();
    let mut request = server.http.post(server.broker_url());
    for pair in curl.concat().split('\'').collect::<Vec<_>>().chunks_exact(2) {
        request = match pair[1].split_once(": ").filter(|_| pair[0].ends_with("-H ")) {
            Some((name, value)) => request.header(name, value),
            None => request.body(pair[1].to_owned()),
        };
    }
    assert_eq!(request.send().await.unwrap().status(), 202);
    server.process.printed("type: com.example.hello").await;
}

#[tokio::test]
async fn errors_are_all_listed_and_start_nothing() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(dir.path().join("app/deep")).unwrap();
    std::fs::write(dir.path().join("app/deep/a.yml"), broker("delivry: {}")).unwrap();
    std::fs::write(
        dir.path().join("app/b.json"),
        r#"{"apiVersion": "sinks.knative.dev/v1alpha1", "kind": "IntegrationSink"}"#,
    )
    .unwrap();
    std::fs::write(dir.path().join("app/notes.txt"), "{{{").unwrap();
    for command in ["validate", "serve"] {
        let mut command = leat(&[command, "-f", "app", "-f", "-", "-f", "missing.yaml"]);
        let said =
            run(command.current_dir(dir.path()), &trigger("t", "nowhere", "")).await.refused();
        assert_has(
            &said,
            &[
                "app/deep/a.yml:2: error: Broker default/default: spec.delivry: unknown field; did you mean \"delivery\"?",
                "app/b.json:1: error: kind: Leat does not support \"IntegrationSink\"",
                "<stdin>:2: error: Trigger default/t: spec.subscriber.uri: expected an absolute URL",
                "missing.yaml: error: cannot be read",
                "4 error(s)",
            ],
        );
    }
    assert!(!dir.path().join("leat-data").exists());
}

#[tokio::test]
async fn an_absent_reference_and_a_foreign_kind_are_only_warnings() {
    let manifests =
        trigger("t", "http://x", "") + "---\n{apiVersion: networking.k8s.io/v1, kind: Ingress}";
    let output = run(&mut leat(&["validate", "-f", "-"]), &manifests).await;
    assert_has(
        &output.stderr,
        &[
            "warning: Trigger default/t: spec.broker: Broker default/default does not exist",
            "skipped \"Ingress\"",
        ],
    );
    output.ok();
}

#[tokio::test]
async fn an_export_starts_another_server() {
    let sequence = resource("flows.knative.dev", "Sequence", "s", "steps: [{uri: 'http://x'}]");
    let first = Server::start(&format!("{QUICKSTART}{sequence}")).await;
    let second = Server::start(&first.leat("get all,ns -o yaml").await.ok()).await;
    assert_eq!(second.leat("get all -o name").await.ok(), first.leat("get all -o name").await.ok());
    second.post([5], "t").await;
    second.process.printed("id: 5\n").await;
}

#[tokio::test]
async fn send_posts_from_flags_and_files_and_listen_prints() {
    let (sink, url) =
        Process::listen(&["-o", "json", "--fail-first", "1", "--fail-status", "418"]).await;
    assert_has(
        &run(&mut leat(&["send", &url, "-t", "t"]), "").await.refused(),
        &["418", "asked to fail"],
    );
    run(
        &mut leat(&["send", &url, "-t", "t", "--id", "1", "-e", "team=a", "-d", "@-"]),
        "{\n\"n\": 1}",
    )
    .await
    .ok();
    let line = |id: u32| format!(r#"{{"specversion":"1.0","id":"{id}","source":"/s","type":"t"}}"#);
    let bad =
        run(&mut leat(&["send", &url, "-f", "-"]), &format!("{}\n{{}}", line(9))).await.refused();
    assert_has(&bad, &["line 2", "specversion"]);
    run(&mut leat(&["send", &url, "-f", "-"]), &format!("\u{feff}{}\r\n[{}]", line(2), line(3)))
        .await
        .ok();
    sink.printed(r#""id":"3""#).await;
    let events: Vec<Value> =
        sink.stdout().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(events.iter().map(|event| &event["id"]).collect::<Vec<_>>(), ["1", "2", "3"]);
    assert_eq!((&events[0]["data"]["n"], &events[0]["team"]), (&1.into(), &"a".into()));
}

#[tokio::test]
async fn the_client_commands_have_kubectls_habits() {
    let mut server = Server::start("").await;
    let event_type = "---\n{apiVersion: eventing.knative.dev/v1beta2, kind: EventType, metadata: {name: e, labels: {a: b}}, spec: {type: order, broker: default}}";
    let manifests = broker("") + event_type;
    let applied = run(&mut server.client_command("apply -n shop -f -"), &manifests).await.ok();
    assert_has(&applied, &["broker.eventing.knative.dev/default created"]);
    server.ready("eventtype/e -n shop").await;
    server.ready("broker/default -n shop").await;
    let watch = Process::spawn(&mut server.client_command("get brokers -n shop -w -o name"));
    watch.printed("/default").await;
    assert_has(
        &server.leat("get brokers -A -o wide").await.ok(),
        &["NAMESPACE", "CLASS", "shop", "/shop/default"],
    );
    assert_has(
        &server.leat("get eventtypes -n shop -l a=b").await.ok(),
        &["order", "Broker", "True"],
    );
    assert_has(
        &server.leat("describe broker default -n shop").await.ok(),
        &["IngressReady", "retry: 10", "is ready"],
    );
    assert_has(&server.leat("get brokers").await.stderr, &["No resources found"]);
    assert_has(&server.leat("get trigers").await.refused(), &["did you mean \"triggers\""]);
    assert_has(&server.leat("delete broker none").await.refused(), &["not found"]);
    assert_has(
        &run(&mut server.client_command("delete -n shop -f -"), &manifests).await.ok(),
        &["/e deleted"],
    );
    assert_has(&server.leat("completions bash").await.ok(), &["describe"]);

    server.stop(rustix::process::Signal::TERM).await.ok();
    assert_has(&server.leat("get brokers").await.refused(), &["no server answers", "leat serve"]);
    assert_has(&server.leat("get brokers --data-dir none").await.refused(), &["no server found"]);
}

#[tokio::test]
async fn validate_passes_over_node_modules_and_says_what_will_not_run() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("node_modules")).unwrap();
    std::fs::write(folder.path().join("node_modules/package.json"), "{not json").unwrap();
    let manifests = broker("")
        + &resource("apps", "StatefulSet", "db", "")
        + &resource("apps", "Deployment", "web", "");
    std::fs::write(folder.path().join("app.yaml"), manifests).unwrap();
    let said = run(leat(&["validate", "-f"]).arg(folder.path()), "").await.ok();
    assert_has(&said, &["2 warning(s); these will not run: StatefulSet db, Deployment web"]);
}
