//! Compares a folder's segment files with its inventory. It changes none of them, and blocks.

use std::io;
use std::ops::{ControlFlow, Range};

use leat_platform::files::Entry;

use super::inventory::Inventory;
use super::layout::base_of;
use super::segment_reader::{Segment, SegmentReader};
use crate::{Loss, Offset};

const READ_AHEAD: u64 = 1024 * 1024;

#[derive(Debug)]
pub(super) struct Survey {
    /// The segments, oldest first. The last ends with its last intact record.
    pub segments: Vec<Segment>,
    /// The losses, each with the first offset of its segment.
    pub losses: Vec<(Offset, Loss)>,
    /// The first offset that has never been given out.
    pub end: Offset,
}

impl Survey {
    pub fn of(reader: &SegmentReader, files: &[Entry], inventory: &Inventory) -> io::Result<Self> {
        let segment = |file: &Entry| {
            let last_write = file.modified.try_into().unwrap_or_default();
            Some(Segment::new(base_of(&file.name)?, file.len, last_write))
        };
        let mut segments: Vec<_> = files.iter().filter_map(segment).collect();
        segments.sort_by_key(|segment| segment.offsets.start);
        for index in 1..segments.len() {
            segments[index - 1].offsets.end = segments[index].offsets.start;
        }
        if let Some(last) = segments.last_mut() {
            (last.len, last.offsets.end) = sound_part(reader, last)?;
        }
        let end = segments.last().map_or(Offset::ZERO, |last| last.offsets.end);
        let mut survey = Self { segments, losses: Vec::new(), end };
        for (index, listed) in inventory.segments.iter().enumerate() {
            let mut offsets = listed.offsets.clone();
            let is_active = index + 1 == inventory.segments.len();
            if is_active {
                offsets.end = offsets.end.max(inventory.end);
            }
            survey.compare(reader, offsets, listed.len, is_active)?;
        }
        Ok(survey)
    }

    /// Checks for a segment that had those `offsets` and at least `len` bytes, and records a loss
    /// if it is missing or cut short.
    fn compare(
        &mut self,
        reader: &SegmentReader,
        mut offsets: Range<Offset>,
        len: u64,
        is_active: bool,
    ) -> io::Result<()> {
        let base = offsets.start;
        self.end = self.end.max(offsets.end);
        let (until, later) = {
            let index = self.segments.partition_point(|segment| segment.offsets.start <= base);
            self.segments.split_at_mut(index)
        };
        offsets.end = later.first().map_or(offsets.end, |next| offsets.end.min(next.offsets.start));
        let Some(found) = until.last_mut().filter(|segment| segment.offsets.start == base) else {
            self.losses.push((base, reader.damage.loss(base, "is missing", offsets)));
            return Ok(());
        };
        if found.len < len || (is_active && later.is_empty()) {
            let sound_end =
                if later.is_empty() { found.offsets.end } else { sound_part(reader, found)?.1 };
            if sound_end < offsets.end {
                self.losses.push((
                    base,
                    reader.damage.loss(base, "was cut short", sound_end..offsets.end),
                ));
            }
        } else if found.len == len && !later.is_empty() {
            // The offsets from here to the next file were those of segments that are deleted.
            found.offsets.end = offsets.end;
        }
        Ok(())
    }
}

/// Returns the file position and the offset that follow a segment's last intact record.
fn sound_part(reader: &SegmentReader, segment: &Segment) -> io::Result<(u64, Offset)> {
    let (base, mut sound) = (segment.offsets.start, (0, segment.offsets.start));
    reader.walk(
        base..Offset::MAX,
        0..segment.len,
        Offset::ZERO,
        READ_AHEAD,
        |frame, frame_end| {
            sound = (frame_end, frame.offset + 1);
            ControlFlow::Continue(())
        },
    )?;
    Ok(sound)
}

/// Returns a loss if the log's `end` lies before `first_unseen`, an offset that subscribers have
/// reached.
pub(super) fn loss_before(first_unseen: Offset, end: Offset) -> Option<Loss> {
    let count = first_unseen.saturating_distance_from(end);
    (count > 0).then(|| Loss::new(format!("its last {count} event(s) are missing"), count))
}
