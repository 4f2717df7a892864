//! One record in a segment file. All numbers are little-endian.
//!
//! ```text
//! u32  checksum of the next 24 bytes
//! u32  length of the payload
//! u64  offset
//! i64  time, in microseconds since 1970
//! u32  checksum of the payload
//! ...  payload
//! ```
//!
//! The header has its own checksum so that a reader can find the next record after damage. Both
//! are CRC-32 from the folder's salt, so that an event's data cannot pose as a record.

use jiff::Timestamp;

use crate::Offset;

pub(super) const HEADER_LEN: usize = 28;

#[derive(Debug)]
pub(super) struct Frame<'a> {
    pub offset: Offset,
    pub time: Timestamp,
    pub payload: &'a [u8],
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Header {
    pub offset: Offset,
    time: Timestamp,
    payload_len: u32,
    payload_checksum: u32,
}

pub(super) fn write(
    out: &mut Vec<u8>,
    salt: u32,
    offset: Offset,
    time: Timestamp,
    write_payload: impl FnOnce(&mut Vec<u8>),
) {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER_LEN]);
    write_payload(out);
    let (header, payload) = out[start..].split_at_mut(HEADER_LEN);
    header[4..8].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    header[8..16].copy_from_slice(&offset.get().to_le_bytes());
    header[16..24].copy_from_slice(&time.as_microsecond().to_le_bytes());
    header[24..].copy_from_slice(&checksum(salt, payload).to_le_bytes());
    let header_checksum = checksum(salt, &header[4..]);
    header[..4].copy_from_slice(&header_checksum.to_le_bytes());
}

impl Header {
    /// Returns `None` unless `bytes` start with an intact header.
    pub fn parse(bytes: &[u8], salt: u32) -> Option<Self> {
        let (stated, rest) = bytes.get(..HEADER_LEN)?.split_first_chunk()?;
        if u32::from_le_bytes(*stated) != checksum(salt, rest) {
            return None;
        }
        let (payload_len, rest) = rest.split_first_chunk()?;
        let (offset, rest) = rest.split_first_chunk()?;
        let (time, rest) = rest.split_first_chunk()?;
        Some(Self {
            offset: Offset::new(u64::from_le_bytes(*offset)),
            time: Timestamp::from_microsecond(i64::from_le_bytes(*time)).ok()?,
            payload_len: u32::from_le_bytes(*payload_len),
            payload_checksum: u32::from_le_bytes(*rest.first_chunk()?),
        })
    }

    pub fn frame_len(&self) -> usize {
        HEADER_LEN + self.payload_len as usize
    }

    /// Returns `None` unless `bytes`, which start with this header, hold its payload intact.
    pub fn frame<'a>(&self, bytes: &'a [u8], salt: u32) -> Option<Frame<'a>> {
        let payload = bytes.get(HEADER_LEN..self.frame_len())?;
        let intact = checksum(salt, payload) == self.payload_checksum;
        intact.then_some(Frame { offset: self.offset, time: self.time, payload })
    }
}

fn checksum(salt: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(salt);
    hasher.update(bytes);
    hasher.finalize()
}
