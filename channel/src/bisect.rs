use jiff::Timestamp;

use crate::{Log, LogError, Offset, Partition, Position, Record};

/// Finds the offset of the first retained record that was stored at or after `time`, or else the
/// end. It assumes that records are in the order of their times.
pub(crate) async fn bisect(log: &(impl Log + ?Sized), time: Timestamp) -> Result<Offset, LogError> {
    let end = log.end(Partition::FIRST).await?;
    let (mut low, mut high, mut found) = (Offset::ZERO, end, end);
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
        let mut page = log.read(Position { partition: Partition::FIRST, offset }, 1).await?;
        if !page.records.is_empty() || std::mem::replace(&mut offset, page.next) == page.next {
            return Ok(page.records.pop());
        }
    }
}
