use tokio::process::Command;

use crate::harness::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[tokio::test]
async fn init_writes_a_manifest_that_runs_and_overwrites_nothing() {
    let server = Server::start("").await;
    assert_has(&server.leat("init").await.ok(), &["leat serve -f leat.yaml"]);
    assert_has(&server.leat("init").await.refused(), &["exists"]);
    server.leat("apply -f leat.yaml").await.ok();
    server.ready("trigger/show-everything").await;
    server.post([1], "com.example.hello").await;
    server.process.printed("com.example.hello").await;
}

#[tokio::test]
#[ignore = "compresses the whole binary"]
async fn the_release_archive_has_all_its_parts() {
    let dir = tempfile::tempdir().unwrap();
    let archive = run(
        Command::new(format!("{ROOT}/scripts/release"))
            .arg(dir.path())
            .env("LEAT_BINARY", env!("CARGO_BIN_EXE_leat")),
        "",
    )
    .await
    .ok();
    let names = run(Command::new("tar").args(["-tzf", archive.trim()]), "").await.ok();
    assert_has(
        &names,
        &[
            "/bin/leat\n",
            "man1/leat.1",
            "man1/leat-dlq-redrive.1",
            "completions/leat\n",
            "/_leat",
            "leat.fish",
            "system/leat.service",
            "LICENSE",
        ],
    );
}

#[cfg(not(any(feature = "kafka", feature = "nats", feature = "rabbitmq")))]
#[tokio::test]
async fn without_a_backend_it_says_so_and_serves_the_rest() {
    let backends = [("kafka", "Kafka"), ("nats", "NATS"), ("rabbitmq", "RabbitMQ")];
    let on =
        |name| with(&resource("eventing.knative.dev", "Broker", name, ""), &[("channel", name)]);
    let manifests = broker("") + &String::from_iter(backends.map(|(name, _)| on(name)));
    let flags = [
        "--kafka-bootstrap=127.0.0.1:1",
        "--nats-url=127.0.0.1:1",
        "--rabbitmq-url=amqp://127.0.0.1:1",
    ];
    let server = Server::start_with(&manifests, &flags).await;
    for (name, title) in backends {
        not_ready(&server, &format!("broker/{name}"), &format!("built without {title}")).await;
    }
    server.post([1], "t").await;
}

#[tokio::test]
#[ignore = "needs SDKS, from scripts/install-sdks"]
async fn the_python_and_go_sdks_send_and_receive_in_both_modes() {
    let (folder, server) = (std::env::var("SDKS").unwrap(), Server::start(&broker("")).await);
    let programs = [
        ("python", format!("{folder}/python, {ROOT}/tests/sdks/sdk.py")),
        ("go", format!("{folder}/go-sdk")),
    ];
    for (name, command) in &programs {
        let template = format!(
            "template: {{spec: {{containers: [{{command: [{command}, '{}']}}]}}}}",
            server.broker_url()
        );
        let to = |format: &str| {
            let spec = format!(
                "broker: default, delivery: {{format: {format}}}, subscriber: {{ref: {{apiVersion: serving.knative.dev/v1, kind: Service, name: {name}}}}}"
            );
            annotated(
                &resource("eventing.knative.dev", "Trigger", &format!("{name}-{format}"), &spec),
                "leat.dev/start",
                "earliest",
            )
        };
        server
            .apply(
                &(resource("serving.knative.dev", "Service", name, &template)
                    + &to("binary")
                    + &to("json")),
            )
            .await
            .ok();
    }
    for (name, _) in programs {
        for id in ["python-binary", "python-structured", "go-binary", "go-structured"] {
            let line = format!("got {id} /sdk eu grüße");
            until(&line, async || {
                (server.leat(&format!("logs {name}")).await.ok().matches(&line).count() == 2)
                    .then_some(())
            })
            .await;
        }
    }
}
