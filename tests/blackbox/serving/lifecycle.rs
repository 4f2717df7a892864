use rustix::process::Signal;
use serde_json::json;

use super::*;

#[tokio::test]
async fn a_process_gets_its_own_environment_and_folder_and_none_of_leats() {
    let data = "---\n{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {key: \"a\\n$(PORT)\"}}\n\
                ---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: c}, data: {COLOUR: red}}\n";
    let container = "workingDir: ./leat-data, args: ['--as=$(K_REVISION)', '$(FROM_COLOUR)'], envFrom: [{prefix: FROM_, configMapRef: {name: c}}]";
    let secret = "env: [{name: SECRET, valueFrom: {secretKeyRef: {name: s, key: key}}}";
    let service = App { container, ..App::default() }.service().replace("env: [", secret);
    let server = Server::start(&service).await;
    assert_eq!(
        server.condition("rev/app-00001", "Ready", "False").await["reason"],
        "CreateContainerConfigError"
    );
    server.apply(data).await.ok();
    server.ready("ksvc/app").await;

    let answer = server.ask("app").await;
    let names: Vec<_> = answer["env"].as_object().unwrap().keys().collect();
    assert_eq!(
        names,
        [
            "FROM_COLOUR",
            "HTTP_PROXY",
            "K_CONFIGURATION",
            "K_REVISION",
            "K_SERVICE",
            "NO_PROXY",
            "PATH",
            "PORT",
            "SECRET",
            "http_proxy",
            "no_proxy"
        ]
    );
    assert_eq!(
        (&answer["env"]["SECRET"], &answer["args"]),
        (&json!("a\n$(PORT)"), &json!(["--as=app-00001", "red"]))
    );
    assert_eq!(answer["cwd"], json!(server.path("leat-data").canonicalize().unwrap()));
    let (status, port) = (
        server.get("service/app").await["status"].take(),
        server.address("events").rsplit(':').next().unwrap(),
    );
    assert_eq!(status["url"], format!("http://app.default.localhost:{port}"));
    assert_eq!(status["address"]["url"], "http://app.default.svc.cluster.local");
    assert_eq!(
        status["traffic"],
        json!([{"revisionName": "app-00001", "latestRevision": true, "percent": 100}])
    );
    assert_eq!(
        server.get("rev/app-00001").await["metadata"]["labels"]["serving.knative.dev/routingState"],
        "active"
    );
    assert!(!server.logs("app", "started").await.contains('\x1b'));
}

#[tokio::test]
async fn a_mended_config_map_ends_a_crash_loop() {
    let config = |path: &str| {
        format!(
            "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: c}}, data: {{CRASH_IF: {path}}}}}\n"
        )
    };
    let app = App { container: "envFrom: [{configMapRef: {name: c}}]", ..App::default() };
    let server = Server::start(&(config("/") + &app.service())).await;
    server.condition("rev/app-00001", "Ready", "False").await;
    server.apply(&config("/nothing")).await.ok();
    server.ready("ksvc/app").await;
}

#[tokio::test]
async fn a_bad_deploy_says_why_and_leaves_the_last_revision_serving() {
    let server = App::default().start().await;
    server.apply(&App { env: &["CRASH_IF=/"], ..App::default() }.service()).await.ok();
    assert_eq!(server.condition("ksvc/app", "Ready", "False").await["reason"], "RevisionFailed");
    let failure = server.condition("rev/app-00002", "Ready", "False").await;
    assert_eq!(failure["reason"], "ExitCode3");
    assert_has(failure["message"].as_str().unwrap(), &["cannot go on"]);

    let never = App { env: &["START_MS=600000"], ..App::default() }.service();
    server
        .apply(
            &never.replace(
                "annotations: {",
                "annotations: {serving.knative.dev/progress-deadline: 1s",
            ),
        )
        .await
        .ok();
    server.condition("ksvc/app", "Ready", "False").await;
    assert_eq!(
        server.condition("rev/app-00003", "Ready", "False").await["reason"],
        "ProgressDeadlineExceeded"
    );
    server.apply(&App::default().service().replace("test-app", "no-such-app")).await.ok();
    server.condition("ksvc/app", "Ready", "False").await;
    assert_has(
        &server.condition("rev/app-00004", "Ready", "False").await.to_string(),
        &["ExitCode127", "no-such-app"],
    );

    server.ready("route/app").await;
    assert_eq!(server.revision_at("app").await, "app-00001");
    App::default().deploy(&server).await;
    assert_eq!(server.revision_at("app").await, "app-00005");
}

#[tokio::test]
async fn no_process_outlives_a_killed_leat_and_a_restart_serves_the_same_revision() {
    // The program is a grandchild in a process group of its own, and ignores SIGTERM.
    let service = App { env: &["DEAF=1"], ..App::default() }
        .service()
        .replace("command: [", "command: [timeout, '600', ");
    let mut server = Server::start(&service).await;
    server.ready("ksvc/app").await;
    let pid = server.ask("app").await["pid"].take();
    server.stop(Signal::KILL).await;
    ends(&pid).await;

    server.start_again().await;
    assert!(server.names("pods").await.is_empty());
    let answer = server.ask("app").await;
    assert_eq!(
        (&answer["env"]["K_REVISION"], server.names("revisions").await.len()),
        (&json!("app-00001"), 1)
    );
    server.stop(Signal::TERM).await.ok();
    ends(&answer["pid"]).await;
}

#[tokio::test]
async fn an_instance_drains_before_sigterm_and_is_killed_if_it_stays() {
    let server =
        App { env: &["DEAF=1"], revision: "terminationGracePeriodSeconds: 4", ..App::default() }
            .start()
            .await;
    let pid = server.ask("app").await["pid"].take();
    let delete = async {
        server.logs("app", "working").await;
        server.leat("delete ksvc app").await.ok();
    };
    assert_eq!(tokio::join!(server.status_of("app", "/?1500"), delete).0, 200);
    ends(&pid).await;
    assert_eq!(
        (server.status_of("app", "/").await, server.leat("get all -o name").await.ok()),
        (404, String::new())
    );
}

#[tokio::test]
async fn probes_take_an_instance_out_of_service_and_restart_it() {
    let dir = tempfile::tempdir().unwrap();
    let (sick, dead) = (dir.path().join("sick"), dir.path().join("dead"));
    let quick = "periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 30";
    let container = format!(
        "readinessProbe: {{httpGet: {{path: health, port: 8080}}, {quick}}}, \
         livenessProbe: {{exec: {{command: [sh, -c, '! rm {}']}}, {quick}}}",
        dead.display()
    );
    let server = App {
        env: &[&format!("SICK_IF={}", sick.display())],
        container: &container,
        ..App::default()
    }
    .start()
    .await;
    let pid = server.ask("app").await["pid"].take();
    std::fs::write(&sick, "").unwrap();
    assert_eq!(server.condition("rev/app-00001", "Ready", "False").await["reason"], "Unhealthy");
    assert_eq!(server.status_of("app", "/").await, 503);
    std::fs::remove_file(&sick).unwrap();
    server.ready("ksvc/app").await;
    assert_eq!(server.ask("app").await["pid"], pid);

    std::fs::write(&dead, "").unwrap();
    ends(&pid).await;
    assert_ne!(server.ask("app").await["pid"], pid);
    server.logs("app", "terminated").await;
    assert_eq!(server.status_of("app", "/exit").await, 502);
    assert_eq!(server.status_of("app", "/").await, 200);
}

#[tokio::test]
async fn old_revisions_are_collected_but_never_a_routed_one() {
    let server = App::default().start().await;
    for version in 2..6 {
        let traffic = "{latestRevision: true, percent: 100}, {revisionName: app-00001, tag: old}";
        let service =
            App { env: &[&format!("VERSION={version}")], traffic, ..App::default() }.service();
        server
            .apply(&with_annotations(&service, "leat.dev/revision-history-limit: '1'"))
            .await
            .ok();
        server.ready("ksvc/app").await;
    }
    let has = async |numbers: &[u32]| {
        let expected: BTreeSet<_> =
            numbers.iter().map(|number| format!("app-0000{number}")).collect();
        until("collection", async || (server.names("revisions").await == expected).then_some(()))
            .await;
    };
    has(&[1, 4, 5]).await;

    let data = "{min-non-active-revisions: '0', retain-since-create-time: 1s, retain-since-last-active-time: disabled}";
    let config = format!(
        "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: config-gc, namespace: knative-serving}}, data: {data}}}\n"
    );
    server.apply(&(config + &App { env: &["VERSION=5"], ..App::default() }.service())).await.ok();
    has(&[5]).await;
    server.leat("delete rev app-00005").await.ok();
    has(&[5]).await;
    until("it to serve again", async || (server.status_of("app", "/").await == 200).then_some(()))
        .await;
}

#[tokio::test]
async fn a_service_that_is_resolved_elsewhere_is_not_run_and_an_image_needs_an_engine() {
    let sink = Sink::accepting();
    let image = App { container: "image: example/app", ..App::default() }.service();
    let subscriber = "broker: default, subscriber: {ref: {apiVersion: serving.knative.dev/v1, kind: Service, name: app}}";
    let manifests = broker("")
        + &resource("eventing.knative.dev", "Trigger", "t", subscriber)
        + &image
        + &image.replacen("name: app", "name: other", 1);
    let server = Server::start_with(&manifests, &["--resolve", &format!("app={}", sink.url)]).await;
    server.ready("ksvc/app").await;
    server.post([1], "t").await;
    sink.gets("/", [1]).await;
    assert_eq!(
        server.condition("rev/other-00001", "Ready", "False").await["reason"],
        "NoContainerEngine"
    );
}

#[tokio::test]
#[ignore = "needs kubectl, on the PATH or named by KUBECTL"]
async fn kubectl_shows_services_pods_and_their_logs() {
    use crate::kubectl::check;
    let server = Server::start("").await;
    check(
        &server,
        "apply -f -",
        &App::default().service(),
        &["service.serving.knative.dev/app created"],
    )
    .await;
    check(&server, "wait --for=condition=Ready ksvc/app", "", &[]).await;
    check(&server, "apply -f -", &App::default().service(), &["app"]).await;
    check(
        &server,
        "get ksvc,rev,rt,cfg",
        "",
        &["LATESTREADY", "ACTUAL REPLICAS", "app.default.localhost"],
    )
    .await;
    assert_eq!(server.names("revisions").await.len(), 1);
    check(&server, "get pods", "", &["app-00001-deployment-", "1/1", "Running"]).await;
    server.logs("app", "started").await;
    check(&server, "logs -l serving.knative.dev/service=app -c user-container", "", &["started"])
        .await;
    check(
        &server,
        "explain ksvc.spec.template.spec.containers.workingDir",
        "",
        &["relative to that file"],
    )
    .await;
    let pid = server.ask("app").await["pid"].take();
    let pod = server.names("pods").await.pop_first().unwrap();
    check(&server, &format!("describe pod {pod}"), "", &["user-container"]).await;
    check(&server, &format!("delete pod {pod}"), "", &["deleted"]).await;
    assert_ne!(server.ask("app").await["pid"], pid);
}
