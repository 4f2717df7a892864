use std::cell::Cell;

use futures_util::future::join_all;
use serde_json::json;

use super::*;

const PINNED: &str = "{revisionName: app-00001, percent: 100}";

#[tokio::test]
async fn canary_blue_green_and_rollback_fail_no_request_under_load() {
    let (server, done) = (App::default().start().await, Cell::new(false));
    let load = join_all((0..4).map(async |_| {
        while !done.get() {
            assert_eq!(server.status_of("app", "/?2").await, 200);
        }
    }));
    let changes = async {
        App { env: &["VERSION=2"], traffic: PINNED, ..App::default() }.deploy(&server).await;
        server.leat("traffic app --tag @latest=green --tag app-00001=blue").await.ok();
        assert_eq!(
            [server.revision_at("green-app").await, server.revision_at("blue-app").await],
            ["app-00002", "app-00001"]
        );
        assert_eq!(server.share_of("app-00002", 50).await, 0);

        assert_has(
            &server.leat("traffic app app-00001=90 @latest=10").await.ok(),
            &["90%", "10%", "green-app.default.localhost"],
        );
        // The range allows seven standard deviations either way.
        assert!((33..167).contains(&server.share_of("app-00002", 1000).await));
        server.leat("traffic app green=100").await.ok();
        assert_eq!(server.share_of("app-00002", 50).await, 50);
        server.leat("rollback app").await.ok();
        assert_eq!(server.share_of("app-00001", 50).await, 50);

        assert_has(
            &server.leat("traffic app app-00001=90 @latest=20").await.refused(),
            &["sum to 110, want 100"],
        );
        assert_has(
            &server.leat("traffic app app-00009=100").await.refused(),
            &["no Revision \"app-00009\""],
        );
        assert_has(&server.leat("rollback app").await.refused(), &["no earlier Revision"]);
        assert_eq!(
            (server.share_of("app-00001", 50).await, server.names("revisions").await.len()),
            (50, 2)
        );
        // The traffic may name a Revision that the same update creates.
        App {
            env: &["VERSION=3"],
            traffic: "{revisionName: app-00003, percent: 100}",
            ..App::default()
        }
        .deploy(&server)
        .await;
        assert_eq!(server.revision_at("app").await, "app-00003");
        done.set(true);
    };
    tokio::join!(load, changes);
}

#[tokio::test]
async fn a_failed_revisions_share_moves_but_its_tag_does_not() {
    let dir = tempfile::tempdir().unwrap();
    let (broken, server) = (dir.path().join("broken"), App::default().start().await);
    let traffic =
        "{revisionName: app-00001, percent: 50}, {latestRevision: true, percent: 50, tag: new}";
    App { env: &[&format!("CRASH_IF={}", broken.display())], traffic, ..App::default() }
        .deploy(&server)
        .await;
    std::fs::write(&broken, "").unwrap();
    server.status_of("new-app", "/exit").await;
    let said = server.condition("ksvc/app", "TargetsHealthy", "False").await;
    assert_has(said["message"].as_str().unwrap(), &["app-00002", "ExitCode3"]);
    server.ready("route/app").await;
    assert_eq!(
        (server.share_of("app-00001", 50).await, server.status_of("new-app", "/").await),
        (50, 503)
    );
    assert_eq!(server.get("route/app").await["status"]["traffic"][0]["percent"], 100);

    std::fs::remove_file(&broken).unwrap();
    server.condition("ksvc/app", "TargetsHealthy", "True").await;
    assert_ne!(server.share_of("app-00002", 50).await, 0);
}

#[tokio::test]
async fn a_bare_route_waits_for_its_targets_and_keeps_its_last_good_ones() {
    let configuration =
        |name: &str| resource(SERVING, "Configuration", name, &App::default().template());
    let route = |traffic: &str| resource(SERVING, "Route", "app", &format!("traffic: [{traffic}]"));
    let server = Server::start(&route("{latestRevision: true, percent: 100}")).await;
    assert_eq!(
        server.condition("route/app", "Ready", "False").await["reason"],
        "ConfigurationMissing"
    );
    server.apply(&(configuration("app") + &configuration("other"))).await.ok();
    server.ready("route/app").await;
    server
        .apply(&route("{configurationName: other, percent: 100}, {revisionName: none, tag: x}"))
        .await
        .ok();
    assert_eq!(server.condition("route/app", "Ready", "False").await["reason"], "RevisionMissing");
    assert_eq!(server.revision_at("app").await, "app-00001");
    server.apply(&route("{configurationName: other, percent: 100}")).await.ok();
    server.ready("route/app").await;
    assert_eq!(server.revision_at("app").await, "other-00001");
    server.apply(&App::default().service()).await.ok();
    assert_eq!(server.condition("ksvc/app", "Ready", "False").await["reason"], "NotOwned");
}

#[tokio::test]
async fn a_rollout_moves_in_steps_and_one_that_fails_goes_back() {
    let service = |env: &str, seconds: u32| {
        let annotations = format!(
            "serving.knative.dev/rollout-duration: {seconds}s, leat.dev/rollback-error-rate: 20%"
        );
        with_annotations(&App { env: &[env], ..App::default() }.service(), &annotations)
    };
    let server = App::default().start().await;
    server.apply(&service("VERSION=2", 3600)).await.ok();
    until("the first step", async || {
        (server.condition("ksvc/app", "Ready", "Unknown").await["reason"] == "RolloutInProgress")
            .then_some(())
    })
    .await;
    let traffic = server.get("ksvc/app").await["status"]["traffic"].take();
    assert_eq!(
        (&traffic[0]["percent"], &traffic[1]["revisionName"]),
        (&json!(99), &json!("app-00002"))
    );
    server.apply(&service("VERSION=2", 2)).await.ok();
    server.ready("ksvc/app").await;
    assert_eq!(server.share_of("app-00002", 20).await, 20);

    server.apply(&service("STATUS=500", 2)).await.ok();
    until("the rollback", async || {
        join_all((0..20).map(|_| server.status_of("app", "/"))).await;
        server.leat("describe ksvc app").await.ok().contains("RolledBack").then_some(())
    })
    .await;
    assert_eq!(server.share_of("app-00002", 20).await, 20);
    assert_has(
        &server.leat("get events").await.ok(),
        &["RolledBack", "app-00003 failed", "more than 20%"],
    );
    server.apply(&service("VERSION=4", 0)).await.ok();
    server.ready("ksvc/app").await;
    assert_eq!(server.revision_at("app").await, "app-00004");
}

#[tokio::test]
async fn hosts_follow_config_domain_and_a_cluster_local_service_has_none() {
    let config = "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: config-domain, namespace: knative-serving}, \
                  data: {example.test: '', shop.test: 'selector: {team: shop}'}}\n";
    let labelled = |name: &str, label: &str| {
        App::default().service().replacen(
            "name: app",
            &format!("name: {name}, labels: {{{label}}}"),
            1,
        )
    };
    let manifests = [
        config.to_owned(),
        labelled("a", ""),
        labelled("b", "team: shop"),
        labelled("c", "networking.knative.dev/visibility: cluster-local"),
    ];
    let server = Server::start(&manifests.concat()).await;
    for name in ["a", "b", "c"] {
        server.ready(&format!("ksvc/{name}")).await;
    }
    for (host, path, status) in [
        ("A.default.example.test.:80", "/", 200),
        ("b.default.shop.test", "/", 200),
        ("a.default.localhost", "/", 404),
        ("c.default.example.test", "/", 404),
        ("c.default.svc.cluster.local", "/", 404),
        ("c.default", "/", 404),
        ("localhost", "/.leat//c.default/", 404),
    ] {
        let request = server
            .http
            .get(format!("http://{}{path}", server.address("events")))
            .header("host", host);
        assert_eq!(request.send().await.unwrap().status(), status, "{host}");
    }
    assert_eq!(server.get("ksvc/c").await["status"]["url"], "http://c.default.svc.cluster.local");
}

#[tokio::test]
async fn a_canary_that_fails_goes_back_to_one_that_has_been_tried() {
    let service = |env: &str, traffic: &str| {
        let app = App { env: &["STATUS=500", env], traffic, ..App::default() };
        with_annotations(&app.service(), "leat.dev/rollback-error-rate: 5%")
    };
    let server = App::default().start().await;
    let goes_back = async || {
        until("the rollback", async || {
            join_all((0..20).map(|_| server.status_of("app", "/"))).await;
            let ready = server.get("ksvc/app").await["status"]["conditions"].to_string();
            ready.contains("RolledBack").then_some(())
        })
        .await;
        assert_eq!(server.share_of("app-00001", 20).await, 20);
    };
    for version in ["VERSION=2", "VERSION=3"] {
        server.apply(&service(version, "")).await.ok();
        server.ready("ksvc/app").await;
    }
    goes_back().await;
    assert_has(&server.leat("rollback app").await.ok(), &["app-00001  ", "100%"]);

    server.apply(&service("VERSION=4", PINNED)).await.ok();
    server.ready("ksvc/app").await;
    server.leat("traffic app app-00001=50 @latest=50").await.ok();
    goes_back().await;
}

#[tokio::test]
async fn a_bad_deploy_leaves_a_revision_that_was_returned_to() {
    let named = |name: &str, container: &str| {
        App { container, ..App::default() }
            .service()
            .replace("{metadata: {annotations", &format!("{{metadata: {{name: {name}, annotations"))
    };
    let server = Server::start("").await;
    for name in ["app-a", "app-b", "app-a"] {
        server.apply(&named(name, "")).await.ok();
        server.ready("ksvc/app").await;
    }
    assert_has(
        &server.apply(&named("app-a", "args: [x]")).await.refused(),
        &["along with spec.template.spec.containers[0].args"],
    );
    server.apply(&named("app-c", "workingDir: /nowhere")).await.ok();
    server.condition("ksvc/app", "Ready", "False").await;
    assert_eq!(server.revision_at("app").await, "app-a");
}

#[tokio::test]
async fn a_revision_that_is_collected_at_once_first_serves_its_queue() {
    let service = |env: &str| {
        let app = App {
            env: &[env],
            revision: "containerConcurrency: 1",
            scaling: &["max-scale=1"],
            ..App::default()
        };
        with_annotations(&app.service(), "leat.dev/revision-history-limit: '0'")
    };
    let (server, done) = (Server::start(&service("VERSION=1")).await, Cell::new(false));
    server.ready("ksvc/app").await;
    let load = join_all((0..8).map(async |_| {
        while !done.get() {
            assert_eq!(server.status_of("app", "/?400").await, 200);
        }
    }));
    let deploy = async {
        server.apply(&service("VERSION=2")).await.ok();
        until("the collection", async || {
            (server.names("revisions").await == ["app-00002".into()].into()).then_some(())
        })
        .await;
        done.set(true);
    };
    tokio::join!(load, deploy);
}
