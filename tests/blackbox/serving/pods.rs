use super::*;

#[tokio::test]
async fn local_processes_start_and_stop_in_the_order_of_a_pod() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    let note = |word: &str| format!("echo {word} >>{}", log.display());
    let spec = format!(
        r#"template: {{spec: {{
            initContainers: [
              {{name: init, command: [sh, -c, "{}"]}},
              {{name: side, restartPolicy: Always, command: [sh, -c, "trap '{}; exit' TERM; {}; sleep 600 & wait"],
               startupProbe: {{exec: {{command: [grep, side, {log:?}]}}}}}}],
            containers: [{{command: [{:?}], lifecycle: {{postStart: {{exec: {{command: [sh, -c, "{}"]}}}}, preStop: {{exec: {{command: [sh, -c, "{}"]}}}}}}}}]}}}}"#,
        note("init"),
        note("last"),
        note("side"),
        app(),
        note("post"),
        note("pre")
    );
    let mut server = Server::start(&resource(SERVING, "Service", "app", &spec)).await;
    server.ready("ksvc/app").await;
    server.stop(rustix::process::Signal::TERM).await.ok();
    assert_eq!(std::fs::read_to_string(log).unwrap(), "init\nside\npost\npre\nlast\n");
}

#[tokio::test]
async fn what_keeps_an_instance_from_being_ready_is_named() {
    let failing = App {
        revision: "initContainers: [{name: migrate, command: [sh, -c, 'echo no database; exit 3']}]",
        ..App::default()
    };
    let server = Server::start(&failing.service()).await;
    let failure = server.condition("rev/app-00001", "Ready", "False").await.to_string();
    assert_has(&failure, &["migrate exited with code 3, after printing: no database"]);
    let hanging = App {
        revision: "initContainers: [{name: slow, command: [sleep, '600']}]",
        ..App::default()
    };
    server.apply(&hanging.service()).await.ok();
    server.diagnosed("init container slow has not ended").await;
    let sick =
        App { container: "readinessProbe: {grpc: {}}", env: &["SICK_IF=/"], ..App::default() };
    server.apply(&sick.service()).await.ok();
    until("the probe's error", async || {
        server.leat("describe ksvc/app").await.ok().contains("does not say SERVING").then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_deployment_that_recreates_stops_its_old_instance_first() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    let version = |env: &str| {
        let hook = |word: &str| {
            format!("{{exec: {{command: [sh, -c, 'echo {word} >>{}']}}}}", log.display())
        };
        let container =
            format!("lifecycle: {{postStart: {}, preStop: {}}}", hook("start"), hook("stop"));
        deployment_with_service(
            "web",
            App { container: &container, env: &[env], ..App::default() },
            "{port: 80}",
        )
    };
    let server = Server::start(&version("A=1")).await;
    let logged = async |expected: &str| {
        until(expected, async || (std::fs::read_to_string(&log).ok()? == expected).then_some(()))
            .await
    };
    server.ready("deployment/web").await;
    server.reload(&version("A=2")).await;
    logged("start\nstart\nstop\n").await;
    server
        .reload(&version("A=3").replacen("spec: {", "spec: {strategy: {type: Recreate}, ", 1))
        .await;
    logged("start\nstart\nstop\nstop\nstart\n").await;
}
