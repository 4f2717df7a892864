//! The subscribers that this process serves. Each has a task that tells it which partitions it gains
//! and loses, and its writes carry the epoch of the grant under which it works.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use leat_platform::{Backoff, vital};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::operation::{Change, Operation};
use super::replica::{Replica, all_applied};
use crate::{
    Checkpoint, LogError, Offset, Ownership, Parked, ParkedFrom, Partition, Progress, ResumeState,
    SubscriberId,
};

/// The most deliveries that a subscriber can have parked in one partition. Their offsets must fit in
/// one message when they are all released at once.
const PARKED_LIMIT: usize = 50_000;
/// How long a partition that has to move waits for its last checkpoint.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Memberships {
    replica: Arc<Replica>,
    served: Mutex<HashMap<SubscriberId, Served>>,
}

#[derive(Debug, Default)]
struct Served {
    held: BTreeMap<Partition, Held>,
    task: Option<AbortOnDropHandle<()>>,
}

#[derive(Debug)]
struct Held {
    epoch: u64,
    progress: Progress,
    saved: Progress,
    /// The parked deliveries that are settled, though the state still lists them.
    released: BTreeSet<Offset>,
}

impl Memberships {
    pub fn new(replica: Arc<Replica>) -> Arc<Self> {
        Arc::new(Self { replica, served: Mutex::default() })
    }

    /// Returns `None` if the subscriber is new and `starts` is empty.
    pub async fn join(
        self: &Arc<Self>,
        id: &SubscriberId,
        starts: Vec<Offset>,
        filter_history: Option<String>,
    ) -> Result<Option<mpsc::Receiver<Ownership>>, LogError> {
        self.served.lock().entry(id.clone()).or_default().task = None;
        let serve = Operation::Serve { id: id.clone(), starts, filter_history };
        let serving = async {
            self.save_all(Some(id)).await?;
            self.replica.submit(&[serve]).await
        };
        let serving = serving.await;
        if serving != Ok(true) {
            self.served.lock().remove(id);
            return serving.map(|_| None);
        }
        let (sender, ownership) = mpsc::channel(1);
        let mut served = self.served.lock();
        let task = vital::spawn(self.clone().keep_assigned(id.clone(), sender));
        served.insert(
            id.clone(),
            Served { held: BTreeMap::new(), task: Some(AbortOnDropHandle::new(task)) },
        );
        Ok(Some(ownership))
    }

    pub async fn leave(&self, id: &SubscriberId, deletes: bool) -> Result<(), LogError> {
        let saved = self.save_all(Some(id));
        self.served.lock().remove(id);
        let left = self.replica.submit(&[Operation::Withdraw { id: id.clone(), deletes }]);
        tokio::join!(saved, left).1.map(drop)
    }

    pub async fn leave_all(&self) -> Result<(), LogError> {
        let saved = self.save_all(None);
        self.stop();
        tokio::join!(saved, self.replica.submit(&[Operation::Leave])).0
    }

    pub fn stop(&self) {
        self.served.lock().clear();
    }

    /// Withdraws from the subscribers that were left while the server was away. Their partitions
    /// would otherwise stay with this member, which no longer delivers for them.
    pub async fn withdraw_from_left(&self) -> Result<(), LogError> {
        let submitted = {
            let (served, view) = (self.served.lock(), self.replica.view());
            let left = view.state.subscribers.iter().filter(|(id, subscriber)| {
                !served.contains_key(*id) && subscriber.members.contains(&self.replica.member)
            });
            let withdraw =
                |id: &SubscriberId| Operation::Withdraw { id: id.clone(), deletes: false };
            Vec::from_iter(left.map(|(id, _)| self.replica.submit(&[withdraw(id)])))
        };
        all_applied(submitted).await
    }

    /// Notes progress, which the next [`save_all`](Self::save_all) or [`change`](Self::change) stores.
    pub fn note(&self, partition: Partition, all: Vec<Checkpoint>) {
        let mut served = self.served.lock();
        for Checkpoint { subscriber, progress, released } in all {
            if let Some(held) =
                served.get_mut(&subscriber).and_then(|one| one.held.get_mut(&partition))
            {
                held.progress = progress;
                held.released.extend(released);
            }
        }
    }

    /// Queues the unsaved progress of one subscriber or of all, at once.
    pub fn save_all(
        &self,
        only: Option<&SubscriberId>,
    ) -> impl Future<Output = Result<(), LogError>> + use<'_> {
        let served = self.served.lock();
        let chosen: Vec<_> = match only {
            Some(id) => served.get_key_value(id).into_iter().collect(),
            None => served.iter().collect(),
        };
        let mut saves = Vec::new();
        for (id, one) in chosen {
            let unsaved = one.held.iter().filter(|(_, held)| held.is_unsaved());
            saves.extend(unsaved.map(|(partition, held)| self.submit(id, *partition, held, None)));
        }
        all_applied(saves)
    }

    /// Stores a change together with the progress so far. It fails if the partition has moved on.
    pub async fn change(
        &self,
        id: &SubscriberId,
        partition: Partition,
        change: Change,
    ) -> Result<(), LogError> {
        match self.try_change(id, partition, Some(change)).await? {
            true => Ok(()),
            false => Err(LogError::new(format!(
                "{id} has lost the partition {partition} to another replica"
            ))),
        }
    }

    /// Reads the parked deliveries, less those whose release is not stored yet.
    pub fn parked(
        &self,
        id: &SubscriberId,
        partition: Partition,
        from: ParkedFrom,
        max: usize,
    ) -> Vec<(Offset, Parked)> {
        let (served, view, none) = (self.served.lock(), self.replica.view(), BTreeSet::new());
        let held = served.get(id).and_then(|one| one.held.get(&partition));
        let released = held.map_or(&none, |held| &held.released);
        let Some(slot) = view.state.slot(id, partition) else { return Vec::new() };
        let all = slot.state.parked.page(from, max.saturating_add(released.len()));
        all.into_iter().filter(|(offset, _)| !released.contains(offset)).take(max).collect()
    }

    /// The subscriber's lowest unsettled offset, by what it has done here even if that is not stored.
    /// A server that is full stores nothing until events have been dropped.
    pub fn floor(&self, id: &SubscriberId, partition: Partition) -> Option<Offset> {
        let Progress { next, in_flight } = self.resume(id, partition)?.progress;
        let parked = self.parked(id, partition, ParkedFrom::Offset(Offset::ZERO), 1);
        Some(
            in_flight
                .into_iter()
                .chain(parked.first().map(|(offset, _)| *offset))
                .fold(next, Offset::min),
        )
    }

    /// Counts what the subscribers that hold the partition here have lost with those offsets.
    pub async fn note_trimmed(
        &self,
        partition: Partition,
        offsets: Range<Offset>,
    ) -> Result<(), LogError> {
        let holders = Vec::from_iter(self.served.lock().keys().cloned());
        let has_lost =
            |id: &&SubscriberId| self.floor(id, partition).is_some_and(|floor| floor < offsets.end);
        let count = |id| self.try_change(id, partition, Some(Change::Trimmed(offsets.clone())));
        let counts: Vec<_> = holders.iter().filter(has_lost).map(count).collect();
        all_applied(counts).await
    }

    /// The subscriber's state in the partition, with the progress that is not stored yet.
    pub fn resume(&self, id: &SubscriberId, partition: Partition) -> Option<ResumeState> {
        let (served, view) = (self.served.lock(), self.replica.view());
        let slot = view.state.slot(id, partition)?;
        let mut resume = slot.state.resume(PARKED_LIMIT);
        if let Some(held) = served.get(id).and_then(|one| one.held.get(&partition))
            && slot.grant.as_ref().is_some_and(|(_, epoch)| *epoch == held.epoch)
        {
            resume.progress = held.progress.clone();
            resume.progress.in_flight.retain(|offset| !slot.state.parked.contains_key(offset));
        }
        Some(resume)
    }

    async fn try_change(
        &self,
        id: &SubscriberId,
        partition: Partition,
        change: Option<Change>,
    ) -> Result<bool, LogError> {
        let submitted = {
            let served = self.served.lock();
            let held = served.get(id).and_then(|one| one.held.get(&partition));
            held.map(|held| self.submit(id, partition, held, change))
        };
        match submitted {
            Some(submitted) => submitted.await,
            None => Ok(false),
        }
    }

    /// The caller holds the lock on `served`, which keeps one partition's checkpoints in order.
    fn submit(
        &self,
        id: &SubscriberId,
        partition: Partition,
        held: &Held,
        change: Option<Change>,
    ) -> impl Future<Output = Result<bool, LogError>> + use<'_> {
        let (id, epoch, progress) = (id.clone(), held.epoch, held.progress.clone());
        let released = Vec::from_iter(held.released.iter().copied());
        let unsaved = held
            .is_unsaved()
            .then(|| Change::Progress { progress: progress.clone(), released: released.clone() });
        let as_owner = |change| Operation::AsOwner { id: id.clone(), partition, epoch, change };
        let submitted =
            self.replica.submit(&Vec::from_iter(unsaved.into_iter().chain(change).map(as_owner)));
        async move {
            let has_counted = submitted.await?;
            let mut served = self.served.lock();
            let held = served.get_mut(&id).and_then(|one| one.held.get_mut(&partition));
            if let Some(held) = held.filter(|held| held.epoch == epoch) {
                held.saved = progress;
                released.iter().for_each(|offset| _ = held.released.remove(offset));
            }
            Ok(has_counted)
        }
    }

    async fn keep_assigned(self: Arc<Self>, id: SubscriberId, sender: mpsc::Sender<Ownership>) {
        let (mut epochs, mut backoff) = (self.replica.epoch.subscribe(), Backoff::default());
        let mut assignment = Assignment { sender, is_complete: false, floors: Vec::new() };
        loop {
            epochs.mark_unchanged();
            match self.follow_grants(&id, &mut assignment).await {
                Ok(()) => {
                    backoff.reset();
                    let _ = epochs.changed().await;
                }
                Err(_) => backoff.wait().await,
            }
        }
    }

    /// Brings what the subscriber holds in line with the state.
    async fn follow_grants(
        &self,
        id: &SubscriberId,
        assignment: &mut Assignment,
    ) -> Result<(), LogError> {
        let (member, mut grants, mut is_served) = (&self.replica.member, Vec::new(), false);
        {
            let state = &self.replica.view().state;
            if let Some(subscriber) = state.subscribers.get(id) {
                is_served = subscriber.members.contains(member);
                assignment.floors.clear();
                for (number, slot) in subscriber.slots.iter().enumerate() {
                    let own = slot
                        .grant
                        .as_ref()
                        .filter(|(owner, _)| owner == member)
                        .map(|(_, epoch)| *epoch);
                    grants.push((own, subscriber.rightful_owner(number, state.id) == Some(member)));
                    assignment.floors.push(slot.state.resume(PARKED_LIMIT).floor());
                }
            }
        }
        grants.resize(assignment.floors.len(), (None, false));
        let partitions = || (0..).map(Partition::new).zip(grants.iter().copied());
        let held_epoch = |partition| Some(self.served.lock().get(id)?.held.get(&partition)?.epoch);
        let is_settled = |(own, is_rightful): (Option<u64>, bool)| own.is_some() == is_rightful;
        let is_complete = is_served && grants.iter().copied().all(is_settled);
        if !is_complete || partitions().any(|(partition, (own, _))| held_epoch(partition) != own) {
            assignment.set_complete(false).await;
        }
        for (partition, (own, is_rightful)) in partitions() {
            let kept = own.filter(|_| is_rightful);
            if held_epoch(partition).is_some_and(|epoch| Some(epoch) != kept) {
                let (last, checkpoint) = oneshot::channel();
                let _ = assignment.sender.send(Ownership::Lost(partition, last)).await;
                if let Ok(Ok(checkpoint)) = timeout(HANDOVER_TIMEOUT, checkpoint).await {
                    self.note(partition, vec![checkpoint]);
                }
                let saved = self.try_change(id, partition, None).await;
                self.served.lock().get_mut(id).map(|one| one.held.remove(&partition));
                saved?;
            }
            match own {
                Some(epoch) if !is_rightful => {
                    let release = Operation::AsOwner {
                        id: id.clone(),
                        partition,
                        epoch,
                        change: Change::Release,
                    };
                    self.replica.submit(&[release]).await?;
                }
                Some(epoch) if held_epoch(partition).is_none() => {
                    if let Some(resume) = self.hold(id, partition, epoch) {
                        let _ = assignment.sender.send(Ownership::Gained(partition, resume)).await;
                    }
                }
                _ => {}
            }
        }
        assignment.set_complete(is_complete).await;
        if !is_served {
            // The others took this member for dead, and may even have deleted the subscriber since.
            let starts = assignment.floors.clone();
            self.replica
                .submit(&[Operation::Serve { id: id.clone(), starts, filter_history: None }])
                .await?;
        }
        Ok(())
    }

    fn hold(&self, id: &SubscriberId, partition: Partition, epoch: u64) -> Option<ResumeState> {
        let resume = self.resume(id, partition)?;
        let (progress, saved) = (resume.progress.clone(), resume.progress.clone());
        let held = Held { epoch, progress, saved, released: BTreeSet::new() };
        self.served.lock().get_mut(id)?.held.insert(partition, held);
        Some(resume)
    }
}

impl Held {
    fn is_unsaved(&self) -> bool {
        self.progress != self.saved || !self.released.is_empty()
    }
}

/// What a subscriber's task remembers.
struct Assignment {
    sender: mpsc::Sender<Ownership>,
    /// What the subscriber was last told.
    is_complete: bool,
    /// The subscriber's lowest unsettled offset in each partition, when the state last had it.
    floors: Vec<Offset>,
}

impl Assignment {
    async fn set_complete(&mut self, is_complete: bool) {
        if std::mem::replace(&mut self.is_complete, is_complete) != is_complete {
            let news = if is_complete { Ownership::Complete } else { Ownership::Incomplete };
            let _ = self.sender.send(news).await;
        }
    }
}
