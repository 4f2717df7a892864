//! The routing state of one partition: a cursor for each subscriber. Nothing here blocks or awaits.

use std::sync::Arc;

use indexmap::IndexMap;
use leat_channel::{Offset, Page, SubscriberId};
use leat_filter::{Candidate, Index};
use tokio_util::task::AbortOnDropHandle;

use super::cursor::Cursor;
use super::filter_history::takes_defects;
use super::succession::{Barrier, Successions};

/// A catch-up read starts up to this many offsets early, so that it can serve other subscribers
/// too. Subscribers that stopped together have saved offsets about this close.
const MEETING_DISTANCE: u64 = 50_000;

#[derive(Debug)]
pub(super) struct Cursors {
    /// The shared reader has routed everything below this.
    pub head: Offset,
    cursors: IndexMap<SubscriberId, Cursor>,
    /// An index over the cursors' current filters, in the cursors' order. It is built when it is
    /// next needed.
    index: Option<Index>,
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

    /// Offers a page that begins at `from` to every cursor that is catching up and whose next
    /// offset lies in the page.
    pub fn catch_up(&mut self, from: Offset, page: &Page) {
        let limit = |cursor: &Cursor| {
            let has_come =
                cursor.catching_up.is_some() && (from..page.next).contains(&cursor.offered);
            has_come.then(|| self.barrier(cursor).map_or(Offset::MAX, |(offset, _)| offset))
        };
        let limits: Vec<_> = self.iter().map(limit).collect();
        let receivers = self.cursors.values_mut().zip(limits);
        let mut receivers: Vec<_> =
            receivers.filter_map(|(cursor, limit)| Some((cursor, limit?))).collect();
        for record in &page.records {
            let candidate = Candidate::new(&record.event);
            // A cursor stops at this record if its dispatcher is full, or if it must wait for its
            // predecessor.
            receivers.retain_mut(|(cursor, limit)| {
                let is_refused = record.offset >= cursor.offered
                    && cursor.history.admit_as(record, &candidate)
                    && (record.offset >= *limit || !cursor.dispatcher.offer(record));
                if is_refused {
                    cursor.offered = record.offset;
                }
                !is_refused
            });
        }
        receivers.into_iter().for_each(|(cursor, _)| cursor.offered = page.next);
    }

    /// Offers each record to the cursors that follow the shared reader and match it. A cursor whose
    /// dispatcher is full gets its own reader task from `catch_up`. Returns how many records
    /// matched no subscriber.
    pub fn route(
        &mut self,
        page: &Page,
        catch_up: impl Fn(&SubscriberId) -> AbortOnDropHandle<()>,
    ) -> u64 {
        let index = self.index.get_or_insert_with(|| {
            Index::new(
                self.cursors.values().map(|cursor| cursor.history.current().clone()).collect(),
            )
        });
        let (mut matched, mut unmatched) = (Vec::new(), 0);
        for record in &page.records {
            if record.defect.is_none() {
                index.matches(&record.event, &mut matched);
            } else {
                matched = (0..self.cursors.len()).collect();
                matched.retain(|&position| takes_defects(self.cursors[position].history.current()));
            }
            unmatched += u64::from(matched.is_empty());
            for &position in &matched {
                if let Some((id, cursor)) = self.cursors.get_index_mut(position)
                    && cursor.catching_up.is_none()
                    && record.offset >= cursor.offered
                    && !cursor.dispatcher.offer(record)
                {
                    cursor.offered = record.offset;
                    cursor.catching_up = Some(catch_up(id));
                }
            }
        }
        self.head = page.next;
        unmatched
    }
}
