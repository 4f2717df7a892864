use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use super::*;

#[tokio::test]
async fn without_file_descriptors_it_refuses_or_waits_and_then_goes_on() {
    let checker = Checker::default();
    let sink = checker.flaky_sink(1);
    let server = Server::start_with(&checked(&sink, PATIENT), &["--disk-quota=512KiB"]).await;
    let mut producers = checker.load(&server);
    let more = async || {
        let enough = checker.accepted() + 200;
        until("more events", async || (checker.accepted() > enough).then_some(())).await;
    };
    more().await;
    let maximum = getrlimit(Resource::Nofile).maximum;
    let allow = |current| {
        prlimit(Some(server.process.id()), Resource::Nofile, Rlimit { current, maximum }).unwrap()
    };
    allow(Some(3));
    let _newcomer = tokio::net::TcpStream::connect(server.address("events")).await.unwrap();
    server.process.logged("cannot accept a connection").await;
    assert_has(&server.process.logged("refusing events").await, &["Too many open files"]);
    allow(maximum);
    more().await;
    producers.shutdown().await;
    assert_eq!(checker.lost(&server).await, 0);
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_clock_that_jumps_neither_strands_a_retry_nor_expires_a_backlog() {
    let (checker, mut sink) = (Checker::default(), Sink::down());
    let mut server =
        Server::start_with(&checked(&sink, PATIENT), &["--retention=1s", "--disk-quota=1MiB"])
            .await;
    let clock = server.path("clock");
    let set =
        |offset: &str| leat_platform::files::replace_private(&clock, offset.as_bytes()).unwrap();
    let restart = async |server: &mut Server| {
        server.stop(Signal::KILL).await;
        let mut command = server.command();
        command
            .env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1")
            .env("FAKETIME_TIMESTAMP_FILE", &clock);
        command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        server.start_as(command).await;
    };
    set("+0");
    restart(&mut server).await;
    for offset in ["+400d", "-400d", "+400d"] {
        set(offset);
        checker.post_some(&server, 30).await;
    }
    let ahead: jiff::Timestamp = server.traced_as(89, "trigger/t", "retrying").await["due"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!(ahead.duration_since(jiff::Timestamp::now()).as_hours() > 399 * 24);
    set("-400d");
    restart(&mut server).await;
    checker.mend(&mut sink);
    assert_eq!(checker.lost(&server).await, 0);
}
