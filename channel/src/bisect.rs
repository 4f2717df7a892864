use jiff::Timestamp;

use crate::{LogError, Offset, Page, Record};

/// Finds the offset of the first retained record that was stored at or after `time`, or else the
/// `end`. It assumes that records are in the order of their times. `read_one` reads a page of at
/// most one record.
pub(crate) async fn bisect<Read: Future<Output = Result<Page, LogError>>>(
    end: Offset,
    time: Timestamp,
    read_one: impl Fn(Offset) -> Read,
) -> Result<Offset, LogError> {
    let (mut low, mut high, mut found) = (Offset::ZERO, end, end);
    while low < high {
        let middle = low.midpoint(high);
        match first_from(&read_one, middle).await?.filter(|record| record.offset < high) {
            Some(earlier) if earlier.stored_at < time => low = earlier.offset + 1,
            later => (high, found) = (middle, later.map_or(found, |record| record.offset)),
        }
    }
    Ok(found)
}

async fn first_from<Read: Future<Output = Result<Page, LogError>>>(
    read_one: &impl Fn(Offset) -> Read,
    mut offset: Offset,
) -> Result<Option<Record>, LogError> {
    loop {
        let mut page = read_one(offset).await?;
        if !page.records.is_empty() || std::mem::replace(&mut offset, page.next) == page.next {
            return Ok(page.records.pop());
        }
    }
}
