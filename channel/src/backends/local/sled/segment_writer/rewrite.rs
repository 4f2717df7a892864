//! Takes records out of a segment. A crash leaves either the old file or the new one.

use std::io;
use std::ops::ControlFlow;
use std::path::Path;

use super::{BUFFER_BYTES, Listed, REWRITE, SegmentReader, SegmentWriter, frame};
use crate::Offset;

impl SegmentWriter {
    /// Writes a segment anew, with only the records to `keep`. They keep their offsets.
    pub fn rewrite(&mut self, base: Offset, keep: impl Fn(Offset) -> bool) -> io::Result<()> {
        // The last segment must end with the last offset that was given out.
        if base == self.base {
            self.roll()?;
        }
        self.file = Some(self.take_file()?);
        let (reader, mut listed) = (self.reader(), self.listed());
        let Some(index) = listed.iter().position(|segment| segment.offsets.start == base) else {
            return Ok(());
        };
        let (partial, before) = (reader.folder.join(REWRITE), listed[index].len);
        let len = copy_records(&reader, &listed[index], &partial, keep).inspect_err(|_| {
            let _ = reader.files.remove(&partial);
        })?;
        listed[index].len = len;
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
