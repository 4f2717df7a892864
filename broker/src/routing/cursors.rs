//! The routing state of one partition: a cursor for each subscriber. Nothing here blocks or awaits.

use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;
use leat_channel::{Offset, SubscriberId};
use leat_filter::Index;
use tokio_util::task::AbortOnDropHandle;

use super::cursor::Cursor;
use super::filter_history::FilterHistory;
use super::matching::Matches;
use super::succession::{Barrier, Successions};

/// A catch-up read starts up to this many offsets early, so that it can serve other subscribers
/// too. Subscribers that stopped together have saved offsets about this close.
const MEETING_DISTANCE: u64 = 50_000;

/// A subscriber that is catching up, with its filters and its next offset.
pub(super) type Behind = (SubscriberId, (FilterHistory, Offset));

#[derive(Debug)]
pub(super) struct Cursors {
    /// The shared reader has routed everything below this.
    pub head: Offset,
    cursors: IndexMap<SubscriberId, Cursor>,
    /// An index over the cursors' current filters, in the cursors' order. It is built when it is
    /// next needed.
    index: Option<Arc<Index>>,
    successions: Arc<Successions>,
}

impl Cursors {
    pub fn new(head: Offset, successions: Arc<Successions>) -> Self {
        Self { head, cursors: IndexMap::new(), index: None, successions }
    }

    pub fn barrier(&self, cursor: &Cursor) -> Option<Barrier> {
        self.successions.barrier(cursor, &self.cursors, self.head)
    }

    /// Whether the cursor can follow the shared reader, which knows only the current filters, never
    /// goes back, and waits for no subscriber.
    pub fn may_follow(&self, cursor: &Cursor) -> bool {
        cursor.offered >= self.head.max(cursor.history.since()) && self.barrier(cursor).is_none()
    }

    pub fn get(&self, id: &SubscriberId) -> Option<&Cursor> {
        self.cursors.get(id)
    }

    /// A caller that changes the cursor's filter history must call [`reindex`](Self::reindex).
    pub fn get_mut(&mut self, id: &SubscriberId) -> Option<&mut Cursor> {
        self.cursors.get_mut(id)
    }

    pub fn is_empty(&self) -> bool {
        self.cursors.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Cursor> {
        self.cursors.values()
    }

    pub fn insert(&mut self, id: SubscriberId, cursor: Cursor) {
        self.cursors.insert(id, cursor);
        self.reindex();
    }

    pub fn remove(&mut self, id: &SubscriberId) -> Option<Cursor> {
        self.reindex();
        self.cursors.swap_remove(id)
    }

    pub fn reindex(&mut self) {
        self.index = None;
    }

    /// Returns where to start reading for a cursor that is at `from`. That is a little earlier if
    /// the read can then serve other cursors that are behind.
    pub fn meeting_point(&self, from: Offset) -> Offset {
        let behind =
            self.iter().filter(|cursor| cursor.catching_up.is_some() && cursor.offered < from);
        let near = behind.filter(|cursor| {
            from - cursor.offered <= MEETING_DISTANCE && cursor.dispatcher.has_room()
        });
        near.map(|cursor| cursor.offered).min().unwrap_or(from)
    }

    /// Returns the cursors that are catching up and whose next offset is among `offsets`.
    pub fn behind(&self, offsets: Range<Offset>) -> Vec<Behind> {
        let all = self.cursors.iter();
        let behind = all.filter(|(_, cursor)| {
            cursor.catching_up.is_some() && offsets.contains(&cursor.offered)
        });
        behind.map(|(id, cursor)| (id.clone(), (cursor.history.clone(), cursor.offered))).collect()
    }

    /// Offers the cursors that were `behind` their matches, which reach up to `next`. A cursor that
    /// has changed since gets none, and reads again.
    pub fn catch_up(&mut self, behind: &[Behind], matches: &Matches, next: Offset) {
        let receiver = |(id, (history, offered)): &Behind| {
            let (place, _, cursor) = self.cursors.get_full(id)?;
            let is_same = cursor.catching_up.is_some()
                && cursor.offered == *offered
                && cursor.history == *history;
            is_same.then(|| (place, self.barrier(cursor).map_or(Offset::MAX, |(offset, _)| offset)))
        };
        let mut receivers: Vec<_> = behind.iter().map(receiver).collect();
        for (subscriber, record) in matches.iter() {
            let Some((place, limit)) = receivers[subscriber] else { continue };
            let cursor = &mut self.cursors[place];
            // A cursor stops at this record if its dispatcher is full, or if it must wait for its
            // predecessor.
            if record.offset >= limit || !cursor.dispatcher.offer(&record) {
                (cursor.offered, receivers[subscriber]) = (record.offset, None);
            }
        }
        for (place, _) in receivers.into_iter().flatten() {
            let offered = &mut self.cursors[place].offered;
            *offered = next.max(*offered);
        }
    }

    pub fn index(&mut self) -> Arc<Index> {
        let filters = self.cursors.values().map(|cursor| cursor.history.current().clone());
        self.index.get_or_insert_with(|| Index::new(filters.collect()).into()).clone()
    }

    /// Offers the matches, which reach up to `next`, to the cursors that follow the shared reader.
    /// A cursor whose dispatcher is full gets its own reader task from `catch_up`. Returns false,
    /// and does nothing, if the filters have changed since `index` was taken.
    pub fn route(
        &mut self,
        index: &Arc<Index>,
        matches: &Matches,
        next: Offset,
        catch_up: impl Fn(&SubscriberId) -> AbortOnDropHandle<()>,
    ) -> bool {
        if self.index.as_ref().is_none_or(|current| !Arc::ptr_eq(current, index)) {
            return false;
        }
        for (place, record) in matches.iter() {
            if let Some((id, cursor)) = self.cursors.get_index_mut(place)
                && cursor.catching_up.is_none()
                && record.offset >= cursor.offered
                && !cursor.dispatcher.offer(&record)
            {
                cursor.offered = record.offset;
                cursor.catching_up = Some(catch_up(id));
            }
        }
        self.head = next;
        true
    }
}
