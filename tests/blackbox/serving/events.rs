use super::*;

pub const TO_APP: &str =
    "{ref: {apiVersion: serving.knative.dev/v1, kind: Service, name: app}, uri: /in}";

pub fn trigger_to(subscriber: &str, rest: &str) -> String {
    broker("")
        + &resource(
            "eventing.knative.dev",
            "Trigger",
            "t",
            &format!("broker: default, subscriber: {subscriber}, {rest}"),
        )
}

#[tokio::test]
async fn a_backlog_wakes_a_service_and_scales_it_without_spending_an_attempt() {
    let app = App {
        env: &["START_MS=4000", "WORK_MS=50"],
        revision: "containerConcurrency: 1",
        scaling: &["max-scale=3"],
        ..App::default()
    };
    // Each event has one attempt, whose timeout is shorter than a cold start or the wait in the
    // queue.
    let server = Server::start(
        &(trigger_to(TO_APP, "delivery: {retry: 0, timeout: PT3S}") + &app.service()),
    )
    .await;
    server.post(0..400, "t").await;
    server.scales_to("app-00001", 3).await;
    let logs = until("every event", async || {
        Some(server.logs("app", "event").await).filter(|logs| logs.matches("event ").count() >= 400)
    })
    .await;
    assert_eq!(logs.matches("at /in with 1 busy").count(), 400);
    assert!(server.dead_letters().await.is_empty());
}

#[tokio::test]
async fn the_example_goes_to_zero_and_takes_its_canary() {
    let server = Server::start(include_str!("../../../examples/serving/app.yaml")).await;
    server.ready("ksvc/greeter").await;
    server.condition("rev/greeter-v1", "Active", "False").await;
    server.process.printed("greeting.v1").await;
    server.apply(include_str!("../../../examples/serving/canary.yaml")).await.ok();
    server.ready("ksvc/greeter").await;
    let count = |text: &str| server.process.stdout().matches(text).count();
    let before = count("greeting.v");
    server.post(0..1000, "t").await;
    until("the replies", async || (count("greeting.v") >= before + 1000).then_some(())).await;
    assert!((33..167).contains(&count("greeting.v2")));
}

#[tokio::test]
async fn a_container_source_reaches_a_cluster_local_service_and_follows_its_sink() {
    let sink = Sink::accepting();
    let source = |to: &str| {
        let spec = format!(
            "{}, ceOverrides: {{extensions: {{a: b}}}}, sink: {to}",
            App::default().template()
        );
        resource("sources.knative.dev", "ContainerSource", "s", &spec)
    };
    let hidden = App::default().service().replacen(
        "name: app",
        "name: app, labels: {networking.knative.dev/visibility: cluster-local}",
        1,
    );
    let server = Server::start(&(hidden + &source(TO_APP))).await;
    server.ready("containersource/s").await;
    server.logs("app", "event 1 at /in").await;
    server.logs("containersource/s", "started").await;
    server.apply(&source(&format!("{{uri: '{}'}}", sink.at("/")))).await.ok();
    assert_eq!(sink.first("/").await.body, r#"{"extensions":{"a":"b"}}"#);
    server.logs("containersource/s", "terminated").await;
}

#[tokio::test]
async fn a_deployment_runs_while_a_service_or_a_binding_selects_it() {
    let deployment = |name: &str, replicas: u32, rest: &str| {
        let template = format!(
            "{{metadata: {{labels: {{app: {name}}}}}, spec: {{containers: [{}], {rest}}}}}",
            App::default().container()
        );
        resource(
            "apps",
            "Deployment",
            name,
            &format!(
                "replicas: {replicas}, selector: {{matchLabels: {{app: {name}}}}}, template: {template}"
            ),
        )
    };
    let service = "---\n{apiVersion: v1, kind: Service, metadata: {name: show}, spec: {selector: {app: display}, ports: [{port: 80, targetPort: 8080}]}}\n";
    let binding = "subject: {apiVersion: apps/v1, kind: Deployment, name: sender}, sink: {ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}";
    let manifests = [
        trigger_to("{ref: {apiVersion: v1, kind: Service, name: show}}", ""),
        service.to_owned(),
        deployment("display", 2, ""),
        deployment("sender", 1, ""),
        deployment("unrelated", 1, "nodeSelector: {disk: ssd}"),
        resource("sources.knative.dev", "SinkBinding", "b", binding),
    ];
    let server = Server::start(&manifests.concat()).await;
    server.logs("deployment/display", "event 1").await;
    server.ready("deployment/display").await;
    assert_eq!(server.names("pods -l app=display").await.len(), 2);
    assert_eq!(
        server.condition("deployment/unrelated", "Ready", "False").await["reason"],
        "NotSelected"
    );

    server.apply(&service.replace("app: display", "app: unrelated")).await.ok();
    until("the refusal", async || {
        server.condition("deployment/unrelated", "Ready", "False").await["message"]
            .as_str()?
            .contains("nodeSelector")
            .then_some(())
    })
    .await;
    until("its pods to go", async || {
        server.names("pods -l app=display").await.is_empty().then_some(())
    })
    .await;
}

#[tokio::test]
async fn events_that_wait_follow_a_change_of_traffic() {
    let slow = App {
        env: &["WORK_MS=600000"],
        revision: "containerConcurrency: 1",
        scaling: &["max-scale=1"],
        ..App::default()
    };
    let server = Server::start(&(trigger_to(TO_APP, "") + &slow.service())).await;
    server.post(0..20, "t").await;
    server.logs("app", "working").await;
    App::default().deploy(&server).await;
    until("the other nineteen", async || {
        (server.logs("rev/app-00002", "event").await.matches("event ").count() == 19).then_some(())
    })
    .await;
}

#[tokio::test]
async fn events_get_a_share_of_a_service_that_requests_keep_busy() {
    let app =
        App { env: &["WORK_MS=100"], scaling: &["target=5", "max-scale=1"], ..App::default() };
    let to_app = trigger("t", "http://app.default.svc.cluster.local", "");
    let server = Server::start(&(app.service() + &broker("") + &to_app)).await;
    server.ready("ksvc/app").await;
    let requests = futures_util::future::join_all((0..12).map(async |_| {
        loop {
            assert_eq!(server.status_of("app", "/").await, 200);
        }
    }));
    let events = async {
        server.post(0..20, "t").await;
        server.drained().await;
    };
    tokio::select! {
        _ = requests => {}
        () = events => {}
    }
    assert_eq!(server.metric("deliveries_total", &["delivered"]).await, 20.0);
}
