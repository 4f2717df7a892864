//! The tasks around one partition: its shared reader, the readers of subscribers that are behind,
//! and its checkpoints.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use leat_channel::{
    Checkpoint, Log, LogError, Offset, Page, Partition, Position, ResumeState, SubscriberId,
};
use leat_dispatcher::{DispatcherSnapshot, PartitionDispatcher, Subscriber};
use leat_filter::Filter;
use leat_platform::metrics::Counter;
use leat_platform::vital;
use leat_platform::{Backoff, LogThrottle};
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};
use tokio::task::yield_now;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::cursor::Cursor;
use super::cursors::Cursors;
use super::filter_history::{FilterChange, FilterHistory, WantedFilters};
use super::matching::Filters;
use super::state_writer::StateWriter;
use super::succession::Successions;
use crate::SubscribeError;
use crate::ticks::until_next_tick;

pub(crate) const PAGE_RECORDS: usize = 256;
/// After a crash, the deliveries of about this much time are repeated.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);
const SUCCESSION_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(crate) struct PartitionReader {
    log: Arc<dyn Log>,
    state: StateWriter,
    channel: String,
    /// Whether another replica may still want a subscriber that drains here.
    others_may_differ: bool,
    pub partition: Partition,
    unmatched: Arc<Counter>,
    filtering: Arc<RwLock<()>>,
    cursors: Mutex<Cursors>,
    progressed: Arc<Notify>,
    /// Keeps checkpoints in order.
    checkpointing: tokio::sync::Mutex<()>,
    /// This lock lets one page at a time be read for the subscribers that are behind. Each page
    /// serves as many of them as it can.
    catching_up: tokio::sync::Mutex<()>,
    error_log: LogThrottle,
    /// Why the last read failed, until one succeeds.
    read_error: Mutex<Option<LogError>>,
    halted: CancellationToken,
}

impl PartitionReader {
    pub(super) fn start(
        (log, state, has_common_rules): (Arc<dyn Log>, StateWriter, bool),
        channel: String,
        start: Position,
        unmatched: Arc<Counter>,
        filtering: Arc<RwLock<()>>,
        successions: Arc<Successions>,
        halted: CancellationToken,
    ) -> Arc<Self> {
        let reader = Arc::new(Self {
            others_may_differ: log.is_shared() && !has_common_rules,
            log,
            state,
            channel,
            partition: start.partition,
            unmatched,
            filtering,
            cursors: Mutex::new(Cursors::new(start.offset, successions)),
            progressed: Arc::default(),
            checkpointing: tokio::sync::Mutex::default(),
            catching_up: tokio::sync::Mutex::default(),
            error_log: LogThrottle::default(),
            read_error: Mutex::default(),
            halted: halted.clone(),
        });
        vital::spawn(halted.clone().run_until_cancelled_owned(reader.clone().follow()));
        vital::spawn(halted.run_until_cancelled_owned(reader.clone().keep_saving()));
        reader
    }

    /// Adds a cursor for the subscriber and starts its dispatcher. No filter change takes effect
    /// below `floor`. Returns false if this reader has already ended.
    pub(super) fn add_cursor(
        self: &Arc<Self>,
        subscriber: &Arc<Subscriber>,
        resume: ResumeState,
        wanted_filters: &WantedFilters,
        floor: Offset,
    ) -> bool {
        let (id, next, is_shared) = (subscriber.id(), resume.progress.next, self.log.is_shared());
        let history = FilterHistory::read(&resume, &wanted_filters.first);
        let is_saved = resume.filter_history.as_ref() == Some(&history.to_stored());
        let changes = wanted_filters.missing_from(&history, self.partition, floor.max(next));
        let mut cursors = self.cursors.lock();
        if self.halted.is_cancelled() {
            return false;
        }
        let saved_next = if is_shared { resume.floor() } else { next };
        let dispatcher = PartitionDispatcher::start(
            subscriber.clone(),
            self.partition,
            resume,
            self.progressed.clone(),
        );
        let mut cursor = Cursor {
            subscriber: subscriber.clone(),
            dispatcher: Arc::new(dispatcher),
            saved_history: is_saved.then(|| history.clone()),
            history,
            saved_next,
            offered: next,
            ceiling: None,
            catching_up: Some(self.catch_up(id)),
        };
        for (offset, change) in changes {
            // If the change is refused, the error is reported when the subscription is saved.
            let _ = cursor.change_filter(change, offset, self.others_may_differ);
        }
        cursors.insert(id.clone(), cursor);
        true
    }

    /// Ends this reader if it has no cursors, and returns whether it did.
    pub(super) fn end_if_idle(&self) -> bool {
        let cursors = self.cursors.lock();
        if cursors.is_empty() {
            self.halted.cancel();
        }
        cursors.is_empty()
    }

    /// Removes a subscriber's cursor, ends its dispatcher, and returns its last checkpoint.
    pub(super) async fn remove_cursor(&self, id: &SubscriberId) -> Option<Checkpoint> {
        let _in_order = self.checkpointing.lock().await;
        let (cursor, head) = {
            let mut cursors = self.cursors.lock();
            (cursors.remove(id)?, cursors.head)
        };
        cursor.dispatcher.abandon();
        cursor.dispatcher.stopped().await;
        Some(cursor.checkpoint(head))
    }

    /// Gives the subscriber a new filter in memory, unless that is already its current filter.
    pub(super) fn change_filter(
        self: &Arc<Self>,
        id: &SubscriberId,
        change: &FilterChange,
    ) -> Result<(), SubscribeError> {
        let mut cursors = self.cursors.lock();
        let head = cursors.head;
        if let Some(cursor) =
            cursors.get_mut(id).filter(|cursor| *cursor.history.current() != change.filter)
        {
            cursor.offered = cursor.unread(head);
            // A partition that came back during the edit has no position in it.
            let offset = Some(change.offset_in(self.partition)).filter(|at| *at != Offset::MAX);
            let offset = offset.unwrap_or(cursor.offered);
            cursor.change_filter(change, offset, self.others_may_differ)?;
            cursor.catching_up.get_or_insert_with(|| self.catch_up(id));
            cursors.reindex();
        }
        Ok(())
    }

    pub(super) async fn save_filter_history(&self, id: &SubscriberId) -> Result<(), LogError> {
        let unsaved = self.cursors.lock().get_mut(id).and_then(|cursor| {
            let is_due =
                cursor.ceiling.is_none() && cursor.saved_history.as_ref() != Some(&cursor.history);
            is_due.then(|| {
                // A history that the log had no room for shrinks as the backlog drains.
                cursor.history.forget_below(cursor.saved_next);
                cursor.history.clone()
            })
        });
        if let Some(history) = unsaved {
            self.state.save_filter_history(id, self.partition, &history).await?;
            if let Some(cursor) = self.cursors.lock().get_mut(id) {
                cursor.saved_history = Some(history);
            }
        }
        Ok(())
    }

    /// Whether the log has the subscriber's filter history up to `filter`. It is true if the
    /// subscriber has no cursor here.
    pub(super) fn has_saved(&self, id: &SubscriberId, filter: &Arc<Filter>) -> bool {
        self.cursors.lock().get(id).is_none_or(|cursor| {
            cursor.history.current() == filter
                && cursor.saved_history.as_ref() == Some(&cursor.history)
        })
    }

    async fn end(&self) -> Result<Offset, LogError> {
        self.log.end(self.partition).await
    }

    /// Whether the subscriber has read all its records in this partition and has none left to
    /// deliver. `left` counts the dispatcher's records that are to be waited for.
    pub async fn is_drained(
        &self,
        id: &SubscriberId,
        left: fn(&PartitionDispatcher) -> usize,
    ) -> Result<bool, LogError> {
        let end = self.end().await?;
        let cursors = self.cursors.lock();
        Ok(cursors.get(id).is_none_or(|cursor| {
            let is_closed = **cursor.history.current() == Filter::NOTHING;
            let last = if is_closed { cursor.history.since() } else { end };
            left(&cursor.dispatcher) == 0 && cursor.unread(cursors.head) >= last
        }))
    }

    /// Returns the state of the subscriber's dispatcher and its filter history, if it has a cursor
    /// here.
    pub fn snapshot(&self, id: &SubscriberId) -> Option<(DispatcherSnapshot, FilterHistory)> {
        let cursors = self.cursors.lock();
        cursors.get(id).map(|cursor| (cursor.snapshot(cursors.head), cursor.history.clone()))
    }

    pub async fn checkpoint(&self) -> Result<(), LogError> {
        let _in_order = self.checkpointing.lock().await;
        let is_shared = self.log.is_shared();
        let (all, saved): (Vec<Checkpoint>, Vec<_>) = {
            let cursors = self.cursors.lock();
            let snapshot = |cursor: &Cursor| {
                let checkpoint = cursor.checkpoint(cursors.head);
                let next = cursor.never_read_again(&checkpoint.progress, is_shared);
                let summary = (checkpoint.subscriber.clone(), next, checkpoint.released.len());
                (checkpoint, summary)
            };
            cursors.iter().map(snapshot).unzip()
        };
        self.state.checkpoint(self.partition, all).await?;
        let mut cursors = self.cursors.lock();
        for (id, next, released) in saved {
            if let Some(cursor) = cursors.get_mut(&id) {
                cursor.saved_next = next;
                cursor.dispatcher.checkpoint_saved(released);
            }
        }
        Ok(())
    }

    /// Lets a closed subscriber's checkpoints pass the records that it had left for other replicas.
    pub(super) fn lift_ceiling(&self, id: &SubscriberId) {
        if self.cursors.lock().get_mut(id).and_then(|cursor| cursor.ceiling.take()).is_some() {
            self.progressed.notify_one();
        }
    }

    pub fn trim_queues(&self) {
        self.cursors.lock().iter().for_each(|cursor| cursor.dispatcher.trim());
    }

    pub async fn finish_deliveries(&self) {
        self.end_dispatchers(PartitionDispatcher::stop).await;
    }

    pub async fn finish_deliveries_of(&self, id: &SubscriberId) {
        let dispatcher = self.cursors.lock().get(id).map(|cursor| cursor.dispatcher.clone());
        if let Some(dispatcher) = dispatcher {
            dispatcher.stop();
            dispatcher.stopped().await;
        }
    }

    pub(super) async fn end_dispatchers(&self, end: fn(&PartitionDispatcher)) {
        let dispatchers: Vec<_> =
            self.cursors.lock().iter().map(|cursor| cursor.dispatcher.clone()).collect();
        dispatchers.iter().for_each(|dispatcher| end(dispatcher));
        join_all(dispatchers.iter().map(|dispatcher| dispatcher.stopped())).await;
    }

    async fn follow(self: Arc<Self>) {
        loop {
            let head = self.cursors.lock().head;
            self.log.wait_for(self.at(head)).await;
            let page = self.read(head).await;
            let index = self.cursors.lock().index();
            let matches = Filters::Current(index.clone()).apply(page.records).await;
            let (filtering, next) = (self.filtering.read().await, matches.next(page.next));
            if self.cursors.lock().route(&index, &matches, next, |id| self.catch_up(id)) {
                self.unmatched.add(matches.unmatched());
            }
            drop(filtering);
            self.progressed.notify_one();
            // The dispatchers get to run before the next page, so that a burst does not fill their
            // queues and push them off the shared reader.
            yield_now().await;
        }
    }

    fn catch_up(self: &Arc<Self>, id: &SubscriberId) -> AbortOnDropHandle<()> {
        let (reader, id) = (self.clone(), id.clone());
        AbortOnDropHandle::new(vital::spawn(async move {
            reader.halted.run_until_cancelled(reader.read_until_rejoined(&id)).await;
        }))
    }

    async fn read_until_rejoined(&self, id: &SubscriberId) {
        while let Some((dispatcher, from)) = self.rejoin_or_locate(id).await {
            dispatcher.room().await;
            self.log.wait_for(self.at(from)).await;
            if self.predecessor(id).is_some() {
                tokio::time::sleep(SUCCESSION_POLL_INTERVAL).await;
                continue;
            }
            let catch_up_guard = self.catching_up.lock().await;
            let start = {
                let cursors = self.cursors.lock();
                // A page read for another subscriber may have advanced this cursor, or filled its
                // dispatcher.
                let behind = cursors
                    .get(id)
                    .filter(|cursor| cursor.dispatcher.has_room() && !cursors.may_follow(cursor));
                behind.map(|cursor| cursors.meeting_point(cursor.offered))
            };
            if let Some(start) = start {
                let page = self.read(start).await;
                let behind = self.cursors.lock().behind(start..page.next);
                let histories = behind.iter().map(|(_, history)| history.clone()).collect();
                let matches = Filters::Histories(histories).apply(page.records).await;
                let _filtering = self.filtering.read().await;
                self.cursors.lock().catch_up(&behind, &matches, matches.next(page.next));
            }
            drop(catch_up_guard);
            self.progressed.notify_one();
            yield_now().await;
        }
    }

    /// Moves the subscriber back to the shared reader if it can follow that again. Otherwise
    /// returns its dispatcher and the offset at which it reads next.
    async fn rejoin_or_locate(
        &self,
        id: &SubscriberId,
    ) -> Option<(Arc<PartitionDispatcher>, Offset)> {
        // The lock waits out any edit, since a half-applied edit could show the subscriber as free
        // to rejoin.
        let _filtering = self.filtering.read().await;
        let mut cursors = self.cursors.lock();
        let may_follow = cursors.may_follow(cursors.get(id)?);
        let cursor = cursors.get_mut(id)?;
        if may_follow {
            cursor.catching_up = None;
            return None;
        }
        Some((cursor.dispatcher.clone(), cursor.offered))
    }

    /// The subscriber that has to deliver earlier events before this one reads on.
    pub fn predecessor(&self, id: &SubscriberId) -> Option<SubscriberId> {
        let cursors = self.cursors.lock();
        let cursor = cursors.get(id).filter(|cursor| cursor.catching_up.is_some())?;
        cursors
            .barrier(cursor)
            .filter(|(offset, _)| *offset <= cursor.offered)
            .map(|(_, other)| other)
    }

    pub fn read_error(&self) -> Option<LogError> {
        self.read_error.lock().clone()
    }

    async fn read(&self, from: Offset) -> Page {
        let mut backoff = None;
        loop {
            let read = self.log.read(self.at(from), PAGE_RECORDS).await;
            *self.read_error.lock() = read.as_ref().err().cloned();
            match read {
                Ok(page) => return page,
                Err(error) => self.report("read events", &error),
            }
            backoff.get_or_insert_with(Backoff::default).wait().await;
        }
    }

    async fn keep_saving(self: Arc<Self>) {
        loop {
            self.progressed.notified().await;
            tokio::time::sleep(until_next_tick(CHECKPOINT_INTERVAL)).await;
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
        self.error_log.log(move |times| {
            tracing::error!(channel, error, times, "cannot {action}");
        });
    }
}
