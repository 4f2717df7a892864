use std::time::Duration;

use axum::http::StatusCode;
use rustix::process::Signal;
use tokio_util::sync::CancellationToken;

use crate::harness::*;

#[tokio::test]
async fn events_for_a_subscriber_that_is_down_outlive_a_kill() {
    let mut sink = Sink::down();
    let mut server = Server::start(&(broker("") + &trigger("t", &sink.at("/"), ""))).await;
    server.post(0..100, "t").await;
    server.stop(Signal::KILL).await;
    sink.accept();
    server.start_again().await;
    sink.gets("/", 0..100).await;
}

#[tokio::test]
async fn attempt_counts_and_due_times_outlive_restarts() {
    let sink = Sink::answering(|_| async { StatusCode::INTERNAL_SERVER_ERROR });
    let delivery = "delivery: {retry: 3, backoffPolicy: linear, backoffDelay: PT0.5S}";
    let mut server = Server::start(&(broker("") + &trigger("t", &sink.at("/"), delivery))).await;
    server.post([1], "t").await;
    for attempts in 1..=2 {
        sink.requests("/", attempts).await;
        server.stop(Signal::TERM).await.ok();
        server.start_again().await;
    }
    let attempts = sink.requests("/", 4).await;
    // Whenever the last restart happened, this wait ends only once the event is a dead letter.
    until("the burial", async || {
        server.leat("delete trigger t --dry-run").await.stderr.is_empty().then_some(())
    })
    .await;
    let letters = server.dead_letters().await;
    assert_eq!(
        (sink.received("/").len(), letters.len(), letters[0]["attempts"].as_u64()),
        (4, 1, Some(4))
    );
    assert_eq!(letters[0]["status"], 500);
    assert!(attempts[2].at - attempts[1].at >= Duration::from_secs(1));
}

#[tokio::test]
async fn sigterm_stops_intake_finishes_deliveries_and_repeats_none() {
    let release = CancellationToken::new();
    let held = release.clone();
    let sink = Sink::answering(move |_| held.clone().cancelled_owned());
    let mut server = Server::start(&(broker("") + &trigger("t", &sink.at("/"), ""))).await;
    server.post(0..10, "t").await;
    sink.gets("/", 0..10).await;
    server.process.signal(Signal::TERM);
    let probe = || server.http.get(server.broker_url()).send();
    until("intake to stop", async || probe().await.err()).await;
    let readyz = server.http.get(format!("http://{}/readyz", server.address("admin")));
    assert_eq!(readyz.send().await.unwrap().status(), 503);
    release.cancel();
    server.process.wait().await.ok();

    server.start_again().await;
    server.post([10], "t").await;
    sink.gets("/", [10]).await;
    server.stop(Signal::TERM).await.ok();
    assert_eq!(sink.received("/").len(), 11);
}

#[tokio::test]
async fn a_second_server_is_refused_the_data_folder() {
    let server = Server::start(&broker("")).await;
    assert_has(
        &run(&mut server.command(), "").await.refused(),
        &["in use by another Leat", "--data-dir"],
    );
    server.leat("get brokers").await.ok();
}

#[tokio::test]
async fn a_draining_trigger_gets_its_backlog_even_with_its_progress_lost() {
    let mut sink = Sink::down();
    let mut server = Server::start(&(broker("") + &trigger("t", &sink.at("/"), ""))).await;
    server.post(0..5, "t").await;
    server.reload(&broker("")).await;
    server.stop(Signal::TERM).await.ok();
    std::fs::remove_dir_all(server.path("leat-data/state")).unwrap();
    sink.accept();
    server.start_again().await;
    sink.gets("/", 0..5).await;
}

#[tokio::test]
async fn a_channel_that_cannot_be_read_can_be_deleted_and_made_again() {
    let mut server = Server::start(&broker("")).await;
    server.post([0], "t").await;
    server.stop(Signal::TERM).await.ok();
    std::fs::remove_file(server.path("leat-data/channels/brokers/default/default/format.json"))
        .unwrap();
    server.start_again().await;
    assert_eq!(server.event(1, "t").send().await.unwrap().status(), 503);
    server.leat("delete broker default").await.ok();
    server.apply(&broker("")).await.ok();
    server.ready("broker/default").await;
    server.post([1], "t").await;
}
