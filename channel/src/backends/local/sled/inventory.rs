//! Which segments a folder should hold. Gaps between segments are normal, so only this list tells a
//! lost one from a deleted one. All numbers are little-endian, and every call blocks.
//!
//! ```text
//! u64    the offset after the last durable record
//! u64    the same, inverted
//! frame  for each segment, oldest first: u64 first offset, u64 end, u64 length in bytes
//! ```
//!
//! It never promises more than is durable: a segment is listed after it is made, and struck off
//! before it is deleted. So a list that lags, is torn or is absent raises no alarm. It is overwritten
//! in place, which lets a full disk still delete a segment.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use leat_platform::files::Files;

use super::frame::{self, Header};
use super::segment_reader::SegmentReader;
use crate::Offset;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Listed {
    pub offsets: Range<Offset>,
    pub len: u64,
}

#[derive(Debug, Default)]
pub(super) struct Inventory {
    /// The listed segments, or none if there is no list. The last may have grown since it was
    /// listed.
    pub segments: Vec<Listed>,
    pub end: Offset,
}

/// The inventory lies beside the folder, so that it survives the folder's loss.
fn path_of(folder: &Path) -> PathBuf {
    folder.with_extension("inventory")
}

impl Inventory {
    pub fn read(reader: &SegmentReader) -> io::Result<Self> {
        match reader.files.read(&path_of(&reader.folder), 0, usize::MAX) {
            Ok(bytes) => Ok(Self::parse(&bytes, reader.salt).unwrap_or_default()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(error),
        }
    }

    /// Deletes the inventory. This must succeed before the folder is deleted.
    pub fn remove(reader: &SegmentReader) -> io::Result<()> {
        match reader.files.remove(&path_of(&reader.folder)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    fn parse(bytes: &[u8], salt: u32) -> Option<Self> {
        let (end, rest) = bytes.split_first_chunk()?;
        let (inverted, rest) = rest.split_first_chunk()?;
        let [end, inverted] = [*end, *inverted].map(u64::from_le_bytes);
        let (numbers, _) = Header::parse(rest, salt)?.frame(rest, salt)?.payload.as_chunks();
        let listed = |numbers: &[[u8; 8]; 3]| {
            let [base, end, len] = numbers.map(u64::from_le_bytes);
            Listed { offsets: Offset::new(base)..Offset::new(end), len }
        };
        let segments = numbers.as_chunks().0.iter().map(listed).collect();
        let end = if end == !inverted { Offset::new(end) } else { Offset::ZERO };
        Some(Self { segments, end })
    }

    /// Whether the list matches `segments`. The last segment's growth is recorded in `end`, and
    /// needs no new list.
    pub fn agrees_with(&self, segments: &[Listed]) -> bool {
        let both = self.segments.split_last().zip(segments.split_last());
        both.is_some_and(|((last, earlier), (last_now, earlier_now))| {
            earlier == earlier_now && (last.offsets.start..self.end) == last_now.offsets
        })
    }

    /// Records the end offset. That value may lag, so the write needs no sync and may fail.
    pub fn note_end(&mut self, reader: &SegmentReader, end: Offset) {
        self.end = end;
        Self::raise_end(&*reader.files, &reader.folder, end);
    }

    /// Works like [`note_end`](Self::note_end), for a folder that need not be open.
    pub fn raise_end(files: &dyn Files, folder: &Path, end: Offset) {
        let _ = files.reopen(&path_of(folder)).and_then(|mut file| {
            let mut known = [[0; 8]; 2];
            file.read(0, known.as_flattened_mut())?;
            let [known, inverted] = known.map(u64::from_le_bytes);
            let end = end.get().max(if known == !inverted { known } else { 0 });
            file.write(0, [end, !end].map(u64::to_le_bytes).as_flattened())
        });
    }

    /// Replaces the list. On success the earlier list is durably gone, though a disk that has no
    /// room for the new one is left with none.
    pub fn save(&mut self, reader: &SegmentReader, segments: Vec<Listed>) -> io::Result<()> {
        self.end = segments.last().map_or(Offset::ZERO, |last| last.offsets.end);
        let mut bytes =
            [self.end.get(), !self.end.get()].map(u64::to_le_bytes).as_flattened().to_vec();
        frame::write(&mut bytes, reader.salt, Offset::ZERO, Timestamp::UNIX_EPOCH, |out| {
            for Listed { offsets, len } in &segments {
                let numbers = [offsets.start.get(), offsets.end.get(), *len];
                out.extend(numbers.map(u64::to_le_bytes).as_flattened());
            }
        });
        self.segments.clear();
        let mut file = reader.files.open(&path_of(&reader.folder))?;
        match file.write(0, &bytes).and_then(|()| file.sync()) {
            Ok(()) => self.segments = segments,
            Err(_) => file.truncate(0).and_then(|()| file.sync())?,
        }
        Ok(())
    }
}
