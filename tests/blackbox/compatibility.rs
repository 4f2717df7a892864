//! Data that one release stored must be fully readable by every later release.

use std::fs;

use rustix::process::Signal;
use serde_json::json;
use tokio::process::Command;

use crate::harness::*;

async fn shell(server: &Server, script: &str) -> Output {
    let folder = std::path::Path::new(env!("CARGO_BIN_EXE_leat")).parent().unwrap();
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    run(Command::new("sh").args(["-ec", script]).env("PATH", path).current_dir(server.path("")), "")
        .await
}

/// Replaces the data folder of a server that has stopped.
async fn unpack(server: &Server, name: &str) {
    let archive = format!("{}/tests/data/{name}.tar.gz", env!("CARGO_MANIFEST_DIR"));
    shell(server, &format!("rm -r leat-data; tar -xzf {archive}")).await.ok();
}

/// Asserts that the server has what `tests/data/make-folder` stores.
async fn assert_whole(server: &Server) {
    assert_eq!(
        server.leat("get revisions -o name").await.ok(),
        "revision.serving.knative.dev/app-00001\n"
    );
    assert_eq!(server.status_row("waiting").await["backlog"], 3);
    let parked = server.traced(1, "trigger/parked").await;
    assert_eq!(
        (&parked["state"], &parked["attempts"], &parked["status"]),
        (&json!("retrying"), &json!(1), &json!(500))
    );
    assert_eq!(
        (server.dead_letters().await.len(), &server.traced(4, "trigger/dead").await["state"]),
        (3, &json!("purged"))
    );
    assert_eq!(server.metric("losses", &[]).await, 0.0);
}

#[tokio::test]
#[ignore = "needs strace"]
async fn a_migration_that_meets_a_kill_or_a_full_disk_loses_nothing() {
    let mut server = Server::start("").await;
    server.write_manifests(include_str!("../data/manifests.yaml"));
    for (calls, fault) in [
        ("fdatasync", "signal=KILL"),
        ("fsync", "signal=KILL"),
        ("/^rename", "signal=KILL"),
        ("/^unlink", "signal=KILL"),
        ("pwrite64", "signal=KILL"),
        ("pwrite64,ftruncate", "error=ENOSPC"),
    ] {
        let mut number = 1;
        loop {
            server.stop(Signal::KILL).await;
            unpack(&server, "format-1").await;
            let (trace, inject) =
                (format!("--trace={calls}"), format!("--inject={calls}:{fault}:when={number}+"));
            let flags = ["-DDfqq", "--output=calls", &trace, &inject];
            let mut faulty = Process::spawn(&mut launched_by("strace", &flags, &server.command()));
            let mut is_killed = false;
            until("the start to end", async || {
                is_killed = faulty.has_ended();
                (is_killed || faulty.stderr().contains(r#""message":"ready""#)).then_some(())
            })
            .await;
            faulty.kill().await;
            let is_hit =
                is_killed || fs::read_to_string(server.path("calls")).unwrap().contains("INJECTED");
            server.start_again().await;
            assert_whole(&server).await;
            if !is_hit {
                break;
            }
            number += 1 + number / setting("DENSITY", 1);
        }
        assert!(number > 1, "{calls}");
    }
}

#[tokio::test]
async fn a_folder_of_format_1_opens_whole() {
    opens_whole("format-1").await;
}

#[tokio::test]
async fn a_folder_of_format_2_opens_whole() {
    opens_whole("format-2").await;
}

async fn opens_whole(archive: &str) {
    let mut sink = Sink::down();
    let mut server = Server::start("").await;
    server.stop(Signal::TERM).await.ok();
    unpack(&server, archive).await;
    assert_has(&server.leat("verify").await.ok(), &["4 event(s)", "3 subscriber(s)"]);
    let token = |server: &Server| {
        fs::read_to_string(server.path("leat-data/kubeconfig"))
            .unwrap()
            .split_once("token:")
            .unwrap()
            .1
            .to_owned()
    };
    let before = token(&server);
    // The sink has no address yet, so nothing moves.
    server.write_manifests(include_str!("../data/manifests.yaml"));
    server.start_again().await;
    assert_eq!(token(&server), before);
    assert_whole(&server).await;

    server.stop(Signal::TERM).await.ok();
    sink.accept();
    server.flags.push(format!("--resolve=sink={}", sink.url));
    server.start_again().await;
    server.leat("resume waiting").await.ok();
    server.leat("dlq redrive dead").await.ok();
    // A new address makes parked retries due.
    server.apply(&trigger("parked", &sink.at("/parked?now"), "")).await.ok();
    server.drained().await;
    let parked: Vec<_> =
        sink.numbers("/parked").union(&sink.numbers("/parked?now")).copied().collect();
    assert_eq!(
        (sink.numbers("/waiting"), parked, sink.numbers("/dead")),
        ([2, 3, 4].into(), vec![1, 2, 3, 4], [1, 2, 3].into())
    );
    for received in sink.received("/waiting") {
        assert_eq!(received.body, format!(r#"{{"total": {}.50, "é": true}}"#, received.number()));
        assert_eq!([received.header("x-token"), received.header("ce-partitionkey")], ["kept", "k"]);
    }
}

#[tokio::test]
async fn a_newer_format_is_refused_untouched() {
    let mut server = Server::start(&broker("")).await;
    server.post([1], "t").await;
    server.stop(Signal::TERM).await.ok();
    let (channel, digest) = ("leat-data/channels/brokers/default/default", |folder: &str| {
        format!("find {folder} -type f | sort | xargs cksum")
    });
    for folder in [channel, "leat-data"] {
        fs::write(server.path(folder).join("format.json"), r#"{"version": 3, "more": []}"#)
            .unwrap();
        let before = shell(&server, &digest(folder)).await.ok();
        let said = if folder == channel {
            server.start_again().await;
            server.stop(Signal::TERM).await.stderr
        } else {
            run(&mut server.command(), "").await.refused()
        };
        assert_has(&said, &["has format version 3", "run a newer Leat"]);
        assert_eq!(shell(&server, &digest(folder)).await.ok(), before);
    }
}

#[tokio::test]
async fn the_manuals_backup_restores_the_backlog_and_the_dead_letters() {
    let steps =
        include_str!("../../docs/deploying.md").split("## Backup and restore").nth(1).unwrap();
    let blocks: Vec<_> =
        steps.split("```sh").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    backup_restores(blocks[0], "true", blocks[1]).await;
}

#[tokio::test]
async fn an_archive_of_a_stopped_servers_folder_restores_too() {
    let archive = "leat verify && tar -czf copy.tar.gz leat-data";
    for unpack in ["tar -xzpf copy.tar.gz", "leat restore copy.tar.gz"] {
        backup_restores("true", archive, &format!("rm -r leat-data && {unpack} && leat verify"))
            .await;
    }
}

async fn backup_restores(while_running: &str, once_stopped: &str, restore: &str) {
    let mut sink = Sink::down();
    let patient = trigger("t", &sink.at("/"), "delivery: {retry: 1000, backoffMax: PT0.2S}");
    let mut server = Server::start(
        &(broker("") + &patient + &trigger("dead", &sink.at("/dead"), "delivery: {retry: 0}")),
    )
    .await;
    server.post(0..20, "t").await;
    server.leat("status dead --wait-drained").await.ok();
    shell(&server, while_running).await.ok();
    server.stop(Signal::TERM).await.ok();
    shell(&server, once_stopped).await.ok();
    fs::remove_dir_all(server.path("leat-data/channels")).unwrap();
    shell(&server, restore).await.ok();
    sink.accept();
    server.start_again().await;
    sink.gets("/", 0..20).await;
    assert_eq!(server.dead_letters().await.len(), 20);
}

#[tokio::test]
async fn flows_of_format_1_keep_their_backlogs_through_an_edit_at_the_upgrade() {
    let (mut server, sink) = (Server::start("").await, Sink::accepting());
    server.stop(Signal::TERM).await.ok();
    unpack(&server, "format-1-flows").await;
    let line_of = |path: &str| {
        let mut lines = include_str!("../data/flows.yaml").split_inclusive('\n');
        lines.find(|line| line.contains(path)).unwrap()
    };
    let with_fraud = line_of("/charge").replace("/charge", "/fraud") + line_of("/charge");
    let edited = include_str!("../data/flows.yaml").replace(line_of("/charge"), &with_fraud);
    server.write_manifests(&edited.replace(line_of("/eu"), ""));
    server.flags = ["early", "late"].map(|name| format!("--resolve={name}={}", sink.url)).into();
    server.start_again().await;
    server.drained().await;
    let counts = ["/fraud", "/charge", "/pack", "/eu", "/us"].map(|path| sink.received(path).len());
    assert_eq!(counts, [0, 0, 3, 3, 0]);
    server.ready("sledchannel/orders-kn-sequence-1").await;
    server.ready("sledchannel/regions-kn-parallel-1").await;
}
