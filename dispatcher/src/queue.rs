//! A dispatcher's unsettled work. It is under one lock, so that a checkpoint sees each record in
//! exactly one state: queued, in flight, parked, or released.

use std::collections::{BTreeSet, VecDeque};

use leat_channel::{Offset, Record, Stage};
use leat_platform::memory::{CACHES, Reservation};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::controls::key_of;

const QUEUE_RECORDS: usize = 512;
const QUEUE_BYTES: usize = 1024 * 1024;

#[derive(Debug, Default)]
pub(crate) struct DeliveryQueue {
    pub state: Mutex<Unsettled>,
    pub arrived: Notify,
    pub half_empty: Notify,
}

#[derive(Debug, Default)]
pub(crate) struct Unsettled {
    queue: VecDeque<Queued>,
    queued_bytes: usize,
    /// The first of the queue at the last [`trim`](Self::trim).
    first_at_trim: Option<Offset>,
    /// The deliveries that have started, and are neither settled nor durably parked.
    pub in_flight: BTreeSet<Offset>,
    /// The offsets in `in_flight` that wait for an earlier event with the same key.
    pub blocked_by_key: BTreeSet<Offset>,
    /// The offsets in `in_flight` whose records have a defect. A filter's verdict is not stored with
    /// the record, so after a restart these must be routed again and not just read.
    pub defective: BTreeSet<Offset>,
    pub parked: usize,
    /// How many of the parked ones only wait for a dead-letter sink or the dead-letter queue.
    pub given_up: usize,
    /// How many of the parked ones are not due for their first attempt.
    pub delayed: usize,
    /// The deliveries that are settled, but stay parked in the log until a checkpoint releases
    /// them.
    pub released: Vec<Offset>,
}

#[derive(Debug)]
pub(crate) struct Queued {
    pub offset: Offset,
    bytes: usize,
    pub content: Content,
}

#[derive(Debug)]
pub(crate) enum Content {
    Cached(Record, #[expect(dead_code, reason = "it is only held")] Reservation),
    /// Memory was short, so the record has to be read again. Its place in order depends on its key.
    InLog {
        key: Option<u64>,
    },
}

impl Unsettled {
    /// Notes that a parked delivery has moved from one stage to another. `None` stands for not parked.
    pub fn recount(&mut self, before: Option<Stage>, after: Option<Stage>) {
        let change = |count: usize, is_counted: fn(Stage) -> bool| {
            (count + usize::from(after.is_some_and(is_counted)))
                .saturating_sub(before.is_some_and(is_counted).into())
        };
        self.given_up = change(self.given_up, Stage::is_given_up);
        self.delayed = change(self.delayed, |stage| stage == Stage::Delayed);
    }

    pub fn push(&mut self, record: &Record) {
        let bytes = record.event.stored_len();
        // A defect is not stored with its record, so that could not be read again.
        let memory = match record.defect {
            Some(_) => Some(CACHES.take(bytes)),
            None => CACHES.try_reserve(bytes),
        };
        let content = match memory {
            Some(memory) => Content::Cached(record.clone(), memory),
            None => Content::InLog { key: key_of(&record.event) },
        };
        self.queued_bytes += bytes;
        self.queue.push_back(Queued { offset: record.offset, bytes, content });
    }

    pub fn pop(&mut self) -> Option<Queued> {
        let queued = self.queue.pop_front()?;
        self.queued_bytes -= queued.bytes;
        Some(queued)
    }

    /// Frees what an idle queue holds. One that has stood still since the last call leaves its
    /// records to the log, if memory is short.
    pub fn trim(&mut self) {
        let first = self.first_queued();
        if first.is_none() {
            self.queue.shrink_to_fit();
        }
        if std::mem::replace(&mut self.first_at_trim, first) == first && CACHES.is_short() {
            for Queued { content, .. } in &mut self.queue {
                if let Content::Cached(Record { event, defect: None, .. }, _) = content {
                    *content = Content::InLog { key: key_of(event) };
                }
            }
        }
    }

    pub fn first_queued(&self) -> Option<Offset> {
        self.queue.front().map(|queued| queued.offset)
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    pub fn is_full(&self) -> bool {
        self.queue.len() >= QUEUE_RECORDS || self.queued_bytes >= QUEUE_BYTES
    }

    pub fn is_half_empty(&self) -> bool {
        self.queue.len() <= QUEUE_RECORDS / 2 && self.queued_bytes <= QUEUE_BYTES / 2
    }
}
