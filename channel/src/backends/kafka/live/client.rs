//! What all of a log's librdkafka clients share: their settings, and their error reporting.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use leat_platform::LogThrottle;
use parking_lot::Mutex;
use rdkafka::admin::AdminClient;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{FutureProducer, Producer};
use rdkafka::types::RDKafka;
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
        config.set("sasl.mechanism", &sasl.mechanism);
        if sasl.oauth.is_none() {
            config.set("sasl.username", &sasl.user).set("sasl.password", &sasl.password.0);
        }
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
    log: LogThrottle,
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
        match error.rdkafka_error_code() {
            Some(RDKafkaErrorCode::AllBrokersDown | RDKafkaErrorCode::PartitionEOF) => {}
            _ => {
                let (mut errors, reason) = (self.0.lock(), without_timings(reason));
                errors.last_error = Some(reason.clone());
                errors
                    .log
                    .log(move |times| tracing::warn!(reason, times, "a Kafka client reports"));
            }
        }
    }
}

impl ConsumerContext for ClientErrors {}

/// Cuts off the timings at the end of a message, since they would make each repeat look new.
pub(super) fn without_timings(reason: &str) -> String {
    reason.split(" (after ").next().unwrap_or_default().to_owned()
}

/// Any of rdkafka's clients.
pub(super) trait Native: Send + Sync + 'static {
    fn native(&self) -> *mut RDKafka;
}

impl<C: ConsumerContext + 'static> Native for BaseConsumer<C> {
    fn native(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl Native for FutureProducer<ClientErrors> {
    fn native(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl Native for AdminClient<ClientErrors> {
    fn native(&self) -> *mut RDKafka {
        self.inner().native_ptr()
    }
}

/// A client that is destroyed on a separate thread, since destroying it waits for the network.
pub(super) struct Client<T: Native>(Option<Arc<T>>);

impl<T: Native> Client<T> {
    /// This blocks while certificates are loaded. `configure` sees the client before it is shared.
    pub fn create<C>(
        config: &ClientConfig,
        context: C,
        configure: impl FnOnce(&mut T),
    ) -> Result<Self, LogError>
    where
        C: ClientContext,
        T: FromClientConfigAndContext<C>,
    {
        let mut client = config.create_with_context(context).map_err(|error| {
            // The description includes the setting's value, which may be a private key.
            let cause = match error {
                KafkaError::ClientConfig(_, _, setting, _)
                    if setting.starts_with("ssl.") || setting.starts_with("sasl.") =>
                {
                    format!("{setting} is unknown, or its value is not valid")
                }
                KafkaError::ClientConfig(_, description, ..) => description,
                other => other.to_string(),
            };
            LogError::new(format!(
                "cannot make a Kafka client: {cause}; check its Secret and its librdkafka settings"
            ))
        })?;
        configure(&mut client);
        Ok(Self(Some(Arc::new(client))))
    }

    pub fn shared(&self) -> Option<Arc<dyn Native>> {
        Some(self.0.clone()?)
    }
}

impl<T: Native> Deref for Client<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only dropping takes the client")
    }
}

impl<T: Native> Drop for Client<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        let _ = std::thread::Builder::new().name("leat-kafka-end".into()).spawn(|| drop(client));
    }
}
