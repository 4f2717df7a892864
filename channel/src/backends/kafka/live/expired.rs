//! Counts the records that a subscriber still needed when Kafka deleted them, and notes when another
//! consumer took some.
//!
//! The counts are JSON under the key `expired` of the state topic, so that they outlast the commits
//! that pass those records. This is a stored format. Replicas that count at the same moment may
//! overwrite each other, which lowers a count but leaves a loss on record.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use jiff::Timestamp;
use leat_platform::LogThrottle;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::state_topic::StateTopic;
use crate::subscriber_state::SubscriberState;
use crate::{LogError, Loss, Offset, Partition, Position, SubscriberId};

const KEY: &str = "expired";
/// The most subscribers that have a count. Any further subscriber's loss is only logged.
const MAX_SUBSCRIBERS: usize = 1000;

pub(super) struct Expired {
    topic: Arc<StateTopic>,
    known: Mutex<Known>,
    reports: LogThrottle,
}

#[derive(Default)]
struct Known {
    counts: BTreeMap<SubscriberId, LossCount>,
    /// The topic lacks the latest counts. If Leat may not write to it, they last only as long as
    /// the process.
    is_unsaved: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LossCount {
    noticed_at: Timestamp,
    /// The records lost since the last acknowledgement.
    records: u64,
    /// In each partition, the losses below this offset have been counted.
    counted: BTreeMap<Partition, Offset>,
    /// When another consumer was first seen in the group, since the last acknowledgement.
    #[serde(skip_serializing_if = "Option::is_none")]
    stranger_seen_at: Option<Timestamp>,
}

impl Expired {
    pub fn new(topic: Arc<StateTopic>) -> Self {
        Self { topic, known: Mutex::default(), reports: LogThrottle::default() }
    }

    /// Counts what the `subscribers` that this process serves in the partition have lost, given
    /// that Kafka has only the `kept` offsets. Only records that they still need count, so a read
    /// for a trace or a replay adds nothing.
    pub async fn note(
        &self,
        topic: &str,
        partition: Partition,
        kept: Range<Offset>,
        subscribers: Vec<(SubscriberId, SubscriberState)>,
    ) {
        let mut known = self.known.lock().await;
        let _ = self.synchronize(&mut known).await;
        for (id, resume) in subscribers {
            let counted = known.counts.get(&id).and_then(|count| count.counted.get(&partition));
            // An offset beyond the end belongs to an earlier topic of the same name.
            let from = counted.copied().filter(|from| *from <= kept.end).unwrap_or(Offset::ZERO);
            if let records @ 1.. = resume.unsettled(from..kept.start) {
                known.add(&id, Some((partition, kept.start)), records);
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
        if known.is_unsaved {
            let _ = self.synchronize(&mut known).await;
        }
    }

    /// Counts the subscriber's backlog in a partition that was deleted when it ended at `end`.
    pub async fn note_deletion(&self, id: &SubscriberId, end: Position, resume: &SubscriberState) {
        let records = resume.unsettled(Offset::ZERO..end.offset);
        if records > 0 {
            let subscriber = id.clone();
            self.reports.log(move |times| {
                tracing::error!(
                    subscriber = &*subscriber,
                    records,
                    times,
                    "a topic was deleted with records that were not delivered"
                )
            });
            self.change(|known| known.add(id, Some((end.partition, Offset::ZERO)), records)).await;
        }
    }

    /// Notes that another consumer takes some of the subscriber's partitions, and so its events.
    pub async fn note_stranger(&self, id: &SubscriberId) {
        self.change(|known| {
            known.add(id, None, 0);
            if let Some(count) = known.counts.get_mut(id) {
                count.stranger_seen_at.get_or_insert_with(Timestamp::now);
            }
        })
        .await;
    }

    async fn change(&self, change: impl FnOnce(&mut Known)) {
        let mut known = self.known.lock().await;
        let _ = self.synchronize(&mut known).await;
        change(&mut known);
        let _ = self.synchronize(&mut known).await;
    }

    /// Returns the losses. They are refreshed from the state topic only if Kafka is reachable.
    pub async fn losses(&self, is_reachable: bool) -> Vec<Loss> {
        let mut known = self.known.lock().await;
        if is_reachable {
            let _ = self.synchronize(&mut known).await;
        }
        known.losses()
    }

    pub async fn acknowledge(&self) -> Result<Vec<Loss>, LogError> {
        let mut known = self.known.lock().await;
        let is_shared = !known.is_unsaved;
        if is_shared {
            self.synchronize(&mut known).await?;
        }
        let losses = known.losses();
        if !losses.is_empty() {
            known
                .counts
                .values_mut()
                .for_each(|count| (count.records, count.stranger_seen_at) = (0, None));
            let saved = self.save(&known).await;
            known.is_unsaved &= saved.is_err();
            if is_shared {
                saved?;
            }
        }
        Ok(losses)
    }

    /// Writes unsaved counts to the topic, or else reads what other replicas have written.
    async fn synchronize(&self, known: &mut Known) -> Result<(), LogError> {
        if known.is_unsaved {
            self.save(known).await?;
            known.is_unsaved = false;
        } else if let Some(json) = self.topic.get(&[KEY.into()]).await?.pop().flatten() {
            known.counts = serde_json::from_str(&json).unwrap_or_default();
        }
        Ok(())
    }

    async fn save(&self, known: &Known) -> Result<(), LogError> {
        self.topic.put(KEY, Some(&serde_json::json!(known.counts).to_string())).await
    }
}

impl Known {
    fn add(&mut self, id: &SubscriberId, counted: Option<(Partition, Offset)>, records: u64) {
        if self.counts.len() >= MAX_SUBSCRIBERS {
            self.counts.retain(|other, count| {
                count.records > 0 || count.stranger_seen_at.is_some() || other == id
            });
        }
        if self.counts.len() < MAX_SUBSCRIBERS || self.counts.contains_key(id) {
            let count = self.counts.entry(id.clone()).or_default();
            if count.records == 0 {
                count.noticed_at = Timestamp::now();
            }
            count.records = count.records.saturating_add(records);
            count.counted.extend(counted);
            self.is_unsaved = true;
        }
    }

    fn losses(&self) -> Vec<Loss> {
        let mut losses = Vec::new();
        for (id, &LossCount { noticed_at, records, stranger_seen_at, .. }) in &self.counts {
            if records > 0 {
                let cause = format!(
                    "Kafka has deleted {records} record(s) that {id} had not settled, by retention or with their topic"
                );
                losses.push(Loss { noticed_at, cause, records });
            }
            if let Some(noticed_at) = stranger_seen_at {
                let cause = format!(
                    "from about {noticed_at:.0}, another consumer in its group read events in place of {id}; `leat replay` can send those again"
                );
                losses.push(Loss { noticed_at, cause, records: 0 });
            }
        }
        losses
    }
}
