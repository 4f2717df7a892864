//! Instances in containers, under each engine.

use rustix::process::Signal;

use super::engine::{Engine, on_each_engine};
use super::*;

on_each_engine!(a_local_image_runs_pinned_and_confined_and_no_container_is_left);
async fn a_local_image_runs_pinned_and_confined_and_no_container_is_left(engine: Engine) {
    let secret = "---\n{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {key: \"two\\nlines\"}}\n";
    let container = "image: only-here, imagePullPolicy: Never, args: [x], envFrom: [{secretRef: {name: s}}], \
        ports: [{containerPort: 7000}], resources: {limits: {memory: 64Mi, cpu: 500m}}, \
        securityContext: {runAsUser: 1000, runAsNonRoot: true, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}, \
        volumeMounts: [{name: s, mountPath: /etc/s}, {name: e, mountPath: /scratch}]";
    let revision = "volumes: [{name: s, secret: {secretName: s, items: [{key: key, path: a/b}]}}, {name: e, emptyDir: {}}]";
    let service = App { container, revision, env: &["START_MS=300"], ..App::default() }.service();
    let absent = App { container: "image: absent, imagePullPolicy: Never", ..App::default() }
        .service()
        .replacen("name: app", "name: absent", 1);
    let mut server = engine.serve(&[secret, &service, &absent].concat()).await;
    server.ready("ksvc/app").await;
    assert_eq!(
        server.condition("rev/absent-00001", "Ready", "False").await["reason"],
        "ContainerMissing"
    );

    let answer = server.ask("app").await;
    assert_eq!(
        [&answer["env"]["PORT"], &answer["env"]["key"], &answer["args"][0]],
        ["7000", "two\nlines", "x"]
    );
    for (path, expected) in [
        ("/file?/etc/s/a/b", "two\nlines"),
        ("/touch?/scratch/f", "true"),
        ("/touch?/etc/s/f", "false"),
        ("/touch?/f", "false"),
    ] {
        assert_eq!(
            server.request("app", path).send().await.unwrap().text().await.unwrap(),
            expected,
            "{path}"
        );
    }
    let id = engine.run(&["ps", "-q", "--filter=name=user-container"]).await;
    let limits = engine
        .run(&[
            "inspect",
            "-f",
            "{{.HostConfig.Memory}} {{.HostConfig.NanoCpus}} {{.Config.User}}",
            id.trim(),
        ])
        .await;
    assert_eq!(limits.trim(), "67108864 500000000 1000");
    assert_has(
        &server.get("rev/app-00001").await["status"]["containerStatuses"][0]["imageDigest"]
            .to_string(),
        &["sha256:"],
    );
    server.logs("app", "started").await;

    engine.import("2").await;
    server.stop(Signal::KILL).await;
    engine.has_no_containers().await;
    server.start_again().await;
    assert_eq!(server.ask("app").await["env"]["BUILD"], "1");

    // This creates a leftover container, such as a power cut would leave.
    let id = engine.run(&["ps", "-q", "--filter=name=user-container"]).await;
    let label = engine
        .run(&["inspect", "-f", "{{index .Config.Labels \"dev.leat.server\"}}", id.trim()])
        .await;
    server.stop(Signal::TERM).await.ok();
    engine.has_no_containers().await;
    engine
        .run(&[
            "create",
            "--pull=never",
            "--label",
            &format!("dev.leat.server={}", label.trim()),
            "only-here",
        ])
        .await;
    server.start_again().await;
    engine.has_no_containers().await;
    server.stop(Signal::TERM).await.ok();
}

on_each_engine!(a_source_in_a_container_reaches_a_broker_on_loopback);
async fn a_source_in_a_container_reaches_a_broker_on_loopback(engine: Engine) {
    let sink = Sink::accepting();
    let template = App { container: "image: only-here", ..App::default() }.template();
    let spec = format!(
        "{template}, sink: {{ref: {{apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}}}"
    );
    let manifests = broker("")
        + &trigger("t", &sink.at("/"), "")
        + &resource("sources.knative.dev", "ContainerSource", "s", &spec);
    let mut server = engine.serve(&manifests).await;
    sink.gets("/", [1]).await;
    server.stop(Signal::TERM).await.ok();
    engine.has_no_containers().await;
}

on_each_engine!(bound_containers_that_listen_on_one_port_each_get_their_own_events);
async fn bound_containers_that_listen_on_one_port_each_get_their_own_events(engine: Engine) {
    let sink = Sink::accepting();
    let app = App {
        container: "image: only-here, securityContext: {runAsUser: 1000, readOnlyRootFilesystem: true}",
        env: &["OTHER_PORT=9090"],
        ..App::default()
    };
    let part = |name: &str, sink: &str| {
        let subject = format!("subject: {{apiVersion: apps/v1, kind: Deployment, name: {name}}}");
        deployment_with_service(
            name,
            app,
            "{port: 80, targetPort: 8080}, {port: 8080, targetPort: 9090}",
        ) + &resource(
            "sources.knative.dev",
            "SinkBinding",
            name,
            &format!("{subject}, sink: {sink}"),
        ) + &trigger_by_type(name, &format!("http://{name}.default.svc"))
    };
    let manifests = [
        broker(""),
        part("a", "{ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}"),
        part("b", &format!("{{uri: '{}'}}", sink.at("/direct"))),
        trigger_by_type("started", &sink.at("/through")),
        trigger_by_type("other", "http://b.default.svc:8080"),
    ];
    let mut server = engine.serve(&manifests.concat()).await;
    for (id, kind) in [(10, "a"), (20, "b"), (30, "other")] {
        server.post([id], kind).await;
    }
    sink.gets("/through", [1]).await;
    sink.gets("/direct", [1]).await;
    server.logs("deployment/b", r#"other port got "30""#).await;
    for (name, expected) in [("a", "event 10"), ("b", "event 20")] {
        let logs = server.logs(&format!("deployment/{name}"), expected).await;
        assert_eq!(logs.matches("event ").count(), 1, "{logs}");
    }
    server.stop(Signal::KILL).await;
    engine.has_no_containers().await;
}

on_each_engine!(the_containers_of_an_instance_share_loopback_and_volumes);
async fn the_containers_of_an_instance_share_loopback_and_volumes(engine: Engine) {
    let template = r#"template: {metadata: {labels: {tier: web}}, spec: {
        serviceAccountName: shop,
        hostAliases: [{ip: 127.0.0.1, hostnames: [helper.test]}],
        initContainers: [{name: first, image: only-here, args: [--write, /shared/deep/init], volumeMounts: [&shared {name: shared, mountPath: /shared}]}],
        containers: [
          {name: helper, image: only-here, env: [{name: OTHER_PORT, value: '9000'}], volumeMounts: [*shared],
           readinessProbe: {tcpSocket: {port: 9000}}, lifecycle: {postStart: {exec: {command: [/app, --write, /shared/hook]}}}},
          {name: main, image: only-here, ports: [{containerPort: 7000}], resources: {limits: {cpu: 512}},
           readinessProbe: {grpc: {}}, livenessProbe: {httpGet: {path: /health}, periodSeconds: 1, failureThreshold: 30},
           volumeMounts: [*shared, {name: facts, mountPath: /facts}],
           env: [{name: START_MS, value: '1000'}, {name: HOST, value: 127.0.0.1},
                 {name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}},
                 {name: ACCOUNT, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}},
                 {name: CORES, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}]}],
        volumes: [{name: shared, emptyDir: {}}, {name: facts, projected: {sources: [
          {secret: {name: s}}, {downwardAPI: {items: [{path: tier, fieldRef: {fieldPath: "metadata.labels['tier']"}}]}}]}}]}}"#;
    let mut server = engine
        .serve(&(secret("s", "key: hidden") + &resource(SERVING, "Service", "app", template)))
        .await;
    server.ready("ksvc/app").await;
    let env = server.ask("app").await["env"].take();
    assert_eq!([&env["IP"], &env["ACCOUNT"], &env["CORES"]], ["127.0.0.1", "shop", "512"]);
    for (file, content) in [
        ("/shared/deep/init", "written\n"),
        ("/shared/hook", "written\n"),
        ("/facts/key", "hidden"),
        ("/facts/tier", "web"),
    ] {
        assert_eq!(
            server
                .request("app", &format!("/file?{file}"))
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap(),
            content
        );
    }
    assert_eq!(server.status_of("app", "/call?http://helper.test:9000").await, 200);
    server.logs("app --prefix", r#"/helper] other port got "7""#).await;
    assert_has(&server.leat("get pods").await.ok(), &["2/2"]);
    server.stop(Signal::TERM).await.ok();
    engine.has_no_containers().await;
}

on_each_engine!(cluster_names_lead_through_leat_and_nothing_else_reaches_an_instance);
async fn cluster_names_lead_through_leat_and_nothing_else_reaches_an_instance(engine: Engine) {
    let sink = Sink::accepting();
    // The caller listens on all addresses, on the very port that it calls.
    let caller =
        App { container: "image: only-here, ports: [{containerPort: 80}]", ..App::default() };
    let mut server = engine.serve(&(caller.service() + &names::callees(&sink))).await;
    names::calls_each(&server, &sink).await;

    let relay = engine.run(&["ps", "-q", "--filter=name=_relay"]).await;
    let address =
        engine.run(&["inspect", "-f", "{{.NetworkSettings.IPAddress}}", relay.trim()]).await;
    engine.pack("tar -chf image.tar /bin/busybox").await;
    engine.run(&["import", "image.tar", "stranger"]).await;
    let knock = format!("/bin/busybox nc -w 1 {} 80 </proc/version; echo $?", address.trim());
    assert_eq!(
        engine.run(&["run", "--rm", "stranger", "/bin/busybox", "sh", "-c", &knock]).await.trim(),
        "1"
    );
    server.stop(Signal::TERM).await.ok();
}

on_each_engine!(the_example_chart_installs_works_upgrades_and_uninstalls);
async fn the_example_chart_installs_works_upgrades_and_uninstalls(engine: Engine) {
    engine.pack("mkdir -p box/bin && cp /bin/busybox box/bin && box/bin/busybox --install box/bin && tar -cf image.tar -C box .").await;
    engine.run(&["import", "-c", "ENV PATH=/bin", "image.tar", "stand-in"]).await;
    let mut server = engine.serve("").await;
    let helm = async |words: &str| {
        let mut command =
            tokio::process::Command::new(std::env::var("HELM").unwrap_or("helm".into()));
        command
            .args(words.split(' '))
            .env("KUBECONFIG", server.path("leat-data/kubeconfig"))
            .env("HOME", server.path(""));
        run(command.current_dir(env!("CARGO_MANIFEST_DIR")), "").await.ok()
    };
    let order = async |price: &str| {
        until(price, async || {
            let request =
                server.http.get(format!("http://{}/cgi-bin/order", server.address("events")));
            let answer =
                request.header("host", "shop.localhost").send().await.ok()?.text().await.ok()?;
            Some(answer.strip_suffix(&format!(" costs {price}\n"))?.to_owned())
        })
        .await
    };
    helm("install shop examples/chart --set image=stand-in --wait").await;
    let id = order("12").await;
    server.logs("front --prefix", &format!("/audit] {id}")).await;
    server.logs("orders", &format!("packing {id}")).await;
    server.logs("jobsink/invoices", &id).await;
    helm("upgrade shop examples/chart --set image=stand-in,price=15 --wait").await;
    order("15").await;
    helm("rollback shop 1 --wait").await;
    order("12").await;
    helm("uninstall shop --wait").await;
    engine.has_no_containers().await;
    assert_eq!(server.leat("get all -o name").await.ok(), "");
    server.stop(Signal::TERM).await.ok();
}

/// The engine here is a script, since what matters is what an engine is given.
#[tokio::test]
async fn a_pull_gets_its_credentials_and_its_failure_is_quoted_whole() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("engine");
    let body = "#!/bin/sh\n[ $1 = ps ] && exit\n[ $1 = pull ] && cat $DOCKER_CONFIG/config.json $REGISTRY_AUTH_FILE >&2\necho '\nSee help' >&2; exit 125\n";
    std::fs::write(&script, body).unwrap();
    std::fs::set_permissions(&script, PermissionsExt::from_mode(0o755)).unwrap();
    let app = App {
        container: "image: private",
        revision: "imagePullSecrets: [{name: absent}, {name: s}]",
        ..App::default()
    };
    let config = r#"{"auths":{"registry.test":{"auth":"YTpi"}}}"#;
    let manifests = secret("s", &format!(".dockerconfigjson: '{config}'")) + &app.service();
    let server =
        Server::start_with(&manifests, &["--container-engine", script.to_str().unwrap()]).await;
    let failure = server.condition("rev/app-00001", "Ready", "False").await;
    assert_has(failure["message"].as_str().unwrap(), &[&format!("{config}{config} See help")]);
}
