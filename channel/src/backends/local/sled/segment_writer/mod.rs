//! Appends to a folder of segment files, and recovers it. Every call that touches a file blocks.

mod rewrite;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use jiff::Timestamp;
use leat_platform::files::WritableFile;

use super::frame;
use super::inventory::{Inventory, Listed};
use super::segment_reader::{Segment, SegmentReader};
use super::survey::{Survey, loss_before};
use crate::{LogError, Offset};

/// A quota is spread over this many segments, which sets how finely the log is trimmed.
const SEGMENTS_PER_QUOTA: u64 = 32;
/// Recovery reads the last segment whole, so this bounds the time it takes.
const MAX_SEGMENT_BYTES: u64 = 32 * 1024 * 1024;
/// The size at which a batch is written. Beyond it, a sync costs little compared with the write,
/// while allocating more memory costs a lot.
const BUFFER_BYTES: usize = 1024 * 1024;
/// The name under which a segment is written anew, before it takes the old one's place.
const REWRITE: &str = "rewrite.partial";

#[derive(Debug)]
pub(super) struct SegmentWriter {
    reader: Arc<SegmentReader>,
    inventory: Inventory,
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
        segments.push(last);
        *reader.segments.lock() = segments.into();
        let mut writer = Self {
            segment_bytes: (quota / SEGMENTS_PER_QUOTA).clamp(1, MAX_SEGMENT_BYTES),
            total: reader.bytes(),
            reader,
            inventory,
            file: None,
            base,
            len,
            end,
            staged: Vec::new(),
            staged_records: 0,
        };
        writer.file = Some(writer.reopen()?);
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
            last.index_position(first, position);
        }
        self.inventory.note_end(&self.reader, self.end);
        Ok(())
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
        self.take_file()?;
        (self.base, self.len) = (self.end, 0);
        self.reader.segments.lock().push_back(Segment::new(self.base, 0, Timestamp::now()));
        // The new file's name preserves the end offset once every older segment is deleted.
        self.file = Some(self.reopen()?);
        Ok(())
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
        self.file = Some(self.take_file()?);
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
        // Without a file, the last segment may not exist yet.
        if self.file.is_some() && !self.inventory.agrees_with(&listed) {
            let _ = self.inventory.save(&self.reader, listed);
        }
        self.inventory.close();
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
                self.file = None;
                self.file = Some(self.reopen()?);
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

    fn take_file(&mut self) -> io::Result<Box<dyn WritableFile>> {
        self.file.take().map_or_else(|| self.reopen(), Ok)
    }

    /// Opens the last segment's file. After a failed sync the kernel may hold pages that it will
    /// never write, so everything beyond the synced length is cut off. The sync that follows tests
    /// whether the disk works again.
    fn reopen(&self) -> io::Result<Box<dyn WritableFile>> {
        let mut file = self.reader.files.open(&self.reader.path(self.base))?;
        file.truncate(self.len)?;
        file.sync()?;
        Ok(file)
    }
}
