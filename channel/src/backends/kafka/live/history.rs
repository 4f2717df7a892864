//! Reads records that are older than the tail's cache: backlogs, parked events and dead letters.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use leat_platform::memory::CACHES;
use leat_platform::unblock;
use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{Message, TopicPartitionList};

use super::client::REQUEST_TIMEOUT;
use super::fetch::{Fetcher, fetcher, with_consumed};
use super::topics::Topics;
use crate::backends::kafka::{Consumed, Decoder};
use crate::record_cache::RecordCache;
use crate::{LogError, Offset, Page, Partition, Position};

/// The size of one fetch. It brings several pages, which are cached for the reads that follow.
const BLOCK_BYTES: usize = 768 * 1024;
const BLOCK_RECORDS: usize = 4096;
const KEPT_BYTES: u64 = 16 * 1024 * 1024;
const KEPT_BLOCKS: usize = 256;
const FETCH_TIMEOUT: Duration = REQUEST_TIMEOUT.saturating_mul(3);

pub(super) struct History {
    topics: Arc<Topics>,
    decoder: Decoder,
    /// The consumer, created when it is first needed. The lock allows one fetch at a time.
    fetcher: Arc<tokio::sync::Mutex<Option<Fetcher>>>,
    /// The cached blocks, with the most recently used last.
    blocks: Mutex<VecDeque<(Partition, RecordCache)>>,
}

impl History {
    pub fn new(topics: Arc<Topics>, decoder: Decoder) -> Self {
        let (fetcher, blocks) = Default::default();
        Self { topics, decoder, fetcher, blocks }
    }

    /// Reads a page. If Kafka has deleted the record at `from`, `expired` is called with the
    /// offsets that Kafka still has.
    pub async fn page(
        &self,
        from: Position,
        max_records: usize,
        expired: impl FnOnce(Range<Offset>),
    ) -> Result<Page, LogError> {
        if let Some(page) = self.kept(from, max_records) {
            return Ok(page);
        }
        let (topic, number) = self.topics.locate(from.partition);
        let (first, end) = self.topics.bounds(topic, number).await?;
        if from.offset < first {
            expired(first..end);
        }
        if !(first..end).contains(&from.offset) {
            return Ok(Page { records: Vec::new(), next: from.offset.max(first) });
        }
        // The cache is checked again under the lock, since many retries may have fallen due
        // together and one block may hold them all.
        let guard = self.fetcher.clone().lock_owned().await;
        if let Some(page) = self.kept(from, max_records) {
            return Ok(page);
        }
        let decoder = self.decoder.clone();
        let decode = move |read: &Consumed<'_>| read.record(&decoder);
        let (records, next, _guard) =
            self.fetch(guard, (topic, number), from.offset..end, decode).await?;
        let mut block = RecordCache::starting_at(from.offset);
        records.into_iter().for_each(|record| block.push(record));
        block.skip_to(next);
        let page = block.page(from.offset, max_records);
        self.keep(from.partition, block);
        Ok(page)
    }

    /// Reads one block from the start of `offsets` in the first partition of `topic`. Also returns
    /// the offset to continue from.
    pub async fn scan<T: Send + 'static>(
        &self,
        topic: &str,
        offsets: Range<Offset>,
        read: impl Fn(&Consumed<'_>) -> Option<T> + Send + 'static,
    ) -> Result<(Vec<T>, Offset), LogError> {
        let guard = self.fetcher.clone().lock_owned().await;
        self.fetch(guard, (topic, 0), offsets, read).await.map(|(found, next, _)| (found, next))
    }

    pub fn trim(&self) {
        self.blocks.lock().clear();
    }

    async fn fetch<T: Send + 'static>(
        &self,
        mut guard: FetcherGuard,
        (topic, number): (&str, i32),
        offsets: Range<Offset>,
        read: impl Fn(&Consumed<'_>) -> Option<T> + Send + 'static,
    ) -> Result<(Vec<T>, Offset, FetcherGuard), LogError> {
        let (topics, topic) = (self.topics.clone(), topic.to_owned());
        let fetch = move || {
            let settings = [
                ("enable.partition.eof", "true"),
                ("fetch.wait.max.ms", "5"),
                // Nothing is fetched ahead, since the next read is likely to be elsewhere.
                ("queued.max.messages.kbytes", "1"),
            ];
            let fetcher = guard.take().map_or_else(|| fetcher(&topics, &settings), Ok)?;
            let block = fetch_block(&fetcher, (&topic, number), offsets, read);
            // A consumer that cannot unassign its partition is not used again.
            *guard = fetcher.unassign().ok().map(|()| fetcher);
            let (found, next) =
                block.map_err(|e| topics.failed(&format!("read {topic}"), "Read on it", &e))?;
            Ok((found, next, guard))
        };
        unblock(fetch).await?
    }

    fn kept(&self, from: Position, max_records: usize) -> Option<Page> {
        let mut blocks = self.blocks.lock();
        let index = blocks.iter().rposition(|(partition, block)| {
            *partition == from.partition && (block.start()..block.end()).contains(&from.offset)
        })?;
        let used = blocks.remove(index)?;
        let page = used.1.page(from.offset, max_records);
        blocks.push_back(used);
        Some(page)
    }

    fn keep(&self, partition: Partition, block: RecordCache) {
        let mut blocks = self.blocks.lock();
        let mut bytes: u64 = blocks.iter().map(|(_, block)| block.bytes()).sum();
        while (bytes + block.bytes() > KEPT_BYTES
            || blocks.len() >= KEPT_BLOCKS
            || CACHES.free() == 0)
            && let Some((_, oldest)) = blocks.pop_front()
        {
            bytes -= oldest.bytes();
        }
        blocks.push_back((partition, block));
    }
}

type FetcherGuard = tokio::sync::OwnedMutexGuard<Option<Fetcher>>;

fn fetch_block<T>(
    fetcher: &Fetcher,
    (topic, number): (&str, i32),
    offsets: Range<Offset>,
    read: impl Fn(&Consumed<'_>) -> Option<T>,
) -> KafkaResult<(Vec<T>, Offset)> {
    let mut wanted = TopicPartitionList::new();
    wanted.add_partition_offset(
        topic,
        number,
        rdkafka::Offset::Offset(offsets.start.get() as i64),
    )?;
    fetcher.assign(&wanted)?;
    let (mut found, mut bytes, mut next) = (Vec::new(), 0, offsets.start);
    let (deadline, mut last_error) = (Instant::now() + FETCH_TIMEOUT, None);
    while next < offsets.end && bytes < BLOCK_BYTES && found.len() < BLOCK_RECORDS {
        match fetcher.poll(deadline.saturating_duration_since(Instant::now())) {
            Some(Ok(message)) => {
                next = Offset::new(message.offset() as u64) + 1;
                bytes += with_consumed(&message, |consumed| {
                    found.extend(read(consumed));
                    let headers =
                        consumed.headers.iter().map(|(name, value)| name.len() + value.len());
                    message.payload_len() + headers.sum::<usize>()
                });
            }
            // The end offset was known before the fetch began, so the rest of the range is a gap.
            Some(Err(KafkaError::PartitionEOF(_))) => next = offsets.end,
            Some(Err(error))
                if matches!(
                    error.rdkafka_error_code(),
                    Some(
                        RDKafkaErrorCode::AutoOffsetReset
                            | RDKafkaErrorCode::TopicAuthorizationFailed
                    )
                ) =>
            {
                return Err(error);
            }
            Some(Err(error)) => last_error = Some(error),
            None if Instant::now() < deadline => {}
            None if next > offsets.start => break,
            None => {
                return Err(
                    last_error.unwrap_or(KafkaError::Global(RDKafkaErrorCode::OperationTimedOut))
                );
            }
        }
    }
    Ok((found, next))
}
