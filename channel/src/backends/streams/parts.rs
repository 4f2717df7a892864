//! Splits what may be too large for one message. Other replicas' messages can come between the
//! parts. This is a stored format:
//!
//! ```text
//! "\0Lp1", a random tag: 16 bytes, this part's index: u32 LE, the count: u32 LE, the bytes
//! ```

use std::collections::VecDeque;

use bytes::Buf;
use uuid::Uuid;

use super::{Message, Outgoing};
use crate::Offset;

const MAGIC: &[u8; 4] = b"\0Lp1";
const PART_BYTES: usize = 128 * 1024;
/// A writer that dies leaves its parts unfinished, so the oldest are dropped beyond this size.
const MOST_UNFINISHED_BYTES: usize = 128 * 1024 * 1024;

pub(super) fn split(tag: Uuid, whole: &[u8]) -> Vec<Outgoing> {
    let count = whole.len().div_ceil(PART_BYTES) as u32;
    let part = |(index, bytes): (u32, &[u8])| {
        [MAGIC, &tag.as_bytes()[..], &index.to_le_bytes(), &count.to_le_bytes(), bytes]
            .concat()
            .into()
    };
    (0..).zip(whole.chunks(PART_BYTES)).map(part).collect()
}

/// The length of a whole, given how many parts it has and how long the last is.
pub(super) fn whole_len(count: u32, last: usize) -> u64 {
    u64::from(count.saturating_sub(1)) * PART_BYTES as u64 + last as u64
}

pub(super) struct Part<'a> {
    pub tag: Uuid,
    pub index: u32,
    pub count: u32,
    pub bytes: &'a [u8],
}

impl<'a> Part<'a> {
    pub fn of(message: &'a Message) -> Option<Self> {
        let (tag, mut bytes) = message.payload.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (index, count) = (bytes.try_get_u32_le().ok()?, bytes.try_get_u32_le().ok()?);
        Some(Self { tag: Uuid::from_bytes(*tag), index, count, bytes })
    }
}

#[derive(Default)]
pub(super) struct Assembler(VecDeque<Unfinished>);

struct Unfinished {
    tag: Uuid,
    first: Offset,
    parts: u32,
    bytes: Vec<u8>,
}

impl Assembler {
    /// If the message completes a whole, returns that with the offset of its first part.
    pub fn add(&mut self, message: &Message) -> Option<(Offset, Vec<u8>)> {
        let Part { tag, index, count, bytes } = Part::of(message)?;
        if index == 0 {
            self.0.push_back(Unfinished {
                tag,
                first: message.offset,
                parts: 0,
                bytes: Vec::new(),
            });
        }
        while self.0.iter().map(|whole| whole.bytes.len()).sum::<usize>() > MOST_UNFINISHED_BYTES {
            self.0.pop_front();
        }
        let place = self.0.iter().position(|whole| whole.tag == tag && whole.parts == index)?;
        let whole = &mut self.0[place];
        whole.bytes.extend(bytes);
        whole.parts += 1;
        (whole.parts == count)
            .then(|| self.0.remove(place))?
            .map(|whole| (whole.first, whole.bytes))
    }

    pub fn has_begun(&self, first: Offset) -> bool {
        self.0.iter().any(|whole| whole.first == first)
    }
}
