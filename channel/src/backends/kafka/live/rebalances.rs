//! Passes rebalances from librdkafka's callback to the task that handles them.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, TopicPartitionList};

use super::client::{ClientErrors, without_timings};
use super::errors::{is_silence, is_transient};

/// The consumer context. It stores a rebalance until the membership's task has handled it, and
/// librdkafka waits meanwhile.
pub(super) struct Rebalances {
    errors: ClientErrors,
    pending: Mutex<Option<Rebalance>>,
    /// What Kafka has last refused the consumer, in librdkafka's words.
    refusal: Mutex<Option<(KafkaError, String)>>,
    /// The task has ended, so the callback answers each rebalance at once.
    is_leaving: AtomicBool,
}

pub(super) enum Rebalance {
    Assign(Vec<(String, i32)>),
    Revoke,
}

impl Rebalances {
    pub fn new(errors: ClientErrors) -> Self {
        Self {
            errors,
            pending: Mutex::default(),
            refusal: Mutex::default(),
            is_leaving: false.into(),
        }
    }

    pub fn has_pending(&self) -> bool {
        self.pending.lock().is_some()
    }

    pub fn take_pending(&self) -> Option<Rebalance> {
        self.pending.lock().take()
    }

    pub fn take_refusal(&self) -> Option<(KafkaError, String)> {
        self.refusal.lock().take()
    }

    pub fn note_leaving(&self) {
        self.is_leaving.store(true, Ordering::Relaxed);
    }
}

impl ClientContext for Rebalances {
    fn error(&self, error: KafkaError, reason: &str) {
        if !is_silence(&error) && !is_transient(&error) {
            *self.refusal.lock() = Some((error.clone(), without_timings(reason)));
        }
        self.errors.error(error, reason);
    }
}

impl ConsumerContext for Rebalances {
    fn rebalance(
        &self,
        consumer: &BaseConsumer<Self>,
        what: RDKafkaRespErr,
        list: &mut TopicPartitionList,
    ) {
        if self.is_leaving.load(Ordering::Relaxed) {
            let _ = consumer.unassign();
        } else if what == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            let named = list
                .elements()
                .into_iter()
                .map(|entry| (entry.topic().to_owned(), entry.partition()));
            *self.pending.lock() = Some(Rebalance::Assign(named.collect()));
        } else {
            *self.pending.lock() = Some(Rebalance::Revoke);
        }
    }
}
