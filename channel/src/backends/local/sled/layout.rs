//! The version of a log's folder and of the journal's, and the names of the store's parts.

use crate::Offset;

pub(super) const FORMAT_VERSION: u32 = 1;
pub(super) const EVENTS: &str = "events";
pub(super) const DEAD_LETTERS: &str = "dead-letters";
pub(super) const STATE: &str = "state";
pub(super) const JOURNAL: &str = "journal";
pub const DAMAGED: &str = "damaged";

/// The file name of the segment whose first offset is `base`.
pub(super) fn segment_name(base: Offset) -> String {
    format!("{base:020}.log")
}

/// The first offset of the segment with that file name.
pub(super) fn base_of(name: &str) -> Option<Offset> {
    name.strip_suffix(".log")?.parse().ok()
}
