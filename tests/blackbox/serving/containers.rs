//! These need root, podman and runc. The image is made here, and podman keeps it in a folder of the test's.

use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use tokio::process::Command;

use super::*;

/// A script that runs podman with settings of its own.
struct Podman(tempfile::TempDir);

impl Podman {
    async fn with_image() -> Self {
        let podman = Self(tempfile::tempdir().unwrap());
        let dir = podman.0.path().display();
        let config = "[containers]\ndefault_ulimits = ['nofile=4096:4096', 'nproc=4096:4096']\n[engine]\nruntime = 'runc'\n";
        std::fs::write(podman.0.path().join("containers.conf"), config).unwrap();
        let script = format!(
            "#!/bin/sh\nexport PATH=/usr/sbin:/usr/bin CONTAINERS_CONF={dir}/containers.conf\n\
             exec podman --root {dir}/root --runroot {dir}/run --tmpdir {dir}/tmp --storage-driver vfs \"$@\"\n"
        );
        std::fs::write(podman.script(), script).unwrap();
        std::fs::set_permissions(podman.script(), PermissionsExt::from_mode(0o755)).unwrap();
        let pack = format!(
            "cd {dir} && strip -o app {0} && tar -chf image.tar app $(ldd {0} | grep -o '/[^ ]*')",
            app().display()
        );
        run(Command::new("sh").args(["-c", &pack]), "").await.ok();
        podman.import("1").await;
        podman
    }

    fn script(&self) -> String {
        format!("{}/podman", self.0.path().display())
    }

    async fn run(&self, words: &[&str]) -> String {
        run(Command::new("sh").arg(self.script()).args(words), "").await.ok()
    }

    async fn import(&self, build: &str) {
        let (archive, build) =
            (format!("{}/image.tar", self.0.path().display()), format!("ENV BUILD={build}"));
        let changes =
            [&*build, "ENV HOST=0.0.0.0", r#"ENTRYPOINT ["/app"]"#].map(|change| ["-c", change]);
        self.run(&[&["import"], changes.as_flattened(), &[&archive, "only-here"]].concat()).await;
    }

    async fn has_no_containers(&self) {
        until("no containers", async || self.run(&["ps", "-aq"]).await.is_empty().then_some(()))
            .await;
    }
}

#[tokio::test]
#[ignore = "needs podman, as root"]
async fn a_local_image_runs_pinned_and_confined_and_no_container_is_left() {
    let podman = Podman::with_image().await;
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
    let mut server = Server::start_with(
        &[secret, &service, &absent].concat(),
        &["--container-engine", &podman.script()],
    )
    .await;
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
    let id = podman.run(&["ps", "-q"]).await;
    let limits = podman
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

    podman.import("2").await;
    server.stop(Signal::KILL).await;
    podman.has_no_containers().await;
    server.start_again().await;
    assert_eq!(server.ask("app").await["env"]["BUILD"], "1");

    // This creates a leftover container, such as a power cut would leave.
    let label = podman.run(&["ps", "--format", "{{index .Labels \"dev.leat.server\"}}"]).await;
    server.stop(Signal::TERM).await.ok();
    podman.has_no_containers().await;
    podman
        .run(&[
            "create",
            "--pull=never",
            "--label",
            &format!("dev.leat.server={}", label.trim()),
            "only-here",
        ])
        .await;
    server.start_again().await;
    podman.has_no_containers().await;
    server.stop(Signal::TERM).await.ok();
}

#[tokio::test]
#[ignore = "needs podman, as root"]
async fn a_source_in_a_container_reaches_a_broker_on_loopback() {
    let (podman, sink) = (Podman::with_image().await, Sink::accepting());
    let template = App { container: "image: only-here", ..App::default() }.template();
    let spec = format!(
        "{template}, sink: {{ref: {{apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}}}"
    );
    let manifests = broker("")
        + &trigger("t", &sink.at("/"), "")
        + &resource("sources.knative.dev", "ContainerSource", "s", &spec);
    let mut server =
        Server::start_with(&manifests, &["--container-engine", &podman.script()]).await;
    sink.gets("/", [1]).await;
    server.stop(Signal::TERM).await.ok();
    podman.has_no_containers().await;
}

#[tokio::test]
#[ignore = "needs podman, as root"]
async fn bound_containers_that_listen_on_one_port_each_get_their_own_events() {
    let (podman, sink) = (Podman::with_image().await, Sink::accepting());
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
    let mut server =
        Server::start_with(&manifests.concat(), &["--container-engine", &podman.script()]).await;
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
    podman.has_no_containers().await;
}
