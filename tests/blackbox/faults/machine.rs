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
    server.on_a_false_clock("+0").await;
    for offset in ["+400d", "-400d", "+400d"] {
        server.set_clock(offset);
        checker.post_some(&server, 30).await;
    }
    let ahead: jiff::Timestamp = server.traced_as(89, "trigger/t", "retrying").await["due"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!(ahead.duration_since(jiff::Timestamp::now()).as_hours() > 399 * 24);
    server.on_a_false_clock("-400d").await;
    checker.mend(&mut sink);
    assert_eq!(checker.lost(&server).await, 0);
}
