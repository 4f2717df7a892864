use futures_util::future::join_all;

use super::*;

#[tokio::test]
async fn it_goes_to_zero_and_back_and_says_why_when_it_cannot_wake() {
    let dir = tempfile::tempdir().unwrap();
    let broken = dir.path().join("broken");
    let env = [&format!("CRASH_IF={}", broken.display()), "START_MS=200"];
    let server = App { env: &env, scaling: &["window=6s"], ..App::default() }.start().await;
    let pid = server.ask("app").await["pid"].take();
    assert_eq!(server.condition("rev/app-00001", "Active", "False").await["reason"], "NoTraffic");
    ends(&pid).await;
    server.ready("ksvc/app").await;
    let woken = join_all((0..20).map(|_| server.ask("app"))).await;
    assert!(woken.iter().all(|answer| answer["pid"] == woken[0]["pid"]));

    ends(&woken[0]["pid"]).await;
    std::fs::write(&broken, "").unwrap();
    assert_eq!(join_all((0..5).map(|_| server.status_of("app", "/"))).await, [503; 5]);
    assert_has(
        &server.condition("ksvc/app", "Ready", "False").await.to_string(),
        &["exited with code 3"],
    );
    // Requests do not hurry the restarts, which back off.
    for _ in 0..200 {
        assert_eq!(server.status_of("app", "/").await, 503);
    }
    assert!(server.logs("app", "cannot go on").await.matches("cannot go on").count() < 12);
    std::fs::remove_file(&broken).unwrap();
    server.ready("ksvc/app").await;
    assert_eq!(server.status_of("app", "/").await, 200);
}

#[tokio::test]
async fn a_burst_scales_up_within_the_limits() {
    let app = App {
        revision: "containerConcurrency: 2",
        scaling: &["maxScale=4", "minScale=2"],
        ..App::default()
    };
    let server = app.start().await;
    server.scales_to("app-00001", 2).await;
    let mut pids = BTreeSet::new();
    until("four instances to serve", async || {
        for response in join_all((0..40).map(|_| server.request("app", "/?100").send())).await {
            let answer: Value = response.unwrap().json().await.unwrap();
            assert!(answer["busy"].as_u64() <= Some(2));
            pids.insert(answer["pid"].as_u64());
        }
        (pids.len() >= 4).then_some(())
    })
    .await;
    server.scales_to("app-00001", 4).await;
    assert_eq!(server.get("rev/app-00001").await["status"]["desiredReplicas"], 4);
}

#[tokio::test]
async fn at_the_servers_limit_an_idle_service_makes_room_for_one_that_is_wanted() {
    let config = "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: config-autoscaler, namespace: knative-serving}, \
                  data: {stable-window: 1h, allow-zero-initial-scale: 'true', initial-scale: '0'}}\n";
    let other = App::default().service().replacen("name: app", "name: other", 1);
    let server = Server::start_with(
        &[config, &App::default().service(), &other].concat(),
        &["--max-instances=1"],
    )
    .await;
    server.ready("ksvc/app").await;
    server.ready("ksvc/other").await;
    assert!(server.names("pods").await.is_empty());
    let pid = server.ask("app").await["pid"].take();
    assert_eq!(server.revision_at("other").await, "other-00001");
    assert!(!Path::new(&format!("/proc/{pid}")).exists());
}

#[tokio::test]
async fn at_the_servers_limit_a_deploy_goes_through_and_a_crash_loop_gives_way() {
    let app = |env| App { env, scaling: &["min-scale=2", "window=6s"], ..App::default() };
    let broken = App { env: &["CRASH_IF=/"], ..App::default() }.service().replacen(
        "name: app",
        "name: broken",
        1,
    );
    let server = Server::start_with(&app(&[]).service(), &["--max-instances=3"]).await;
    server.scales_to("app-00001", 2).await;
    server.apply(&broken).await.ok();
    server.condition("ksvc/broken", "Ready", "False").await;
    app(&["VERSION=2"]).deploy(&server).await;
    server.scales_to("app-00002", 2).await;
}
