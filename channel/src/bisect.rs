use jiff::Timestamp;

use crate::{Log, LogError, Offset, Position, Record};

/// Finds the offset of the first retained record that was stored at or after `time`, or else the
/// end. It assumes that records are in the order of their times.
pub(crate) async fn bisect(log: &(impl Log + ?Sized), time: Timestamp) -> Result<Offset, LogError> {
    let end = log.end(0).await?;
    let (mut low, mut high, mut found) = (0, end, end);
    while low < high {
        let middle = low.midpoint(high);
        match first_from(log, middle).await?.filter(|record| record.offset < high) {
            Some(earlier) if earlier.stored_at < time => low = earlier.offset + 1,
            later => (high, found) = (middle, later.map_or(found, |record| record.offset)),
        }
    }
    Ok(found)
}

async fn first_from(
    log: &(impl Log + ?Sized),
    mut offset: Offset,
) -> Result<Option<Record>, LogError> {
    loop {
        let mut page = log.read(Position { partition: 0, offset }, 1).await?;
        if !page.records.is_empty() || std::mem::replace(&mut offset, page.next) == page.next {
            return Ok(page.records.pop());
        }
    }
}
