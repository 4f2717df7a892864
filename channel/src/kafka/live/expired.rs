//! Counts the records that Kafka's retention has deleted while a subscriber still needed them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use leat_platform::Repeats;
use parking_lot::Mutex;

use crate::{Loss, Offset, Partition, Position, Resume, SubscriberId};

/// Subscribers that have gone keep their losses, so those need a bound of their own.
const MAX_LOSSES: usize = 10_000;

#[derive(Default)]
pub(super) struct Expired {
    /// What lies below each of these offsets has been counted.
    counted: Mutex<HashMap<SubscriberId, HashMap<Partition, Offset>>>,
    losses: Mutex<BTreeMap<SubscriberId, Loss>>,
    reports: Repeats,
}

impl Expired {
    /// `first` is the oldest record that Kafka has. Every subscriber comes with where it stands in
    /// that partition, if this process holds it. A read for a trace or a replay thus counts nothing.
    pub fn note(&self, topic: &str, first: Position, all: Vec<(SubscriberId, Option<Resume>)>) {
        let mut counted = self.counted.lock();
        counted.retain(|known, _| all.iter().any(|(id, _)| id == known));
        for (id, resume) in all {
            let Some(Resume { progress, parked, .. }) = resume else { continue };
            let from = counted.entry(id.clone()).or_default().entry(first.partition).or_default();
            let parked = parked.iter().map(|(offset, _)| offset);
            let mut behind: BTreeSet<_> = progress.in_flight.iter().chain(parked).collect();
            behind.retain(|offset| (*from..first.offset.min(progress.next)).contains(offset));
            let unread = first.offset.saturating_sub(progress.next.max(*from));
            *from = first.offset.max(*from);
            if let records @ 1.. = unread + behind.len() as u64 {
                self.add(topic, id, records);
            }
        }
    }

    pub fn losses(&self) -> Vec<Loss> {
        self.losses.lock().values().cloned().collect()
    }

    pub fn acknowledge(&self) -> Vec<Loss> {
        std::mem::take(&mut *self.losses.lock()).into_values().collect()
    }

    fn add(&self, topic: &str, id: SubscriberId, records: u64) {
        let mut losses = self.losses.lock();
        if losses.len() < MAX_LOSSES || losses.contains_key(&id) {
            let loss = losses.entry(id.clone()).or_insert_with(|| Loss::new(String::new(), 0));
            loss.records += records;
            loss.cause = format!(
                "Kafka's retention has deleted {} record(s) that {id} had not settled",
                loss.records
            );
        }
        let topic = topic.to_owned();
        self.reports.log(move |times| {
            tracing::error!(
                topic,
                subscriber = &*id,
                offsets = records,
                times,
                "Kafka's retention has deleted records that were not read; raise retention.ms"
            )
        });
    }
}
