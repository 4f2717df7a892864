//! Lists and indexes the dead letters, which lie in segment files of their own.

use super::segment_reader::SegmentReader;
use crate::{DeadLetter, LogError};

/// The sled key that says a delivery is buried; its value is the letter's number, `u64 BE`.
///
/// The time tells apart equal offsets of a channel that was deleted and made again.
pub(super) fn index_key(letter: &DeadLetter) -> Vec<u8> {
    let offset = letter.burial.position.offset.to_be_bytes();
    let time = letter.burial.stored_at.as_microsecond().to_be_bytes();
    [b"dead/", letter.burial.subscriber.as_bytes(), &offset, &time].concat()
}

pub(super) fn list(
    segments: &SegmentReader,
    after: Option<u64>,
    max: usize,
) -> Result<Vec<(u64, DeadLetter)>, LogError> {
    let mut letters = Vec::new();
    let mut from = after.map_or(0, |after| after.saturating_add(1));
    while letters.len() < max {
        let (page, next) = segments.read(from, max - letters.len(), |frame| {
            Some((frame.offset, DeadLetter::from_stored(frame.payload)?))
        })?;
        letters.extend(page);
        if std::mem::replace(&mut from, next) == next {
            break;
        }
    }
    Ok(letters)
}
