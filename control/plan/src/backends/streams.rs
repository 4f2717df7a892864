//! What the backends with streams share when they are planned.

use leat_channel::backends::streams::Layout;
use leat_resources::Admitted;
use leat_resources::settings::{STREAM_PARTITIONS, STREAM_PREFIX};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};

use crate::dedup_window;

/// A Broker's partitions, unless it asks for another number. So many replicas can share its work.
pub(super) const BROKER_PARTITIONS: u32 = 4;

/// What is escaped when a queue's or a subject's name goes into an event's `source`.
pub(super) const FRAGMENT: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'*').remove(b'/').remove(b':');

/// The namespace is always part of the name, so that no resource can name another namespace's streams.
pub(super) fn layout(owner: &Admitted, usual_partitions: u32) -> Layout {
    let (namespace, name) = (&owner.metadata.namespace, &owner.metadata.name);
    let prefix =
        owner.setting(&STREAM_PREFIX).map(|given| format!("of.{given}.")).unwrap_or_default();
    // In a cluster an InMemoryChannel is in streams too, and must not share those of a namesake.
    let is_own_kind = owner.kind.backend.is_some_and(|backend| backend.is_shared);
    let plural =
        if is_own_kind && owner.kind.is_backing_channel() { "channels" } else { owner.kind.plural };
    let name = format!("{prefix}{plural}.{namespace}.{name}");
    let partitions =
        owner.setting(&STREAM_PARTITIONS).map_or(usual_partitions, |count| count as u32);
    with_window(Layout::new(&name, partitions), owner)
}

pub(super) fn outbox_layout(name: &str, source: &Admitted) -> Layout {
    with_window(Layout::new(name, 1), source)
}

/// The name of a lease among the replicas that use a channel. No resource's name has `:`.
pub(super) fn lease_name(name: &str, channel: Option<&Layout>) -> String {
    channel.map_or(name.to_owned(), |layout| format!("{name}:{}", layout.name()))
}

fn with_window(mut layout: Layout, owner: &Admitted) -> Layout {
    layout.dedup_window = dedup_window(owner);
    layout
}
