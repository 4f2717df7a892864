//! The data of a dead letter that is too large for one record. This is a stored format.
//!
//! Each part has the key `part <number> <the letter's key>`. The letter follows them without its
//! data, and with a header `leat-parts` that holds the offset of the first and their count.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use super::history::History;
use super::letter_topic::LetterTopic;
use super::writer::Writer;
use crate::backends::kafka::Consumed;
use crate::{AppendError, LogError, Offset};

pub(super) const PARTS: &str = "leat-parts";
/// The size is fixed, so that a letter that is stored again after a crash replaces its earlier
/// parts.
const PART_BYTES: usize = 128 * 1024;

#[derive(Debug, Clone, Copy)]
pub(super) struct Parts {
    first: Offset,
    /// Kafka's largest possible record would need about 16,000 parts.
    count: u16,
}

impl Parts {
    /// Writes the parts one at a time, since Kafka's size limit applies to a whole batch.
    pub async fn write(
        key: &str,
        data: &[u8],
        topic: &LetterTopic,
        writer: &Writer,
    ) -> Result<Self, AppendError> {
        let limit = u64::from(u16::MAX) * PART_BYTES as u64;
        let count = u16::try_from(data.len().div_ceil(PART_BYTES))
            .map_err(|_| AppendError::TooLarge { size: data.len() as u64, limit })?;
        let mut parts = Self { first: Offset::MAX, count };
        for (key, part) in parts.keys(key).into_iter().zip(data.chunks(PART_BYTES)) {
            parts.first = parts.first.min(topic.put(&key, Some(part), None, writer).await?);
        }
        Ok(parts)
    }

    /// Reads the `leat-parts` header. Returns `None` unless the record is a letter that was split.
    pub fn of(record: &Consumed<'_>) -> Option<Self> {
        let (_, text) = record.headers.iter().find(|(name, _)| *name == PARTS)?;
        let (first, count) = str::from_utf8(text).ok()?.split_once(' ')?;
        Some(Self { first: first.parse().ok()?, count: count.parse().ok()? })
    }

    pub fn keys(self, letter: &str) -> Vec<String> {
        (0..self.count).map(|number| format!("part {number} {letter}")).collect()
    }

    /// Joins the parts, or returns `None` if one has been deleted. A part that was written again is
    /// found at a later offset, even once compaction has removed the first copy.
    pub async fn read(
        self,
        letter: &str,
        topic: &str,
        kept: Range<Offset>,
        history: &History,
    ) -> Result<Option<Vec<u8>>, LogError> {
        let (mut found, mut from) = (BTreeMap::new(), self.first.max(kept.start));
        while found.len() < self.count.into() && from < kept.end {
            let letter = letter.to_owned();
            let read = move |record: &Consumed<'_>| {
                let key = str::from_utf8(record.key?).ok()?.strip_prefix("part ")?;
                let (number, _) =
                    key.split_once(' ').filter(|(_, letter_key)| *letter_key == letter)?;
                let number = number.parse().ok().filter(|number: &u16| *number < self.count)?;
                Some((number, record.value?.to_vec()))
            };
            let (parts, next) = history.scan(topic, from..kept.end, read).await?;
            found.extend(parts);
            from = next;
        }
        let is_whole = found.len() == usize::from(self.count);
        Ok(is_whole.then(|| found.into_values().collect::<Vec<_>>().concat()))
    }
}

impl fmt::Display for Parts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.first, self.count)
    }
}
