use super::*;

async fn checks(server: &Server) -> Vec<String> {
    let findings = server.json("doctor").await;
    let line = |finding: &Value| {
        ["plane", "check", "resource"].map(|name| finding[name].as_str().unwrap()).join(" ")
    };
    let mut lines: Vec<_> = findings["items"].as_array().unwrap().iter().map(line).collect();
    lines.sort();
    lines
}

#[tokio::test]
async fn it_finds_trouble_in_both_planes_and_posts_nothing() {
    let (up, down) = (Sink::accepting(), Sink::down());
    let to = |name: &str, kind: &str| {
        let spec = format!(
            "broker: default, filter: {{attributes: {{type: none}}}}, subscriber: {{ref: {{apiVersion: messaging.knative.dev/v1, kind: {kind}, name: c}}}}"
        );
        resource("eventing.knative.dev", "Trigger", name, &spec)
    };
    let manifests = [
        broker(""),
        trigger("up", &up.url, "filter: {attributes: {type: none}}"),
        trigger("down", &down.url, "delivery: {retry: 1, backoffDelay: PT1H}"),
        to("dangling", "Channel"),
        to("risky", "InMemoryChannel"),
        resource("messaging.knative.dev", "InMemoryChannel", "c", ""),
    ];
    let server = Server::start_with(&manifests.concat(), &["--disk-quota=100KB"]).await;
    let found =
        ["control ready trigger/dangling", "data sink trigger/down", "data volatile trigger/risky"];
    assert_eq!(checks(&server).await, found);
    assert_has(
        &server.leat("doctor").await.stdout,
        &[&down.url, "cannot connect", "leat describe trigger/dangling"],
    );
    assert!(up.received("/").is_empty());
    while server.event(0, "t").body(vec![0; 2000]).send().await.unwrap().status() == 202 {}
    assert!(checks(&server).await.contains(&"data quota broker/default".into()));
}

#[tokio::test]
async fn it_finds_drift_from_the_files() {
    let sink = Sink::accepting();
    let [a, b, c] = ["a", "b", "c"].map(|name| trigger(name, &sink.url, ""));
    let server = Server::start(&(broker("") + &a + &b + &c)).await;
    assert!(checks(&server).await.is_empty());
    server.apply(&trigger("a", &sink.at("/other"), "")).await.ok();
    server.leat("delete trigger/b").await.ok();
    server.write_manifests(&(broker("") + &a + &b));
    assert_has(
        &server.leat("doctor").await.stdout,
        &["differs from the files", "does not exist", "has left the files"],
    );
    assert_eq!(server.get("trigger/a").await["spec"]["subscriber"]["uri"], sink.at("/other"));
    server.write_manifests("kind: [");
    assert_has(&server.leat("doctor").await.stdout, &["manifests.yaml:1", "will not start again"]);
}

#[tokio::test]
async fn it_finds_a_revision_that_has_not_taken_over() {
    let service = |command: &str| {
        resource(
            "serving.knative.dev",
            "Service",
            "app",
            &format!("template: {{spec: {{containers: [{{command: [{command}]}}]}}}}"),
        )
    };
    let server = Server::start("").await;
    server.apply(&service("leat, listen")).await.ok();
    server.ready("ksvc/app").await;
    assert!(checks(&server).await.is_empty());
    assert_eq!(server.metric("revision_replicas", &["app-00001"]).await, 1.0);
    server.apply(&service("'false'")).await.ok();
    server.condition("ksvc/app", "Ready", "False").await;
    assert_eq!(
        checks(&server).await,
        ["control ready service/app", "control revision configuration/app"]
    );
}

on_streams!(replicas_whose_rules_differ_are_found_by_each);
async fn replicas_whose_rules_differ_are_found_by_each(on: Streams) {
    let (tenant, sink) = (on.shared(), Sink::accepting());
    let manifests = broker("") + &trigger("t", &sink.at("/"), "");
    let replicas = [tenant.replica(&manifests).await, tenant.replica(&manifests).await];
    assert_has(&replicas[0].leat("pause t").await.stderr, &["only this server"]);
    for replica in &replicas {
        replica.diagnosed("another replica has other Triggers").await;
    }
    assert_has(&replicas[0].apply(&manifests).await.stderr, &["only this server"]);
    replicas[0].leat("resume t").await.ok();
    replicas[0].diagnosed("Nothing is wrong").await;
}
