//! What all of a log's librdkafka clients share: their settings, and their error reporting.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext};

use crate::LogError;
use crate::backends::kafka::Cluster;

/// The timeout for one request to the cluster.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The timeout for fetching a topic's metadata. This is also how long opening a log waits for a
/// Kafka that is unavailable.
pub(super) const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) fn config(cluster: &Cluster, client_id: &str) -> ClientConfig {
    let protocol = match (&cluster.sasl, &cluster.tls) {
        (None, None) => "PLAINTEXT",
        (None, Some(_)) => "SSL",
        (Some(_), None) => "SASL_PLAINTEXT",
        (Some(_), Some(_)) => "SASL_SSL",
    };
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", &cluster.bootstrap)
        .set("client.id", client_id)
        .set("security.protocol", protocol)
        .set("allow.auto.create.topics", "false")
        .set("enable.metrics.push", "false")
        .set("reconnect.backoff.max.ms", "1000")
        .set("socket.connection.setup.timeout.ms", "10000")
        .set("socket.timeout.ms", "15000")
        .set("socket.keepalive.enable", "true")
        // This sets how soon newly added partitions are used.
        .set("topic.metadata.refresh.interval.ms", "30000")
        // Errors come through the context as well, and are reported once for the whole log.
        .set_log_level(RDKafkaLogLevel::Emerg);
    if let Some(tls) = &cluster.tls {
        match &tls.authority {
            Some(pem) => config.set("ssl.ca.pem", pem),
            None => config.set("ssl.ca.location", "probe"),
        };
        if let Some((certificate, key)) = &tls.identity {
            config.set("ssl.certificate.pem", certificate).set("ssl.key.pem", &key.0);
        }
    }
    if let Some(sasl) = &cluster.sasl {
        config
            .set("sasl.mechanism", &sasl.mechanism)
            .set("sasl.username", &sasl.user)
            .set("sasl.password", &sasl.password.0);
    }
    config
}

/// The client context that collects the errors of all of a log's clients.
#[derive(Debug, Clone, Default)]
pub(super) struct ClientErrors(Arc<Mutex<LastErrors>>);

#[derive(Debug, Default)]
struct LastErrors {
    last_error: Option<String>,
    needs_reopen: Option<LogError>,
}

impl ClientErrors {
    /// Why the last connection failed, which says more than the timeout that follows.
    pub fn last_error(&self) -> Option<String> {
        self.0.lock().last_error.clone()
    }

    pub fn forget_error(&self) {
        self.0.lock().last_error = None;
    }

    pub fn require_reopen(&self, why: String) {
        self.0.lock().needs_reopen.get_or_insert(LogError::new(why));
    }

    pub fn needs_reopen(&self) -> Option<LogError> {
        self.0.lock().needs_reopen.clone()
    }
}

impl ClientContext for ClientErrors {
    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(%error, reason, "a Kafka client reports");
        match error.rdkafka_error_code() {
            Some(RDKafkaErrorCode::AllBrokersDown | RDKafkaErrorCode::PartitionEOF) => {}
            Some(RDKafkaErrorCode::Fatal) => {
                self.require_reopen(format!("a Kafka client gave up: {reason}"))
            }
            // The timings at the end are cut off, since they would make each repeat look new.
            _ => self.0.lock().last_error = reason.split(" (after ").next().map(str::to_owned),
        }
    }
}

impl ConsumerContext for ClientErrors {}

/// A client that is destroyed on a separate thread, since destroying it waits for the network.
pub(super) struct Client<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Client<T> {
    /// This blocks while certificates are loaded.
    pub fn create<C>(config: &ClientConfig, context: C) -> Result<Self, LogError>
    where
        C: ClientContext,
        T: FromClientConfigAndContext<C>,
    {
        let client = config.create_with_context(context).map_err(|error| {
            // The error's text includes the setting's value, which may be a private key.
            let cause = match error {
                KafkaError::ClientConfig(_, _, setting, _) => format!("{setting} is not valid"),
                other => other.to_string(),
            };
            LogError::new(format!("cannot make a Kafka client: {cause}; check its Secret"))
        })?;
        Ok(Self(Some(client)))
    }

    pub fn configured(mut self, configure: impl FnOnce(&mut T)) -> Self {
        self.0.as_mut().map(configure);
        self
    }
}

impl<T: Send + 'static> Deref for Client<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only dropping takes the client")
    }
}

impl<T: Send + 'static> Drop for Client<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        let _ = std::thread::Builder::new().name("leat-kafka-end".into()).spawn(|| drop(client));
    }
}
