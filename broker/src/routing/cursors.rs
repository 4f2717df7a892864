//! The routing state of one partition. Nothing here waits.

use std::sync::Arc;

use indexmap::IndexMap;
use leat_channel::{Checkpoint, Offset, Page, Progress, SubscriberId};
use leat_dispatcher::{PartitionDispatcher, Subscriber};
use leat_filter::{Candidate, Filter, Index};
use tokio_util::task::AbortOnDropHandle;

use super::filter_history::{FilterChange, FilterHistory, takes_defects};
use super::succession::{Barrier, Successions};
use crate::SubscribeError;

/// Subscribers that stopped together have saved their places about this close.
const MEETING_DISTANCE: Offset = 50_000;

#[derive(Debug)]
pub(super) struct Cursors {
    /// The shared reader has routed everything below this.
    pub head: Offset,
    seats: IndexMap<SubscriberId, Cursor>,
    /// Over the seats' current filters, in their order; built when it is next needed.
    index: Option<Index>,
    successions: Arc<Successions>,
}

#[derive(Debug)]
pub(super) struct Cursor {
    pub subscriber: Arc<Subscriber>,
    pub lane: Arc<PartitionDispatcher>,
    pub rules: FilterHistory,
    /// The rules as the log has them.
    pub saved_rules: Option<FilterHistory>,
    /// Going by what the log has, nothing below this will be read and judged again.
    pub saved_next: Offset,
    /// Everything of its own below this was offered to the lane.
    pub offered: Offset,
    /// Set while it drains on a shared log. What lies beyond is left for whoever still wants it.
    pub ceiling: Option<Offset>,
    /// The task that reads for it while it is not with the shared reader.
    pub catching_up: Option<AbortOnDropHandle<()>>,
}

impl Cursor {
    /// A seat with the shared reader moves along with it at no cost.
    pub fn unread(&self, head: Offset) -> Offset {
        if self.catching_up.is_some() { self.offered } else { self.offered.max(head) }
    }

    pub fn checkpoint(&self, head: Offset) -> Checkpoint {
        self.lane.checkpoint(self.unread(head).min(self.ceiling.unwrap_or(Offset::MAX)))
    }

    /// What `saved_next` will be once the log has `progress`. A shared log that has no room for
    /// every unsettled delivery reads again from the first that it left out.
    pub fn never_read_again(&self, progress: &Progress, is_shared: bool) -> Offset {
        match (is_shared, self.lane.parked()) {
            (false, _) => progress.next,
            (true, 0) => progress.in_flight.iter().copied().fold(progress.next, Offset::min),
            (true, _) => self.saved_next,
        }
    }

    /// Applies `filter` from `boundary` on, or from what it has not been offered yet.
    pub fn change_filter(
        &mut self,
        FilterChange { filter, replaces_another, .. }: &FilterChange,
        boundary: Offset,
        is_shared: bool,
    ) -> Result<(), SubscribeError> {
        // One that returns takes what it had left for other replicas, unless it went under another name.
        let returns_at = self.ceiling.filter(|_| !replaces_another || **filter == Filter::NOTHING);
        let boundary = returns_at.unwrap_or(boundary.max(self.offered));
        self.rules.change(filter.clone(), boundary, self.saved_next)?;
        self.offered = self.offered.min(boundary);
        self.ceiling = (is_shared && **filter == Filter::NOTHING).then_some(boundary);
        Ok(())
    }
}

impl Cursors {
    pub fn new(head: Offset, successions: Arc<Successions>) -> Self {
        Self { head, seats: IndexMap::new(), index: None, successions }
    }

    pub fn barrier(&self, seat: &Cursor) -> Option<Barrier> {
        self.successions.barrier(seat, self)
    }

    /// The shared reader knows only current filters, never goes back, and waits for nobody.
    pub fn may_follow(&self, seat: &Cursor) -> bool {
        seat.offered >= self.head.max(seat.rules.since()) && self.barrier(seat).is_none()
    }

    pub fn get(&self, id: &SubscriberId) -> Option<&Cursor> {
        self.seats.get(id)
    }

    /// Whoever changes the seat's rules must call [`reindex`](Self::reindex).
    pub fn get_mut(&mut self, id: &SubscriberId) -> Option<&mut Cursor> {
        self.seats.get_mut(id)
    }

    pub fn is_empty(&self) -> bool {
        self.seats.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Cursor> {
        self.seats.values()
    }

    pub fn insert(&mut self, id: SubscriberId, seat: Cursor) {
        self.seats.insert(id, seat);
        self.reindex();
    }

    pub fn remove(&mut self, id: &SubscriberId) -> Option<Cursor> {
        self.reindex();
        self.seats.swap_remove(id)
    }

    pub fn reindex(&mut self) {
        self.index = None;
    }

    /// Where to read for a seat that is at `from`: a little earlier, if others can then come along.
    pub fn meeting_point(&self, from: Offset) -> Offset {
        let behind = self.iter().filter(|seat| seat.catching_up.is_some() && seat.offered < from);
        let near =
            behind.filter(|seat| from - seat.offered <= MEETING_DISTANCE && seat.lane.has_room());
        near.map(|seat| seat.offered).min().unwrap_or(from)
    }

    /// Offers a page that begins at `from` to every seat that is behind and has come that far.
    pub fn catch_up(&mut self, from: Offset, page: &Page) {
        let limit = |seat: &Cursor| {
            let has_come = seat.catching_up.is_some() && (from..page.next).contains(&seat.offered);
            has_come.then(|| self.barrier(seat).map_or(Offset::MAX, |(offset, _)| offset))
        };
        let limits: Vec<_> = self.iter().map(limit).collect();
        let takers = self.seats.values_mut().zip(limits);
        let mut takers: Vec<_> = takers.filter_map(|(seat, limit)| Some((seat, limit?))).collect();
        for record in &page.records {
            let candidate = Candidate::new(&record.event);
            // One whose lane is full, or whose turn it is not, stays at this record.
            takers.retain_mut(|(seat, limit)| {
                let is_refused = record.offset >= seat.offered
                    && seat.rules.admit_as(record, &candidate)
                    && (record.offset >= *limit || !seat.lane.offer(record));
                if is_refused {
                    seat.offered = record.offset;
                }
                !is_refused
            });
        }
        takers.into_iter().for_each(|(seat, _)| seat.offered = page.next);
    }

    /// Offers each record to the seats that follow and want it. One whose lane is full gets a
    /// reader of its own from `catch_up`. Returns how many records nobody wants.
    pub fn route(
        &mut self,
        page: &Page,
        catch_up: impl Fn(&SubscriberId) -> AbortOnDropHandle<()>,
    ) -> u64 {
        let index = self.index.get_or_insert_with(|| {
            Index::new(self.seats.values().map(|seat| seat.rules.current().clone()).collect())
        });
        let (mut places, mut unmatched) = (Vec::new(), 0);
        for record in &page.records {
            if record.defect.is_none() {
                index.matches(&record.event, &mut places);
            } else {
                places = (0..self.seats.len()).collect();
                places.retain(|&place| takes_defects(self.seats[place].rules.current()));
            }
            unmatched += u64::from(places.is_empty());
            for &place in &places {
                if let Some((id, seat)) = self.seats.get_index_mut(place)
                    && seat.catching_up.is_none()
                    && record.offset >= seat.offered
                    && !seat.lane.offer(record)
                {
                    seat.offered = record.offset;
                    seat.catching_up = Some(catch_up(id));
                }
            }
        }
        self.head = page.next;
        unmatched
    }
}
