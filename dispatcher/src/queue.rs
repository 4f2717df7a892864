//! A dispatcher's unsettled work. It is under one lock, so that a checkpoint sees each record in
//! exactly one state: queued, in flight, parked, or released.

use std::collections::{BTreeSet, VecDeque};

use leat_channel::{Offset, Record};
use parking_lot::Mutex;
use tokio::sync::Notify;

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
    queue: VecDeque<Record>,
    queued_bytes: usize,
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
    /// The deliveries that are settled, but stay parked in the log until a checkpoint releases
    /// them.
    pub released: Vec<Offset>,
}

impl Unsettled {
    pub fn push(&mut self, record: Record) {
        self.queued_bytes += record.event.stored_len();
        self.queue.push_back(record);
    }

    pub fn pop(&mut self) -> Option<Record> {
        let record = self.queue.pop_front()?;
        self.queued_bytes -= record.event.stored_len();
        Some(record)
    }

    pub fn first_queued(&self) -> Option<Offset> {
        self.queue.front().map(|record| record.offset)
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
