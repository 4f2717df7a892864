mod api;
mod browser;
#[cfg(feature = "kafka")]
mod kafka;
mod kubernetes;
mod process;
mod raw_sink;
mod server;
mod shared;
mod sink;
mod streams;

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use reqwest::RequestBuilder;
use tokio::time::{Instant, sleep};

pub use self::api::Api;
pub use self::browser::Browser;
#[cfg(feature = "kafka")]
pub use self::kafka::{KAFKA_SCRIPT, Kafka, KafkaCluster, OwnKafka};
pub use self::kubernetes::Kubernetes;
pub use self::process::{Output, Process, launched_by, leat, limited, run};
pub use self::raw_sink::RawSink;
pub use self::server::Server;
pub use self::shared::{assert_in_order, not_ready, post_keyed, post_patiently};
pub use self::sink::{Received, Sink};
pub(crate) use self::streams::on_streams;
pub use self::streams::{OwnStreams, Streams, Tenant};

/// Only a test that fails ever waits this long.
const PATIENCE: Duration = Duration::from_secs(90);

pub async fn until<T>(
    what: &(impl Display + ?Sized),
    mut probe: impl AsyncFnMut() -> Option<T>,
) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        sleep(Duration::from_millis(10)).await;
    }
}

pub fn client() -> reqwest::ClientBuilder {
    reqwest::Client::builder().tls_certs_only([]).no_proxy().timeout(PATIENCE)
}

/// A binary-mode event without data.
pub fn event(client: &reqwest::Client, url: &str, id: impl ToString, kind: &str) -> RequestBuilder {
    let request = client.post(url).header("ce-specversion", "1.0").header("ce-source", "/test");
    request.header("ce-id", id.to_string()).header("ce-type", kind)
}

/// One YAML document. `spec` is the inside of a flow mapping.
pub fn resource(group: &str, kind: &str, name: &str, spec: &str) -> String {
    format!(
        "---\n{{apiVersion: {group}/v1, kind: {kind}, metadata: {{name: {name}}}, spec: {{{spec}}}}}\n"
    )
}

pub fn broker(spec: &str) -> String {
    resource("eventing.knative.dev", "Broker", "default", spec)
}

pub fn trigger(name: &str, uri: &str, spec: &str) -> String {
    let spec = format!("broker: default, subscriber: {{uri: '{uri}'}}, {spec}");
    resource("eventing.knative.dev", "Trigger", name, &spec)
}

pub fn secret(name: &str, entries: &str) -> String {
    format!(
        "---\n{{apiVersion: v1, kind: Secret, metadata: {{name: {name}}}, stringData: {{{entries}}}}}\n"
    )
}

/// Reads a number from the environment, such as one that asks for a longer run than usual.
pub fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().unwrap())
}

pub fn annotated(manifest: &str, name: &str, value: &str) -> String {
    let entry = format!("annotations: {{{name}: '{value}'");
    if manifest.contains("annotations: {") {
        return manifest.replacen("annotations: {", &format!("{entry}, "), 1);
    }
    manifest.replacen("metadata: {", &format!("metadata: {{{entry}}}, "), 1)
}

/// Adds `leat.dev/` annotations.
pub fn with(manifest: &str, settings: &[(&str, &str)]) -> String {
    settings.iter().fold(manifest.to_owned(), |manifest, (name, value)| {
        annotated(&manifest, &format!("leat.dev/{name}"), value)
    })
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}
