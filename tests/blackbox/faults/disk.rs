use std::fs;
use std::path::PathBuf;

use super::*;

const CHANNEL: &str = "leat-data/channels/brokers/default/default";

fn segments(server: &Server, kind: &str) -> Vec<PathBuf> {
    let files = fs::read_dir(server.path(CHANNEL).join(kind)).unwrap();
    let mut segments: Vec<_> = files.map(|entry| entry.unwrap().path()).collect();
    segments.sort();
    segments
}

/// Returns the causes of the doctor's findings for the given check.
async fn findings(server: &Server, check: &str) -> Vec<String> {
    let all = server.json("doctor").await;
    let matching =
        all["items"].as_array().unwrap().iter().filter(|finding| finding["check"] == check);
    matching.map(|finding| finding["cause"].as_str().unwrap().to_owned()).collect()
}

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

    let segments = segments(&server, "events");
    let [mut flipped, mut cut] = [1, 2].map(|index| fs::read(&segments[index]).unwrap());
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
    assert_eq!(server.metric("lost_records", &[]).await, 2.0);
    assert_has(&server.process.logged("fail their checksum").await, &["damaged"]);
    assert_eq!(fs::read_dir(server.path(CHANNEL).join("damaged")).unwrap().count(), 2);
}

#[tokio::test]
async fn what_is_missing_is_reported_everywhere_until_it_is_acknowledged() {
    for lost in ["first", "middle", "last", "events", "channel", "channels"] {
        let mut sink = Sink::down();
        let manifests = broker("") + &trigger("t", &sink.at("/"), "delivery: {retry: 1000}");
        let mut server = Server::start_with(&manifests, &["--disk-quota=32KiB"]).await;
        server.post(0..40, "t").await;
        server.stop(Signal::KILL).await;
        assert_has(&server.leat("verify").await.ok(), &["Nothing is damaged"]);
        let all = segments(&server, "events");
        match lost {
            "first" => fs::remove_file(&all[0]),
            "middle" => fs::remove_file(&all[all.len() / 2]),
            "last" => fs::remove_file(&all[all.len() - 1]),
            "events" => fs::remove_dir_all(server.path(CHANNEL).join("events")),
            "channel" => fs::remove_dir_all(server.path(CHANNEL)),
            _ => fs::remove_dir_all(server.path("leat-data/channels")),
        }
        .unwrap();
        sink.accept();
        for _ in 0..2 {
            let verified = server.leat("verify").await;
            assert_has(&verified.stdout, &["brokers/default/default", "is missing"]);
            verified.refused();
            server.start_again().await;
            assert_has(&server.process.logged("stored data is missing").await, &["is missing"]);
            assert_has(&findings(&server, "loss").await[0], &["is missing"]);
            assert!(server.metric("losses", &[]).await >= 1.0);
            server.drained().await;
            if !lost.starts_with("channel") {
                let delivered = sink.numbers("/").len() as f64;
                assert_eq!(server.metric("lost_records", &[]).await, 40.0 - delivered, "{lost}");
            }
            server.stop(Signal::KILL).await;
        }
        server.start_again().await;
        // The kill may have left retries, whose stored error the doctor reports until they are made.
        server.drained().await;
        assert_has(&server.leat("doctor --acknowledge").await.ok(), &["is missing", "Nothing is"]);
        server.crash_and_restart().await;
        server.post([40], "t").await;
        sink.gets("/", [40]).await;
        assert_eq!(server.metric("losses", &[]).await, 0.0);
        server.stop(Signal::TERM).await.ok();
        server.leat("verify").await.ok();
    }
}

/// Starts a server with `count` dead letters, each with the data `secret-<number>;`.
async fn with_dead_letters(count: u32, flags: &[&str]) -> (Server, Sink) {
    let sink = Sink::down();
    let manifests = broker("") + &trigger("t", &sink.url, "delivery: {retry: 0}");
    let server = Server::start_with(&manifests, flags).await;
    for number in 0..count {
        let request = server.event(number, "t").body(format!("secret-{number};"));
        assert_eq!(request.send().await.unwrap().status(), 202);
        server.drained().await;
    }
    (server, sink)
}

#[tokio::test]
async fn after_a_lost_segment_of_letters_the_list_and_the_doctor_agree() {
    let (mut server, _sink) = with_dead_letters(9, &["--dead-letter-quota=32KiB"]).await;
    server.stop(Signal::TERM).await.ok();
    fs::remove_file(&segments(&server, "dead-letters")[1]).unwrap();
    assert_has(&server.leat("verify").await.stdout, &["dead-letters/", "is missing"]);
    server.start_again().await;
    let listed = server.dead_letters().await.len();
    assert!((1..9).contains(&listed));
    assert_eq!(findings(&server, "deadLetters").await, [format!("it has {listed} dead letter(s)")]);
    server.leat("dlq purge --yes").await.ok();
    server.crash_and_restart().await;
    assert!(server.dead_letters().await.is_empty());
    assert!(findings(&server, "deadLetters").await.is_empty());
    assert_eq!(findings(&server, "loss").await.len(), 1);
}

#[tokio::test]
async fn a_purge_erases_the_data_through_a_kill_and_after_its_channel_is_deleted() {
    let (mut server, _sink) = with_dead_letters(4, &[]).await;
    let erased = async |server: &Server, secret: &str| {
        let read = |path: PathBuf| fs::read(path).ok();
        let stored = until("the erasure", async || {
            let files: Option<Vec<_>> =
                segments(server, "dead-letters").into_iter().map(read).collect();
            Some(String::from_utf8_lossy(&files?.concat()).into_owned())
                .filter(|stored| !stored.contains(secret))
        });
        assert_has(&stored.await, &["secret-3;"]);
    };
    server.leat("dlq purge --id 0 --yes").await.ok();
    erased(&server, "secret-0;").await;

    server.leat("dlq purge --id 1 --yes").await.ok();
    server.crash_and_restart().await;
    erased(&server, "secret-1;").await;

    server.reload("{apiVersion: v1, kind: Namespace, metadata: {name: other}}").await;
    let is_deleted =
        async || findings(&server, "deadLetters").await.concat().contains("was deleted");
    until("the deletion", async || is_deleted().await.then_some(())).await;
    server.leat("dlq purge --id 2 --yes").await.ok();
    server.crash_and_restart().await;
    erased(&server, "secret-2;").await;
    assert_eq!(server.dead_letters().await.len(), 1);

    // Data that a deletion or a purge removes does not count as a loss.
    server.apply(&broker("")).await.ok();
    server.ready("broker/default").await;
    server.leat("dlq purge --yes").await.ok();
    assert!(findings(&server, "loss").await.is_empty());
    server.leat("delete broker default").await.ok();
    until("its folder to go", async || (!server.path(CHANNEL).exists()).then_some(())).await;
    server.stop(Signal::TERM).await.ok();
    server.leat("verify").await.ok();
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
        until("a refusal", async || Some(post().await).filter(|response| response.status() == 429))
            .await;
    assert_has(&refusal.text().await.unwrap(), &["the disk has under 256 MiB free"]);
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
    let lines_of = |call: &str, file: &str| -> Vec<usize> {
        calls
            .lines()
            .enumerate()
            .filter(|(_, line)| line.contains(call) && line.contains(file))
            .map(|(index, _)| index)
            .collect()
    };
    assert!(
        lines_of("fdatasync(", "/journal/")
            .into_iter()
            .find(|line| *line > lines_of("pwrite64(", "/events/0")[0])
            .unwrap()
            < lines_of("writev(", "HTTP/1.1 202")[0]
    );
    // The dead letter is synced before the state that refers to it is written, and that state is
    // then synced too.
    let written = lines_of("pwrite64(", "/dead-letters/")[0];
    let next = |call: &str, file: &str| {
        lines_of(call, file).into_iter().find(|line| *line > written).unwrap()
    };
    assert!(
        next("fdatasync(", "/dead-letters/")
            < *lines_of("pwrite64(", "/state/data.redb").last().unwrap()
    );
    for file in
        ["/journal/", "/events/", "/dead-letters/", "/state/data.redb", "/resources/data.redb"]
    {
        let (writes, syncs) = (lines_of("pwrite64(", file), lines_of("sync(", file));
        assert!(!writes.is_empty() && writes.last() < syncs.last(), "{file}:\n{calls}");
    }
    // The state is synced at least once each for the subscriber, its filter, the parked event and
    // the dead letter.
    assert!(lines_of("fdatasync(", "/state/data.redb").len() >= 4);
}
