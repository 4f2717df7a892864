//! The newest records of a partition, in memory.

use std::collections::VecDeque;

use leat_event::Event;
use leat_platform::memory::{CACHES, Reservation};

use crate::{Offset, Page, Record};

/// A page stops growing once it holds this much.
pub(crate) const PAGE_BYTES: u64 = 256 * 1024;

/// What an event costs beyond its own bytes, roughly, in memory and on disk.
const RECORD_OVERHEAD: u64 = 128;
const COUNTED_STEP: usize = 8 * 1024;

pub(crate) fn weight(event: &Event) -> u64 {
    event.stored_len() as u64 + RECORD_OVERHEAD
}

/// Holds every record from `start` up to `end`.
#[derive(Debug, Default)]
pub(crate) struct RecordCache {
    records: VecDeque<Record>,
    start: Offset,
    end: Offset,
    bytes: u64,
    /// It is `None` for the records of an in-memory channel, which have a quota of their own.
    memory: Option<Reservation>,
}

impl RecordCache {
    /// Makes a cache that counts toward the memory budget.
    pub fn starting_at(offset: Offset) -> Self {
        Self { start: offset, end: offset, memory: Some(CACHES.take(0)), ..Self::default() }
    }

    /// The budget is told in steps, since this is on the path of every event.
    fn set_bytes(&mut self, bytes: u64) {
        self.bytes = bytes;
        if let Some(memory) = &mut self.memory {
            memory.set(bytes as usize / COUNTED_STEP * COUNTED_STEP);
        }
    }

    pub fn start(&self) -> Offset {
        self.start
    }

    pub fn end(&self) -> Offset {
        self.end
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn push(&mut self, record: Record) {
        self.set_bytes(self.bytes + weight(&record.event));
        self.end = record.offset + 1;
        self.records.push_back(record);
    }

    pub fn pop_if(&mut self, wanted: impl FnOnce(&Record) -> bool) -> Option<Record> {
        let oldest = self.records.pop_front_if(|oldest| wanted(oldest))?;
        self.set_bytes(self.bytes - weight(&oldest.event));
        self.start = oldest.offset + 1;
        Some(oldest)
    }

    /// Notes that there are no more records below `offset`.
    pub fn skip_to(&mut self, offset: Offset) {
        self.end = self.end.max(offset);
    }

    /// Drops the oldest records until at most `bytes` are held.
    pub fn shrink_to(&mut self, bytes: u64) {
        while self.bytes > bytes && self.pop_if(|_| true).is_some() {}
        if bytes == 0 {
            self.records.shrink_to_fit();
        }
    }

    pub fn drop_below(&mut self, offset: Offset) {
        while self.pop_if(|oldest| oldest.offset < offset).is_some() {}
        if self.records.is_empty() {
            self.records.shrink_to_fit();
        }
    }

    /// The offset after the oldest records that take `bytes` together.
    pub fn offset_after(&self, bytes: u64) -> Offset {
        let mut sum = 0;
        let beyond = self.records.iter().find(|record| {
            let before = sum;
            sum += weight(&record.event);
            before >= bytes
        });
        beyond.map_or(self.end, |record| record.offset)
    }

    /// The bytes of the newest records, back to the first that is not `wanted`.
    pub fn bytes_while(&self, wanted: impl Fn(&Record) -> bool) -> u64 {
        self.records
            .iter()
            .rev()
            .take_while(|record| wanted(record))
            .map(|record| weight(&record.event))
            .sum()
    }

    pub fn retain(&mut self, keep: impl Fn(&Record) -> bool) {
        self.records.retain(keep);
        self.set_bytes(self.records.iter().map(|record| weight(&record.event)).sum());
    }

    /// Reads what is held at or beyond `from`.
    pub fn page(&self, from: Offset, max_records: usize) -> Page {
        let first = self.records.partition_point(|record| record.offset < from);
        let mut records = Vec::with_capacity(max_records.min(self.records.len() - first));
        let mut bytes = 0;
        for record in self.records.range(first..) {
            if records.len() == max_records || bytes >= PAGE_BYTES {
                return Page { records, next: record.offset };
            }
            bytes += weight(&record.event);
            records.push(record.clone());
        }
        Page { records, next: self.end.max(from) }
    }
}
