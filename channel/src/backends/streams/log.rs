use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use futures_util::future::try_join_all;
use jiff::Timestamp;
use leat_event::Event;
use leat_event::kafka::PARTITION_KEY;
use leat_platform::{Stopped, vital};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::heartbeat::TAKEOVER_TIME;
use super::monitor::Monitor;
use super::operation::{Change, Operation};
use super::partition::PartitionLog;
use super::replica::all_applied;
use super::upkeep::{Open, RETRY_INTERVAL, Settings};
use super::{Outgoing, Refusal, record};
use crate::{
    AppendError, Checkpoint, DeadLetter, DeadLetterStore, EventStore, Fate, FateLookup, Health,
    Log, LogError, Loss, Offset, Origin, Ownership, Page, Parked, ParkedFrom, Partition, Position,
    ResumeState, Retention, Start, SubscriberId, SubscriberSpec, SubscriberStore, Warning,
    WarningKind,
};

/// How long opening waits for the server. It goes on trying afterwards.
const OPEN_WAIT: Duration = Duration::from_secs(5);
const CLOSE_WAIT: Duration = Duration::from_secs(3);
const APPENDING: &str = "appending";

pub(super) struct StreamLog {
    settings: Arc<Settings>,
    monitor: Arc<Monitor>,
    open: Arc<OnceLock<Open>>,
    upkeep: AbortOnDropHandle<()>,
    /// Whether there is a warning about appending. It spares every append a lock.
    was_refused: AtomicBool,
    is_closed: AtomicBool,
}

impl StreamLog {
    pub async fn open(settings: Settings) -> Self {
        let (monitor, settings) =
            (Arc::new(Monitor::new(settings.layout.name())), Arc::new(settings));
        let open = Arc::new(OnceLock::new());
        let upkeep =
            vital::spawn(open_and_keep_up(settings.clone(), monitor.clone(), open.clone()));
        let upkeep = AbortOnDropHandle::new(upkeep);
        let _ = timeout(OPEN_WAIT, monitor.health.subscribe().wait_for(Option::is_some)).await;
        let (was_refused, is_closed) = Default::default();
        Self { settings, monitor, open, upkeep, was_refused, is_closed }
    }

    /// Returns the log's parts even while the server is away, for what needs no request or may work
    /// all the same.
    fn parts(&self) -> Result<&Open, LogError> {
        match (self.open.get(), self.health()) {
            (_, Health::NeedsReopen(why)) | (None, Health::Unavailable(why)) => Err(why),
            (open, _) => {
                Ok(open.filter(|_| !self.is_closed.load(Ordering::Relaxed)).ok_or(Stopped)?)
            }
        }
    }

    /// Fails at once while the server is known to be unavailable, which spares callers a timeout.
    fn available(&self) -> Result<&Open, LogError> {
        self.health().into_result().and_then(|()| self.parts())
    }

    /// Returns the parts once they have what the other replicas have written so far.
    async fn up_to_date(&self) -> Result<&Open, LogError> {
        let open = self.available()?;
        if open.replica.view().state.members.len() > 1 {
            open.replica.catch_up().await?;
        }
        Ok(open)
    }

    async fn submit(&self, operation: Operation) -> Result<(), LogError> {
        self.available()?.replica.submit(&[operation]).await.map(drop)
    }

    async fn store(&self, events: &[Event], drops_repeats: bool) -> Result<usize, AppendError> {
        let (open, now) = (self.available()?, Timestamp::now());
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for event in events {
            let message = Outgoing {
                payload: record::encode(event, now).into(),
                id: drops_repeats.then(|| message_id(event)),
            };
            groups.entry(partition_of(event, open.partitions.len())).or_default().push(message);
        }
        let mut dropped = 0;
        for (number, messages) in groups {
            let stream = &open.partitions.get(number).ok_or(AppendError::Closed)?.stream;
            dropped += stream.append(messages).await.map_err(|refusal| self.note(open, refusal))?;
        }
        if self.was_refused.load(Ordering::Relaxed)
            && self.was_refused.swap(false, Ordering::Relaxed)
        {
            self.monitor.warn(APPENDING, None);
        }
        Ok(dropped)
    }

    fn note(&self, open: &Open, refusal: Refusal) -> AppendError {
        let (error, next) = match refusal {
            Refusal::TooLarge { size, limit } => return AppendError::TooLarge { size, limit },
            Refusal::Full(error) => {
                open.needs_room.store(true, Ordering::Relaxed);
                (error, "let the backlogs drain, or give the server or the stream more room")
            }
            Refusal::Failed(error) => {
                self.monitor.suspicion.notify_one();
                (error, "this lasts until an event is stored again")
            }
        };
        let cause = format!("an event was refused: {error}");
        self.monitor.warn(APPENDING, Some(Warning::new(WarningKind::Degraded, cause, next)));
        self.was_refused.store(true, Ordering::Relaxed);
        error.into()
    }

    async fn starts(&self, open: &Open, start: &Start) -> Result<Vec<Offset>, LogError> {
        if !self.settings.layout.holds_events {
            return Ok(vec![Offset::ZERO]);
        }
        let mut starts = Vec::new();
        for (partition, log) in open.numbered() {
            let given = |all: &[Position]| {
                all.iter().find(|at| at.partition == partition).map(|at| at.offset)
            };
            starts.push(match start {
                Start::Time(time) => log.offset_at(*time).await?,
                // A position that was journalled may date from an earlier stream of the same name.
                Start::At(all) if let Some(offset) = given(all) => {
                    match offset <= log.known().end {
                        true => offset,
                        false => offset.min(log.end().await?),
                    }
                }
                Start::At(_) | Start::End => log.end().await?,
            });
        }
        Ok(starts)
    }
}

async fn open_and_keep_up(
    settings: Arc<Settings>,
    monitor: Arc<Monitor>,
    slot: Arc<OnceLock<Open>>,
) {
    loop {
        match Open::new(&settings, &monitor).await {
            Ok(open) => return slot.get_or_init(|| open).keep_up().await,
            Err(error) => monitor.set_health(Health::Unavailable(error)),
        }
        sleep(RETRY_INTERVAL * 2).await;
    }
}

fn partition(open: &Open, partition: Partition) -> Result<&Arc<PartitionLog>, LogError> {
    let missing = || LogError::new(format!("the channel has no partition {partition}"));
    open.partitions.get(partition.get() as usize).ok_or_else(missing)
}

/// An event without a key is placed by its id, so that its repeats meet it in one stream. This is
/// part of the stored format, since a key must stay in its partition.
fn partition_of(event: &Event, partitions: usize) -> usize {
    let key = event.text(PARTITION_KEY).unwrap_or_else(|| event.id());
    // The product's high bits depend on all of the checksum, whose low bits follow those of the key.
    let mixed = crc32fast::hash(key.as_bytes()).wrapping_mul(0x9e37_79b1);
    ((u64::from(mixed) * partitions as u64) >> 32) as usize
}

/// Events are the same only if both their sources and their ids are.
fn message_id(event: &Event) -> String {
    let source = event.text("source").unwrap_or_default();
    let identity = format!("{} {source}{}", source.len(), event.id());
    BASE64_STANDARD_NO_PAD.encode(&digest(&SHA256, identity.as_bytes()).as_ref()[..18])
}

#[async_trait]
impl EventStore for StreamLog {
    async fn append(&self, events: Vec<Event>, _: Origin) -> Result<(), AppendError> {
        self.store(&events, false).await.map(drop)
    }

    async fn append_new(&self, events: Vec<Event>, _: Origin) -> Result<usize, AppendError> {
        self.store(&events, self.settings.layout.dedup_window.is_some()).await
    }

    async fn end(&self, number: Partition) -> Result<Offset, LogError> {
        partition(self.available()?, number)?.end().await
    }

    async fn ends(&self) -> Result<Vec<Position>, LogError> {
        let mut ends = Vec::new();
        for (partition, log) in self.available()?.numbered() {
            ends.push(async move { Ok(Position { partition, offset: log.end().await? }) });
        }
        try_join_all(ends).await
    }

    async fn offset_at(&self, number: Partition, time: Timestamp) -> Result<Offset, LogError> {
        partition(self.available()?, number)?.offset_at(time).await
    }

    async fn positions_at(&self, time: Timestamp) -> Result<Vec<Position>, LogError> {
        let mut positions = Vec::new();
        for (partition, log) in self.available()?.numbered() {
            positions.push(async move {
                Ok(Position { partition, offset: log.offset_at(time).await? })
            });
        }
        try_join_all(positions).await
    }

    async fn wait_for(&self, position: Position) {
        // Without the partition, the read that follows says why.
        if let Ok(log) = self.parts().and_then(|open| partition(open, position.partition)) {
            log.wait_for(position.offset).await;
        }
    }

    async fn read(&self, from: Position, max_records: usize) -> Result<Page, LogError> {
        let open = self.parts()?;
        let page = partition(open, from.partition)?.read(from.offset, max_records).await?;
        if page.next - from.offset > page.records.len() as u64 {
            // The loss is stored before the reader can move past the deleted records.
            let mut expected = from.offset;
            for offset in
                Vec::from_iter(page.records.iter().map(|record| record.offset).chain([page.next]))
            {
                if offset > expected {
                    Box::pin(open.memberships.note_trimmed(from.partition, expected..offset))
                        .await?;
                }
                expected = offset + 1;
            }
        }
        Ok(page)
    }

    async fn trim(&self) -> Result<(), LogError> {
        match self.parts() {
            Ok(open) => open.trim().await,
            Err(_) => Ok(()),
        }
    }
}

#[async_trait]
impl SubscriberStore for StreamLog {
    async fn subscribe(
        &self,
        subscriber: &SubscriberSpec,
    ) -> Result<mpsc::Receiver<Ownership>, LogError> {
        let (open, SubscriberSpec { id, start, filter_history, .. }) =
            (self.available()?, subscriber);
        let is_known = open.replica.view().state.subscribers.contains_key(id);
        if is_known && let Some(ownership) = open.memberships.join(id, Vec::new(), None).await? {
            return Ok(ownership);
        }
        let joined = open
            .memberships
            .join(id, self.starts(open, start).await?, filter_history.clone())
            .await?;
        joined.ok_or_else(|| LogError::new(format!("the start of {id} was not stored")))
    }

    /// While the server is away, the subscriber is withdrawn from once it is back.
    async fn unsubscribe(&self, id: &SubscriberId) -> Result<(), LogError> {
        if let Some(open) = self.open.get() {
            let _ = timeout(CLOSE_WAIT, open.memberships.leave(id, false)).await;
        }
        Ok(())
    }

    async fn delete_subscriber(&self, subscriber: &SubscriberSpec) -> Result<(), LogError> {
        self.parts()?.memberships.leave(&subscriber.id, true).await
    }

    async fn subscriber_states(
        &self,
        id: &SubscriberId,
    ) -> Result<Vec<(Partition, ResumeState)>, LogError> {
        let open = self.available()?;
        let partitions = 0..open.replica.view().state.partitions;
        let state = |partition| Some((partition, open.memberships.resume(id, partition)?));
        Ok(partitions.map(Partition::new).filter_map(state).collect())
    }

    async fn checkpoint(&self, partition: Partition, all: Vec<Checkpoint>) -> Result<(), LogError> {
        if let Some(open) = self.open.get() {
            open.memberships.note(partition, all);
        }
        Ok(())
    }

    async fn save_filter_history(
        &self,
        id: &SubscriberId,
        partition: Partition,
        filter_history: String,
    ) -> Result<(), LogError> {
        self.available()?
            .memberships
            .change(id, partition, Change::FilterHistory(filter_history))
            .await
    }

    async fn park(&self, id: &SubscriberId, at: Position, parked: Parked) -> Result<(), LogError> {
        let (open, Position { partition, offset }) = (self.available()?, at);
        let is_new = || {
            open.replica
                .view()
                .state
                .slot(id, partition)
                .is_none_or(|slot| !slot.state.parked.contains_key(&offset))
        };
        if open.replica.is_full() && is_new() {
            return Err(LogError::new(
                "the channel holds as many retries and dead letters as it can",
            ));
        }
        open.memberships.change(id, partition, Change::Park { offset, parked }).await
    }

    async fn parked(
        &self,
        id: &SubscriberId,
        partition: Partition,
        from: ParkedFrom,
        max: usize,
    ) -> Result<Vec<(Offset, Parked)>, LogError> {
        Ok(self.parts()?.memberships.parked(id, partition, from, max))
    }
}

#[async_trait]
impl DeadLetterStore for StreamLog {
    async fn dead_letter(&self, letter: DeadLetter) -> Result<(), AppendError> {
        self.available()?.dead_letters.add(letter).await
    }

    async fn dead_letters(
        &self,
        after: Option<u64>,
        max: usize,
    ) -> Result<Vec<(u64, DeadLetter)>, LogError> {
        self.up_to_date().await?.dead_letters.list(after, max).await
    }

    async fn dead_letter_counts(&self) -> Result<HashMap<SubscriberId, u64>, LogError> {
        Ok(self.available()?.replica.view().state.letters.counts.clone())
    }

    async fn record_fates(&self, fates: Vec<(Option<u64>, Fate)>) -> Result<(), LogError> {
        let replica = &self.available()?.replica;
        let record = |(number, fate): (_, Fate)| {
            replica.submit(&[Operation::Fate { number, fate: fate.into() }])
        };
        all_applied(fates.into_iter().map(record).collect()).await
    }

    async fn fate(
        &self,
        id: &SubscriberId,
        at: Position,
        stored_at: Timestamp,
    ) -> Result<FateLookup, LogError> {
        let state = &self.available()?.replica.view().state;
        let found = state.fates.iter().rfind(|fate| {
            let delivery = &fate.failed_delivery;
            (delivery.position, delivery.stored_at, &delivery.subscriber) == (at, stored_at, id)
        });
        Ok(match found {
            Some(fate) => FateLookup::Found(Fate::clone(fate)),
            None if state.fates_forgotten >= Some(stored_at) => FateLookup::Forgotten,
            None => FateLookup::NeverFailed,
        })
    }
}

#[async_trait]
impl Log for StreamLog {
    async fn retention(&self) -> Option<Retention> {
        let Settings { streams, layout, .. } = &*self.settings;
        let settled = self.settings.retention_of_settled();
        let (time, condition, of_dead_letters) = match streams.can_drop() {
            true => (
                settled,
                "it can take a tenth longer, and every subscriber must have settled what came before",
                "the channel has no older dead letter left",
            ),
            false => (
                settled.saturating_mul(2),
                "it can take a minute longer, and Leat deletes a stream only whole, once all of it is settled and while it is in use",
                "the channel has no dead letter left",
            ),
        };
        let place = format!("the {} streams of {}", streams.server(), layout.name());
        Some(Retention { place, time: Some(time), condition: condition.into(), of_dead_letters })
    }

    async fn metadata(&self, key: &str) -> Result<Option<String>, LogError> {
        Ok(self.up_to_date().await?.replica.view().state.metadata.get(key).cloned())
    }

    async fn save_metadata(&self, key: &str, text: Option<String>) -> Result<(), LogError> {
        self.submit(Operation::Metadata { key: key.to_owned(), text }).await
    }

    async fn losses(&self) -> Vec<Loss> {
        let stored = self.open.get().map(|open| open.replica.view().state.losses.clone());
        let counted = |mut loss: Loss| {
            if loss.records > 0 {
                loss.cause += &format!(", {} in all", loss.records);
            }
            loss
        };
        stored.unwrap_or_default().into_values().map(counted).collect()
    }

    async fn acknowledge_losses(&self) -> Result<Vec<Loss>, LogError> {
        let losses = self.losses().await;
        if !losses.is_empty() {
            self.submit(Operation::AcknowledgeLosses).await?;
        }
        Ok(losses)
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn health(&self) -> Health {
        self.monitor.health.borrow().clone().unwrap_or_else(|| {
            Health::Unavailable(LogError::new(format!(
                "{} has not answered yet",
                self.settings.streams.server()
            )))
        })
    }

    fn warnings(&self) -> Vec<Warning> {
        self.monitor.warnings()
    }

    fn takeover_time(&self) -> Duration {
        TAKEOVER_TIME
    }

    async fn close(&self) {
        self.upkeep.abort();
        let open = self.open.get().filter(|_| !self.is_closed.swap(true, Ordering::Relaxed));
        let Some(open) = open else { return };
        if !matches!(self.health(), Health::NeedsReopen(_)) {
            let late = |_| Err(LogError::new("the server does not answer"));
            if let Err(error) =
                timeout(CLOSE_WAIT, open.memberships.leave_all()).await.unwrap_or_else(late)
            {
                tracing::warn!(channel = self.settings.layout.name(), %error, "cannot save progress, so some events may be repeated");
            }
        }
        open.stop();
    }

    /// Streams are never deleted, since other replicas may still use them.
    async fn destroy(&self) -> Result<(), LogError> {
        self.close().await;
        Ok(())
    }
}

impl fmt::Debug for StreamLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamLog").field(&self.settings.layout).finish()
    }
}
