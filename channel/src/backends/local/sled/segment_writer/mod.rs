//! Appends to a folder of segment files, and recovers it. Every call that touches a file blocks.

mod rewrite;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use leat_platform::files::WritableFile;

pub(super) use self::rewrite::SegmentCopy;
use super::frame;
use super::inventory::{Inventory, Listed};
use super::layout::segment_name;
use super::segment_reader::{Segment, SegmentReader};
use super::survey::{Survey, loss_before};
use crate::{LogError, Offset};

/// A quota is spread over this many segments, which sets how finely the log is trimmed.
const SEGMENTS_PER_QUOTA: u64 = 32;
/// Recovery reads the last segment whole, so this bounds the time it takes.
const MAX_SEGMENT_BYTES: u64 = 32 * 1024 * 1024;
/// The name under which a segment is written anew, before it takes the old one's place.
const REWRITE: &str = "rewrite.partial";

#[derive(Debug)]
pub(super) struct SegmentWriter {
    reader: Arc<SegmentReader>,
    inventory: Inventory,
    segment_bytes: u64,
    /// The last segment's file, while that is open.
    file: Option<Box<dyn WritableFile>>,
    /// Set after a failed write, until the last segment's file has been made or cut to `len`.
    needs_mending: bool,
    rolled_at: Instant,
    /// The last segment's path, first offset and durable length.
    path: Arc<Path>,
    base: Offset,
    len: u64,
    /// The durable bytes of all segments.
    total: u64,
    /// The offset after the last durable record.
    end: Offset,
    /// No segment below this offset is to be taken out of the kernel's cache any more.
    uncached_below: Offset,
    staged: Vec<u8>,
    staged_records: u64,
    /// The bytes that were written, and wait for [`conclude`](Self::conclude).
    written: u64,
}

/// A write that is not durable yet.
#[derive(Debug)]
pub(super) struct Written<'a> {
    pub path: &'a Arc<Path>,
    pub position: u64,
    /// The offset after its last record.
    pub end: Offset,
    pub bytes: &'a [u8],
}

impl SegmentWriter {
    /// Opens a folder of segments: it drops a torn tail, records what is missing, and continues at
    /// an offset no lower than `first_unused`. The inventory stays as it was until
    /// [`update_inventory`](Self::update_inventory).
    pub fn recover(
        reader: Arc<SegmentReader>,
        quota: u64,
        first_unused: Offset,
    ) -> io::Result<Self> {
        let (files, inventory) = (reader.files.list(&reader.folder)?, Inventory::read(&reader)?);
        if files.iter().any(|file| file.name == REWRITE) {
            reader.files.remove(&reader.folder.join(REWRITE))?;
        }
        reader.damage.promised_end.store(inventory.end.get(), Ordering::Relaxed);
        let Survey { mut segments, losses, end } = Survey::of(&reader, &files, &inventory)?;
        reader.damage.promised_end.store(Offset::MAX.get(), Ordering::Relaxed);
        let losses = losses.into_iter().map(|(_, loss)| loss);
        losses.chain(loss_before(first_unused, end)).for_each(|loss| reader.damage.note_loss(loss));
        let end = end.max(first_unused);
        let last = segments.pop().unwrap_or_else(|| Segment::new(end, 0, Timestamp::now()));
        let (base, len, is_short) = (last.offsets.start, last.len, last.offsets.end < end);
        let is_whole = files.iter().any(|file| file.name == segment_name(base) && file.len == len);
        segments.push(last);
        *reader.segments.lock() = segments.into();
        let mut writer = Self {
            segment_bytes: (quota / SEGMENTS_PER_QUOTA).clamp(1, MAX_SEGMENT_BYTES),
            total: reader.bytes(),
            path: reader.path(base).into(),
            // A crash may have left bytes that are torn, or readable and not durable.
            needs_mending: inventory.end != end || !is_whole,
            rolled_at: Instant::now(),
            reader,
            inventory,
            written: 0,
            file: None,
            base,
            len,
            end,
            uncached_below: base,
            staged: Vec::new(),
            staged_records: 0,
        };
        writer.mend()?;
        if is_short {
            // A new segment's file name keeps the lost offsets from being assigned, or reported,
            // again.
            writer.start_segment()?;
        }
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

    /// Whether no record is staged or waits to be concluded.
    pub fn is_idle(&self) -> bool {
        self.staged_records == 0
    }

    /// Exchanges the buffer in which records are staged, so that many writers can share one.
    pub fn swap_buffer(&mut self, other: &mut Vec<u8>) {
        std::mem::swap(&mut self.staged, other);
    }

    pub fn has_open_file(&self) -> bool {
        self.file.is_some()
    }

    pub fn close_file(&mut self) {
        self.file = None;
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
        if self.is_idle() {
            return Ok(());
        }
        let result = self.write().map(drop).and_then(|()| self.sync());
        self.conclude(result.is_ok());
        self.staged = Vec::new();
        self.inventory.note_end(&self.reader, self.end);
        self.close_file();
        result.map_err(|cause| LogError::io("write", &self.path, &cause))
    }

    /// Writes the staged records without a sync. [`conclude`](Self::conclude) must follow.
    pub fn write(&mut self) -> io::Result<Written<'_>> {
        if self.len >= self.segment_bytes {
            self.roll()?;
        }
        self.mend()?;
        let file = match self.file.take() {
            Some(file) => file,
            // A segment that was deleted from under the log is made again, and reads as damaged.
            None => self
                .reader
                .files
                .reopen(&self.path)
                .or_else(|_| self.reader.files.open(&self.path))?,
        };
        self.file.insert(file).write(self.len, &self.staged)?;
        self.written = self.staged.len() as u64;
        let end = self.end + self.staged_records;
        Ok(Written { path: &self.path, position: self.len, end, bytes: &self.staged })
    }

    pub fn sync(&mut self) -> io::Result<()> {
        self.file.as_mut().ok_or(io::ErrorKind::NotConnected)?.sync()
    }

    /// Makes the written records readable if they have become durable, and otherwise drops them.
    pub fn conclude(&mut self, is_durable: bool) {
        let (records, bytes) =
            (std::mem::take(&mut self.staged_records), std::mem::take(&mut self.written));
        if !is_durable {
            (self.file, self.needs_mending) = (None, true);
        } else if records > 0 {
            let (first, position) = (self.end, self.len);
            self.end += records;
            self.len += bytes;
            self.total += bytes;
            if let Some(last) = self.reader.segments.lock().back_mut() {
                (last.offsets.end, last.len, last.last_write) =
                    (self.end, self.len, Timestamp::now());
                last.index_position(first, position);
            }
        }
    }

    /// Takes one more full segment that `is_settled` out of the kernel's cache, if there is one.
    pub fn uncache_one(&mut self, is_settled: impl Fn(Range<Offset>) -> bool) {
        let segments = self.reader.segments.lock();
        let first = segments.partition_point(|segment| segment.offsets.start < self.uncached_below);
        let mut all = segments.range(first..).map(|segment| segment.offsets.clone());
        let found = all.find(|offsets| offsets.start != self.base && is_settled(offsets.clone()));
        drop(segments);
        if let Some(offsets) = found {
            self.uncached_below = offsets.start + 1;
            self.reader.files.uncache(&self.reader.path(offsets.start));
        }
    }

    /// Starts a new segment if the last was started longer ago than that.
    pub fn roll_after(&mut self, age: Duration) -> io::Result<()> {
        if self.rolled_at.elapsed() >= age { self.roll() } else { Ok(()) }
    }

    /// Starts a new segment if the last is longer than that.
    pub fn roll_beyond(&mut self, len: u64) -> io::Result<()> {
        if self.len > len { self.roll() } else { Ok(()) }
    }

    /// Starts a new segment, unless the last is empty.
    pub fn roll(&mut self) -> io::Result<()> {
        if self.len > 0 {
            self.start_segment()?;
            self.update_inventory();
        }
        Ok(())
    }

    fn start_segment(&mut self) -> io::Result<()> {
        // Whatever a failed write left behind must be cut off before the file is closed for good.
        self.mend()?;
        (self.base, self.len, self.rolled_at) = (self.end, 0, Instant::now());
        (self.path, self.file, self.needs_mending) =
            (self.reader.path(self.base).into(), None, true);
        self.reader.segments.lock().push_back(Segment::new(self.base, 0, Timestamp::now()));
        // The new file's name preserves the end offset once every older segment is deleted.
        self.mend()
    }

    /// Deletes the oldest segment that is `expendable`, and says whether there was one.
    pub fn remove_oldest(&mut self, expendable: impl Fn(&Segment) -> bool) -> io::Result<bool> {
        let segments = self.reader.segments.lock();
        let is_removable = |segment: &Segment| {
            (segment.len > 0 || segment.offsets.start != self.base) && expendable(segment)
        };
        let Some(index) = segments.iter().position(is_removable) else { return Ok(false) };
        let (base, len) = (segments[index].offsets.start, segments[index].len);
        drop(segments);
        if base == self.base {
            self.roll()?;
        }
        self.mend()?;
        let mut listed = self.listed();
        listed.remove(index);
        self.inventory.save(&self.reader, listed)?;
        self.reader.segments.lock().remove(index);
        self.total -= len;
        match self.reader.files.remove(&self.reader.path(base)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(true),
        }
    }

    /// Whether the folder had an inventory, or has been given one.
    pub fn has_inventory(&self) -> bool {
        !self.inventory.segments.is_empty()
    }

    /// Saves the inventory if it has changed. One that lags reports no false loss, so a failure is
    /// left for the next call to retry.
    pub fn update_inventory(&mut self) {
        let listed = self.listed();
        if self.inventory.end < self.end {
            self.inventory.note_end(&self.reader, self.end);
        }
        // Until it is mended, the last segment may not exist.
        if !self.needs_mending && !self.inventory.agrees_with(&listed) {
            let _ = self.inventory.save(&self.reader, listed);
        }
    }

    /// Notices the segments that were deleted from under the running log, and goes on without them.
    pub fn check_files(&mut self) -> io::Result<()> {
        for Listed { offsets, len } in self.listed() {
            let base = offsets.start;
            if self.reader.path(base).try_exists().unwrap_or(true) {
                continue;
            }
            if len > 0 {
                self.reader.damage.note_loss(self.reader.damage.loss(base, "is missing", offsets));
            } else if base == self.base {
                self.needs_mending = true;
                self.mend()?;
            }
            self.remove_oldest(|segment| segment.offsets.start == base)?;
        }
        self.update_inventory();
        self.reader.damage.losses.as_ref().map_or(Ok(()), |losses| losses.save())
    }

    fn listed(&self) -> Vec<Listed> {
        let segments = self.reader.segments.lock();
        segments
            .iter()
            .map(|segment| Listed { offsets: segment.offsets.clone(), len: segment.len })
            .collect()
    }

    /// Makes the last segment's file, or cuts off what a failed write has left beyond its length.
    /// The sync that follows tests whether the disk works again.
    fn mend(&mut self) -> io::Result<()> {
        if self.needs_mending {
            self.file = None;
            let mut file = self.reader.files.open(&self.path)?;
            file.truncate(self.len).and_then(|()| file.sync())?;
            self.needs_mending = false;
        }
        Ok(())
    }
}
