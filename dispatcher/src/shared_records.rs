//! Lets the subscribers that deliver the same record share one copy, which the budget counts once. Many
//! whose sinks hang thus hold no more than one of them would.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use leat_channel::{EventStore, Offset, Partition, Position, Record};
use leat_platform::memory::Reservation;
use parking_lot::Mutex;

static ALL: Mutex<BTreeMap<RecordKey, Weak<SharedRecord>>> = Mutex::new(BTreeMap::new());

/// A log is known by its address, which no other can take while one of its records is being delivered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RecordKey(usize, Partition, Offset);

#[derive(Debug)]
pub(crate) struct SharedRecord {
    pub record: Record,
    key: RecordKey,
    _memory: Reservation,
}

impl RecordKey {
    pub fn new(log: &Arc<dyn EventStore>, at: Position) -> Self {
        Self(Arc::as_ptr(log).addr(), at.partition, at.offset)
    }

    pub fn find(self) -> Option<Arc<SharedRecord>> {
        ALL.lock().get(&self)?.upgrade()
    }

    /// Offers the record to other subscribers, or returns the copy that one of them has offered.
    pub fn share(self, record: Record, memory: Reservation) -> Arc<SharedRecord> {
        let mut all = ALL.lock();
        all.get(&self).and_then(Weak::upgrade).unwrap_or_else(|| {
            let shared = Arc::new(SharedRecord { record, key: self, _memory: memory });
            all.insert(self, Arc::downgrade(&shared));
            shared
        })
    }
}

impl Drop for SharedRecord {
    fn drop(&mut self) {
        let mut all = ALL.lock();
        if all.get(&self.key).is_some_and(|entry| entry.strong_count() == 0) {
            all.remove(&self.key);
        }
    }
}
