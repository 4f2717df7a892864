//! The in-memory backend: bounded like the others, and gone when the process ends.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use leat_event::Event;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use super::Limits;
use super::limits::QUOTA_REACHED;
use super::subscriber_states::{RetainedOffsets, SubscriberStates};
use crate::record_cache::{RecordCache, weight};
use crate::{
    AppendError, ChannelName, Checkpoint, DeadLetter, DeadLetterStore, EventStore, Fate,
    FateLookup, Log, LogError, Offset, Origin, Ownership, Page, Parked, Partition, Position,
    Provider, Record, ResumeState, SubscriberId, SubscriberSpec, SubscriberStore, Usage,
};

#[derive(Debug)]
pub struct MemoryProvider {
    pub limits: Limits,
}

#[async_trait]
impl Provider for MemoryProvider {
    type Spec = ();

    async fn open(&self, _: &ChannelName, (): &()) -> Result<Arc<dyn Log>, LogError> {
        Ok(Arc::new(MemoryLog::new(self.limits)))
    }
}

#[derive(Debug)]
pub struct MemoryLog {
    limits: Limits,
    state: Mutex<State>,
    end: watch::Sender<Offset>,
}

#[derive(Debug, Default)]
struct State {
    records: RecordCache,
    /// Unsettled records that are older than `records`. They are kept apart so that the settled
    /// ones around them can be dropped.
    stragglers: RecordCache,
    subscribers: SubscriberStates,
    /// A cached result of `subscribers.retained()`, so that an append need not visit every
    /// subscriber.
    retained: RetainedOffsets,
    dead_letters: BTreeMap<u64, DeadLetter>,
    next_letter: u64,
    dead_lettered: HashMap<SubscriberId, HashSet<Offset>>,
    dead_letter_bytes: u64,
}

impl State {
    fn bytes(&self) -> u64 {
        self.records.bytes() + self.stragglers.bytes()
    }

    /// Removes the oldest of `records` if every subscriber has read it and it is `expendable`. If
    /// it is not settled yet, it moves to `stragglers`.
    fn evict(&mut self, expendable: impl FnOnce(&Record) -> bool) -> bool {
        let Self { records, stragglers, retained, .. } = self;
        let oldest =
            records.pop_if(|oldest| retained.is_read(oldest.offset + 1) && expendable(oldest));
        let Some(oldest) = oldest else { return false };
        if !retained.is_settled(oldest.offset..oldest.offset + 1) {
            stragglers.push(oldest);
        }
        true
    }
}

impl MemoryLog {
    pub fn new(limits: Limits) -> Self {
        Self { limits, state: Mutex::default(), end: watch::Sender::new(Offset::ZERO) }
    }

    fn update_subscribers<T>(
        &self,
        change: impl FnOnce(&mut SubscriberStates, Offset) -> T,
    ) -> Result<T, LogError> {
        let state = &mut *self.state.lock();
        let result = change(&mut state.subscribers, state.records.end());
        state.retained = state.subscribers.retained();
        state
            .stragglers
            .retain(|record| !state.retained.is_settled(record.offset..record.offset + 1));
        Ok(result)
    }
}

#[async_trait]
impl EventStore for MemoryLog {
    async fn append(&self, events: Vec<Event>, origin: Origin) -> Result<(), AppendError> {
        let size = events.iter().map(weight).sum();
        let room = self.limits.ceiling(origin, size)? - size;
        let mut state = self.state.lock();
        while state.bytes() > room {
            if !state.evict(|_| true) {
                return Err(state.retained.refusal(QUOTA_REACHED, state.records.end()));
            }
        }
        let records = &mut state.records;
        let stored_at = Timestamp::now();
        for event in events {
            records.push(Record { offset: records.end(), stored_at, event, defect: None });
        }
        self.end.send_replace(records.end());
        Ok(())
    }

    async fn end(&self, _: Partition) -> Result<Offset, LogError> {
        Ok(*self.end.borrow())
    }

    async fn wait_for(&self, position: Position) {
        let _ = self.end.subscribe().wait_for(|&end| end > position.offset).await;
    }

    async fn read(&self, from: Position, max_records: usize) -> Result<Page, LogError> {
        let State { records, stragglers, .. } = &*self.state.lock();
        Ok(if from.offset < stragglers.end() { stragglers } else { records }
            .page(from.offset, max_records))
    }

    async fn trim(&self) -> Result<(), LogError> {
        let expiry = self.limits.expiry();
        let mut state = self.state.lock();
        while state.evict(|oldest| oldest.stored_at <= expiry) {}
        Ok(())
    }
}

#[async_trait]
impl SubscriberStore for MemoryLog {
    async fn subscribe(
        &self,
        subscriber: &SubscriberSpec,
    ) -> Result<mpsc::Receiver<Ownership>, LogError> {
        let start = subscriber.start.offset_in(self).await?;
        self.update_subscribers(|subscribers, end| {
            subscribers.subscribe(subscriber.clone(), start.unwrap_or(end))
        })
    }

    async fn subscriber_states(
        &self,
        id: &SubscriberId,
    ) -> Result<Vec<(Partition, ResumeState)>, LogError> {
        Ok(self.state.lock().subscribers.resume_states(id))
    }

    async fn unsubscribe(&self, id: &SubscriberId) -> Result<(), LogError> {
        self.update_subscribers(|subscribers, _| {
            drop((subscribers.states.remove(id), subscribers.fates.remove(id)))
        })
    }

    async fn checkpoint(&self, _: Partition, all: Vec<Checkpoint>) -> Result<(), LogError> {
        self.update_subscribers(|subscribers, _| {
            all.into_iter().for_each(|one| subscribers.checkpoint(one))
        })
    }

    async fn save_filter_history(
        &self,
        id: &SubscriberId,
        _: Partition,
        filter_history: String,
    ) -> Result<(), LogError> {
        self.state.lock().subscribers.set_filter_history(id, filter_history);
        Ok(())
    }

    async fn park(&self, id: &SubscriberId, at: Position, parked: Parked) -> Result<(), LogError> {
        self.state.lock().subscribers.park(id, at.offset, parked);
        Ok(())
    }
}

#[async_trait]
impl DeadLetterStore for MemoryLog {
    async fn dead_letter(&self, letter: DeadLetter) -> Result<(), AppendError> {
        let mut state = self.state.lock();
        let (id, offset) =
            (letter.failed_delivery.subscriber.clone(), letter.failed_delivery.position.offset);
        if !state.dead_lettered.get(&id).is_some_and(|offsets| offsets.contains(&offset)) {
            let (bytes, number) =
                (state.dead_letter_bytes + letter_weight(&letter), state.next_letter);
            self.limits.check_dead_letters(bytes)?;
            (state.dead_letter_bytes, state.next_letter) = (bytes, number + 1);
            state.dead_lettered.entry(id).or_default().insert(offset);
            state.dead_letters.insert(number, letter);
        }
        Ok(())
    }

    async fn dead_letters(
        &self,
        after: Option<u64>,
        max: usize,
    ) -> Result<Vec<(u64, DeadLetter)>, LogError> {
        let state = self.state.lock();
        let later = state.dead_letters.range(after.map_or(0, |after| after.saturating_add(1))..);
        Ok(later.take(max).map(|(number, letter)| (*number, letter.clone())).collect())
    }

    async fn dead_letter_counts(&self) -> Result<HashMap<SubscriberId, u64>, LogError> {
        let dead_lettered = &self.state.lock().dead_lettered;
        Ok(dead_lettered.iter().map(|(id, offsets)| (id.clone(), offsets.len() as u64)).collect())
    }

    async fn record_fates(&self, fates: Vec<(Option<u64>, Fate)>) -> Result<(), LogError> {
        let mut state = self.state.lock();
        for (number, fate) in fates {
            if let Some(letter) = number.and_then(|number| state.dead_letters.remove(&number)) {
                state.dead_letter_bytes -= letter_weight(&letter);
                let offsets =
                    state.dead_lettered.entry(letter.failed_delivery.subscriber).or_default();
                offsets.remove(&letter.failed_delivery.position.offset);
            }
            state.subscribers.record_fate(fate);
        }
        state.dead_lettered.retain(|_, offsets| !offsets.is_empty());
        Ok(())
    }

    async fn fate(
        &self,
        id: &SubscriberId,
        at: Position,
        stored_at: Timestamp,
    ) -> Result<FateLookup, LogError> {
        Ok(self.state.lock().subscribers.fate(id, at.offset, stored_at))
    }
}

#[async_trait]
impl Log for MemoryLog {
    async fn metadata(&self, key: &str) -> Result<Option<String>, LogError> {
        Ok(self.state.lock().subscribers.metadata.get(key).cloned())
    }

    async fn save_metadata(&self, key: &str, text: Option<String>) -> Result<(), LogError> {
        self.state.lock().subscribers.set_metadata(key, text);
        Ok(())
    }

    fn usage(&self) -> Option<Usage> {
        let state = self.state.lock();
        let unread = state.records.bytes_while(|record| !state.retained.is_read(record.offset + 1));
        Some(self.limits.usage(
            state.bytes(),
            unread + state.stragglers.bytes(),
            state.dead_letter_bytes,
        ))
    }

    async fn close(&self) {}

    async fn destroy(&self) -> Result<(), LogError> {
        self.state.lock().records.shrink_to(0);
        self.update_subscribers(|subscribers, _| subscribers.states.clear())
    }
}

fn letter_weight(DeadLetter { event, failed_delivery: delivery }: &DeadLetter) -> u64 {
    weight(event) + (delivery.failure.message.len() + delivery.failure.response.len()) as u64
}
