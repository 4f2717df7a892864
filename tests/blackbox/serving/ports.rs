//! An event reaches the port and the instance that it was meant for, and no other.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;

use super::events::{TO_APP, trigger_to};
use super::*;

/// Returns a free port below the ranges that Leat and the kernel choose from.
fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..19_000));
    ports.find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// Takes a port as soon as it is free, and counts the connections that bring it anything.
async fn stranger_at(port: &str) -> Arc<AtomicUsize> {
    let bind = async || TcpListener::bind(format!("127.0.0.1:{port}")).await.ok();
    let (listener, heard) = (until("the port", bind).await, Arc::new(AtomicUsize::new(0)));
    let count = heard.clone();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            count.fetch_add(usize::from(stream.read_u8().await.is_ok()), Ordering::SeqCst);
        }
    });
    heard
}

#[tokio::test]
async fn each_port_of_a_service_leads_to_its_own_target() {
    let other = free_port();
    let (env, container) = (
        format!("OTHER_PORT={other}"),
        format!(
            "ports: [{{name: web, containerPort: 7000}}, {{name: admin, containerPort: {other}}}]"
        ),
    );
    let manifests = |ports: &str| {
        let app = App { env: &[&env], container: &container, ..App::default() };
        [
            broker(""),
            deployment_with_service("app", app, ports),
            trigger_by_type("usual", "http://app.default.svc/usual"),
            trigger_by_type("second", "http://app.default.svc.cluster.local:8080"),
            trigger_by_type("unlisted", "http://app.default.svc:9090/unlisted"),
            trigger_by_type("misnamed", "http://app.default.svc:9091"),
        ]
        .concat()
    };
    let first = "{port: 8080, protocol: UDP, targetPort: web}, {port: 8080, targetPort: admin}, {port: 80, targetPort: web}";
    let server =
        Server::start(&manifests(&format!("{first}, {{port: 9091, targetPort: none}}"))).await;
    for (id, kind) in [(1, "unlisted"), (2, "misnamed"), (3, "usual"), (4, "second")] {
        server.post([id], kind).await;
    }
    server.logs("deployment/app", "event 3 at /usual").await;
    let logs = server.logs("deployment/app", r#"other port got "4""#).await;
    assert_eq!((logs.matches("event ").count(), logs.matches("got ").count()), (1, 1));
    for (name, why) in [("unlisted", "has no port 9090"), ("misnamed", "does not have")] {
        let ready = server.condition(&format!("trigger/{name}"), "Ready", "False").await;
        assert_has(ready["message"].as_str().unwrap(), &[why]);
    }

    let mended =
        format!("{first}, {{port: 9090, targetPort: 7000}}, {{port: 9091, targetPort: {other}}}");
    server.reload(&manifests(&mended)).await;
    server.logs("deployment/app", "event 1 at /unlisted").await;
    server.logs("deployment/app", r#"other port got "2""#).await;
    assert!(server.dead_letters().await.is_empty());
}

#[tokio::test]
async fn a_backlog_waits_for_a_port_that_a_stranger_holds_and_follows_a_new_target() {
    let taken = free_port();
    let heard = stranger_at(&taken.to_string()).await;
    let manifests = |target: u16| {
        let ports = format!("{{port: 80, targetPort: 7000}}, {{port: 81, targetPort: {target}}}");
        broker("")
            + &deployment_with_service("app", App::default(), &ports)
            + &trigger("t", "http://app.default.svc:81", "delivery: {retry: 0}")
    };
    let server = Server::start(&manifests(taken)).await;
    server.post(0..20, "t").await;
    server.process.logged("another program holds its port").await;
    server.diagnosed("another program holds its port").await;
    server.reload(&manifests(7000)).await;
    server.drained().await;
    until("every event", async || {
        (server.logs("deployment/app", "event").await.matches("event ").count() == 20).then_some(())
    })
    .await;
    assert_eq!(heard.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn ports_of_one_service_lead_to_the_deployments_that_have_them() {
    let part = |name: &str| {
        let container = format!("ports: [{{name: {name}, containerPort: 7000}}]");
        let app = App { container: &container, ..App::default() }.container();
        let spec = format!(
            "template: {{metadata: {{labels: {{app: shop}}}}, spec: {{containers: [{app}]}}}}"
        );
        resource("apps", "Deployment", name, &spec)
    };
    let service = "---\n{apiVersion: v1, kind: Service, metadata: {name: shop}, spec: {selector: {app: shop}, \
                   ports: [{port: 81, targetPort: a}, {port: 82, targetPort: b}]}}\n";
    let manifests = [
        broker("") + service + &part("a") + &part("b"),
        trigger_by_type("a", "http://shop.default.svc"),
        trigger_by_type("b", "http://shop.default.svc:82"),
        trigger_by_type("c", "http://shop.default.svc:80"),
    ];
    let server = Server::start(&manifests.concat()).await;
    for (id, name) in [(1, "a"), (2, "b")] {
        server.post([id], name).await;
        server.logs(&format!("deployment/{name}"), &format!("event {id}")).await;
    }
    let ready = server.condition("trigger/c", "Ready", "False").await;
    assert_has(ready["message"].as_str().unwrap(), &["has no port 80"]);
}

#[tokio::test]
async fn a_stranger_that_takes_an_instances_port_before_or_after_it_gets_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let go = dir.path().join("go");
    let app = App { env: &[&format!("LISTEN_IF={}", go.display())], ..App::default() };
    let server = Server::start(&(trigger_to(TO_APP, "") + &app.service())).await;
    server.post([1], "t").await;
    let logs = server.logs("app", "will listen on ").await;
    let port = logs.split("will listen on ").nth(1).unwrap().split_whitespace().next().unwrap();
    let early = stranger_at(port).await;
    server.process.logged(&format!("another program holds its port {port}")).await;
    std::fs::write(&go, "").unwrap();
    server.logs("app", "event 1").await;
    server.ready("ksvc/app").await;

    let port = server.ask("app").await["env"]["PORT"].take();
    server.status_of("app", "/let-go").await;
    let late = stranger_at(port.as_str().unwrap()).await;
    server.post([2], "t").await;
    server.logs("app", "event 2").await;
    assert_eq!((early.load(Ordering::SeqCst), late.load(Ordering::SeqCst)), (0, 0));
}

#[tokio::test]
async fn a_port_may_be_held_by_a_child_in_a_session_of_its_own() {
    let program = format!("command: [{:?}]", app());
    let wrapped = format!(
        "command: [sh, -c, 'setsid timeout 60 {} & trap \"kill $!\" TERM; wait']",
        app().display()
    );
    let server = Server::start(&App::default().service().replace(&program, &wrapped)).await;
    server.ready("ksvc/app").await;
    let pid = server.ask("app").await["pid"].take();
    server.leat("delete ksvc/app").await.ok();
    ends(&pid).await;
}
