//! The digests that link an event to the delivery which has put it into its channel. This is a stored format.

use std::num::NonZeroU64;

use jiff::Timestamp;
use leat_channel::{Offset, Record};
use leat_event::{Event, Lineage};
use uuid::Uuid;

/// Stands for an event that has come from outside with that id.
pub fn root(id: &str) -> NonZeroU64 {
    digest(&[id.as_bytes()])
}

/// Stands for the event from outside that this one follows from, which may be itself.
pub fn root_of(event: &Event) -> NonZeroU64 {
    event.lineage().map_or_else(|| root(&event.id()), |lineage| lineage.root)
}

/// Stands for a subscriber's delivery of the record with that id, offset and time.
pub fn delivery(subscriber: &str, id: &str, offset: Offset, stored_at: Timestamp) -> NonZeroU64 {
    let place = [offset.get(), stored_at.as_millisecond() as u64].map(u64::to_le_bytes);
    digest(&[place.as_flattened(), subscriber.as_bytes(), id.as_bytes()])
}

/// The lineage of whatever the subscriber's delivery of the record puts into a channel.
pub(crate) fn following(
    subscriber: &str,
    Record { event, offset, stored_at, .. }: &Record,
) -> Lineage {
    Lineage {
        root: root_of(event),
        delivery: delivery(subscriber, &event.id(), *offset, *stored_at),
    }
}

fn digest(parts: &[&[u8]]) -> NonZeroU64 {
    let (first, _) = Uuid::new_v5(&Uuid::nil(), &parts.join(&0)).as_u64_pair();
    NonZeroU64::new(first).unwrap_or(NonZeroU64::MIN)
}
