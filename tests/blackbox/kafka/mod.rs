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

fn source(name: &str, spec: &str) -> String {
    resource("sources.knative.dev", "KafkaSource", name, spec)
}
