use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

use super::*;

const KEYS: u32 = 40;
const EVENTS: u32 = 1200;
/// The key whose deliveries always fail. Its events are 7, 47, 87 and so on.
const DOOMED: u32 = 7;

/// What the sink has seen. An event's key is its number modulo `KEYS`.
struct Record {
    random: fastrand::Rng,
    taken: BTreeSet<u32>,
    out_of_order: Vec<u32>,
}

async fn keys_stay_in_order_through_failures_and_kills(
    start: impl AsyncFnOnce(String) -> Server,
    kills: u32,
) {
    let record = Arc::new(Mutex::new(Record {
        random: fastrand::Rng::with_seed(1),
        taken: BTreeSet::new(),
        out_of_order: Vec::new(),
    }));
    let shared = record.clone();
    let sink = Sink::answering(move |received| {
        let (number, mut record) = (received.number(), shared.lock());
        if number >= KEYS && !record.taken.contains(&(number - KEYS)) {
            record.out_of_order.push(number);
        }
        let (fails, delay, shared) = (
            number % KEYS == DOOMED || record.random.u8(..5) == 0,
            record.random.u64(..30),
            shared.clone(),
        );
        async move {
            tokio::time::sleep(Duration::from_millis(delay)).await;
            shared.lock().taken.extend((!fails).then_some(number));
            if fails { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::ACCEPTED }
        }
    });
    let ordered = trigger(
        "t",
        &sink.at("/"),
        "delivery: {retry: 1000000, backoffDelay: PT0.02S, backoffMax: PT0.2S}",
    );
    let mut server = start(broker("") + &with(&ordered, &[("order", "key")])).await;
    let (mut random, share) = (fastrand::Rng::with_seed(2), EVENTS / kills);
    for first in (0..EVENTS).step_by(share as usize) {
        let event = |number: u32| json!({"specversion": "1.0", "id": number.to_string(), "source": "/", "type": "t", "partitionkey": number % KEYS});
        let batch = serde_json::Value::from_iter((first..first + share).map(event)).to_string();
        let request =
            server.http.post(server.broker_url()).header("content-type", leat_event::http::BATCH);
        assert_eq!(request.body(batch).send().await.unwrap().status(), 202);
        let progress = (first + random.u32(..share)) as usize * 9 / 10;
        until("some progress", async || (record.lock().taken.len() >= progress).then_some(()))
            .await;
        server.crash_and_restart().await;
    }
    let others: BTreeSet<_> = (0..EVENTS).filter(|number| number % KEYS != DOOMED).collect();
    until("every other key", async || (record.lock().taken == others).then_some(())).await;
    assert_eq!(record.lock().out_of_order, [0_u32; 0]);
    server.traced_as(DOOMED, "trigger/t", "retrying").await;
    assert_has(
        &server.traced_as(DOOMED + KEYS, "trigger/t", "waiting").await.to_string(),
        &["ordered by key"],
    );
}

#[tokio::test]
async fn on_sled() {
    keys_stay_in_order_through_failures_and_kills(
        async |manifests| Server::start(&manifests).await,
        6,
    )
    .await;
}

/// This makes fewer kills, since after each one the consumer group waits for the dead member to
/// time out.
#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Kafka"]
async fn on_kafka() {
    let start = async |manifests: String| {
        Kafka::shared()
            .replica(&manifests.replace(&broker(""), &with(&broker(""), &[("channel", "kafka")])))
            .await
    };
    keys_stay_in_order_through_failures_and_kills(start, 2).await;
}

on_streams!(with_streams);
async fn with_streams(on: Streams) {
    let start = async |manifests: String| on.shared().replica(&manifests).await;
    keys_stay_in_order_through_failures_and_kills(start, 4).await;
}
