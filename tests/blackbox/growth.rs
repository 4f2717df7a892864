//! Disk, memory and threads follow what is undelivered, and not the number of channels or retries.

use axum::http::StatusCode;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

/// Reads a number from the process's `status`, such as `Threads`, or `VmHWM` in KiB.
fn process_status(server: &Server, name: &str) -> u64 {
    let path = format!("/proc/{}/status", server.process.id().as_raw_pid());
    let status = std::fs::read_to_string(path).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

async fn post_batch(server: &Server, numbers: std::ops::Range<u32>, kind: &str) {
    let event =
        |id: u32| json!({"specversion": "1.0", "id": id.to_string(), "source": "/", "type": kind});
    let request =
        server.http.post(server.broker_url()).header("content-type", leat_event::http::BATCH);
    assert_eq!(
        request.json(&Vec::from_iter(numbers.map(event))).send().await.unwrap().status(),
        202
    );
}

#[tokio::test]
async fn a_few_waiting_events_do_not_fill_a_channel_with_delivered_ones() {
    for channel in ["--default-channel=sled", "--default-channel=memory"] {
        let (sink, mut late) = (Sink::accepting(), Sink::down());
        let rare = |name: &str, setting: &str, value: &str| {
            let spec =
                "filter: {attributes: {type: rare}}, delivery: {retry: 9999, backoffMax: PT1S}";
            annotated(&trigger(name, &late.at(&format!("/{name}")), spec), setting, value)
        };
        let manifests = broker("")
            + &trigger("all", &sink.url, "")
            + &rare("paused", "leat.dev/paused", "true")
            + &rare("strict", "leat.dev/order", "strict")
            + &rare("held", "leat.dev/hold-when-down", "true")
            + &rare("parked", "leat.dev/max-concurrency", "8");
        let mut server =
            Server::start_with(&manifests, &[channel, "--disk-quota=8MiB", "--memory-quota=8MiB"])
                .await;
        for round in 0..30 {
            // In all, these are more than a dispatcher's queue holds.
            post_batch(&server, round * 20..(round + 1) * 20, "rare").await;
            for number in 0..20 {
                let request = server.event(1000 + round * 20 + number, "t").body(vec![0; 50_000]);
                assert_eq!(request.send().await.unwrap().status(), 202, "{channel} {round}");
            }
            server.leat("status all --wait-drained").await.ok();
        }
        if channel.ends_with("sled") {
            server.crash_and_restart().await;
        }
        late.accept();
        server.leat("resume paused").await.ok();
        for name in ["paused", "strict", "held", "parked"] {
            late.gets(&format!("/{name}"), 0..600).await;
        }
        assert_eq!(server.metric("losses", &[]).await, 0.0);
    }
}

#[tokio::test]
async fn many_retries_stop_no_new_event_and_come_back_after_a_kill() {
    let busy = Sink::answering(|received| async move {
        let status = if received.header("ce-type") == "bad" {
            StatusCode::SERVICE_UNAVAILABLE
        } else {
            StatusCode::OK
        };
        (status, "x".repeat(1000))
    });
    let manifests =
        |url: &str| broker("") + &trigger("t", url, "delivery: {retry: 9, backoffDelay: PT1H}");
    let mut server = Server::start(&manifests(&busy.url)).await;
    for first in [0, 5250] {
        post_batch(&server, first..first + 5250, "bad").await;
    }
    server.post([20_000], "good").await;
    let all_are_parked = async |server: &Server| {
        until("the retries", async || {
            let row = server.status_row("t").await;
            (row["retrying"] == 10_500 && row["backlog"] == 10_500).then_some(())
        })
        .await;
    };
    all_are_parked(&server).await;
    server.crash_and_restart().await;
    all_are_parked(&server).await;
    assert_eq!(server.traced(9000, "trigger/t").await["attempts"], 1);
    assert_eq!(
        busy.received("/").iter().filter(|received| received.number() < 20_000).count(),
        10_500
    );

    let mended = Sink::accepting();
    server.reload(&manifests(&mended.url)).await;
    server.drained().await;
    assert_eq!((mended.received("/").len(), mended.numbers("/")), (10_500, (0..10_500).collect()));
}

#[tokio::test]
async fn brokers_share_their_threads_and_descriptors() {
    let sink = Sink::accepting();
    let pair = |number: u32| {
        let name = format!("b{number}");
        resource("eventing.knative.dev", "Broker", &name, "")
            + &trigger(&name, &sink.url, "").replace("broker: default", &format!("broker: {name}"))
    };
    let mut server = Server::start(&(0..300).map(pair).collect::<String>()).await;
    server.stop(Signal::TERM).await.ok();
    server.start_as(limited(&server.command(), "ulimit -n 256")).await;
    for number in 0..300 {
        let url = server.broker_url().replace("default/default", &format!("default/b{number}"));
        assert_eq!(event(&server.http, &url, number, "t").send().await.unwrap().status(), 202);
    }
    sink.gets("/", 0..300).await;
    let threads = process_status(&server, "Threads");
    assert!(threads <= 32, "{threads}");
}
