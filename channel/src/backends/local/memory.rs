//! The in-memory backend: bounded like the others, and gone when the process ends.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use leat_event::Event;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use super::Limits;
use super::limits::{QUOTA_REACHED, RetryRoom};
use super::memory_subscribers::Subscribers;
use super::retained::{NO_PARKED_LIMIT, RetainedOffsets, own};
use super::thinning::{Examination, find_needed};
use crate::record_cache::{RecordCache, weight};
use crate::subscriber_state::SubscriberState;
use crate::{
    AppendError, Audience, ChannelName, Checkpoint, DeadLetter, DeadLetterStore, EventStore, Fate,
    FateLookup, Log, LogError, Offset, Origin, Ownership, Page, Parked, ParkedFrom, Partition,
    Position, Provider, Record, ResumeState, SubscriberId, SubscriberSpec, SubscriberStore, Usage,
};

/// One call thins this share of the quota.
const THINNED_SHARE: u64 = 8;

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
    /// When the stragglers were last examined. The lock lets one thinning run at a time.
    examined: tokio::sync::Mutex<Option<Examination>>,
}

#[derive(Debug, Default)]
struct State {
    records: RecordCache,
    /// Unsettled records that are older than `records`. They are kept apart so that the settled
    /// ones around them can be dropped.
    stragglers: RecordCache,
    /// Whether some stragglers may have been settled since they were last looked at.
    has_progressed: bool,
    subscribers: Subscribers,
    metadata: HashMap<String, String>,
    /// This spares an append from visiting every subscriber.
    retained: RetainedOffsets,
    dead_letters: BTreeMap<u64, DeadLetter>,
    next_letter: u64,
    dead_lettered: HashMap<SubscriberId, HashSet<Offset>>,
    dead_letter_bytes: u64,
}

impl State {
    fn bytes(&self) -> u64 {
        self.records.bytes() + self.stragglers.bytes() + self.subscribers.bytes
    }

    /// What cannot be dropped without thinning.
    fn held_bytes(&mut self) -> u64 {
        self.drop_settled_stragglers();
        let unread = self.records.bytes_while(|record| !self.retained.is_read(record.offset + 1));
        unread + self.stragglers.bytes() + self.subscribers.bytes
    }

    /// Returns whether any were dropped.
    fn drop_settled_stragglers(&mut self) -> bool {
        let before = self.stragglers.bytes();
        if std::mem::take(&mut self.has_progressed) {
            self.stragglers.retain(|record| self.subscribers.needs(record.offset));
        }
        self.stragglers.bytes() < before
    }

    /// Removes the oldest of `records` if every subscriber has read it and it is `expendable`. If
    /// it is not settled yet, it moves to `stragglers`.
    fn evict(&mut self, expendable: impl FnOnce(&Record) -> bool) -> bool {
        let Self { records, stragglers, retained, subscribers, .. } = self;
        let oldest =
            records.pop_if(|oldest| retained.is_read(oldest.offset + 1) && expendable(oldest));
        let Some(oldest) = oldest else { return false };
        if !retained.is_settled(oldest.offset..oldest.offset + 1)
            && subscribers.needs(oldest.offset)
        {
            stragglers.push(oldest);
        }
        true
    }
}

impl MemoryLog {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            state: Mutex::default(),
            end: watch::Sender::new(Offset::ZERO),
            examined: None.into(),
        }
    }

    fn update_subscribers<T>(
        &self,
        change: impl FnOnce(&mut Subscribers, Offset) -> T,
    ) -> Result<T, LogError> {
        let state = &mut *self.state.lock();
        let result = change(&mut state.subscribers, state.records.end());
        let states = state.subscribers.all();
        state.retained = RetainedOffsets::of(states.iter().map(|(id, state)| (id, state)));
        state.has_progressed = true;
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
            if !state.evict(|_| true) && !state.drop_settled_stragglers() {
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
        state.drop_settled_stragglers();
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
            let new = || SubscriberState {
                filter_history: subscriber.filter_history.clone(),
                ..SubscriberState::starting_at(start.unwrap_or(end))
            };
            own(subscribers
                .states
                .entry(subscriber.id.clone())
                .or_insert_with(new)
                .resume(NO_PARKED_LIMIT))
        })
    }

    async fn subscriber_states(
        &self,
        id: &SubscriberId,
    ) -> Result<Vec<(Partition, ResumeState)>, LogError> {
        Ok(Vec::from_iter(
            self.state.lock().subscribers.resume(id).map(|state| (Partition::FIRST, state)),
        ))
    }

    async fn unsubscribe(&self, id: &SubscriberId) -> Result<(), LogError> {
        self.update_subscribers(|subscribers, _| subscribers.remove(id))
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
        if let Some(state) = self.state.lock().subscribers.states.get_mut(id) {
            state.filter_history = Some(filter_history);
        }
        Ok(())
    }

    async fn park(&self, id: &SubscriberId, at: Position, parked: Parked) -> Result<(), LogError> {
        let state = &mut *self.state.lock();
        while state.bytes() >= self.limits.quota && state.evict(|_| true) {}
        let is_update = state
            .subscribers
            .states
            .get(id)
            .is_some_and(|known| known.parked.contains_key(&at.offset));
        let parked = RetryRoom::of(self.limits, state.bytes()).fit(parked, is_update);
        state.subscribers.park(id, at.offset, parked.ok_or_else(|| LogError::new(QUOTA_REACHED))?);
        Ok(())
    }

    async fn parked(
        &self,
        id: &SubscriberId,
        _: Partition,
        from: ParkedFrom,
        max: usize,
    ) -> Result<Vec<(Offset, Parked)>, LogError> {
        Ok(self
            .state
            .lock()
            .subscribers
            .states
            .get(id)
            .map(|state| state.parked.page(from, max))
            .unwrap_or_default())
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
        let fates = &self.state.lock().subscribers.fates;
        Ok(fates.get(id).map_or(FateLookup::NeverFailed, |fates| fates.fate(at.offset, stored_at)))
    }
}

#[async_trait]
impl Log for MemoryLog {
    async fn metadata(&self, key: &str) -> Result<Option<String>, LogError> {
        Ok(self.state.lock().metadata.get(key).cloned())
    }

    async fn save_metadata(&self, key: &str, text: Option<String>) -> Result<(), LogError> {
        let metadata = &mut self.state.lock().metadata;
        match text {
            Some(text) => metadata.insert(key.to_owned(), text),
            None => metadata.remove(key),
        };
        Ok(())
    }

    fn wants_thinning(&self) -> bool {
        self.limits.is_crowded(self.state.lock().held_bytes())
    }

    /// Moves the undelivered ones of the oldest records to the stragglers, and drops the others.
    async fn thin(&self, audience: &dyn Audience) -> Result<bool, LogError> {
        let before = self.state.lock().bytes();
        let mut examined = self.examined.lock().await;
        let (states, start, end) = {
            let state = self.state.lock();
            if state.bytes() < before {
                // Another caller has made room meanwhile.
                return Ok(true);
            }
            let end =
                state.records.offset_after(self.limits.quota / THINNED_SHARE).min(audience.end());
            (state.subscribers.all(), state.records.start(), end)
        };
        let examination = Examination::new(&states, &(Offset::ZERO..start));
        let start = if examination.supersedes(*examined) { Offset::ZERO } else { start };
        if start >= end {
            return Ok(false);
        }
        let Some(needed) = find_needed(self, &states, start..end, audience, false).await? else {
            return Ok(false);
        };
        let latest = Examination::new(&states, &(Offset::ZERO..end));
        *examined = Some(
            examined
                .filter(|_| start > Offset::ZERO)
                .map_or(latest, |earlier| latest.since(earlier)),
        );
        let State { records, stragglers, .. } = &mut *self.state.lock();
        while let Some(oldest) = records.pop_if(|oldest| oldest.offset < end) {
            stragglers.push(oldest);
        }
        stragglers.retain(|record| {
            !(start..end).contains(&record.offset) || needed.offsets.contains(&record.offset)
        });
        Ok(needed.bytes < needed.of_bytes)
    }

    async fn erase(&self, offsets: Arc<BTreeSet<Offset>>) -> Result<(), LogError> {
        let State { records, stragglers, subscribers, .. } = &mut *self.state.lock();
        for cache in [records, stragglers] {
            cache.retain(|record| !offsets.contains(&record.offset));
        }
        subscribers.fates.values_mut().for_each(|fates| fates.blank(&offsets));
        Ok(())
    }

    fn usage(&self) -> Option<Usage> {
        let mut state = self.state.lock();
        let held = state.held_bytes();
        Some(self.limits.usage(state.bytes(), held, state.dead_letter_bytes))
    }

    async fn close(&self) {}

    async fn destroy(&self) -> Result<(), LogError> {
        self.state.lock().records.shrink_to(0);
        self.state.lock().stragglers.shrink_to(0);
        self.update_subscribers(|subscribers, _| *subscribers = Subscribers::default())
    }
}

fn letter_weight(DeadLetter { event, failed_delivery: delivery }: &DeadLetter) -> u64 {
    weight(event) + (delivery.failure.message.len() + delivery.failure.response.len()) as u64
}
