//! The tasks around one partition: its shared reader, the readers of subscribers that are behind,
//! and its checkpoints.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use leat_channel::{
    Checkpoint, Log, LogError, Offset, Page, Partition, Position, ResumeState, SubscriberId,
};
use leat_dispatcher::{PartitionDispatcher, Subscriber};
use leat_filter::Filter;
use leat_platform::metrics::Counter;
use leat_platform::{Backoff, LogThrottle};
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};
use tokio::task::yield_now;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::cursors::{Cursor, Cursors};
use super::filter_history::{FilterChange, FilterHistory, WantedFilters};
use super::succession::Successions;
use crate::SubscribeError;

pub(crate) const PAGE_RECORDS: usize = 256;
/// A crash repeats the deliveries of about this long.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);
const SUCCESSION_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(crate) struct PartitionReader {
    log: Arc<dyn Log>,
    channel: String,
    pub partition: Partition,
    unmatched: Arc<Counter>,
    judging: Arc<RwLock<()>>,
    seats: Mutex<Cursors>,
    progressed: Arc<Notify>,
    /// Keeps checkpoints in order.
    checkpointing: tokio::sync::Mutex<()>,
    /// One page is read at a time for those that are behind, and serves all that it can.
    catching_up: tokio::sync::Mutex<()>,
    troubles: LogThrottle,
    halted: CancellationToken,
}

impl PartitionReader {
    pub(super) fn start(
        log: Arc<dyn Log>,
        channel: String,
        start: Position,
        unmatched: Arc<Counter>,
        judging: Arc<RwLock<()>>,
        successions: Arc<Successions>,
        halted: CancellationToken,
    ) -> Arc<Self> {
        let feed = Arc::new(Self {
            log,
            channel,
            partition: start.partition,
            unmatched,
            judging,
            seats: Mutex::new(Cursors::new(start.offset, successions)),
            progressed: Arc::default(),
            checkpointing: tokio::sync::Mutex::default(),
            catching_up: tokio::sync::Mutex::default(),
            troubles: LogThrottle::default(),
            halted: halted.clone(),
        });
        tokio::spawn(halted.clone().run_until_cancelled_owned(feed.clone().follow()));
        tokio::spawn(halted.run_until_cancelled_owned(feed.clone().keep_saving()));
        feed
    }

    /// Starts a subscriber's lane, unless the feed has ended. No filter changes below `floor`.
    pub(super) fn seat(
        self: &Arc<Self>,
        subscriber: &Arc<Subscriber>,
        resume: ResumeState,
        choice: &WantedFilters,
        floor: Offset,
    ) -> bool {
        let (id, next, is_shared) = (subscriber.id(), resume.progress.next, self.log.is_shared());
        let rules = FilterHistory::read(&resume, &choice.first);
        let is_saved = resume.rules.as_ref() == Some(&rules.to_stored());
        let changes = choice.missing_from(&rules, self.partition, floor.max(next));
        let mut seats = self.seats.lock();
        if self.halted.is_cancelled() {
            return false;
        }
        let saved_next = if is_shared { resume.floor() } else { next };
        let lane = PartitionDispatcher::start(
            subscriber.clone(),
            self.partition,
            resume,
            self.progressed.clone(),
        );
        let mut seat = Cursor {
            subscriber: subscriber.clone(),
            lane: Arc::new(lane),
            saved_rules: is_saved.then(|| rules.clone()),
            rules,
            saved_next,
            offered: next,
            ceiling: None,
            catching_up: Some(self.catch_up(id)),
        };
        for (offset, change) in changes {
            // A refusal comes up again when the subscriber is saved.
            let _ = seat.change_filter(change, offset, is_shared);
        }
        seats.insert(id.clone(), seat);
        true
    }

    /// Ends the feed if it has no seat, and says whether it did.
    pub(super) fn end_if_idle(&self) -> bool {
        let seats = self.seats.lock();
        if seats.is_empty() {
            self.halted.cancel();
        }
        seats.is_empty()
    }

    /// Ends a subscriber's lane, and returns how far it came.
    pub(super) async fn unseat(&self, id: &SubscriberId) -> Option<Checkpoint> {
        let _in_order = self.checkpointing.lock().await;
        let (seat, head) = {
            let mut seats = self.seats.lock();
            (seats.remove(id)?, seats.head)
        };
        seat.lane.abandon();
        seat.lane.stopped().await;
        Some(seat.checkpoint(head))
    }

    /// Gives the subscriber a new filter in memory, unless it has that one.
    pub(super) fn change_filter(
        self: &Arc<Self>,
        id: &SubscriberId,
        change: &FilterChange,
    ) -> Result<(), SubscribeError> {
        let mut seats = self.seats.lock();
        let head = seats.head;
        if let Some(seat) = seats.get_mut(id).filter(|seat| *seat.rules.current() != change.filter)
        {
            seat.offered = seat.unread(head);
            let offset = change.offset_in(self.partition);
            seat.change_filter(change, offset, self.log.is_shared())?;
            seat.catching_up.get_or_insert_with(|| self.catch_up(id));
            seats.reindex();
        }
        Ok(())
    }

    pub(super) async fn save_filter_history(&self, id: &SubscriberId) -> Result<(), LogError> {
        let unsaved = self.seats.lock().get_mut(id).and_then(|seat| {
            let is_due = seat.ceiling.is_none() && seat.saved_rules.as_ref() != Some(&seat.rules);
            is_due.then(|| {
                // A history that the log had no room for shrinks as the backlog drains.
                seat.rules.forget_below(seat.saved_next);
                seat.rules.clone()
            })
        });
        if let Some(rules) = unsaved {
            self.log.save_filter_history(id, self.partition, rules.to_stored()).await?;
            if let Some(seat) = self.seats.lock().get_mut(id) {
                seat.saved_rules = Some(rules);
            }
        }
        Ok(())
    }

    /// Whether the log has the subscriber's rules up to `filter`. True if it has no seat here.
    pub(super) fn has_saved(&self, id: &SubscriberId, filter: &Arc<Filter>) -> bool {
        self.seats.lock().get(id).is_none_or(|seat| {
            seat.rules.current() == filter && seat.saved_rules.as_ref() == Some(&seat.rules)
        })
    }

    async fn end(&self) -> Result<Offset, LogError> {
        self.log.end(self.partition).await
    }

    /// `left` says which of a lane's records count.
    pub async fn is_drained(
        &self,
        id: &SubscriberId,
        left: fn(&PartitionDispatcher) -> usize,
    ) -> Result<bool, LogError> {
        let end = self.end().await?;
        let seats = self.seats.lock();
        Ok(seats.get(id).is_none_or(|seat| {
            let is_closed = **seat.rules.current() == Filter::NOTHING;
            let last = if is_closed { seat.rules.since() } else { end };
            left(&seat.lane) == 0 && seat.unread(seats.head) >= last
        }))
    }

    /// How far the subscriber has come, if it has a seat here.
    pub fn snapshot(
        &self,
        id: &SubscriberId,
    ) -> Option<(Checkpoint, BTreeSet<Offset>, FilterHistory)> {
        let seats = self.seats.lock();
        seats
            .get(id)
            .map(|seat| (seat.checkpoint(seats.head), seat.lane.following(), seat.rules.clone()))
    }

    pub async fn checkpoint(&self) -> Result<(), LogError> {
        let _in_order = self.checkpointing.lock().await;
        let is_shared = self.log.is_shared();
        let (all, saved): (Vec<Checkpoint>, Vec<_>) = {
            let seats = self.seats.lock();
            let snapshot = |seat: &Cursor| {
                let checkpoint = seat.checkpoint(seats.head);
                let next = seat.never_read_again(&checkpoint.progress, is_shared);
                let summary = (checkpoint.subscriber.clone(), next, checkpoint.released.len());
                (checkpoint, summary)
            };
            seats.iter().map(snapshot).unzip()
        };
        self.log.checkpoint(self.partition, all).await?;
        let mut seats = self.seats.lock();
        for (id, next, released) in saved {
            if let Some(seat) = seats.get_mut(&id) {
                seat.saved_next = next;
                seat.lane.checkpoint_saved(released);
            }
        }
        Ok(())
    }

    pub async fn finish_deliveries(&self) {
        self.end_lanes(PartitionDispatcher::stop).await;
    }

    pub async fn finish_deliveries_of(&self, id: &SubscriberId) {
        let lane = self.seats.lock().get(id).map(|seat| seat.lane.clone());
        if let Some(lane) = lane {
            lane.stop();
            lane.stopped().await;
        }
    }

    pub(super) async fn end_lanes(&self, end: fn(&PartitionDispatcher)) {
        let lanes: Vec<_> = self.seats.lock().iter().map(|seat| seat.lane.clone()).collect();
        lanes.iter().for_each(|lane| end(lane));
        join_all(lanes.iter().map(|lane| lane.stopped())).await;
    }

    async fn follow(self: Arc<Self>) {
        loop {
            let head = self.seats.lock().head;
            self.log.wait_for(self.at(head)).await;
            let page = self.read(head).await;
            let judging = self.judging.read().await;
            self.unmatched.add(self.seats.lock().route(&page, |id| self.catch_up(id)));
            drop(judging);
            self.progressed.notify_one();
            // Lanes get a turn before the next page, so a burst does not push them out.
            yield_now().await;
        }
    }

    fn catch_up(self: &Arc<Self>, id: &SubscriberId) -> AbortOnDropHandle<()> {
        let (feed, id) = (self.clone(), id.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            feed.halted.run_until_cancelled(feed.read_until_rejoined(&id)).await;
        }))
    }

    async fn read_until_rejoined(&self, id: &SubscriberId) {
        while let Some((lane, from)) = self.rejoin_or_locate(id).await {
            lane.room().await;
            self.log.wait_for(self.at(from)).await;
            if self.predecessor(id).is_some() {
                tokio::time::sleep(SUCCESSION_POLL_INTERVAL).await;
                continue;
            }
            let turn = self.catching_up.lock().await;
            let start = {
                let seats = self.seats.lock();
                // Another's turn may have brought it further, or filled its lane.
                let own =
                    seats.get(id).filter(|seat| seat.lane.has_room() && !seats.may_follow(seat));
                own.map(|seat| seats.meeting_point(seat.offered))
            };
            if let Some(start) = start {
                let page = self.read(start).await;
                let _judging = self.judging.read().await;
                self.seats.lock().catch_up(start, &page);
            }
            drop(turn);
            self.progressed.notify_one();
            yield_now().await;
        }
    }

    /// Where the subscriber reads next, unless it can go back to the shared reader.
    async fn rejoin_or_locate(
        &self,
        id: &SubscriberId,
    ) -> Option<(Arc<PartitionDispatcher>, Offset)> {
        // Half an edit could show it as free to go on.
        let _judging = self.judging.read().await;
        let mut seats = self.seats.lock();
        let may_follow = seats.may_follow(seats.get(id)?);
        let seat = seats.get_mut(id)?;
        if may_follow {
            seat.catching_up = None;
            return None;
        }
        Some((seat.lane.clone(), seat.offered))
    }

    /// The subscriber that has to deliver earlier events before this one reads on.
    pub fn predecessor(&self, id: &SubscriberId) -> Option<SubscriberId> {
        let seats = self.seats.lock();
        let seat = seats.get(id).filter(|seat| seat.catching_up.is_some())?;
        seats.barrier(seat).filter(|(offset, _)| *offset <= seat.offered).map(|(_, other)| other)
    }

    async fn read(&self, from: Offset) -> Page {
        let mut backoff = None;
        loop {
            match self.log.read(self.at(from), PAGE_RECORDS).await {
                Ok(page) => return page,
                Err(error) => self.report("read events", &error),
            }
            backoff.get_or_insert_with(Backoff::default).wait().await;
        }
    }

    async fn keep_saving(self: Arc<Self>) {
        loop {
            self.progressed.notified().await;
            tokio::time::sleep(CHECKPOINT_INTERVAL).await;
            if let Err(error) = self.checkpoint().await {
                self.report("save progress", &error);
                self.progressed.notify_one();
            }
        }
    }

    fn at(&self, offset: Offset) -> Position {
        Position { partition: self.partition, offset }
    }

    pub(super) fn report(&self, action: &'static str, error: &dyn std::error::Error) {
        let (channel, error) = (self.channel.clone(), error.to_string());
        self.troubles.log(move |times| {
            tracing::error!(channel, error, times, "cannot {action}");
        });
    }
}
