//! Pipelines that are made of configuration alone.

mod batches;
mod delay;
mod event_types;
mod examples;
mod oauth;
mod outside;
mod policies;
mod pull;
mod request_reply;
mod transform;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::harness::*;

#[derive(Clone, Copy, PartialEq)]
enum On {
    Sled,
    Memory,
    #[cfg(feature = "kafka")]
    Kafka,
    Streams(Streams),
}

impl On {
    async fn start(self, manifests: &str) -> Server {
        match self {
            Self::Sled | Self::Memory => Server::start(manifests).await,
            #[cfg(feature = "kafka")]
            Self::Kafka => Kafka::shared().replica(manifests).await,
            Self::Streams(on) => on.shared().replica(manifests).await,
        }
    }

    fn broker(self) -> String {
        let channel = match self {
            Self::Sled => "sled",
            Self::Memory => "memory",
            #[cfg(feature = "kafka")]
            Self::Kafka => "kafka",
            Self::Streams(on) => on.name(),
        };
        with(&broker(""), &[("channel", channel)])
    }

    /// An in-memory channel is meant to lose its events in a crash, so it is spared.
    async fn crash(self, server: &mut Server) {
        if self != Self::Memory {
            server.crash_and_restart().await;
        }
    }
}

/// Makes a module of tests that run the function on each backend.
macro_rules! on_each_backend {
    ($name:ident) => {
        mod $name {
            use super::On;

            #[tokio::test]
            async fn on_sled() {
                super::$name(On::Sled).await;
            }

            #[tokio::test]
            async fn in_memory() {
                super::$name(On::Memory).await;
            }

            #[cfg(feature = "kafka")]
            #[tokio::test]
            #[ignore = "needs Kafka"]
            async fn on_kafka() {
                super::$name(On::Kafka).await;
            }

            #[tokio::test]
            #[ignore = "needs NATS"]
            async fn on_nats() {
                super::$name(On::Streams(crate::harness::Streams::Nats)).await;
            }

            #[tokio::test]
            #[ignore = "needs RabbitMQ"]
            async fn on_rabbitmq() {
                super::$name(On::Streams(crate::harness::Streams::Rabbitmq)).await;
            }
        }
    };
}
use on_each_backend;

fn alpha(kind: &str, name: &str, spec: &str) -> String {
    resource("eventing.knative.dev", kind, name, spec).replacen("/v1,", "/v1alpha1,", 1)
}

fn reference(kind: &str, name: &str) -> String {
    let version = match kind {
        "PullSink" | "LogSink" => "leat.dev/v1",
        "Sequence" => "flows.knative.dev/v1",
        "Broker" | "Trigger" => "eventing.knative.dev/v1",
        _ => "eventing.knative.dev/v1alpha1",
    };
    format!("{{apiVersion: {version}, kind: {kind}, name: {name}}}")
}

/// A Trigger of the Broker `default`, whose subscriber is the resource of that kind and the same name.
fn trigger_to(kind: &str, name: &str, spec: &str) -> String {
    let spec = format!("broker: default, subscriber: {{ref: {}}}, {spec}", reference(kind, name));
    resource("eventing.knative.dev", "Trigger", name, &spec)
}

fn of_type(kind: &str) -> String {
    format!("filters: [{{exact: {{type: {kind}}}}}]")
}

async fn status_of(request: reqwest::RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

async fn validated(manifests: &str) -> Output {
    run(&mut leat(&["validate", "-f", "-"]), manifests).await
}
