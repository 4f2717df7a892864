use serde_json::json;

use crate::harness::*;

const SOURCES: &str = "sources.knative.dev";

#[tokio::test]
async fn a_ping_source_fires_with_its_data_and_overrides() {
    let sink = Sink::accepting();
    let spec = format!(
        "schedule: '* * * * * *', timezone: Asia/Tokyo, contentType: text/plain, dataBase64: aGk=, \
         ceOverrides: {{extensions: {{team: a}}}}, sink: {{uri: '{}'}}",
        sink.at("/")
    );
    let server = Server::start(&resource(SOURCES, "PingSource", "p", &spec)).await;
    let ticks = sink.requests("/", 2).await;
    let headers =
        ["ce-type", "ce-source", "ce-team", "content-type"].map(|name| ticks[0].header(name));
    assert_eq!(
        headers,
        [
            "dev.knative.sources.ping",
            "/apis/v1/namespaces/default/pingsources/p",
            "a",
            "text/plain"
        ]
    );
    assert_eq!(ticks[0].body, "hi");
    assert_ne!(ticks[0].header("ce-id"), ticks[1].header("ce-id"));
    assert_eq!(server.get("pingsource/p").await["status"]["sinkUri"], sink.at("/"));
}

#[tokio::test]
async fn an_api_server_source_tells_of_selected_changes_and_never_of_a_secrets_data() {
    let sink = Sink::accepting();
    let source = |name: &str, rest: &str| {
        resource(
            SOURCES,
            "ApiServerSource",
            name,
            &format!("sink: {{uri: '{}/{name}'}}, {rest}", sink.url),
        )
    };
    let secret = |name: &str, namespace: &str, label: &str, value: &str| {
        let metadata = format!(
            "name: {name}, namespace: {namespace}, labels: {{watch: {label}}}, annotations: {{copy: {value}}}"
        );
        format!(
            "---\n{{apiVersion: v1, kind: Secret, metadata: {{{metadata}}}, stringData: {{key: {value}}}}}\n"
        )
    };
    let selected =
        "resources: [{apiVersion: v1, kind: Secret, selector: {matchLabels: {watch: me}}}]";
    let everywhere = "mode: Resource, namespaceSelector: {}, resources: [{apiVersion: v1, kind: Secret}], \
                      filters: [{exact: {namespace: other}}]";
    let manifests = source("refs", selected)
        + &source("whole", everywhere)
        + &secret("old", "default", "me", "x");
    let server = Server::start(&manifests).await;
    let others =
        secret("unselected", "default", "not", "x") + &secret("far", "other", "me", "hunter2");
    server.apply(&(others + &secret("s", "default", "me", "one"))).await.ok();
    server.apply(&secret("s", "default", "me", "two")).await.ok();
    server.leat("delete secret s").await.ok();

    for (received, action) in
        sink.requests("/refs", 3).await.iter().zip(["add", "update", "delete"])
    {
        assert_eq!(received.header("ce-type"), format!("dev.knative.apiserver.ref.{action}"));
        assert_eq!(received.header("ce-subject"), "/apis/v1/namespaces/default/secrets/s");
        assert_eq!(
            received.json(),
            json!({"apiVersion": "v1", "kind": "Secret", "name": "s", "namespace": "default"})
        );
    }
    let whole = sink.first("/whole").await.json();
    assert_eq!((&whole["metadata"]["name"], whole.get("data")), (&json!("far"), None));
    assert!(!whole.to_string().contains("hunter2"));
}

#[tokio::test]
async fn a_sources_events_outlive_its_own_change_a_dead_sink_and_a_kill() {
    let mut sink = Sink::down();
    let source = |team: &str| {
        let watched = "resources: [{apiVersion: v1, kind: ConfigMap}]";
        let spec = format!(
            "{watched}, ceOverrides: {{extensions: {{team: {team}}}}}, sink: {{uri: '{}'}}",
            sink.at("/")
        );
        resource(SOURCES, "ApiServerSource", "s", &spec)
    };
    let changed = source("b") + "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: new}}";
    let mut server = Server::start(&source("a")).await;
    server.reload(&changed).await;
    server.condition("apiserversource/s", "SinkReachable", "False").await;
    server.crash_and_restart().await;
    sink.accept();
    assert_eq!(sink.first("/").await.header("ce-name"), "new");
}

#[tokio::test]
async fn a_removed_source_with_no_sink_holds_back_nothing_else() {
    let spec = "schedule: '* * * * * *', sink: {ref: {apiVersion: leat.dev/v1, kind: LogSink, name: none}}";
    let server = Server::start(&(broker("") + &resource(SOURCES, "PingSource", "p", spec))).await;
    server.condition("pingsource/p", "SinkReachable", "False").await;
    server.reload("").await;
    server.gone("broker/default").await;
    assert_eq!(server.condition("pingsource/p", "Ready", "False").await["reason"], "Draining");
}
