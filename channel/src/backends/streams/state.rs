//! The state of a channel, and the effect of each operation on it. Every replica must come to the
//! same result, so nothing here reads a clock or iterates in a random order. The serialised form is
//! part of the stored format.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::operation::{Batch, Change, LetterKey, Member, Operation};
use super::rotation::Rotation;
use crate::subscriber_state::SubscriberState;
use crate::{Checkpoint, Fate, Loss, Offset, Partition, SubscriberId};

const KEPT_FATES: usize = 2000;
const MOST_LOSSES: usize = 1000;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct State {
    /// It is `None` until the first replica has begun the state.
    pub id: Option<Uuid>,
    /// The first id, which a reset does not change.
    pub origin: Uuid,
    pub partitions: u32,
    /// A partition that has never rotated may have no entry.
    #[serde(default)]
    pub rotations: BTreeMap<Partition, Rotation>,
    /// Each member, with the number of its last batch.
    pub members: BTreeMap<Member, u64>,
    pub subscribers: BTreeMap<SubscriberId, Subscriber>,
    pub metadata: BTreeMap<String, String>,
    pub letters: Letters,
    pub fates: VecDeque<Arc<Fate>>,
    /// The fates of the events that were stored up to this time may have been dropped.
    pub fates_forgotten: Option<Timestamp>,
    /// The unacknowledged losses, by their cause.
    pub losses: BTreeMap<String, Loss>,
    /// It grows with every change of who serves or owns something, and with every step of a rotation. It gives
    /// each grant its epoch.
    pub epoch: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Subscriber {
    pub members: BTreeSet<Member>,
    pub unserved_since: Option<Timestamp>,
    /// There is one for each partition.
    pub slots: Vec<Slot>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Slot {
    /// The owner, and the epoch of its grant.
    pub grant: Option<(Member, u64)>,
    pub state: SubscriberState,
    /// The trimmed events below this offset have been counted.
    counted: Offset,
}

/// The index of the dead-letter queue.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(from = "StoredLetters")]
pub(super) struct Letters {
    /// The numbers below this one were given up. It also says which stream is the current one.
    pub floor: u64,
    /// One more than the highest number that a letter has had.
    end: u64,
    pub keys: BTreeMap<u64, LetterKey>,
    #[serde(skip)]
    listed: BTreeSet<LetterKey>,
    #[serde(skip)]
    pub counts: HashMap<SubscriberId, u64>,
}

#[derive(Deserialize)]
struct StoredLetters {
    floor: u64,
    end: u64,
    keys: BTreeMap<u64, LetterKey>,
}

impl From<StoredLetters> for Letters {
    fn from(stored: StoredLetters) -> Self {
        let mut letters = Self { floor: stored.floor, end: stored.end, ..Self::default() };
        stored.keys.into_iter().for_each(|(number, key)| letters.insert(number, key));
        letters
    }
}

impl Letters {
    pub fn contains(&self, key: &LetterKey) -> bool {
        self.listed.contains(key)
    }

    /// Whether a letter has been written to the current stream.
    pub fn is_stream_used(&self) -> bool {
        self.end > self.floor
    }

    fn insert(&mut self, number: u64, key: LetterKey) {
        self.end = self.end.max(number.saturating_add(1));
        if self.listed.insert(key.clone()) {
            *self.counts.entry(key.0.clone()).or_default() += 1;
            self.keys.insert(number, key);
        }
    }

    fn remove(&mut self, number: u64) {
        let Some(key) = self.keys.remove(&number) else { return };
        self.listed.remove(&key);
        match self.counts.get_mut(&key.0) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.counts.remove(&key.0)),
        }
    }
}

impl Slot {
    /// `base` is where the current stream begins.
    fn cut_to(&mut self, end: Offset, base: Offset) {
        let SubscriberState { progress, parked, filter_history } = &mut self.state;
        progress.next = progress.next.min(end);
        progress.in_flight.retain(|offset| *offset < end);
        *parked = parked.range(..end).map(|(offset, entry)| (*offset, entry.clone())).collect();
        // The offsets in a filter history mean nothing in a new stream.
        filter_history.take_if(|_| end == base);
        self.counted = self.counted.min(end);
    }
}

impl Subscriber {
    /// The member that should own the partition. Subscribers that have the same members get the same
    /// answer, which routing relies on. The state's id spreads channels of one partition.
    pub fn rightful_owner(&self, partition: usize, state: Option<Uuid>) -> Option<&Member> {
        let turn = usize::from(state.unwrap_or_default().as_bytes()[0]) + partition;
        self.members.iter().nth(turn.checked_rem(self.members.len())?)
    }
}

impl State {
    /// Applies a batch, and returns whether each of its operations has counted. Returns `None` if the
    /// whole batch is ignored.
    pub fn apply(&mut self, batch: Batch) -> Option<Vec<bool>> {
        let Batch { state, member, sequence, time, operations, .. } = batch;
        if let (None, [Operation::Begin { partitions, rotations }]) = (self.id, &operations[..]) {
            (self.id, self.origin, self.partitions) = (Some(state), state, *partitions);
            self.rotations = rotations.clone();
            return None;
        }
        if self.id != Some(state) || self.members.get(&member) >= Some(&sequence) {
            return None;
        }
        self.members.insert(member.clone(), sequence);
        let apply = |operation| self.id == Some(state) && self.apply_one(operation, &member, time);
        Some(operations.into_iter().map(apply).collect())
    }

    pub fn slot(&self, id: &SubscriberId, partition: Partition) -> Option<&Slot> {
        self.subscribers.get(id)?.slots.get(partition.get() as usize)
    }

    pub fn rotation(&self, partition: Partition) -> Rotation {
        self.rotations.get(&partition).copied().unwrap_or_default()
    }

    fn apply_one(&mut self, operation: Operation, member: &Member, time: Timestamp) -> bool {
        match operation {
            Operation::Begin { .. } => return false,
            Operation::Join => {
                let replica = |member: &Member| member.split('/').next().map(str::to_owned);
                let mut earlier: Vec<_> = self.members.keys().cloned().collect();
                earlier.retain(|other| other != member && replica(other) == replica(member));
                earlier.iter().for_each(|other| self.remove_member(other, time));
            }
            Operation::Leave => self.remove_member(member, time),
            Operation::Expire { member, sequence } => {
                if self.members.get(&member) != Some(&sequence) {
                    return false;
                }
                self.remove_member(&member, time);
            }
            Operation::Serve { id, starts, filter_history } => {
                return self.serve(id, member, &starts, filter_history);
            }
            Operation::Withdraw { id, deletes } => {
                self.withdraw(&id, member, time);
                if deletes && self.subscribers.get(&id).is_some_and(|one| one.members.is_empty()) {
                    self.subscribers.remove(&id);
                }
            }
            Operation::Forget { id, unserved_since } => {
                if self.subscribers.get(&id).and_then(|one| one.unserved_since)
                    != Some(unserved_since)
                {
                    return false;
                }
                self.subscribers.remove(&id);
                self.lose(
                    format!("no replica has served {id} for a week, so its backlog was given up"),
                    0,
                    time,
                );
            }
            Operation::AsOwner { id, partition, epoch, change } => {
                return self
                    .change(&id, partition, (member.clone(), epoch), change, time)
                    .is_some();
            }
            Operation::Metadata { key, text: Some(text) } => drop(self.metadata.insert(key, text)),
            Operation::Metadata { key, text: None } => drop(self.metadata.remove(&key)),
            Operation::AddLetter { number, key } => {
                if number < self.letters.floor || self.letters.keys.contains_key(&number) {
                    return false;
                }
                self.letters.insert(number, key);
            }
            Operation::Fate { number, fate } => {
                number.into_iter().for_each(|number| self.letters.remove(number));
                self.fates.push_back(fate.into());
                if self.fates.len() > KEPT_FATES {
                    let dropped = self.fates.pop_front().map(|fate| fate.failed_delivery.stored_at);
                    self.fates_forgotten = self.fates_forgotten.max(dropped);
                }
            }
            Operation::DropLetters { below } => {
                if self.letters.keys.range(..below).next().is_some() {
                    return false;
                }
                self.letters.floor = self.letters.floor.max(below);
            }
            Operation::LoseLetters { numbers } => self.lose_letters(numbers, time),
            Operation::Reset { partitions, id } => self.reset(&partitions, id, time),
            Operation::Rotate { partition, generation, step } => {
                self.epoch += 1;
                return partition.get() < self.partitions
                    && self.rotations.entry(partition).or_default().take(generation, step, time);
            }
            Operation::NoteReplacement => {
                let cause = "these are not the streams that it had: the server has lost those, or the settings now name \
                             another server, so earlier backlogs and dead letters are not here";
                self.lose(cause.into(), 0, time);
            }
            Operation::AcknowledgeLosses => self.losses.clear(),
        }
        true
    }

    fn serve(
        &mut self,
        id: SubscriberId,
        member: &Member,
        starts: &[Offset],
        filter_history: Option<String>,
    ) -> bool {
        if !self.subscribers.contains_key(&id) && starts.len() != self.partitions as usize {
            return false;
        }
        let slot = |start: &Offset| {
            let filter_history = filter_history.clone();
            let state = SubscriberState { filter_history, ..SubscriberState::starting_at(*start) };
            Slot { state, ..Slot::default() }
        };
        let subscriber = self.subscribers.entry(id.clone()).or_insert_with(|| Subscriber {
            members: BTreeSet::new(),
            unserved_since: None,
            slots: starts.iter().map(slot).collect(),
        });
        subscriber.members.insert(member.clone());
        subscriber.unserved_since = None;
        self.grant_free(&id);
        true
    }

    /// Returns `None` if the grant has ended.
    fn change(
        &mut self,
        id: &SubscriberId,
        partition: Partition,
        grant: (Member, u64),
        change: Change,
        time: Timestamp,
    ) -> Option<()> {
        let slot = self.subscribers.get_mut(id)?.slots.get_mut(partition.get() as usize);
        let slot = slot.filter(|slot| slot.grant.as_ref() == Some(&grant))?;
        match change {
            Change::Progress { progress, released } => {
                slot.state.advance(Checkpoint { subscriber: id.clone(), progress, released });
            }
            Change::Park { offset, mut parked } => {
                // Neighbours mostly fail alike, and then share one copy of the failure.
                if let Some((_, before)) = slot.state.parked.range(..offset).next_back()
                    && before.failure == parked.failure
                {
                    parked.failure = before.failure.clone();
                }
                slot.state.parked.insert(offset, parked);
            }
            Change::FilterHistory(text) => slot.state.filter_history = Some(text),
            Change::Trimmed(offsets) => {
                let records = slot.state.unsettled(offsets.start.max(slot.counted)..offsets.end);
                slot.counted = slot.counted.max(offsets.end);
                if records > 0 {
                    self.lose(
                        format!("the server has deleted events that {id} had not settled"),
                        records,
                        time,
                    );
                }
            }
            Change::Release => {
                slot.grant = None;
                self.grant_free(id);
            }
        }
        Some(())
    }

    fn remove_member(&mut self, member: &Member, time: Timestamp) {
        self.members.remove(member);
        for id in Vec::from_iter(self.subscribers.keys().cloned()) {
            self.withdraw(&id, member, time);
        }
    }

    fn withdraw(&mut self, id: &SubscriberId, member: &Member, time: Timestamp) {
        if let Some(subscriber) = self.subscribers.get_mut(id)
            && subscriber.members.remove(member)
        {
            subscriber.unserved_since = subscriber.members.is_empty().then_some(time);
            for slot in &mut subscriber.slots {
                slot.grant.take_if(|(owner, _)| owner == member);
            }
            self.grant_free(id);
        }
    }

    /// Grants the partitions that have no owner. One that has an owner moves only when that owner
    /// releases it or is removed.
    fn grant_free(&mut self, id: &SubscriberId) {
        self.epoch += 1;
        let Some(subscriber) = self.subscribers.get_mut(id) else { return };
        for partition in 0..subscriber.slots.len() {
            if subscriber.slots[partition].grant.is_none() {
                let owner = subscriber.rightful_owner(partition, self.id).cloned();
                subscriber.slots[partition].grant = owner.map(|owner| (owner, self.epoch));
            }
        }
    }

    fn lose_letters(&mut self, numbers: Range<u64>, time: Timestamp) {
        let from = self.letters.keys.range(numbers.start..).map(|(number, _)| *number);
        let lost: Vec<_> = from.take_while(|number| *number < numbers.end).collect();
        lost.iter().for_each(|number| self.letters.remove(*number));
        if !lost.is_empty() {
            self.lose("the server has deleted dead letters".into(), lost.len() as u64, time);
        }
    }

    fn reset(&mut self, partitions: &[(Partition, Offset)], id: Uuid, time: Timestamp) {
        for member in Vec::from_iter(self.members.keys().cloned()) {
            self.remove_member(&member, time);
        }
        for subscriber in self.subscribers.values_mut() {
            for (partition, end) in partitions {
                if let Some(slot) = subscriber.slots.get_mut(partition.get() as usize) {
                    let base = self.rotations.get(partition).map(|rotation| rotation.current.base);
                    slot.cut_to(*end, base.unwrap_or_default());
                }
            }
        }
        self.id = Some(id);
        self.lose(
            "a stream was deleted or cut short, with whatever was undelivered in it".into(),
            0,
            time,
        );
    }

    fn lose(&mut self, cause: String, records: u64, noticed_at: Timestamp) {
        if self.losses.len() < MOST_LOSSES || self.losses.contains_key(&cause) {
            let new = Loss { noticed_at, cause: cause.clone(), records: 0 };
            let loss = self.losses.entry(cause).or_insert(new);
            loss.records = loss.records.saturating_add(records);
        }
    }
}
