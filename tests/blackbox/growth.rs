//! Disk, memory and threads follow what is undelivered, and not the number of channels or retries.

use axum::body::Bytes;
use axum::http::StatusCode;
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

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
            server.post_batch(round * 20..(round + 1) * 20, "rare").await;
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
        server.post_batch(first..first + 5250, "bad").await;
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
    let threads = server.process.threads();
    assert!(threads <= 32, "{threads}");
}

const BUDGET: &str = "--memory-budget=128MiB";

/// Asserts that the server's peak memory is less than that many MiB above `before`, which is in KiB.
#[track_caller]
fn assert_growth(server: &Server, before: u64, most: u64) {
    let grown = (server.process.memory("VmHWM") - before) / 1024;
    assert!(grown < most, "{grown} MiB");
}

#[tokio::test]
async fn hung_sinks_share_the_budget_and_leave_room_for_a_healthy_one() {
    let hung =
        RawSink::start(|_, stream| async move { (std::future::pending::<()>().await, stream) })
            .await;
    let healthy = Sink::accepting();
    let triggers: String = (0..40).map(|n| trigger(&format!("hung{n}"), &hung.url, "")).collect();
    let manifests = broker("") + &triggers + &trigger("healthy", &healthy.url, "");
    let mut server = Server::start_with(&manifests, &[BUDGET]).await;
    let (before, body) = (server.process.memory("VmRSS"), Bytes::from(vec![0; 4_000_000]));
    for numbers in [0..40, 40..50] {
        for number in numbers.clone() {
            assert_eq!(
                server.event(number, "t").body(body.clone()).send().await.unwrap().status(),
                202
            );
        }
        healthy.gets("/", numbers).await;
        assert_growth(&server, before, 128);
        server.crash_and_restart().await;
    }
}

#[tokio::test]
async fn large_bodies_and_what_batches_become_stay_within_the_budget() {
    let server = Server::start_with(&broker(""), &[BUDGET]).await;
    let (before, body) = (server.process.memory("VmRSS"), Bytes::from(vec![0; 4 << 20]));
    let event = json!({"specversion": "1.0", "id": "1", "source": "/", "type": "t"});
    let batch = gzip(json!(vec![event; 10_000]).to_string().as_bytes());
    let structured = Bytes::from(json!({"specversion": "1.0", "id": "1", "source": "/", "type": "t", "data": "x".repeat(3 << 20)}).to_string());
    let large = (0..150).map(|number| match number % 2 {
        0 => server.event(number, "t").body(body.clone()).send(),
        _ => server
            .event(number, "t")
            .header("content-type", leat_event::http::STRUCTURED)
            .body(structured.clone())
            .send(),
    });
    let batches = (0..12).map(|_| {
        let request = server.http.post(server.broker_url()).header("baggage", "x".repeat(2000));
        let request = request.header("content-type", leat_event::http::BATCH);
        request.header("content-encoding", "gzip").body(batch.clone()).send()
    });
    let (large, batches, ()) =
        tokio::join!(join_all(large), join_all(batches), server.post(0..20, "t"));
    // A client that is refused while it still sends may see only the closed connection.
    let statuses = Vec::from_iter(
        large.iter().chain(&batches).flatten().map(|answer| answer.status().as_u16()),
    );
    assert!(
        statuses.contains(&202) && statuses.iter().all(|status| [202, 503].contains(status)),
        "{statuses:?}"
    );
    // The budget leaves out the connections' own buffers, and the requests add up to over 800 MiB.
    assert_growth(&server, before, 128 + 64);
    until("the budget to be free", async || {
        (server.metric("memory_bytes", &["bodies"]).await == 0.0).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_data_filter_parses_only_what_it_reads() {
    let sink = Sink::accepting();
    let filtered =
        annotated(&trigger("t", &sink.url, ""), "leat.dev/data-filter", "data.total > 100");
    let server = Server::start(&(broker("") + &filtered)).await;
    let before = server.process.memory("VmRSS");
    let data = format!(r#"{{"items":[{}{{}}],"total":120}}"#, r#"{"a":1},"#.repeat(500_000));
    assert_eq!(server.event(0, "t").body(data).send().await.unwrap().status(), 202);
    sink.gets("/", [0]).await;
    assert_growth(&server, before, 48);
}

#[tokio::test]
async fn nested_aliases_are_refused_cheaply() {
    let server = Server::start(&broker("")).await;
    let before = server.process.memory("VmRSS");
    let level = |n: u32| format!("a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(","));
    server.write_manifests(&format!("a0: &a0 x\n{}", String::from_iter((1..10).map(level))));
    server.process.signal(Signal::HUP);
    server.process.logged("too large or too complex").await;
    assert_growth(&server, before, 40);
}

#[tokio::test]
async fn a_dedup_window_is_not_read_again_at_a_start() {
    let sink = Sink::accepting();
    let manifests = annotated(&broker(""), "leat.dev/dedup-window", "PT1H")
        + &trigger("t", &sink.url, "filter: {attributes: {type: again}}");
    let mut server = Server::start(&manifests).await;
    server.post_batch(1000..6000, "t").await;
    for number in 0..150 {
        assert_eq!(
            server.event(number, "t").body(vec![0; 1 << 20]).send().await.unwrap().status(),
            202
        );
    }
    server.drained().await;
    server.stop(Signal::TERM).await.ok();
    server.start_again().await;
    server.post(0..151, "again").await;
    server.post_batch(1000..6001, "again").await;
    assert!(server.process.bytes_read() < 75 << 20, "{}", server.process.bytes_read());
    server.crash_and_restart().await;
    server.post(0..152, "again").await;
    server.drained().await;
    assert_eq!(sink.numbers("/"), [150, 151, 6000].into());

    // Events that are lost can be sent again.
    server.stop(Signal::TERM).await.ok();
    std::fs::remove_dir_all(server.path("leat-data/channels/brokers/default/default/events"))
        .unwrap();
    server.start_again().await;
    server.post([7], "again").await;
    sink.gets("/", [7]).await;
}

#[tokio::test]
async fn one_waiting_event_in_a_quiet_broker_does_not_fill_the_folders_quota() {
    let (sink, mut late) = (Sink::accepting(), Sink::down());
    let rare = annotated(
        &trigger("rare", &late.url, "filter: {attributes: {type: rare}}"),
        "leat.dev/paused",
        "true",
    );
    let manifests = broker("")
        + &rare
        + &resource("eventing.knative.dev", "Broker", "other", "")
        + &trigger("all", &sink.url, "").replace("broker: default", "broker: other");
    let server = Server::start_with(&manifests, &["--total-disk-quota=8MiB"]).await;
    server.post([0], "rare").await;
    for number in 1..130 {
        assert_eq!(
            server.event(number, "t").body(vec![0; 50_000]).send().await.unwrap().status(),
            202
        );
    }
    let url = server.broker_url().replace("default/default", "default/other");
    until("room", async || {
        let answer = event(&server.http, &url, 1, "t").body(vec![0; 1 << 20]).send().await.unwrap();
        (answer.status() == 202).then_some(())
    })
    .await;
    while server.event(0, "rare").body(vec![0; 100_000]).send().await.unwrap().status() == 202 {}
    server.diagnosed("raise --total-disk-quota").await;
    late.accept();
    server.leat("resume rare").await.ok();
    late.gets("/", [0]).await;
}

#[tokio::test]
async fn replies_that_wait_for_memory_spend_no_attempt() {
    let sink = Sink::answering(|received| async move {
        let id = received.header("ce-id").to_owned();
        let headers = [("ce-specversion", "1.0"), ("ce-source", "/"), ("ce-type", "reply")];
        (headers, [("ce-id", id)], vec![0; 3 << 20])
    });
    let onward = Sink::answering(|_| tokio::time::sleep(std::time::Duration::from_millis(300)));
    let spec = format!(
        "channel: {{apiVersion: messaging.knative.dev/v1, kind: Channel, name: c}}, subscriber: {{uri: '{}'}}, \
         reply: {{uri: '{}'}}, delivery: {{retry: 0, timeout: PT5S}}",
        sink.url, onward.url
    );
    let manifests = resource("messaging.knative.dev", "Channel", "c", "")
        + &resource("messaging.knative.dev", "Subscription", "s", &spec);
    let server = Server::start_with(&manifests, &["--memory-budget=16MiB"]).await;
    let url = server.address_of("channel/c").await;
    server.ready("subscription/s").await;
    for number in 0..25 {
        assert_eq!(event(&server.http, &url, number, "t").send().await.unwrap().status(), 202);
    }
    server.drained().await;
    assert_eq!((sink.received("/").len(), onward.numbers("/")), (25, (0..25).collect()));
}
