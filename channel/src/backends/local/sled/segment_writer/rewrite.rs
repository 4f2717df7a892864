//! Takes records out of a segment. A crash leaves either the old file or the new one.

use std::io;
use std::ops::ControlFlow;
use std::path::Path;

use super::{Listed, REWRITE, SegmentReader, SegmentWriter, frame};
use crate::Offset;

const BUFFER_BYTES: usize = 1024 * 1024;

/// A synced copy of a segment, with only some of its records. They keep their offsets. A folder has
/// one copy at a time.
#[derive(Debug)]
pub(crate) struct SegmentCopy {
    base: Offset,
    len: u64,
}

impl SegmentCopy {
    /// Copies a segment other than the last. Returns `None` if that has been deleted.
    pub(in super::super) fn make(
        reader: &SegmentReader,
        base: Offset,
        keep: impl Fn(Offset) -> bool,
    ) -> io::Result<Option<Self>> {
        let find = || {
            let segments = reader.segments.lock();
            let segment = segments.iter().find(|segment| segment.offsets.start == base)?;
            Some(Listed { offsets: segment.offsets.clone(), len: segment.len })
        };
        let (Some(listed), partial) = (find(), reader.folder.join(REWRITE)) else {
            return Ok(None);
        };
        match copy_records(reader, &listed, &partial, keep) {
            Ok(len) => Ok(Some(Self { base, len })),
            Err(error) => {
                let _ = reader.files.remove(&partial);
                find().map_or(Ok(None), |_| Err(error))
            }
        }
    }
}

impl SegmentWriter {
    /// Writes a segment anew, with only the records to `keep`.
    pub fn rewrite(&mut self, base: Offset, keep: impl Fn(Offset) -> bool) -> io::Result<()> {
        // The last segment must end with the last offset that was given out.
        if base == self.base {
            self.roll()?;
        }
        SegmentCopy::make(&self.reader, base, keep)?.map_or(Ok(()), |copy| self.replace(copy))
    }

    /// Puts a copy in the place of its segment.
    pub fn replace(&mut self, SegmentCopy { base, len }: SegmentCopy) -> io::Result<()> {
        self.mend()?;
        let (reader, mut listed) = (self.reader(), self.listed());
        let partial = reader.folder.join(REWRITE);
        let Some(index) = listed.iter().position(|segment| segment.offsets.start == base) else {
            return reader.files.remove(&partial);
        };
        let before = std::mem::replace(&mut listed[index].len, len);
        self.inventory.save(&reader, listed)?;
        {
            let _layout = reader.layout.write();
            reader.files.rename(&partial, &reader.path(base))?;
            let segment = &mut reader.segments.lock()[index];
            (segment.len, segment.sparse_index) = (len, Vec::new());
        }
        self.total = self.total - before + len;
        // Opening the file makes the rename durable.
        reader.files.open(&reader.path(base)).map(drop)
    }
}

/// Returns the length of the copy, which is synced.
fn copy_records(
    reader: &SegmentReader,
    Listed { offsets, len }: &Listed,
    to: &Path,
    keep: impl Fn(Offset) -> bool,
) -> io::Result<u64> {
    let mut file = reader.files.open(to)?;
    file.truncate(0)?;
    let (mut buffer, mut copied, mut written) = (Vec::new(), 0, Ok(()));
    reader.walk(offsets.clone(), 0..*len, Offset::ZERO, BUFFER_BYTES as u64, |record, _| {
        if keep(record.offset) {
            let payload = |out: &mut Vec<u8>| out.extend_from_slice(record.payload);
            frame::write(&mut buffer, reader.salt, record.offset, record.time, payload);
        }
        if buffer.len() >= BUFFER_BYTES {
            written = file.write(copied, &buffer);
            copied += buffer.len() as u64;
            buffer.clear();
        }
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    written.and_then(|()| file.write(copied, &buffer)).and_then(|()| file.sync())?;
    Ok(copied + buffer.len() as u64)
}
