//! Which offsets of a local log its subscribers may still need.

use std::ops::Range;

use tokio::sync::mpsc;

use crate::{AppendError, Offset, Ownership, Partition, ResumeState, SubscriberId};

/// What one subscriber's parked delivery takes besides its failure, in memory or on disk.
pub(super) const PARKED_BYTES: u64 = 100;
/// A local log parks deliveries for as long as its quota has room.
pub(super) const NO_PARKED_LIMIT: usize = usize::MAX;

/// The offsets that some subscriber may still need. Every offset between a subscriber's first and
/// last parked delivery counts, and so does every unread one, whatever the filters say. Thinning
/// tells those apart.
#[derive(Debug, Clone, Default)]
pub(super) struct RetainedOffsets {
    /// Every offset from this one on is needed. It is `None` without subscribers.
    unread: Option<Offset>,
    /// Sorted ranges that do not overlap, which cover what is in flight or parked.
    exceptions: Vec<Range<Offset>>,
    /// The subscriber that needs the most events.
    holder: Option<SubscriberId>,
    /// The first offset beyond all that any subscriber has read or parked.
    pub first_unseen: Offset,
}

impl RetainedOffsets {
    pub fn of<'a>(
        states: impl Iterator<Item = (&'a SubscriberId, &'a ResumeState)> + Clone,
    ) -> Self {
        let (mut retained, mut ranges) = (Self::default(), Vec::new());
        for (_, ResumeState { progress, parked, .. }) in states.clone() {
            retained.unread = Some(progress.next.min(retained.unread.unwrap_or(Offset::MAX)));
            retained.first_unseen =
                retained.first_unseen.max(progress.next).max(parked.offsets.end);
            ranges.extend(progress.in_flight.iter().map(|offset| *offset..*offset + 1));
            ranges.extend((parked.count > 0).then(|| parked.offsets.clone()));
        }
        ranges.sort_unstable_by_key(|range| range.start);
        for range in ranges {
            match retained.exceptions.last_mut() {
                Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
                _ => retained.exceptions.push(range),
            }
        }
        let needs = |ResumeState { progress, parked, .. }: &ResumeState| {
            retained.first_unseen - progress.next + progress.in_flight.len() as u64 + parked.count
        };
        let holder = states.max_by_key(|(id, state)| (needs(state), *id));
        Self { holder: holder.map(|(id, _)| id.clone()), ..retained }
    }

    /// Retains every offset, for a log that does not know its subscribers.
    pub fn and_all(self) -> Self {
        Self { unread: Some(Offset::ZERO), ..self }
    }

    /// Whether every subscriber has read all that is below `offset`.
    pub fn is_read(&self, offset: Offset) -> bool {
        self.unread.is_none_or(|unread| unread >= offset)
    }

    pub fn is_settled(&self, offsets: Range<Offset>) -> bool {
        let first = self.exceptions.partition_point(|range| range.end <= offsets.start);
        self.is_read(offsets.end)
            && self.exceptions.get(first).is_none_or(|range| range.start >= offsets.end)
    }

    pub fn refusal(&self, limit: &'static str, end: Offset) -> AppendError {
        AppendError::Full {
            limit,
            holder: self.holder.clone().filter(|_| !self.is_settled(Offset::ZERO..end)),
        }
    }
}

/// Tells a new listener that it owns the only partition, which it does for good.
pub(super) fn own(resume: ResumeState) -> mpsc::Receiver<Ownership> {
    let (sender, ownership) = mpsc::channel(2);
    let _ = sender.try_send(Ownership::Gained(Partition::FIRST, resume));
    let _ = sender.try_send(Ownership::Complete);
    ownership
}
