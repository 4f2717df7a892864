//! How far one subscriber has been routed in one partition.

use std::sync::Arc;

use leat_channel::{Checkpoint, Offset, Progress};
use leat_dispatcher::{DispatcherSnapshot, PartitionDispatcher, Subscriber};
use leat_filter::Filter;
use tokio_util::task::AbortOnDropHandle;

use super::filter_history::{FilterChange, FilterHistory};
use crate::SubscribeError;

#[derive(Debug)]
pub(super) struct Cursor {
    pub subscriber: Arc<Subscriber>,
    pub dispatcher: Arc<PartitionDispatcher>,
    pub history: FilterHistory,
    /// The filter history as it was last saved in the log.
    pub saved_history: Option<FilterHistory>,
    /// According to the progress saved in the log, no record below this offset will be read and
    /// filtered again.
    pub saved_next: Offset,
    /// Every matching record below this offset has been offered to the dispatcher.
    pub offered: Offset,
    /// While the subscriber drains on a shared log, its checkpoints stop at this offset. Later
    /// records are left for any replica that still wants them.
    pub ceiling: Option<Offset>,
    /// The task that reads for this subscriber while it does not follow the shared reader.
    pub catching_up: Option<AbortOnDropHandle<()>>,
}

impl Cursor {
    /// Returns the first offset that has not been read for this subscriber. A cursor that follows
    /// the shared reader advances with `head`, without being updated.
    pub fn unread(&self, head: Offset) -> Offset {
        if self.catching_up.is_some() { self.offered } else { self.offered.max(head) }
    }

    pub fn checkpoint(&self, head: Offset) -> Checkpoint {
        self.dispatcher.checkpoint(self.passed(head))
    }

    pub fn snapshot(&self, head: Offset) -> DispatcherSnapshot {
        self.dispatcher.snapshot(self.passed(head))
    }

    fn passed(&self, head: Offset) -> Offset {
        self.unread(head).min(self.ceiling.unwrap_or(Offset::MAX))
    }

    /// What `saved_next` will be once the log has `progress`. A shared log that has no room for
    /// every unsettled delivery reads again from the first that it left out.
    pub fn never_read_again(&self, progress: &Progress, is_shared: bool) -> Offset {
        match (is_shared, self.dispatcher.parked()) {
            (false, _) => progress.next,
            (true, 0) => progress.in_flight.iter().copied().fold(progress.next, Offset::min),
            (true, _) => self.saved_next,
        }
    }

    /// Applies `filter` from `boundary` on, or from the first offset that has not been offered yet
    /// if that is later.
    pub fn change_filter(
        &mut self,
        FilterChange { filter, replaces_another, .. }: &FilterChange,
        boundary: Offset,
        others_may_differ: bool,
    ) -> Result<(), SubscribeError> {
        // A draining subscriber that is reopened takes the records that it had left for other
        // replicas, unless they went to it under another name.
        let returns_at = self.ceiling.filter(|_| !replaces_another || **filter == Filter::NOTHING);
        let boundary = returns_at.unwrap_or(boundary.max(self.offered));
        self.history.change(filter.clone(), boundary, self.saved_next)?;
        self.offered = self.offered.min(boundary);
        self.ceiling = (others_may_differ && **filter == Filter::NOTHING).then_some(boundary);
        Ok(())
    }
}
