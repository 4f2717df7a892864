//! Takes chosen events out of a channel's files. Every call blocks.

use std::collections::BTreeSet;
use std::io;

use leat_platform::Stopped;

use super::journal::Journal;
use super::segment_writer::SegmentCopy;
use super::shared::Shared;
use crate::{LogError, Offset};

const PAGE_RECORDS: usize = 1024;

/// Writes each segment that has one of those offsets anew. The caller must keep the thinner out.
pub(super) fn erase(
    channel: &Shared,
    journal: &Journal,
    offsets: &BTreeSet<Offset>,
) -> io::Result<()> {
    let Some((files, last)) = channel.files.get().zip(offsets.last()) else { return Ok(()) };
    let writer = || {
        Some(files.event_writer.lock())
            .filter(|_| !channel.is_closed())
            .ok_or(io::Error::other(Stopped))
    };
    if files.events.segments.lock().back().is_some_and(|active| active.offsets.start <= *last) {
        writer()?.roll()?;
    }
    journal.settle(&channel.path)?;
    let mut from = Offset::ZERO;
    while let Some(&offset) = offsets.range(from..).next() {
        let Some(segment) = files.events.segment_of(offset) else {
            from = offset + 1;
            continue;
        };
        // The copy is made without the lock, since the events of all channels may wait for that.
        if let Some(copy) =
            SegmentCopy::make(&files.events, segment.start, |offset| !offsets.contains(&offset))?
        {
            writer()?.replace(copy)?;
        }
        from = segment.end;
    }
    channel.recent.lock().retain(|record| !offsets.contains(&record.offset));
    Ok(())
}

/// Returns those of the offsets at which the channel no longer has an event.
pub(super) fn vacant(
    channel: &Shared,
    mut offsets: BTreeSet<Offset>,
) -> Result<BTreeSet<Offset>, LogError> {
    let Some(files) = channel.files.get() else { return Ok(offsets) };
    let mut from = Offset::ZERO;
    while let Some(&offset) = offsets.range(from..).next() {
        let (present, next) =
            files.events.read(offset, PAGE_RECORDS, |frame| Some(frame.offset))?;
        present.iter().for_each(|offset| _ = offsets.remove(offset));
        from = next.max(offset + 1);
    }
    Ok(offsets)
}
