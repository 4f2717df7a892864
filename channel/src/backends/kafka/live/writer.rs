//! Writes records, each acknowledged by all its replicas and stored once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use leat_event::Event;
use leat_event::http::Format;
use leat_event::kafka::PARTITION_KEY;
use leat_platform::unblock;
use parking_lot::Mutex;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{DeliveryFuture, FutureProducer, FutureRecord};
use tokio::sync::OnceCell;

use super::client::{Client, ClientErrors};
use super::topics::Topics;
use crate::{AppendError, LogError, Offset, Partition};

/// The most bytes that Kafka's batch and record framing add to a record.
const FRAMING_BYTES: usize = 128;
const HEADER_FRAMING_BYTES: usize = 6;
const BATCH_BYTES: usize = 512 * 1024;
/// Kafka's default size limit, assumed where it does not report the topic's.
const USUAL_LIMIT: usize = 1024 * 1024;

pub(super) struct Writer {
    topics: Arc<Topics>,
    ready: OnceCell<Ready>,
    /// This lock keeps the events of one append together.
    send_lock: Mutex<()>,
    /// Set when a record is refused as too large, since someone may then change the topic's limit.
    recheck_limit: AtomicBool,
}

struct Ready {
    producer: Client<FutureProducer<ClientErrors>>,
    /// The topic's `max.message.bytes`, if Kafka reported it.
    limit: Option<usize>,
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
            ready: OnceCell::new(),
            send_lock: Mutex::new(()),
            recheck_limit: false.into(),
        }
    }

    /// Connects ahead of the first append, and notices a new size limit.
    pub async fn prepare(&self) -> Result<(), LogError> {
        let (ready, topic) = (self.ready().await?, self.topic());
        if self.recheck_limit.swap(false, Ordering::Relaxed)
            && self.topics.size_limit(topic).await.is_some_and(|now| Some(now) != ready.limit)
        {
            self.topics.errors.require_reopen(format!("max.message.bytes of {topic} has changed"));
        }
        Ok(())
    }

    pub async fn append(&self, events: &[Event], format: Format) -> Result<(), AppendError> {
        let ready = self.ready().await?;
        let limit = ready.limit.unwrap_or(usize::MAX).min(self.topics.max_record_bytes());
        let records: Vec<_> = events.iter().map(|event| encode(event, format)).collect();
        let largest = records.iter().map(|record| record.size).max().unwrap_or(0);
        if largest > limit {
            return Err(self.too_large(largest, limit));
        }
        let send = |Encoded { key, headers, value, .. }: Encoded<'_, _>| {
            let (key, payload) = (key.as_deref(), value.as_ref().map(AsRef::<[u8]>::as_ref));
            let record = FutureRecord { key, payload, ..FutureRecord::to(self.topic()) };
            ready.producer.send_result(record.headers(headers)).map_err(|(error, _)| error)
        };
        let sent: Result<Vec<_>, _> = {
            let _guard = self.send_lock.lock();
            records.into_iter().map(send).collect()
        };
        for delivery in sent.map_err(|error| self.refusal(&error, largest))? {
            self.confirm(delivery, largest).await?;
        }
        Ok(())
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
        let (sent, size) =
            (self.ready().await?.producer.send_result(record), payload.map_or(0, <[u8]>::len));
        self.confirm(sent.map_err(|(error, _)| self.refusal(&error, size))?, size).await
    }

    async fn confirm(&self, delivery: DeliveryFuture, size: usize) -> Result<Offset, AppendError> {
        let outcome = delivery.await.map_err(|_| AppendError::Closed)?;
        outcome
            .map(|stored| Offset::new(stored.offset as u64))
            .map_err(|(error, _)| self.refusal(&error, size))
    }

    fn refusal(&self, error: &KafkaError, size: usize) -> AppendError {
        match error.rdkafka_error_code() {
            Some(RDKafkaErrorCode::MessageSizeTooLarge) => {
                let known = self.ready.get().and_then(|ready| ready.limit);
                self.too_large(size, known.unwrap_or(USUAL_LIMIT).min(size.saturating_sub(1)))
            }
            Some(RDKafkaErrorCode::QueueFull) => {
                LogError::new("too many events wait for Kafka; try again later").into()
            }
            _ => self.topics.failed("write to Kafka", error).into(),
        }
    }

    fn too_large(&self, size: usize, limit: usize) -> AppendError {
        self.recheck_limit.store(true, Ordering::Relaxed);
        AppendError::TooLarge { size: size as u64, limit: limit as u64 }
    }

    fn topic(&self) -> &str {
        self.topics.locate(Partition::FIRST).0
    }

    async fn ready(&self) -> Result<&Ready, LogError> {
        self.ready.get_or_try_init(|| Box::pin(self.connect())).await
    }

    async fn connect(&self) -> Result<Ready, LogError> {
        let limit = self.topics.size_limit(self.topic()).await;
        // Kafka's limit applies to a whole batch, so a larger batch would fail events that fit by
        // themselves.
        let batch =
            BATCH_BYTES.min(limit.unwrap_or(USUAL_LIMIT).saturating_sub(FRAMING_BYTES)).max(1);
        let config = self.topics.config(&[
            ("enable.idempotence", "true"),
            ("acks", "all"),
            // The Java client uses this partitioner, so a key stays in its partition when Leat
            // takes over.
            ("partitioner", "murmur2_random"),
            ("linger.ms", "1"),
            ("sticky.partitioning.linger.ms", "10"),
            ("batch.size", &batch.to_string()),
            ("message.max.bytes", &self.topics.max_record_bytes().to_string()),
            ("message.timeout.ms", "10000"),
            ("request.timeout.ms", "8000"),
            ("queue.buffering.max.kbytes", "524288"),
        ]);
        let errors = self.topics.errors.clone();
        Ok(Ready { producer: unblock(move || Client::create(&config, errors)).await??, limit })
    }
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
