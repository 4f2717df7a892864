//! Opens a channel's streams, and then checks their health, stores progress and trims them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use jiff::Timestamp;
use leat_platform::{Backoff, vital};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::dead_letters::DeadLetters;
use super::heartbeat::keep_beating;
use super::identities::Memo;
use super::memberships::Memberships;
use super::monitor::Monitor;
use super::operation::Operation;
use super::partition::PartitionLog;
use super::replica::{Replica, all_applied};
use super::rotating::Rotating;
use super::rotation::{Phase, Rotation};
use super::{Info, Layout, Purpose, Stream, Streams};
use crate::{Health, LogError, Offset, Partition, SubscriberId, Warning, WarningKind};

const SAVE_INTERVAL: Duration = Duration::from_millis(500);
/// A state that is full is measured again after this many of those intervals.
const REMEASURING_TURNS: u32 = 20;
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// A subscriber that no replica serves is forgotten after this time, so that it stops holding events.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);
/// A subscriber that no replica has served for this long gets a warning.
const UNSERVED_NOTICE: Duration = Duration::from_secs(20);
/// After a long stop, the replicas get this long to serve their subscribers again.
const RETURN_TIME: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub(super) struct Settings {
    pub streams: Arc<dyn Streams>,
    pub layout: Layout,
    pub replica: Uuid,
    pub origin: Memo,
    pub rotations: Memo,
    /// How long settled events are kept.
    pub retention: Duration,
}

impl Settings {
    async fn known_rotations(&self) -> Result<BTreeMap<Partition, Rotation>, LogError> {
        // The channel may have been on another kind of server.
        let json = self.rotations.read::<String>().await?.filter(|_| !self.streams.can_drop());
        Ok(json.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default())
    }

    pub fn retention_of_settled(&self) -> Duration {
        self.retention
            .max(self.layout.least_retention)
            .max(self.layout.dedup_window.unwrap_or_default())
    }
}

/// The parts of a log whose server has been reached.
pub(super) struct Open {
    pub replica: Arc<Replica>,
    pub memberships: Arc<Memberships>,
    /// A lease has none.
    pub partitions: Vec<Arc<PartitionLog>>,
    /// It has one for each partition, if the server cannot drop the start of a stream.
    rotating: Vec<Arc<Rotating>>,
    pub dead_letters: DeadLetters,
    /// Whether an append has been refused for lack of room since the last trim.
    pub needs_room: AtomicBool,
    settings: Arc<Settings>,
    opened: Instant,
    replication: AbortOnDropHandle<()>,
}

impl Open {
    pub async fn new(settings: &Arc<Settings>, monitor: &Arc<Monitor>) -> Result<Self, LogError> {
        let Settings { streams, layout, .. } = &**settings;
        let state = streams.stream(Purpose::State);
        let rotations = settings.known_rotations().await?;
        let (replica, queue) =
            Replica::load(state, settings.replica, layout.partitions, rotations, monitor.clone())
                .await?;
        let count = if layout.holds_events { replica.view().state.partitions } else { 0 };
        let (mut partitions, mut rotating) = (Vec::new(), Vec::new());
        for partition in (0..count).map(Partition::new) {
            let stream = match streams.can_drop() {
                true => streams.stream(Purpose::Events(partition, 0)),
                false => Arc::new(
                    rotating
                        .push_mut(Rotating::new(streams.clone(), replica.clone(), partition))
                        .clone(),
                ),
            };
            partitions.push(PartitionLog::new(stream, monitor.clone()));
        }
        let open = Self {
            memberships: Memberships::new(replica.clone()),
            partitions,
            rotating,
            dead_letters: DeadLetters::new(streams.clone(), replica.clone()),
            needs_room: AtomicBool::new(false),
            settings: settings.clone(),
            opened: Instant::now(),
            replication: AbortOnDropHandle::new(vital::spawn(replica.clone().run(queue))),
            replica,
        };
        let joined = open.replica.submit(&[Operation::Join]).await;
        if joined.is_err() && monitor.is_server_full.load(Ordering::Relaxed) {
            try_join_all(
                open.partitions.iter().map(|partition| partition.end()).collect::<Vec<_>>(),
            )
            .await?;
            open.trim_events(true).await?;
        }
        joined?;
        open.ensure_partitions().await?;
        open.check_origin().await?;
        Ok(open)
    }

    pub fn numbered(&self) -> impl Iterator<Item = (Partition, &Arc<PartitionLog>)> {
        (0..).map(Partition::new).zip(&self.partitions)
    }

    /// Creates the missing streams. Progress beyond the end of a stream that was replaced or cut short
    /// would skip the events that come next, so it is taken back.
    async fn ensure_partitions(&self) -> Result<(), LogError> {
        let is_replaced = async |partition: Partition, log: &PartitionLog| {
            let reached = {
                let state = &self.replica.view().state;
                let slots = state.subscribers.keys().filter_map(|id| state.slot(id, partition));
                let furthest = slots.map(|slot| {
                    slot.state.progress.next.max(slot.state.parked.summary().offsets.end)
                });
                furthest.max().unwrap_or_default()
            };
            let is_new = log.stream.ensure().await?;
            let end = log.end().await?;
            // A stream that was rotated in had been created before, and begins at its base.
            let current = self.replica.view().state.rotation(partition).current;
            let is_lost =
                reached > end || (is_new && (reached > Offset::ZERO || current.number > 0));
            Ok::<_, LogError>(
                is_lost.then_some((partition, if is_new { current.base } else { end })),
            )
        };
        let mut checks = Vec::new();
        for (partition, log) in self.numbered() {
            checks.push(is_replaced(partition, log));
        }
        // Each result counts even if another is an error, since a stream is new only once.
        let results = join_all(checks).await;
        let partitions: Vec<_> = results.iter().flatten().flatten().copied().collect();
        if !partitions.is_empty() {
            let _ =
                self.replica.submit(&[Operation::Reset { partitions, id: Uuid::new_v4() }]).await;
            return Err(LogError::new(
                "a stream was deleted or cut short, so the channel starts anew",
            ));
        }
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    /// A server that has lost everything cannot say so, and neither can a new one. Only the replica
    /// knows that the channel had other streams before.
    async fn check_origin(&self) -> Result<(), LogError> {
        if !self.settings.layout.holds_events {
            return Ok(());
        }
        let origin = self.replica.view().state.origin;
        let known = self.settings.origin.read().await?;
        if known == Some(origin) {
            return Ok(());
        }
        if known.is_some() {
            self.replica.submit(&[Operation::NoteReplacement]).await?;
        }
        self.settings.origin.write(origin).await
    }

    pub async fn keep_up(&self) {
        tokio::join!(
            keep_beating(&self.replica),
            self.keep_saving(),
            self.keep_probing(),
            self.keep_writing_snapshots(),
            join_all(Vec::from_iter(self.rotating.iter().map(|one| one.keep_rotating()))),
            self.keep_noting_rotations()
        );
    }

    pub fn stop(&self) {
        self.replication.abort();
        self.memberships.stop();
        self.partitions.iter().for_each(|partition| partition.stop());
    }

    /// Stores progress, and makes room where that is short. A failure here has the health checked, which
    /// then reports it.
    async fn keep_saving(&self) {
        loop {
            sleep(SAVE_INTERVAL).await;
            let _ = self.memberships.save_all(None).await;
            if self.needs_room.swap(false, Ordering::Relaxed)
                || self.replica.monitor.is_server_full.load(Ordering::Relaxed)
            {
                let _ = self.trim_events(true).await;
            }
        }
    }

    /// A snapshot that fails leaves its parts in the stream, so the next try waits for long.
    async fn keep_writing_snapshots(&self) {
        let mut backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(600));
        for turn in (0..REMEASURING_TURNS).cycle() {
            sleep(SAVE_INTERVAL).await;
            if self.is_healthy() {
                match self.replica.write_snapshot_if_due(turn == 0).await {
                    Ok(()) => backoff.reset(),
                    Err(error) => {
                        tracing::warn!(stream = self.replica.stream.name(), %error, "cannot write a snapshot");
                        backoff.wait().await;
                    }
                }
            }
        }
    }

    async fn keep_noting_rotations(&self) {
        let mut epochs = self.replica.epoch.subscribe();
        let mut noted = self.settings.known_rotations().await.unwrap_or_default();
        loop {
            let rotations = self.replica.view().state.rotations.clone();
            // A state that has replaced this log's own may have been begun without them.
            if rotations != noted
                && !matches!(*self.replica.monitor.health.borrow(), Some(Health::NeedsReopen(_)))
            {
                let _ = self.settings.rotations.write(serde_json::json!(rotations)).await;
                noted = rotations;
            }
            let _ = epochs.changed().await;
        }
    }

    fn is_healthy(&self) -> bool {
        *self.replica.monitor.health.borrow() == Some(Health::Good)
    }

    async fn keep_probing(&self) {
        let (monitor, mut is_suspect) = (&self.replica.monitor, false);
        loop {
            let health = self.probe(is_suspect).await.err().unwrap_or(Health::Good);
            let is_good = health == Health::Good;
            monitor.set_health(health);
            sleep(RETRY_INTERVAL).await;
            is_suspect =
                !is_good || timeout(PROBE_INTERVAL, monitor.suspicion.notified()).await.is_ok();
        }
    }

    /// With `is_suspect`, it also checks that the state can be written.
    async fn probe(&self, is_suspect: bool) -> Result<(), Health> {
        let inspect =
            async |stream: &Arc<dyn Stream>, known_end: Offset| match stream.inspect().await {
                Ok(Some(info)) if info.offsets.end >= known_end => Ok(info),
                Ok(_) => Err(Health::NeedsReopen(LogError::new(format!(
                    "the stream {} was deleted or cut short",
                    stream.name()
                )))),
                Err(error) => Err(Health::Unavailable(error)),
            };
        // The state comes first, since a partition that rotates cannot be inspected without it.
        let (state, known_end) = (&self.replica.stream, self.replica.view().next);
        let of_state = inspect(state, known_end).await?;
        let mut inspections = Vec::new();
        for partition in &self.partitions {
            inspections.push(inspect(&partition.stream, partition.known().end));
        }
        let infos = try_join_all(inspections).await?;
        for (partition, info) in self.partitions.iter().zip(&infos) {
            partition.learn(&info.offsets);
        }
        let streams = self.partitions.iter().map(|partition| &partition.stream).chain([state]);
        let fragile = streams
            .zip(infos.iter().chain([&of_state]))
            .find_map(|(stream, info)| self.fragility(&**stream, info));
        self.replica
            .monitor
            .warn("replicas", fragile.filter(|_| self.settings.layout.holds_events));
        self.replica.monitor.warn("unserved", self.unserved());
        if is_suspect {
            self.replica.catch_up().await.map_err(Health::Unavailable)?;
        }
        self.memberships.withdraw_from_left().await.map_err(Health::Unavailable)
    }

    /// Nothing else shows a subscriber that was dropped by a replica which had lost its data folder.
    fn unserved(&self) -> Option<Warning> {
        let (id, _) = self.unserved_since(ago(UNSERVED_NOTICE)).filter(|_| {
            self.opened.elapsed() > UNSERVED_NOTICE && self.settings.layout.holds_events
        })?;
        Some(Warning::new(
            WarningKind::Fragile,
            format!(
                "no replica serves {id}, so its backlog stays on the server, and is given up after a week"
            ),
            "declare it again, and then remove or delete it",
        ))
    }

    /// A subscriber that no replica has served since before `limit`, with the time at which that began.
    fn unserved_since(&self, limit: Timestamp) -> Option<(SubscriberId, Timestamp)> {
        self.replica.view().state.subscribers.iter().find_map(|(id, subscriber)| {
            Some((id.clone(), subscriber.unserved_since.filter(|since| *since < limit)?))
        })
    }

    fn fragility(&self, stream: &dyn Stream, info: &Info) -> Option<Warning> {
        let (name, server) = (stream.name(), self.settings.streams.server());
        let (cause, next) = match info {
            Info { is_volatile: true, .. } => (
                format!(
                    "the stream {name} is in memory, so it ends when its {server} servers stop"
                ),
                "use file storage for events that matter",
            ),
            Info { replicas: ..2, .. } => (
                format!(
                    "the stream {name} has one replica, so a power failure or the loss of its {server} server can lose events that got 202"
                ),
                "give its streams three replicas, on a cluster",
            ),
            _ => return None,
        };
        Some(Warning::new(WarningKind::Fragile, cause, next))
    }

    pub async fn trim(&self) -> Result<(), LogError> {
        self.partitions.iter().for_each(|partition| partition.trim_caches());
        if !self.is_healthy() {
            // A server whose disk is full takes no writes, but still deletes a stream.
            let _ = self.drop_previous_streams().await;
            return Ok(());
        }
        let events = self.trim_events(false).await;
        self.forget_abandoned().await?;
        self.dead_letters.trim().await.and(events)
    }

    /// The partition's lowest offset that some subscriber has not settled.
    fn floor(&self, partition: Partition, log: &PartitionLog, needs_room: bool) -> Offset {
        let ids = Vec::from_iter(self.replica.view().state.subscribers.keys().cloned());
        let floor = |id| match needs_room {
            true => self.memberships.floor(id, partition),
            // Otherwise only stored progress counts, so that a crash finds no event missing.
            false => Some(self.replica.view().state.slot(id, partition)?.state.resume(0).floor()),
        };
        ids.iter().filter_map(floor).fold(log.known().end, Offset::min)
    }

    async fn drop_previous_streams(&self) -> Result<(), LogError> {
        let (time, mut drops) = (ago(self.settings.retention_of_settled()), Vec::new());
        for ((partition, log), rotating) in self.numbered().zip(&self.rotating) {
            drops.push(rotating.drop_previous(self.floor(partition, log, false), time));
        }
        all_applied(drops).await
    }

    /// Moves on from each stream whose first event is settled and older than the retention. The stream goes once
    /// that holds for all of it, so no settled event stays much longer than twice the retention.
    async fn rotate(&self) -> Result<(), LogError> {
        let time = ago(self.settings.retention_of_settled());
        for ((partition, log), rotating) in self.numbered().zip(&self.rotating) {
            let Rotation { current, phase: Phase::Open, previous: None } = rotating.rotation()
            else {
                continue;
            };
            // Until the next probe, the start may still be that of a stream which was just deleted.
            let settled = current.base..self.floor(partition, log, false);
            if settled.contains(&log.known().start) && log.begins_before(time).await? {
                rotating.announce(current).await?;
            }
        }
        Ok(())
    }

    /// Drops the settled events that are older than the retention, or with `needs_room` all of them.
    pub async fn trim_events(&self, needs_room: bool) -> Result<(), LogError> {
        if !self.settings.streams.can_drop() {
            self.drop_previous_streams().await?;
            return self.rotate().await;
        }
        let retention = self.settings.retention_of_settled();
        for (partition, log) in self.numbered() {
            let (known, mut below) = (log.known(), self.floor(partition, log, needs_room));
            if below <= known.start {
                continue;
            }
            if !needs_room {
                // A search takes many requests, so it waits until there is a fair amount to drop.
                if !log.begins_before(ago(retention + retention / 10)).await? {
                    continue;
                }
                below = below.min(log.offset_at(ago(retention)).await?);
            }
            log.stream.drop_below(below).await?;
            log.learn(&(below..below));
        }
        Ok(())
    }

    async fn forget_abandoned(&self) -> Result<(), LogError> {
        let abandoned = self.unserved_since(ago(ABANDONED_AFTER));
        if let Some((id, unserved_since)) =
            abandoned.filter(|_| self.opened.elapsed() > RETURN_TIME)
        {
            self.replica.submit(&[Operation::Forget { id, unserved_since }]).await?;
        }
        Ok(())
    }
}

fn ago(time: Duration) -> Timestamp {
    Timestamp::now().checked_sub(time).unwrap_or(Timestamp::MIN)
}

impl Drop for Open {
    fn drop(&mut self) {
        self.stop();
    }
}
