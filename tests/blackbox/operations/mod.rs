mod backup;
mod console;
mod dead_letters;
mod doctor;
mod erasure;
mod history;
mod previews;
mod repairs;
mod search;
mod story;
mod telemetry;
mod trace;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::harness::*;

const ONCE: &str = "delivery: {retry: 0}";
const HOSTILE: &str = "<img src=x onerror=document.title='owned'>\u{1b}[31m";

/// A sink whose status the test sets. A failure has a hostile body.
fn switchable(status: u16) -> (Sink, impl Fn(u16)) {
    let status = Arc::new(AtomicU16::new(status));
    let shared = status.clone();
    let sink = Sink::answering(move |received| {
        let status =
            if received.path.starts_with("/ok") { 202 } else { shared.load(Ordering::SeqCst) };
        async move { (StatusCode::from_u16(status).unwrap(), HOSTILE) }
    });
    (sink, move |new| status.store(new, Ordering::SeqCst))
}

/// The files of a data folder that hold this text.
fn files_with(folder: &Path, text: &str) -> Vec<PathBuf> {
    let files =
        walkdir::WalkDir::new(folder).into_iter().flatten().map(walkdir::DirEntry::into_path);
    files
        .filter(|path| {
            std::fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text))
        })
        .collect()
}

fn to(kind: &str, name: &str) -> String {
    let group = match kind {
        "Sequence" | "Parallel" => "flows.knative.dev/v1",
        "Channel" => "messaging.knative.dev/v1",
        "EventTransform" => "eventing.knative.dev/v1alpha1",
        _ => "eventing.knative.dev/v1",
    };
    format!("{{ref: {{apiVersion: {group}, kind: {kind}, name: {name}}}}}")
}

/// A Trigger of that Broker for one type of event.
fn routing(name: &str, (broker, kind): (&str, &str), subscriber: &str) -> String {
    resource(
        "eventing.knative.dev",
        "Trigger",
        name,
        &format!(
            "broker: {broker}, filters: [{{exact: {{type: {kind}}}}}], subscriber: {subscriber}"
        ),
    )
}

/// An `order` goes through a Sequence, whose transform gives it another id and the type `invoice`, into the Broker `books`.
fn pipeline(sink: &Sink) -> String {
    let expression =
        r#"{"specversion": "1.0", "id": "1" & id, "source": "/books", "type": "invoice"}"#;
    let transform = resource(
        "eventing.knative.dev",
        "EventTransform",
        "bill",
        &format!("jsonata: {{expression: '{expression}'}}"),
    );
    let steps =
        format!("steps: [{}], reply: {}", to("EventTransform", "bill"), to("Broker", "books"));
    [
        broker(""),
        resource("eventing.knative.dev", "Broker", "books", ""),
        transform.replacen("/v1,", "/v1alpha1,", 1),
        resource("flows.knative.dev", "Sequence", "billing", &steps),
        routing("orders", ("default", "order"), &to("Sequence", "billing")),
        routing("invoices", ("books", "invoice"), &format!("{{uri: '{}'}}", sink.at("/ok"))),
        routing("refunds", ("books", "refund"), &format!("{{uri: '{}'}}", sink.at("/ok"))),
    ]
    .concat()
}

/// Runs a test's function in memory, on sled, on NATS, on RabbitMQ and on Kafka. It starts its server with the
/// function that it is given.
macro_rules! on_every_backend {
    ($name:ident) => {
        mod $name {
            use crate::harness::*;

            #[tokio::test]
            async fn in_memory() {
                super::$name(async |manifests: &str| {
                    Server::start_with(manifests, &["--default-channel=memory"]).await
                })
                .await;
            }

            #[tokio::test]
            async fn on_sled() {
                super::$name(async |manifests: &str| Server::start(manifests).await).await;
            }

            #[tokio::test]
            #[ignore = "needs NATS"]
            async fn on_nats() {
                super::$name(async |manifests: &str| {
                    Streams::Nats.shared().replica(manifests).await
                })
                .await;
            }

            #[tokio::test]
            #[ignore = "needs RabbitMQ"]
            async fn on_rabbitmq() {
                super::$name(async |manifests: &str| {
                    Streams::Rabbitmq.shared().replica(manifests).await
                })
                .await;
            }

            #[cfg(feature = "kafka")]
            #[tokio::test]
            #[ignore = "needs Kafka"]
            async fn on_kafka() {
                super::$name(async |manifests: &str| Kafka::shared().for_all(manifests).await)
                    .await;
            }
        }
    };
}
use on_every_backend;

impl Server {
    async fn items(&self, words: &str) -> Vec<Value> {
        serde_json::from_value(self.json(words).await["items"].take()).unwrap()
    }

    async fn post_about(&self, id: u32, subject: &str, data: &str) {
        let request = self
            .event(id, "order")
            .header("ce-subject", subject)
            .header("content-type", "application/json");
        assert_eq!(request.body(data.to_owned()).send().await.unwrap().status(), 202);
    }

    /// Returns what `leat trace` says of the delivery to `subscriber`, for the event's first
    /// arrival.
    pub async fn traced(&self, id: impl std::fmt::Display, subscriber: &str) -> Value {
        let trace = self.json(&format!("trace {id}")).await;
        let mut deliveries = trace["items"][0]["deliveries"].as_array().into_iter().flatten();
        deliveries
            .find(|delivery| delivery["subscriber"] == subscriber)
            .cloned()
            .unwrap_or_default()
    }

    pub async fn traced_as(&self, id: u32, subscriber: &str, state: &str) -> Value {
        until(state, async || {
            Some(self.traced(id, subscriber).await).filter(|delivery| delivery["state"] == state)
        })
        .await
    }

    pub async fn status_row(&self, subscriber: &str) -> Value {
        self.json(&format!("status {subscriber}")).await["items"][0].take()
    }

    async fn dead_ids(&self, words: &str) -> Vec<u32> {
        let list = self.json(format!("dlq list {words}").trim_end()).await;
        let ids = list["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|dead_letter| dead_letter["id"].as_str().unwrap().parse().unwrap());
        ids.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}
