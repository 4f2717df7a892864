//! Reads one partition. A task follows its end while anyone waits there, and older records are
//! fetched a block at a time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_platform::memory::CACHES;
use leat_platform::{Backoff, vital};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::monitor::Monitor;
use super::{Cursor, Message, Stream, record};
use crate::bisect::bisect;
use crate::record_cache::{PAGE_BYTES, RecordCache};
use crate::{LogError, Offset, Page, Warning, WarningKind};

/// How much of the newest records is kept, usually and while the memory for caches is short.
const TAIL_BYTES: (u64, u64) = (2 * 1024 * 1024, 64 * 1024);
/// So many readers can be at different places in the backlog without fetching anything twice.
const BLOCKS: usize = 3;

pub(super) struct PartitionLog {
    pub stream: Arc<dyn Stream>,
    monitor: Arc<Monitor>,
    /// The stream has no records below these offsets, and has reached their end.
    known: Mutex<Range<Offset>>,
    /// The offset and the time of the first record, when it was last read.
    oldest: Mutex<Option<(Offset, Timestamp)>>,
    tail: Mutex<Tail>,
    /// It has the end of the tail's records.
    grown: watch::Sender<Offset>,
    /// The block that was used last comes first.
    blocks: tokio::sync::Mutex<VecDeque<Block>>,
}

#[derive(Default)]
struct Tail {
    recent: RecordCache,
    task: Option<AbortOnDropHandle<()>>,
    was_wanted: bool,
}

struct Block {
    records: RecordCache,
    /// It stands at the end of the records.
    cursor: Option<Box<dyn Cursor>>,
    was_used: bool,
}

impl PartitionLog {
    pub fn new(stream: Arc<dyn Stream>, monitor: Arc<Monitor>) -> Arc<Self> {
        let (known, oldest, tail, grown, blocks) = Default::default();
        Arc::new(Self { stream, monitor, known, oldest, tail, grown, blocks })
    }

    pub fn known(&self) -> Range<Offset> {
        self.known.lock().clone()
    }

    pub fn learn(&self, offsets: &Range<Offset>) {
        let mut known = self.known.lock();
        *known = known.start.max(offsets.start)..known.end.max(offsets.end);
    }

    pub async fn end(&self) -> Result<Offset, LogError> {
        let offsets = self.monitor.observe(self.stream.offsets().await)?;
        self.learn(&offsets);
        Ok(offsets.end)
    }

    /// Where the records that were stored from `time` on begin.
    pub async fn offset_at(&self, time: Timestamp) -> Result<Offset, LogError> {
        // Records have their times to the microsecond.
        let time = Timestamp::from_microsecond(time.as_microsecond()).unwrap_or(time);
        let (end, first) = (self.end().await?, self.known().start);
        if first >= end
            || self
                .read(end - 1, 1)
                .await?
                .records
                .first()
                .is_some_and(|last| last.stored_at < time)
        {
            return Ok(end);
        }
        if !self.begins_before(time).await? {
            return Ok(first);
        }
        bisect(end, time, |offset| self.read(offset, 1)).await
    }

    /// Whether the first record that the stream keeps may be older than `time`.
    pub async fn begins_before(&self, time: Timestamp) -> Result<bool, LogError> {
        let (first, remembered) = (self.known().start, *self.oldest.lock());
        let stored_at = match remembered.filter(|(offset, _)| *offset == first) {
            Some((_, stored_at)) => stored_at,
            None => match self.read(first, 1).await?.records.first() {
                Some(oldest) => self.oldest.lock().insert((first, oldest.stored_at)).1,
                None => return Ok(true),
            },
        };
        Ok(stored_at < time)
    }

    pub async fn wait_for(self: &Arc<Self>, offset: Offset) {
        let mut grown = self.grown.subscribe();
        {
            let mut tail = self.tail.lock();
            tail.was_wanted = true;
            tail.task.get_or_insert_with(|| {
                AbortOnDropHandle::new(vital::spawn(self.clone().keep_following()))
            });
        }
        if self.known().end <= offset {
            let _ = grown.wait_for(|end| *end > offset).await;
        }
    }

    pub async fn read(&self, from: Offset, max_records: usize) -> Result<Page, LogError> {
        if let Some(page) = page_of(&self.tail.lock().recent, from, max_records) {
            return Ok(page);
        }
        let read = Box::pin(self.read_older(from, max_records)).await;
        self.monitor.observe(read)
    }

    /// Drops what nobody has used since the last call.
    pub fn trim_caches(&self) {
        if let Ok(mut blocks) = self.blocks.try_lock() {
            blocks.retain_mut(|block| std::mem::take(&mut block.was_used));
        }
        let mut tail = self.tail.lock();
        if !std::mem::take(&mut tail.was_wanted) {
            tail.recent.shrink_to(0);
            if self.grown.receiver_count() == 0 {
                tail.task = None;
                self.monitor.warn(self.stream.name(), None);
            }
        }
    }

    pub fn stop(&self) {
        *self.tail.lock() = Tail::default();
    }

    async fn read_older(&self, from: Offset, max_records: usize) -> Result<Page, LogError> {
        if from >= self.known().end {
            self.end().await?;
        }
        let known = self.known();
        if !known.contains(&from) {
            return Ok(Page { records: Vec::new(), next: from.max(known.start) });
        }
        let mut blocks = self.blocks.lock().await;
        let holds = |block: &Block| (block.records.start()..block.records.end()).contains(&from);
        let place = blocks
            .iter()
            .position(holds)
            .or_else(|| blocks.iter().position(|block| block.records.end() == from));
        let mut block = match place.and_then(|place| blocks.remove(place)) {
            Some(block) if holds(&block) => block,
            earlier => {
                self.fetch(from..known.end, earlier.and_then(|block| block.cursor), max_records)
                    .await?
            }
        };
        let page = block.records.page(from, max_records);
        block.was_used = true;
        blocks.push_front(block);
        blocks.truncate(if CACHES.is_short() { 1 } else { BLOCKS });
        Ok(page)
    }

    async fn fetch(
        &self,
        offsets: Range<Offset>,
        cursor: Option<Box<dyn Cursor>>,
        wanted: usize,
    ) -> Result<Block, LogError> {
        // The server may have closed a cursor that has waited, and then a new one is tried.
        if let Some(cursor) = cursor
            && let Ok(block) = self.fill(offsets.clone(), cursor, wanted).await
        {
            return Ok(block);
        }
        self.fill(offsets.clone(), self.stream.open(offsets.start).await?, wanted).await
    }

    async fn fill(
        &self,
        offsets: Range<Offset>,
        mut cursor: Box<dyn Cursor>,
        wanted: usize,
    ) -> Result<Block, LogError> {
        let mut records = RecordCache::starting_at(offsets.start);
        while records.end() < offsets.end
            && records.bytes() < PAGE_BYTES
            && records.end() - offsets.start < wanted.max(1) as u64
        {
            let messages = self.stream.next_below(&mut *cursor, offsets.end).await?;
            if messages.is_empty() {
                records.skip_to(offsets.end);
                return Ok(Block { records, cursor: None, was_used: true });
            }
            self.add(&mut records, &messages);
        }
        Ok(Block { records, cursor: Some(cursor), was_used: true })
    }

    fn add(&self, cache: &mut RecordCache, messages: &[Message]) {
        for message in messages {
            if message.offset >= cache.end() {
                record::decode(message, self.stream.name())
                    .into_iter()
                    .for_each(|record| cache.push(record));
                cache.skip_to(message.offset + 1);
            }
        }
    }

    async fn keep_following(self: Arc<Self>) {
        let (mut backoff, mut has_failed) =
            (Backoff::new(Duration::from_millis(50), Duration::from_secs(1)), false);
        loop {
            let Err(error) = self.monitor.observe(self.follow(&mut backoff, &mut has_failed).await);
            // One failure is usual when the stream's leader changes.
            if std::mem::replace(&mut has_failed, true) {
                let cause = format!("new events cannot be read: {error}");
                let warning = Warning::new(WarningKind::Blocking, cause, "Leat keeps trying");
                self.monitor.warn(self.stream.name(), Some(warning));
            }
            backoff.wait().await;
        }
    }

    async fn follow(
        &self,
        backoff: &mut Backoff,
        has_failed: &mut bool,
    ) -> Result<Infallible, LogError> {
        let end = self.end().await?;
        let mut cursor = self.stream.open(end).await?;
        self.tail.lock().recent = RecordCache::starting_at(end);
        self.grown.send_replace(end);
        loop {
            let is_behind = self.known().end > *self.grown.borrow();
            let messages = cursor.next().await?;
            if is_behind && messages.is_empty() {
                // The cursor may be on a server that has stopped catching up.
                return Err(self.stream.withholding());
            }
            if std::mem::take(has_failed) {
                backoff.reset();
                self.monitor.warn(self.stream.name(), None);
            }
            let Some(last) = messages.last() else { continue };
            {
                let recent = &mut self.tail.lock().recent;
                // The cache shrinks first, so that even the largest event is read from it.
                recent.shrink_to(if CACHES.is_short() { TAIL_BYTES.1 } else { TAIL_BYTES.0 });
                self.add(recent, &messages);
            }
            self.learn(&(Offset::ZERO..last.offset + 1));
            self.grown.send_replace(last.offset + 1);
            // A cursor that always has more must not keep the readers from their turn.
            tokio::task::yield_now().await;
        }
    }
}

fn page_of(cache: &RecordCache, from: Offset, max_records: usize) -> Option<Page> {
    (cache.start()..cache.end()).contains(&from).then(|| cache.page(from, max_records))
}
