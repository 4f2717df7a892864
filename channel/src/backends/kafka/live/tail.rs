//! Follows the ends of the partitions that someone waits on, and keeps their newest records.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use leat_platform::memory::CACHES;
use leat_platform::{Backoff, vital};
use parking_lot::Mutex;
use rdkafka::Message;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode::{AutoOffsetReset, GroupAuthorizationFailed};
use rdkafka::error::{KafkaError, KafkaResult};
use tokio::sync::Notify;

use super::errors::{is_silence, is_transient};
use super::fetch::{Fetcher, fetcher, with_consumed};
use super::topics::Topics;
use super::warnings::RETRYING;
use crate::backends::kafka::Decoder;
use crate::record_cache::RecordCache;
use crate::{LogError, Offset, Page, Partition, Position, Warning, WarningKind};

/// The cache size that all partitions share. Each one's share is clamped to `KEPT_BYTES_EACH`.
const KEPT_BYTES: u64 = 16 * 1024 * 1024;
const KEPT_BYTES_EACH: (u64, u64) = (128 * 1024, 4 * 1024 * 1024);
const POLL_TIMEOUT: Duration = Duration::from_millis(100);
/// Waiting readers are woken after this many records at the latest.
const BURST: usize = 256;
const GAP_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const ERROR_LIFETIME: Duration = Duration::from_secs(45);

pub(super) struct Tail {
    topics: Arc<Topics>,
    decoder: Decoder,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    followed: HashMap<Partition, Arc<Followed>>,
    has_thread: bool,
}

struct Followed {
    recent: Mutex<RecordCache>,
    grown: Notify,
    was_wanted: AtomicBool,
}

/// The partitions that the consumer fetches. Only waiting readers and `State::followed` hold strong
/// references to them.
type Assigned = HashMap<Partition, Weak<Followed>>;

impl Tail {
    pub fn new(topics: Arc<Topics>, decoder: Decoder) -> Arc<Self> {
        Arc::new(Self { topics, decoder, state: Mutex::default() })
    }

    /// Reads from the cache. Returns `None` unless `from` lies within it.
    pub fn page(&self, from: Position, max_records: usize) -> Option<Page> {
        let followed = self.state.lock().followed.get(&from.partition)?.clone();
        let recent = followed.recent.lock();
        (recent.start()..recent.end())
            .contains(&from.offset)
            .then(|| recent.page(from.offset, max_records))
    }

    /// How far a partition that is followed has been fetched.
    pub fn end(&self, partition: Partition) -> Option<Offset> {
        Some(self.state.lock().followed.get(&partition)?.recent.lock().end())
    }

    pub async fn wait_for(self: &Arc<Self>, position: Position) {
        let known = self.state.lock().followed.get(&position.partition).cloned();
        let followed = match known {
            Some(followed) => followed,
            None => Box::pin(self.follow(position.partition)).await,
        };
        loop {
            let mut grown = pin!(followed.grown.notified());
            grown.as_mut().enable();
            if followed.recent.lock().end() > position.offset {
                followed.was_wanted.store(true, Ordering::Relaxed);
                return;
            }
            grown.await;
        }
    }

    /// Stops following the partitions that nobody has waited on since the last call, and empties
    /// the cache of those that are waited on but have not grown.
    pub fn trim(&self) {
        self.state.lock().followed.retain(|_, followed| {
            let is_busy = followed.was_wanted.swap(false, Ordering::Relaxed);
            if !is_busy {
                followed.recent.lock().shrink_to(0);
            }
            is_busy || Arc::strong_count(followed) > 1
        });
    }

    pub fn stop(&self) {
        self.state.lock().followed.clear();
    }

    async fn follow(self: &Arc<Self>, partition: Partition) -> Arc<Followed> {
        let ((topic, number), mut backoff) = (self.topics.locate(partition), Backoff::default());
        let end = loop {
            match self.topics.bounds(topic, number).await {
                Ok((_, end)) => break end,
                Err(_) => backoff.wait().await,
            }
        };
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.has_thread, true) {
            let (tail, topics) = (Arc::downgrade(self), self.topics.clone());
            let run = move || {
                if let Err(error) = vital::run(|| run(&tail, &topics)) {
                    topics.clients.errors.require_reopen(error.to_string());
                }
            };
            if let Err(error) =
                std::thread::Builder::new().name("leat-kafka-tail".into()).spawn(run)
            {
                self.topics
                    .clients
                    .errors
                    .require_reopen(format!("cannot start a thread: {error}"));
            }
        }
        let new = || {
            let recent = Mutex::new(RecordCache::starting_at(end));
            Arc::new(Followed { recent, grown: Notify::new(), was_wanted: true.into() })
        };
        state.followed.entry(partition).or_insert_with(new).clone()
    }

    /// Assigns the followed partitions to the consumer and unassigns the rest. Returns whether any
    /// are followed.
    fn assign(&self, fetcher: &Fetcher, assigned: &mut Assigned) -> KafkaResult<bool> {
        let (mut gone, mut new) = (Vec::new(), Vec::new());
        {
            let state = &mut *self.state.lock();
            if state.followed.is_empty() {
                state.has_thread = false;
                return Ok(false);
            }
            assigned.retain(|partition, fetched| {
                let stays = state
                    .followed
                    .get(partition)
                    .is_some_and(|f| Arc::as_ptr(f) == fetched.as_ptr());
                gone.extend((!stays).then_some((*partition, rdkafka::Offset::Invalid)));
                stays
            });
            for (&partition, followed) in &state.followed {
                assigned.entry(partition).or_insert_with(|| {
                    let end = followed.recent.lock().end();
                    new.push((partition, rdkafka::Offset::Offset(end.get() as i64)));
                    Arc::downgrade(followed)
                });
            }
        }
        if !gone.is_empty() {
            fetcher.incremental_unassign(&self.topics.list(gone)?)?;
        }
        if !new.is_empty() {
            fetcher.incremental_assign(&self.topics.list(new)?)?;
        }
        Ok(true)
    }

    /// Waits a moment for records, and takes those that have come.
    fn take_burst(&self, fetcher: &Fetcher, assigned: &Assigned) -> KafkaResult<()> {
        let all = if CACHES.is_short() { 0 } else { KEPT_BYTES };
        let room = (all / assigned.len() as u64).clamp(KEPT_BYTES_EACH.0, KEPT_BYTES_EACH.1);
        let timeouts = std::iter::once(POLL_TIMEOUT).chain([Duration::ZERO; BURST]);
        let mut grown: Vec<Arc<Followed>> = Vec::new();
        for polled in timeouts.map_while(|timeout| fetcher.poll(timeout)) {
            let message = match polled {
                Err(error) if error.rdkafka_error_code() == Some(AutoOffsetReset) => {
                    return Err(error);
                }
                // librdkafka tries again by itself.
                Err(error) => {
                    self.note_error(&error);
                    continue;
                }
                Ok(message) => message,
            };
            let partition = self.topics.partition(message.topic(), message.partition());
            if let Some(followed) = partition.and_then(|p| assigned.get(&p)?.upgrade())
                && let Some(record) = with_consumed(&message, |read| read.record(&self.decoder))
            {
                let mut recent = followed.recent.lock();
                recent.shrink_to(room);
                recent.push(record);
                drop(recent);
                if !grown.iter().any(|other| Arc::ptr_eq(other, &followed)) {
                    grown.push(followed);
                }
            }
        }
        grown.iter().for_each(|followed| followed.grown.notify_waiters());
        Ok(())
    }

    /// Brokers that are out of reach and consumer groups have warnings of their own. librdkafka
    /// reports a lasting error only once, so the warning ends by itself; a backlog that stays is
    /// found by the watch for stalls.
    fn note_error(&self, error: &KafkaError) {
        let is_about_group = error.rdkafka_error_code() == Some(GroupAuthorizationFailed);
        if !is_silence(error) && !is_transient(error) && !is_about_group {
            let cause = self.topics.failed("fetch records", "Read on the topic", error).to_string();
            let warning = Warning::new(WarningKind::Degraded, cause, RETRYING);
            self.topics.warnings.set_for(ERROR_LIFETIME, "fetch", warning);
        }
    }

    /// Moves each cache's end up to the consumer's position. A transaction ends in a marker, which
    /// takes an offset but is not a record.
    fn skip_markers(&self, fetcher: &Fetcher, assigned: &Assigned) -> KafkaResult<()> {
        for Position { partition, offset } in self.topics.positions(&fetcher.position()?)? {
            if let Some(followed) = assigned.get(&partition).and_then(Weak::upgrade) {
                followed.recent.lock().skip_to(offset);
                followed.grown.notify_waiters();
            }
        }
        Ok(())
    }
}

fn run(tail: &Weak<Tail>, topics: &Topics) -> Result<(), LogError> {
    let settings = [("fetch.wait.max.ms", "250"), ("queued.max.messages.kbytes", "4096")];
    let (fetcher, mut assigned) = (fetcher(topics, &settings)?, Assigned::new());
    let failed = |error| topics.failed("follow the topic", "Read on it", &error);
    let mut checked = Instant::now();
    while let Some(tail) = tail.upgrade()
        && tail.assign(&fetcher, &mut assigned).map_err(failed)?
    {
        tail.take_burst(&fetcher, &assigned).map_err(failed)?;
        if checked.elapsed() >= GAP_CHECK_INTERVAL {
            checked = Instant::now();
            if let Err(error) = tail.skip_markers(&fetcher, &assigned) {
                tail.note_error(&error);
            }
        }
    }
    Ok(())
}
