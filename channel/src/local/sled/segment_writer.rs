//! Appends to a folder of segment files, and recovers it. Every call that touches a file blocks.

use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use jiff::Timestamp;
use leat_platform::files::WritableFile;

use super::frame;
use super::segment_reader::{Segment, SegmentReader, base_of};
use crate::{LogError, Offset};

/// A quota is spread over this many segments, which sets how finely the log is trimmed.
const SEGMENTS_PER_QUOTA: u64 = 32;
/// Recovery reads the last segment whole, so this bounds the time it takes.
const MAX_SEGMENT_BYTES: u64 = 32 * 1024 * 1024;
/// With more than this, a sync costs little beside the write, and fresh memory costs much.
const BUFFER_BYTES: usize = 1024 * 1024;

#[derive(Debug)]
pub(super) struct SegmentWriter {
    reader: Arc<SegmentReader>,
    segment_bytes: u64,
    /// The last segment's file; `None` after a failed write, until it has been recovered.
    file: Option<Box<dyn WritableFile>>,
    /// The last segment's first offset and synced length.
    base: Offset,
    len: u64,
    /// The synced bytes of all segments.
    total: u64,
    /// The offset after the last synced record.
    end: Offset,
    staged: Vec<u8>,
    staged_records: u64,
}

impl SegmentWriter {
    /// Drops a torn tail, and goes on from no lower than `first_unused`.
    pub fn recover(
        reader: Arc<SegmentReader>,
        quota: u64,
        first_unused: Offset,
    ) -> io::Result<Self> {
        let mut segments = Vec::new();
        for entry in reader.files.list(&reader.folder)? {
            if let Some(base) = base_of(&entry.name) {
                segments.push(segment(
                    base,
                    entry.len,
                    entry.modified.try_into().unwrap_or_default(),
                ));
            }
        }
        segments.sort_by_key(|segment| segment.offsets.start);
        for index in 1..segments.len() {
            segments[index - 1].offsets.end = segments[index].offsets.start;
        }
        let is_new = segments.is_empty();
        let mut last = segments.pop().unwrap_or_else(|| segment(first_unused, 0, Timestamp::now()));
        let base = last.offsets.start;
        let (mut len, mut end) = (0, base);
        reader.walk(
            base..Offset::MAX,
            0..last.len,
            0,
            BUFFER_BYTES as u64,
            |frame, frame_end| {
                (len, end) = (frame_end, end.max(frame.offset + 1));
                ControlFlow::Continue(())
            },
        )?;
        if let count @ 1.. = first_unused.saturating_sub(if is_new { 0 } else { end }) {
            tracing::error!(
                folder = %reader.folder.display(),
                count,
                "the last events are missing; check the disk"
            );
        }
        end = end.max(first_unused);
        (last.len, last.offsets.end) = (len, end);
        segments.push(last);
        *reader.segments.lock() = segments.into();
        let mut writer = Self {
            segment_bytes: (quota / SEGMENTS_PER_QUOTA).clamp(1, MAX_SEGMENT_BYTES),
            total: reader.bytes(),
            reader,
            file: None,
            base,
            len,
            end,
            staged: Vec::new(),
            staged_records: 0,
        };
        writer.file = Some(writer.reopen()?);
        Ok(writer)
    }

    pub fn reader(&self) -> Arc<SegmentReader> {
        self.reader.clone()
    }

    pub fn end(&self) -> Offset {
        self.end
    }

    /// The bytes held, counting those that are only staged.
    pub fn bytes(&self) -> u64 {
        self.total + self.staged.len() as u64
    }

    pub fn is_buffer_full(&self) -> bool {
        self.staged.len() >= BUFFER_BYTES
    }

    /// Adds a record to the next commit, and returns the offset that it will have.
    pub fn stage(&mut self, time: Timestamp, write_payload: impl FnOnce(&mut Vec<u8>)) -> Offset {
        let offset = self.end + self.staged_records;
        frame::write(&mut self.staged, self.reader.salt, offset, time, write_payload);
        self.staged_records += 1;
        offset
    }

    /// Makes the staged records durable and readable. On failure they are dropped.
    pub fn commit(&mut self) -> Result<(), LogError> {
        let result = if self.staged.is_empty() { Ok(()) } else { self.write_staged() };
        self.staged_records = 0;
        self.staged.clear();
        self.staged.shrink_to(2 * BUFFER_BYTES);
        result.map_err(|cause| LogError::io("write", &self.reader.path(self.base), &cause))
    }

    fn write_staged(&mut self) -> io::Result<()> {
        if self.len >= self.segment_bytes {
            self.roll()?;
        }
        let mut file = self.take_file()?;
        file.write(self.len, &self.staged)?;
        file.sync()?;
        self.file = Some(file);
        let (first, position) = (self.end, self.len);
        self.end += self.staged_records;
        self.len += self.staged.len() as u64;
        self.total += self.staged.len() as u64;
        if let Some(last) = self.reader.segments.lock().back_mut() {
            (last.offsets.end, last.len, last.last_write) = (self.end, self.len, Timestamp::now());
            last.note_landmark(first, position);
        }
        Ok(())
    }

    /// Starts a new segment, unless the last is empty.
    pub fn roll(&mut self) -> io::Result<()> {
        if self.len > 0 {
            // What a failed write left behind must go before the file is left for good.
            self.take_file()?;
            (self.base, self.len) = (self.end, 0);
            self.reader.segments.lock().push_back(segment(self.base, 0, Timestamp::now()));
            // The new name is what keeps the offset once every older segment is deleted.
            self.file = Some(self.reopen()?);
        }
        Ok(())
    }

    /// Deletes the oldest segment that is `expendable`, and says whether there was one.
    pub fn remove_oldest(&mut self, expendable: impl Fn(&Segment) -> bool) -> io::Result<bool> {
        let segments = self.reader.segments.lock();
        let is_it = |segment: &Segment| {
            (segment.len > 0 || segment.offsets.start != self.base) && expendable(segment)
        };
        let Some(index) = segments.iter().position(is_it) else { return Ok(false) };
        let (base, len) = (segments[index].offsets.start, segments[index].len);
        drop(segments);
        if base == self.base {
            self.roll()?;
        }
        self.file = Some(self.take_file()?);
        self.reader.segments.lock().remove(index);
        self.total -= len;
        self.reader.files.remove(&self.reader.path(base))?;
        Ok(true)
    }

    fn take_file(&mut self) -> io::Result<Box<dyn WritableFile>> {
        self.file.take().map_or_else(|| self.reopen(), Ok)
    }

    /// After a failed sync the kernel may hold pages that it will never write, so all that lies
    /// beyond the synced length is cut off. The sync that follows is the probe of the disk.
    fn reopen(&self) -> io::Result<Box<dyn WritableFile>> {
        let mut file = self.reader.files.open(&self.reader.path(self.base))?;
        file.truncate(self.len)?;
        file.sync()?;
        Ok(file)
    }
}

fn segment(base: Offset, len: u64, last_write: Timestamp) -> Segment {
    Segment { offsets: base..base, len, last_write, landmarks: Vec::new() }
}
