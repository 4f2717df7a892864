use futures_util::future::join_all;
use serde_json::json;

use super::events::{TO_APP, trigger_to};
use super::*;

fn watched(env: &[&str], traffic: &str) -> String {
    let service = App { env, traffic, ..App::default() }.service();
    with_annotations(&service, "leat.dev/rollback-error-rate: 5%")
}

impl Server {
    async fn deploy(&self, service: &str) {
        self.apply(service).await.ok();
        self.ready("ksvc/app").await;
    }

    async fn is_rolled_back(&self) -> bool {
        self.get("ksvc/app").await["status"]["conditions"].to_string().contains("RolledBack")
    }

    async fn events_roll_back(&self) {
        until("the rollback", async || {
            self.post(0..10, "t").await;
            self.is_rolled_back().await.then_some(())
        })
        .await;
    }

    async fn requests_roll_back(&self) {
        until("the rollback", async || {
            join_all((0..20).map(|_| self.status_of("app", "/"))).await;
            self.is_rolled_back().await.then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_rollback_holds_until_the_file_changes_that_service() {
    let service = |env: &[&str]| App { env, ..App::default() }.service();
    let mut server = Server::start(&service(&[])).await;
    server.ready("ksvc/app").await;
    let bad = service(&["VERSION=2"]);
    server.reload(&bad).await;
    server.ready("ksvc/app").await;
    server.leat("rollback app").await.ok();

    server.reload(&(broker("") + &bad)).await;
    server.ready("ksvc/app").await;
    assert_eq!(server.revision_at("app").await, "app-00001");
    server.crash_and_restart().await;
    assert_eq!(server.revision_at("app").await, "app-00001");
    assert_has(&server.leat("doctor").await.stdout, &["service/app", "holds until they change"]);

    // The bad Revision gets no traffic while its successor starts, or if the successor fails.
    server.reload(&App { container: "workingDir: /nowhere", ..App::default() }.service()).await;
    server.condition("ksvc/app", "RoutesReady", "False").await;
    assert_eq!(server.revision_at("app").await, "app-00001");
    server.reload(&service(&["VERSION=4"])).await;
    server.ready("ksvc/app").await;
    assert_eq!(server.revision_at("app").await, "app-00004");
    assert!(!server.leat("doctor").await.stdout.contains("files"));
    server.leat("rollback app").await.ok();
    assert_eq!(server.revision_at("app").await, "app-00001");
}

#[tokio::test]
async fn a_split_holds_when_the_same_manifest_is_applied_again() {
    let (server, second) = (App::default().start().await, App { env: &["V=2"], ..App::default() });
    second.deploy(&server).await;
    server.leat("traffic app app-00001=100").await.ok();
    assert_has(&server.apply(&second.service()).await.ok(), &["unchanged"]);
    assert_eq!(server.revision_at("app").await, "app-00001");
    App { env: &["V=3"], ..App::default() }.deploy(&server).await;
    assert_eq!(server.revision_at("app").await, "app-00003");
}

#[tokio::test]
async fn a_pause_and_a_resume_hold_against_what_the_file_says() {
    let sink = Sink::accepting();
    let paused = |name: &str, value: &str| {
        annotated(&trigger(name, &sink.at(&format!("/{name}")), ""), "leat.dev/paused", value)
    };
    let manifests = broker("") + &paused("a", "false") + &paused("b", "true");
    let mut server = Server::start(&manifests).await;
    server.leat("pause a").await.ok();
    server.leat("resume b").await.ok();
    server.reload(&(manifests + &secret("unrelated", ""))).await;
    server.crash_and_restart().await;
    server.post([1], "t").await;
    sink.gets("/b", [1]).await;
    assert_eq!(server.get("trigger/a").await["metadata"]["annotations"]["leat.dev/paused"], "true");
    assert!(sink.received("/a").is_empty());
}

#[tokio::test]
async fn events_that_are_given_up_roll_back_and_that_revision_is_never_returned_to() {
    let trigger = trigger_to(TO_APP, "delivery: {retry: 0}");
    let mut server = Server::start(&(trigger.clone() + &watched(&[], ""))).await;
    server.ready("ksvc/app").await;
    for status in ["STATUS=400", "STATUS=429"] {
        server.reload(&(trigger.clone() + &watched(&[status], ""))).await;
        server.ready("ksvc/app").await;
        server.events_roll_back().await;
        server.drained().await;
        assert_eq!(server.revision_at("app").await, "app-00001");
    }
    server.crash_and_restart().await;
    assert_eq!(server.revision_at("app").await, "app-00001");

    // This Revision is replaced before it has failed often enough to be rolled back.
    server.deploy(&watched(&["STATUS=400", "V=4"], "")).await;
    assert_eq!(server.status_of("app", "/").await, 400);
    server.post(0..2, "t").await;
    server.drained().await;
    server.deploy(&watched(&["V=5"], "")).await;
    let status = server.get("route/app").await["status"].take();
    assert_eq!(status["following"][0]["previousRevisionName"], "app-00001");
    assert_eq!(status["rejectedRevisions"], json!(["app-00002", "app-00003", "app-00004"]));
    server.leat("rollback app").await.ok();
    assert_eq!(server.revision_at("app").await, "app-00001");
}

#[tokio::test]
async fn a_revision_that_asks_for_another_try_is_not_rolled_back() {
    let trigger = trigger_to(TO_APP, "delivery: {retry: 1, backoffDelay: PT1H}");
    let server = Server::start(&(trigger + &watched(&[], ""))).await;
    server.ready("ksvc/app").await;
    server.deploy(&watched(&["STATUS=429"], "")).await;
    server.post(0..20, "t").await;
    until("every attempt", async || {
        (server.logs("rev/app-00002", "event").await.matches("event ").count() == 20).then_some(())
    })
    .await;
    // A change to the Route makes the server check its error rate at once.
    server.leat("traffic app --tag @latest=new").await.ok();
    assert!(!server.is_rolled_back().await);
}

#[tokio::test]
async fn a_canary_that_is_named_is_watched_and_an_operators_rollback_is_not() {
    let mut server = Server::start(&watched(&[], "")).await;
    server.ready("ksvc/app").await;
    let traffic =
        "{revisionName: app-00001, percent: 50}, {revisionName: app-00002, percent: 50, tag: new}";
    server.deploy(&watched(&["STATUS=500"], traffic)).await;
    server.requests_roll_back().await;
    server.crash_and_restart().await;
    assert_eq!(server.share_of("app-00001", 30).await, 30);
    assert_eq!(server.status_of("new-app", "/").await, 500);

    server.deploy(&watched(&["V=3"], "{revisionName: app-00003, percent: 100}")).await;
    server.leat("rollback app --to app-00002").await.ok();
    join_all((0..20).map(|_| server.status_of("app", "/"))).await;
    server.leat("traffic app --tag app-00002=chosen").await.ok();
    assert_eq!(server.status_of("app", "/").await, 500);
}
