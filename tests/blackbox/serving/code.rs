use super::*;

/// A Service whose script tells its version to the program.
fn scripted(version: u32, folder: &Path) -> String {
    std::fs::write(folder.join("run.sh"), format!("VERSION={version} exec {:?}", app())).unwrap();
    resource(
        SERVING,
        "Service",
        "app",
        &format!(
            "template: {{spec: {{containers: [{{command: [sh, run.sh], workingDir: {folder:?}}}]}}}}"
        ),
    )
}

#[tokio::test]
async fn a_revision_keeps_its_code_and_an_edit_makes_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let roundabout = folder.path().join("..").join(folder.path().file_name().unwrap());
    std::os::unix::fs::symlink(folder.path().join("run.sh"), folder.path().join("link.sh"))
        .unwrap();
    let service = scripted(1, folder.path()).replace("run.sh", "link.sh");
    let service = with(&service, &[("source", roundabout.to_str().unwrap())]);
    let mut server = Server::start_with(&service, &["--watch"]).await;
    server.ready("ksvc/app").await;
    scripted(2, folder.path());
    until("the new code", async || {
        (server.ask("app").await["env"]["VERSION"] == "2").then_some(())
    })
    .await;
    server.ready("ksvc/app").await;
    server.leat("rollback app").await.ok();
    server.crash_and_restart().await;
    assert_eq!(server.ask("app").await["env"]["VERSION"], "1");
    assert_eq!(server.names("revisions").await.len(), 2);
    server.leat("delete ksvc/app").await.ok();
    until("the copies to go", async || {
        server.path("leat-data/snapshots").read_dir().unwrap().next().is_none().then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_revision_without_a_copy_says_when_it_has_drifted() {
    let folder = tempfile::tempdir().unwrap();
    let mut server = Server::start(&scripted(1, folder.path())).await;
    server.ready("ksvc/app").await;
    let next = scripted(2, folder.path()).replace("run.sh]", "run.sh, again]");
    server.diagnosed("run.sh has changed").await;
    server.reload(&next).await;
    until("the new code", async || {
        (server.ask("app").await["env"]["VERSION"] == "2").then_some(())
    })
    .await;
    server.ready("ksvc/app").await;
    server.crash_and_restart().await;
    assert_has(&server.leat("rollback app").await.refused(), &["has drifted", "--force"]);
    server.leat("rollback app --force").await.ok();
    scripted(1, folder.path());
    server.condition("rev/app-00001", "CodeCurrent", "True").await;
}
