//! Reads a folder of segment files. Each is named after its first offset and holds frames back to
//! back. Every call that touches a file blocks.

use std::collections::VecDeque;
use std::io;
use std::ops::{ControlFlow, Range};
use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;
use leat_platform::files::Files;
use parking_lot::{Mutex, RwLock};

use super::damage::Damage;
use super::frame::{Frame, HEADER_LEN, Header};
use super::layout::segment_name;
use super::losses::Losses;
use crate::record_cache::PAGE_BYTES;
use crate::{LogError, Offset};

/// The distance, in bytes, between the entries of a segment's sparse index.
const INDEX_INTERVAL_BYTES: u64 = 64 * 1024;

#[derive(Debug)]
pub(super) struct SegmentReader {
    pub files: Arc<dyn Files>,
    pub folder: PathBuf,
    pub salt: u32,
    pub damage: Damage,
    /// This lock is held for writing while a segment's file is replaced.
    pub layout: RwLock<()>,
    /// The segments, oldest first. The writer appends to the last.
    pub segments: Mutex<VecDeque<Segment>>,
}

#[derive(Debug)]
pub(super) struct Segment {
    pub offsets: Range<Offset>,
    /// The bytes that are synced.
    pub len: u64,
    pub last_write: Timestamp,
    /// Maps some offsets to their positions in the file. Reads and writes fill it as they go, so no
    /// index is stored.
    pub sparse_index: Vec<(Offset, u64)>,
}

impl Segment {
    pub fn new(base: Offset, len: u64, last_write: Timestamp) -> Self {
        Self { offsets: base..base, len, last_write, sparse_index: Vec::new() }
    }

    pub fn index_position(&mut self, offset: Offset, position: u64) {
        if position >= self.sparse_index.last().map_or(0, |last| last.1) + INDEX_INTERVAL_BYTES {
            self.sparse_index.push((offset, position));
        }
    }
}

impl SegmentReader {
    pub fn new(
        files: Arc<dyn Files>,
        folder: PathBuf,
        salt: u32,
        losses: Option<Arc<Losses>>,
    ) -> Self {
        let damage = Damage::new(files.clone(), folder.clone(), losses);
        let (layout, segments) = Default::default();
        Self { files, folder, salt, damage, layout, segments }
    }

    pub fn path(&self, base: Offset) -> PathBuf {
        self.folder.join(segment_name(base))
    }

    pub fn bytes(&self) -> u64 {
        self.segments.lock().iter().map(|segment| segment.len).sum()
    }

    /// The offsets of the segment in which `offset` lies.
    pub fn segment_of(&self, offset: Offset) -> Option<Range<Offset>> {
        self.locate(offset).map(|(offsets, _)| offsets).filter(|offsets| offsets.contains(&offset))
    }

    pub fn holds(&self, offset: Offset) -> bool {
        self.segment_of(offset).is_some()
    }

    /// Decodes a page of records from one segment, and says where to read on.
    pub fn read<T>(
        &self,
        from: Offset,
        max_records: usize,
        decode: impl Fn(Frame<'_>) -> Option<T>,
    ) -> Result<(Vec<T>, Offset), LogError> {
        let _layout = self.layout.read();
        let Some((offsets, bytes)) = self.locate(from) else { return Ok((Vec::new(), from)) };
        let (mut records, mut size, mut next) = (Vec::new(), 0, offsets.end);
        let read_ahead = if max_records == 1 { INDEX_INTERVAL_BYTES } else { PAGE_BYTES / 2 };
        let walked = self.walk(offsets.clone(), bytes, from, read_ahead, |frame, _| {
            let (offset, len) = (frame.offset, frame.payload.len() as u64);
            records.extend(decode(frame));
            size += len;
            if records.len() < max_records && size < PAGE_BYTES {
                return ControlFlow::Continue(());
            }
            next = offset + 1;
            ControlFlow::Break(())
        });
        match walked {
            Ok(()) => Ok((records, next)),
            // The segment was trimmed meanwhile, which leaves a gap like any other.
            Err(_) if self.locate(from).is_none_or(|now| now.0.start != offsets.start) => {
                Ok((Vec::new(), offsets.end))
            }
            Err(cause) => Err(LogError::io("read", &self.path(offsets.start), &cause)),
        }
    }

    /// The segment that holds `from` or follows it, and the part of its file to search.
    fn locate(&self, from: Offset) -> Option<(Range<Offset>, Range<u64>)> {
        let segments = self.segments.lock();
        let segment = segments.get(segments.partition_point(|s| s.offsets.end <= from))?;
        let passed = segment.sparse_index.partition_point(|&(offset, _)| offset <= from);
        let start = segment.sparse_index[..passed].last().map_or(0, |&(_, position)| position);
        Some((segment.offsets.clone(), start..segment.len))
    }

    /// Visits the intact frames of the segment with those `offsets`, within `bytes` and from offset
    /// `from` on. `visit` also gets the file position where each ends. Damaged bytes are set aside.
    pub fn walk(
        &self,
        mut offsets: Range<Offset>,
        bytes: Range<u64>,
        from: Offset,
        read_ahead: u64,
        mut visit: impl FnMut(Frame<'_>, u64) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let base = offsets.start;
        let (path, end) = (self.path(base), bytes.end);
        let mut window =
            Window { reader: self, path, end, read_ahead, start: 0, bytes: Vec::new() };
        let (mut position, mut sound_until) = (bytes.start, bytes.start);
        let mut wanted = from.max(base);
        let mut next_indexed = position + INDEX_INTERVAL_BYTES;
        while let head = window.at(position, HEADER_LEN)?
            && head.len() >= HEADER_LEN
        {
            // The offset is checked too, since a block that the disk wrote to the wrong place holds
            // intact frames that are out of order.
            let Some(header) =
                Header::parse(head, self.salt).filter(|header| offsets.contains(&header.offset))
            else {
                position += 1;
                continue;
            };
            let start = position;
            position += header.frame_len() as u64;
            offsets.start = header.offset + 1;
            if start >= next_indexed {
                next_indexed = start + INDEX_INTERVAL_BYTES;
                self.index_position(base, header.offset, start);
            }
            if header.offset < from {
                sound_until = position;
            } else if let Some(frame) =
                header.frame(window.at(start, header.frame_len())?, self.salt)
            {
                self.damage.set_aside(base, sound_until..start, wanted..frame.offset);
                (sound_until, wanted) = (position, frame.offset + 1);
                if visit(frame, position).is_break() {
                    return Ok(());
                }
            }
        }
        self.damage.set_aside(base, sound_until..end, wanted..offsets.end);
        Ok(())
    }

    fn index_position(&self, base: Offset, offset: Offset, position: u64) {
        let mut segments = self.segments.lock();
        if let Ok(index) = segments.binary_search_by_key(&base, |segment| segment.offsets.start) {
            segments[index].index_position(offset, position);
        }
    }
}

/// A buffered view of a file up to `end`.
struct Window<'a> {
    reader: &'a SegmentReader,
    path: PathBuf,
    end: u64,
    read_ahead: u64,
    start: u64,
    bytes: Vec<u8>,
}

impl Window<'_> {
    /// The bytes from `position` on: at least `wanted`, unless the file ends first.
    fn at(&mut self, position: u64, wanted: usize) -> io::Result<&[u8]> {
        let left = self.end.saturating_sub(position);
        let wanted = left.min(wanted as u64);
        if wanted == 0 {
            return Ok(&[]);
        }
        if position + wanted > self.start + self.bytes.len() as u64 {
            let len = left.min(wanted.max(self.read_ahead));
            self.bytes = self.reader.files.read(&self.path, position, len as usize)?;
            self.start = position;
        }
        Ok(&self.bytes[(position - self.start) as usize..])
    }
}
