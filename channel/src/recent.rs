//! The newest records of a partition, in memory.

use std::collections::VecDeque;

use leat_event::Event;

use crate::{Offset, Page, Record};

/// A page stops growing once it holds this much.
pub(crate) const PAGE_BYTES: u64 = 256 * 1024;

/// What an event costs beyond its own bytes, roughly, in memory and on disk.
const RECORD_OVERHEAD: u64 = 128;

pub(crate) fn weight(event: &Event) -> u64 {
    event.stored_len() as u64 + RECORD_OVERHEAD
}

/// Every record from `start` up to `end`.
#[derive(Debug, Default)]
pub(crate) struct Recent {
    records: VecDeque<Record>,
    start: Offset,
    end: Offset,
    bytes: u64,
}

impl Recent {
    pub fn starting_at(offset: Offset) -> Self {
        Self { start: offset, end: offset, ..Self::default() }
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
        self.bytes += weight(&record.event);
        self.end = record.offset + 1;
        self.records.push_back(record);
    }

    /// Drops the oldest record for as long as `expendable` says so, given the bytes held.
    pub fn drop_while(&mut self, expendable: impl Fn(&Record, u64) -> bool) {
        while let Some(oldest) = self.records.pop_front_if(|oldest| expendable(oldest, self.bytes))
        {
            self.bytes -= weight(&oldest.event);
            self.start = oldest.offset + 1;
        }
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
