//! Tests with Kafka. The ignored ones need Java, kcat, and a Kafka at `KAFKA_BOOTSTRAP`.

mod channel;
mod cluster;
mod compose;
mod edits;
mod losses;
mod neighbours;
mod outages;
mod records;
mod replicas;
mod restrictions;
mod security;
mod source_and_sink;

use crate::harness::*;

const ORDER: &str = "kafka.eventing.knative.dev/delivery.order";

fn kafka_broker(spec: &str) -> String {
    annotated(&broker(spec), "eventing.knative.dev/broker.class", "Kafka")
}

/// Posts events whose partition key is their number modulo five.
async fn post_keyed(server: &Server, numbers: impl IntoIterator<Item = u32>) {
    for number in numbers {
        let request = server.event(number, "t").header("ce-partitionkey", number % 5);
        assert_eq!(request.send().await.unwrap().status(), 202);
    }
}

/// Asserts that each key's events first arrived in the order of their numbers.
#[track_caller]
fn assert_in_order(received: &[Received]) {
    let mut next = [0, 1, 2, 3, 4];
    for number in received.iter().map(Received::number) {
        let next = &mut next[number as usize % 5];
        assert!(number <= *next, "{number} came before {next}");
        *next = (number + 5).max(*next);
    }
}

/// Posts each event until it is accepted, as a producer should.
async fn post_patiently(server: &Server, numbers: std::ops::Range<u32>) {
    for number in numbers {
        until("Kafka to take an event", async || {
            let request = server.event(number, "t").header("ce-partitionkey", number % 5);
            let status = request.send().await.unwrap().status();
            assert!(status == 202 || status == 503, "{status}");
            (status == 202).then_some(())
        })
        .await;
    }
}

fn source(name: &str, spec: &str) -> String {
    resource("sources.knative.dev", "KafkaSource", name, spec)
}

async fn not_ready(server: &Server, resource: &str, cause: &str) {
    until(cause, async || {
        server.condition(resource, "Ready", "False").await.to_string().contains(cause).then_some(())
    })
    .await;
}
