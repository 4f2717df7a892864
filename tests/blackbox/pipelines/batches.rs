use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::*;

fn numbers_in(batch: &Received) -> Vec<u32> {
    assert_eq!(batch.header("content-type"), leat_event::http::BATCH);
    batch
        .json()
        .as_array()
        .unwrap()
        .iter()
        .map(|event| event["id"].as_str().unwrap().parse().unwrap())
        .collect()
}

/// A sink whose status depends on the batch, and the numbers of the events that it has accepted.
fn warehouse(
    status: impl Fn(&Received, &[u32]) -> u16 + Clone + Send + Sync + 'static,
) -> (Sink, Arc<Mutex<Vec<u32>>>) {
    let taken = Arc::<Mutex<Vec<u32>>>::default();
    let shared = taken.clone();
    let sink = Sink::answering(move |received| {
        let numbers = numbers_in(&received);
        let status = StatusCode::from_u16(status(&received, &numbers)).unwrap();
        shared.lock().extend(numbers.iter().filter(|_| status.is_success()));
        std::future::ready(status)
    });
    (sink, taken)
}

on_each_backend!(a_refused_batch_is_split_until_only_the_bad_events_are_dead_letters);
async fn a_refused_batch_is_split_until_only_the_bad_events_are_dead_letters(on: On) {
    let (sink, taken) = warehouse(|_, numbers| match numbers {
        _ if numbers.contains(&13) || numbers.contains(&250) => 400,
        _ if numbers.contains(&77) => 500,
        _ => 200,
    });
    let batched = with(
        &trigger("t", &sink.at("/"), "delivery: {retry: 1}"),
        &[("batch-size", "20"), ("batch-wait", "PT1S")],
    );
    let server = on.start(&(on.broker() + &batched)).await;
    server.post_batch(0..305, "t").await;
    server.drained().await;
    let dead = BTreeSet::from_iter(
        server
            .dead_letters()
            .await
            .iter()
            .map(|letter| letter["id"].as_str().unwrap().parse().unwrap()),
    );
    assert_eq!(dead, BTreeSet::from([13, 77, 250]));
    taken.lock().sort();
    assert_eq!(*taken.lock(), Vec::from_iter((0..305).filter(|number| !dead.contains(number))));
    assert_eq!(sink.received("/").iter().map(|batch| numbers_in(batch).len()).max(), Some(20));
    assert_eq!(server.status_row("t").await["delivered"], 302);
    assert_has(&server.leat("status t").await.ok(), &["in batches of up to 20"]);
    server.leat("dlq redrive t --id 13").await.refused();
    assert_eq!(numbers_in(sink.received("/").last().unwrap()), [13]);
}

on_each_backend!(order_by_key_holds_through_failures_and_a_kill);
async fn order_by_key_holds_through_failures_and_a_kill(on: On) {
    let (sink, taken) = warehouse(|received, numbers| match numbers {
        _ if received.index % 4 == 1 => 503,
        _ if numbers.contains(&100) => 400,
        _ => 200,
    });
    let spec = "delivery: {retry: 50, backoffDelay: PT0.02S}";
    let mut server = on
        .start(
            &(on.broker()
                + &with(
                    &trigger("t", &sink.at("/"), spec),
                    &[("batch-size", "25"), ("order", "key")],
                )),
        )
        .await;
    server.leat("pause t").await.ok();
    for number in 0..300 {
        assert_eq!(
            status_of(server.event(number, "t").header("ce-partitionkey", number % 3)).await,
            202
        );
    }
    server.leat("resume t").await.ok();
    sink.requests("/", 6).await;
    on.crash(&mut server).await;
    server.drained().await;
    let (mut seen, mut latest) = (BTreeSet::new(), HashMap::new());
    for number in taken.lock().iter().copied().filter(|number| seen.insert(*number)) {
        assert!(latest.insert(number % 3, number) < Some(number), "{number} was overtaken");
    }
    assert_eq!(Vec::from_iter(seen), Vec::from_iter((0..300).filter(|number| *number != 100)));
    assert!(sink.received("/").iter().any(|batch| numbers_in(batch).len() == 25));
}

#[tokio::test]
async fn a_batch_keeps_to_its_bytes_is_signed_and_can_be_turned_off_while_it_fills() {
    let (sink, key) = (Sink::accepting(), "whsec_b2xkLWtleS1vbGQta2V5LW9sZC1rZXkh");
    let plain = with(&trigger("t", &sink.at("/"), ""), &[("signing-secret", "keys")]);
    let batched = |wait| {
        with(&plain, &[("batch-size", "1000"), ("batch-bytes", "64KiB"), ("batch-wait", wait)])
    };
    let server =
        Server::start(&(broker("") + &batched("PT0.2S") + &secret("keys", &format!("k: {key}"))))
            .await;
    server.leat("pause t").await.ok();
    for number in 0..40 {
        status_of(
            server.event(number, "t").body(vec![0xff; if number == 7 { 100_000 } else { 10_000 }]),
        )
        .await;
    }
    server.leat("resume t").await.ok();
    server.drained().await;
    let batches = sink.received("/");
    assert_eq!(batches.iter().flat_map(numbers_in).count(), 40);
    assert!(batches.len() < 20);
    for batch in &batches {
        assert!(batch.body.len() <= 64 * 1024 || numbers_in(batch) == [7]);
        standardwebhooks::Webhook::new(key).unwrap().verify(&batch.body, &batch.headers).unwrap();
    }
    server.apply(&batched("PT1H").replace("1000", "999")).await.ok();
    until("the edit", async || server.leat("status t").await.ok().contains("999").then_some(()))
        .await;
    server.post([50], "t").await;
    server.traced_as(50, "trigger/t", "in flight").await;
    server.apply(&plain).await.ok();
    assert_eq!(sink.requests("/", batches.len() + 1).await.last().unwrap().number(), 50);
}

#[tokio::test]
async fn a_backlog_of_large_events_waits_for_no_batch_to_fill() {
    let sink = Sink::accepting();
    let settings = [
        ("batch-size", "6"),
        ("batch-bytes", "64KiB"),
        ("batch-wait", "PT1H"),
        ("order", "strict"),
    ];
    let server =
        Server::start(&(broker("") + &with(&trigger("t", &sink.at("/"), ""), &settings))).await;
    // In base64 they take a third more room, so the batch that they fill has no place for the last.
    for number in 0..6 {
        status_of(server.event(number, "t").body(vec![0xff; 10_000])).await;
    }
    server.drained().await;
    assert_eq!(
        Vec::from_iter(sink.received("/").iter().map(numbers_in)),
        [vec![0, 1, 2, 3], vec![4, 5]]
    );
}

#[tokio::test]
async fn delayed_events_in_order_still_share_their_batches() {
    let (sink, taken) = warehouse(|_, _| 200);
    let settings =
        [("batch-size", "10"), ("batch-wait", "PT2S"), ("delay", "PT2S"), ("order", "strict")];
    let server =
        Server::start(&(broker("") + &with(&trigger("t", &sink.at("/"), ""), &settings))).await;
    server.post(0..40, "t").await;
    server.drained().await;
    assert_eq!(*taken.lock(), Vec::from_iter(0..40));
    assert!(sink.received("/").len() <= 8, "{} batches", sink.received("/").len());
}

#[tokio::test]
async fn large_events_that_are_not_due_do_not_gather_in_memory() {
    let sink = Sink::accepting();
    let settings = [("batch-size", "1000"), ("delay", "PT1H")];
    let server =
        Server::start(&(broker("") + &with(&trigger("t", &sink.at("/"), ""), &settings))).await;
    server.leat("pause t").await.ok();
    for number in 0..300 {
        assert_eq!(status_of(server.event(number, "t").body(vec![0xff; 500_000])).await, 202);
    }
    let before = server.process.memory("VmHWM");
    server.leat("resume t").await.ok();
    until("all to be parked", async || {
        (server.status_row("t").await["delayed"] == 300).then_some(())
    })
    .await;
    assert!(server.process.memory("VmHWM") < before + 64 * 1024);
}

#[tokio::test]
async fn a_reply_that_fails_is_retried_without_its_batch() {
    let sink = Sink::answering(|_| async {
        [("ce-specversion", "1.0"), ("ce-id", "9"), ("ce-source", "/s"), ("ce-type", "t")]
    });
    let replies = Sink::answering(|received| async move {
        if received.index == 2 { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
    });
    let spec = format!(
        "channel: {{apiVersion: messaging.knative.dev/v1, kind: Channel, name: c}}, subscriber: {{uri: '{}'}}, \
         reply: {{uri: '{}'}}, delivery: {{retry: 2, backoffDelay: PT0.02S}}",
        sink.url, replies.url
    );
    let subscription = resource("messaging.knative.dev", "Subscription", "s", &spec);
    let manifests = resource("messaging.knative.dev", "Channel", "c", "")
        + &with(&subscription, &[("batch-size", "4"), ("batch-wait", "PT1H")]);
    let server = Server::start(&manifests).await;
    for number in 0..8 {
        assert_eq!(
            status_of(event(&server.http, &server.url_of("sledchannels", "c"), number, "t")).await,
            202
        );
        if number == 3 {
            replies.requests("/", 3).await;
        }
    }
    // The second batch's reply is given up.
    assert_eq!(server.dead_lettered(4).await.len(), 4);
    assert_eq!((sink.received("/").len(), replies.received("/").len()), (2, 6));
}
