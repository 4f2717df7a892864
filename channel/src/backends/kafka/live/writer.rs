//! Writes records, each acknowledged by all its replicas and stored once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use leat_event::Event;
use leat_event::http::Format;
use leat_event::kafka::PARTITION_KEY;
use leat_platform::unblock;
use parking_lot::Mutex;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::future_producer::Delivery;
use rdkafka::producer::{DeliveryFuture, FutureProducer, FutureRecord, Producer};

use super::admin::TopicSettings;
use super::client::{Client, ClientErrors};
use super::topics::Topics;
use crate::{AppendError, LogError, Offset, Partition, Warning, WarningKind};

/// The most bytes that Kafka's batch and record framing add to a record.
const FRAMING_BYTES: usize = 128;
const HEADER_FRAMING_BYTES: usize = 6;
const BATCH_BYTES: usize = 512 * 1024;
/// Kafka's default size limit, assumed where it does not report the topic's.
const USUAL_LIMIT: usize = 1024 * 1024;
/// A producer that has given up is replaced no more often than this.
const LEAST_LIFETIME: Duration = Duration::from_secs(1);

pub(super) struct Writer {
    topics: Arc<Topics>,
    ready: Mutex<Option<Arc<Ready>>>,
    connecting: tokio::sync::Mutex<()>,
    /// This lock keeps the events of one append together.
    send_lock: Mutex<()>,
    /// Set when a record is refused for the topic's settings, since someone may have changed those.
    recheck_settings: AtomicBool,
}

struct Ready {
    producer: Client<FutureProducer<ClientErrors>>,
    /// The topic's settings, if Kafka reported them.
    settings: Option<TopicSettings>,
    since: Instant,
}

struct Encoded<'a, Value> {
    key: Option<std::borrow::Cow<'a, str>>,
    headers: OwnedHeaders,
    value: Option<Value>,
    size: usize,
}

impl Writer {
    pub fn new(topics: Arc<Topics>) -> Self {
        Self {
            topics,
            ready: Mutex::default(),
            connecting: tokio::sync::Mutex::default(),
            send_lock: Mutex::new(()),
            recheck_settings: false.into(),
        }
    }

    /// Connects ahead of the first append, and notices new settings of the topic.
    pub async fn prepare(&self) -> Result<(), LogError> {
        let (ready, topic) = (self.ready().await?, self.topic());
        if self.recheck_settings.swap(false, Ordering::Relaxed)
            && self.topics.settings(topic).await.is_some_and(|now| Some(now) != ready.settings)
        {
            self.topics
                .clients
                .errors
                .require_reopen(format!("the settings of {topic} have changed"));
        }
        if ready.is_compacted() && self.topics.group.get().is_some() {
            let cause = format!(
                "{topic} is compacted, so Kafka may delete an undelivered event once another has its key"
            );
            let warning =
                Warning::new(WarningKind::Degraded, cause, "set its cleanup.policy to delete");
            self.topics.warnings.set("compaction", Some(warning));
        }
        Ok(())
    }

    pub async fn append(&self, events: &[Event], format: Format) -> Result<(), AppendError> {
        let ready = self.ready().await?;
        let limit = ready.size_limit().unwrap_or(usize::MAX).min(self.topics.max_record_bytes());
        let records: Vec<_> = events.iter().map(|event| encode(event, format)).collect();
        let largest = records.iter().map(|record| record.size).max().unwrap_or(0);
        if largest > limit {
            return Err(self.too_large(largest, limit));
        }
        let lacks_key = records.iter().any(|record| record.key.is_none());
        if lacks_key && ready.is_compacted() {
            return Err(self.lacks_key());
        }
        let detour = lacks_key.then(|| self.topics.layout.lock().detour()).flatten();
        let detour = detour.map(|partition| self.topics.locate(partition).1);
        let send = |Encoded { key, headers, value, .. }: Encoded<'_, _>| {
            let (key, payload) = (key.as_deref(), value.as_ref().map(AsRef::<[u8]>::as_ref));
            let partition = detour.filter(|_| key.is_none());
            let record = FutureRecord { key, payload, partition, ..FutureRecord::to(self.topic()) };
            ready.producer.send_result(record.headers(headers)).map_err(|(error, _)| error)
        };
        let sent: Result<Vec<_>, _> = {
            let _guard = self.send_lock.lock();
            records.into_iter().map(send).collect()
        };
        let stored = async {
            for delivery in sent? {
                let Delivery { partition, offset, .. } = confirm(delivery).await?;
                if let Some(partition) = self.topics.partition(self.topic(), partition) {
                    self.topics.layout.lock().note_end(partition, Offset::new(offset as u64) + 1);
                }
            }
            Ok(())
        };
        let Err(error) = stored.await else { return Ok(()) };
        Err(Box::pin(self.refusal(&ready, self.topic(), &error, largest, lacks_key)).await)
    }

    /// Writes one record to the first partition of another topic, and returns its offset.
    pub async fn put(
        &self,
        topic: &str,
        key: &str,
        payload: Option<&[u8]>,
        header: Option<(&str, &str)>,
    ) -> Result<Offset, AppendError> {
        let headers = header
            .map(|(key, value)| OwnedHeaders::new().insert(Header { key, value: Some(value) }));
        let record =
            FutureRecord { payload, headers, ..FutureRecord::to(topic).partition(0).key(key) };
        let ready = self.ready().await?;
        let (sent, size) = (ready.producer.send_result(record), payload.map_or(0, <[u8]>::len));
        match async { confirm(sent.map_err(|(error, _)| error)?).await }.await {
            Ok(stored) => Ok(Offset::new(stored.offset as u64)),
            Err(error) => Err(self.refusal(&ready, topic, &error, size, false).await),
        }
    }

    async fn refusal(
        &self,
        ready: &Ready,
        topic: &str,
        error: &KafkaError,
        size: usize,
        lacks_key: bool,
    ) -> AppendError {
        match ready.fatal_error() {
            // Kafka gives no producer id to a client that may write no topic.
            Some((RDKafkaErrorCode::ClusterAuthorizationFailed, _)) => {
                return self.topics.denied(topic, "Write on it").into();
            }
            Some((_, reason)) => {
                return LogError::new(format!(
                    "cannot write to {topic}: {reason}; Leat connects anew"
                ))
                .into();
            }
            None => {}
        }
        let failed =
            || self.topics.failed(&format!("write to {topic}"), "Write on it", error).into();
        match error.rdkafka_error_code() {
            _ if matches!(error, KafkaError::Canceled) => AppendError::Closed,
            Some(
                RDKafkaErrorCode::MessageSizeTooLarge | RDKafkaErrorCode::MessageBatchTooLarge,
            ) => {
                self.recheck_settings.store(true, Ordering::Relaxed);
                // Kafka refuses a whole batch, so under a limit that was lowered this record may fit.
                match self.topics.settings(topic).await.and_then(|settings| settings.size_limit) {
                    Some(limit)
                        if topic == self.topic()
                            && size <= limit.min(self.topics.max_record_bytes()) =>
                    {
                        failed()
                    }
                    limit => self
                        .too_large(size, limit.unwrap_or(USUAL_LIMIT).min(size.saturating_sub(1))),
                }
            }
            Some(RDKafkaErrorCode::InvalidRecord) if lacks_key => self.lacks_key(),
            Some(RDKafkaErrorCode::QueueFull) => {
                LogError::new("too many events wait for Kafka; try again later").into()
            }
            Some(RDKafkaErrorCode::MessageTimedOut) => {
                let cause = "its leader is down, or it has too few replicas in sync";
                LogError::new(format!("cannot write to {topic} in time: {cause}")).into()
            }
            _ => failed(),
        }
    }

    fn lacks_key(&self) -> AppendError {
        self.recheck_settings.store(true, Ordering::Relaxed);
        AppendError::Unfit(
            "its topic is compacted, and takes no record without a key; set partitionkey".into(),
        )
    }

    fn too_large(&self, size: usize, limit: usize) -> AppendError {
        self.recheck_settings.store(true, Ordering::Relaxed);
        AppendError::TooLarge { size: size as u64, limit: limit as u64 }
    }

    fn topic(&self) -> &str {
        self.topics.locate(Partition::FIRST).0
    }

    /// After a fatal error a producer takes no more records, so another takes its place.
    async fn ready(&self) -> Result<Arc<Ready>, LogError> {
        let current = || {
            self.ready.lock().clone().filter(|ready| {
                ready.fatal_error().is_none() || ready.since.elapsed() < LEAST_LIFETIME
            })
        };
        if let Some(ready) = current() {
            return Ok(ready);
        }
        let _connecting = self.connecting.lock().await;
        if let Some(ready) = current() {
            return Ok(ready);
        }
        let ready = Arc::new(Box::pin(self.connect()).await?);
        Ok(self.ready.lock().insert(ready).clone())
    }

    async fn connect(&self) -> Result<Ready, LogError> {
        let settings = self.topics.settings(self.topic()).await;
        let limit = settings.and_then(|settings| settings.size_limit);
        // Kafka's limit applies to a whole batch, so a larger batch would fail events that fit by
        // themselves.
        let batch =
            BATCH_BYTES.min(limit.unwrap_or(USUAL_LIMIT).saturating_sub(FRAMING_BYTES)).max(1);
        let topics = self.topics.clone();
        let create = move || {
            topics.clients.create(&[
                ("enable.idempotence", "true"),
                ("acks", "all"),
                // The Java client uses this partitioner, so a key stays in its partition when Leat
                // takes over.
                ("partitioner", "murmur2_random"),
                ("linger.ms", "1"),
                ("sticky.partitioning.linger.ms", "10"),
                ("batch.size", &batch.to_string()),
                ("message.max.bytes", &topics.max_record_bytes().to_string()),
                ("message.timeout.ms", "10000"),
                ("request.timeout.ms", "8000"),
                ("queue.buffering.max.kbytes", "524288"),
            ])
        };
        Ok(Ready { producer: unblock(create).await??, settings, since: Instant::now() })
    }
}

impl Ready {
    /// The client's context is told of such an error too, but not that it is fatal.
    fn fatal_error(&self) -> Option<(RDKafkaErrorCode, String)> {
        self.producer.client().fatal_error()
    }

    fn size_limit(&self) -> Option<usize> {
        self.settings?.size_limit
    }

    fn is_compacted(&self) -> bool {
        self.settings.is_some_and(|settings| settings.is_compacted)
    }
}

async fn confirm(delivery: DeliveryFuture) -> Result<Delivery, KafkaError> {
    delivery.await.map_err(|_| KafkaError::Canceled)?.map_err(|(error, _)| error)
}

fn encode(event: &Event, format: Format) -> Encoded<'_, impl AsRef<[u8]> + use<>> {
    let (mut headers, mut size) = (Some(OwnedHeaders::new_with_capacity(8)), FRAMING_BYTES);
    let value = leat_event::kafka::encode(event, format, |key, value| {
        size += key.len() + value.len() + HEADER_FRAMING_BYTES;
        headers = headers.take().map(|all| all.insert(Header { key, value: Some(value) }));
    });
    let key = event.text(PARTITION_KEY);
    size += key.as_ref().map_or(0, |key| key.len()) + value.as_ref().map_or(0, |value| value.len());
    Encoded { key, headers: headers.unwrap_or_default(), value, size }
}
