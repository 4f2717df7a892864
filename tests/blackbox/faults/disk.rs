use std::fs;
use std::path::PathBuf;

use super::*;

const CHANNEL: &str = "leat-data/channels/brokers/default/default";

#[tokio::test]
async fn damage_costs_only_its_own_records_and_verify_finds_it() {
    let (checker, mut sink) = (Checker::default(), Sink::down());
    let mut server = Server::start_with(&checked(&sink, PATIENT), &["--disk-quota=320KiB"]).await;
    checker.post_some(&server, 200).await;
    assert_has(&server.leat("verify").await.refused(), &["in use"]);
    server.stop(Signal::TERM).await.ok();
    assert_has(
        &server.leat("verify").await.ok(),
        &["200 event(s), 0 dead letter(s), 1 subscriber(s)", "Nothing is damaged"],
    );

    let mut segments: Vec<_> = fs::read_dir(server.path(CHANNEL).join("events"))
        .unwrap()
        .map(|own| own.unwrap().path())
        .collect();
    segments.sort();
    let [mut flipped, mut cut] = [1, 2].map(|place| fs::read(&segments[place]).unwrap());
    flipped[3000] ^= 4;
    cut.pop();
    fs::write(&segments[1], flipped).and(fs::write(&segments[2], cut)).unwrap();
    let digest = async || {
        run(
            Command::new("sh")
                .args(["-c", "find . -type f | sort | xargs cksum"])
                .current_dir(server.path("leat-data")),
            "",
        )
        .await
        .ok()
    };
    let (before, verified) = (digest().await, server.leat("verify").await);
    assert_has(&verified.stdout, &["198 event(s)", "are no sound record"]);
    assert_has(&verified.refused(), &["2 problem(s)"]);
    assert_eq!(digest().await, before);

    checker.mend(&mut sink);
    server.start_again().await;
    assert_eq!(checker.lost(&server).await, 2);
    assert_has(&server.process.logged("fail their checksum").await, &["damaged"]);
    assert_eq!(fs::read_dir(server.path(CHANNEL).join("damaged")).unwrap().count(), 2);
}

struct Mounted(PathBuf);

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = std::process::Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[tokio::test]
#[ignore = "needs root, to mount a small disk"]
async fn a_full_disk_refuses_with_the_cause_delivers_what_it_has_and_recovers() {
    let (checker, sink) = (Checker::default(), Sink::down());
    let mut server = Server::start(&checked(&sink, PATIENT)).await;
    let (disk, mut sink) = (Mounted(server.path("leat-data")), sink);
    server.stop(Signal::TERM).await.ok();
    run(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=280m,mode=700", "tmpfs"])
            .arg(&disk.0),
        "",
    )
    .await
    .ok();
    server.start_again().await;
    checker.post_some(&server, 50).await;
    let filler = disk.0.join("filler");
    std::io::copy(&mut std::io::repeat(0), &mut fs::File::create(&filler).unwrap()).unwrap_err();
    let post = async || checker.post(&server.http, &server.broker_url()).await.unwrap();
    let refusal =
        until("a refusal", async || Some(post().await).filter(|own| own.status() == 429)).await;
    assert_has(&refusal.text().await.unwrap(), &["the disk has under 256 MiB free"]);
    server.process.logged("No space left").await;

    checker.mend(&mut sink);
    sink.gets("/", 0..50).await;
    fs::remove_file(filler).unwrap();
    until("intake", async || (post().await.status() == 202).then_some(())).await;
    server.crash_and_restart().await;
    assert_eq!(checker.lost(&server).await, 0);
}

#[tokio::test]
#[ignore = "needs strace"]
async fn what_an_answer_rests_on_is_really_synced_first() {
    let (sink, server) = (Sink::down(), Server::start(&broker("")).await);
    let (calls, pid) = (server.path("calls"), server.process.id().as_raw_pid().to_string());
    let mut strace = Command::new("strace");
    strace
        .args([
            "-f",
            "-y",
            "-s",
            "16",
            "-e",
            "trace=pwrite64,writev,fsync,fdatasync",
            "-p",
            &pid,
            "-o",
        ])
        .arg(&calls);
    let mut strace = Process::spawn(&mut strace);
    strace.logged("attached").await;
    server.apply(&trigger("t", &sink.url, "delivery: {retry: 0}")).await.ok();
    server.ready("trigger/t").await;
    server.post([1], "t").await;
    server.drained().await;
    let mut server = server;
    server.stop(Signal::TERM).await.ok();
    strace.wait().await;

    let calls = fs::read_to_string(calls).unwrap();
    let places = |call: &str, file: &str| -> Vec<usize> {
        calls
            .lines()
            .enumerate()
            .filter(|(_, line)| line.contains(call) && line.contains(file))
            .map(|(place, _)| place)
            .collect()
    };
    assert!(places("fdatasync(", "/events/")[0] < places("writev(", "HTTP/1.1 202")[0]);
    // The letter is durable before the state that says so is written, and that is synced in turn.
    let buried = places("fdatasync(", "/dead-letters/")[0];
    assert!(
        places("pwrite64(", "/dead-letters/")[0] < buried
            && places("pwrite64(", "/state/db").last() > Some(&buried)
    );
    for file in ["/events/", "/dead-letters/", "/state/db", "/resources/db"] {
        let (writes, syncs) = (places("pwrite64(", file), places("sync(", file));
        assert!(!writes.is_empty() && writes.last() < syncs.last(), "{file}:\n{calls}");
    }
    // One each for the subscriber, its filter, the parked event and the letter, at the least.
    assert!(places("fdatasync(", "/state/db").len() >= 4);
}
