//! Reads a log without subscribing to it. Such a reader does not keep records from being trimmed,
//! and nothing waits for it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use futures_util::Stream;
use futures_util::stream::{select_all, try_unfold};
use jiff::Timestamp;
use leat_channel::{Log, LogError, Offset, Partition, Position, Record};
use tokio::task::yield_now;

use crate::routing::PAGE_RECORDS;

/// Reads what a log holds now, a partition at a time.
#[derive(Debug)]
pub struct Scan {
    log: Arc<dyn Log>,
    left: VecDeque<(Partition, Range<Offset>)>,
}

impl Scan {
    pub async fn new(
        log: Arc<dyn Log>,
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> Result<Self, LogError> {
        let starts = log.positions_at(since.unwrap_or_default()).await?;
        let ends = match until {
            Some(time) => log.positions_at(time).await?,
            None => log.ends().await?,
        };
        let range = |start: Position| {
            let end = ends.iter().find(|end| end.partition == start.partition)?;
            (start.offset < end.offset).then_some((start.partition, start.offset..end.offset))
        };
        Ok(Self { left: starts.into_iter().filter_map(range).collect(), log })
    }

    /// Limits the scan to at most `most` offsets. Each partition keeps its newest ones, in
    /// proportion to its size.
    pub fn newest(mut self, most: u64) -> Self {
        let share = (most as f64 / self.left() as f64).min(1.0);
        for (_, offsets) in &mut self.left {
            offsets.start = offsets.end - ((offsets.end - offsets.start) as f64 * share) as u64;
        }
        self
    }

    /// Splits off the newest offsets of one partition, at most `most` of them.
    pub fn split_newest(&mut self, most: u64) -> Option<(Partition, Self)> {
        let (partition, offsets) = self.left.pop_back()?;
        let start = offsets.end - most.min(offsets.end - offsets.start);
        if start > offsets.start {
            self.left.push_back((partition, offsets.start..start));
        }
        Some((
            partition,
            Self { log: self.log.clone(), left: [(partition, start..offsets.end)].into() },
        ))
    }

    pub fn skip(&mut self, partition: Partition) {
        self.left.retain(|(other, _)| *other != partition);
    }

    /// How many offsets are still to be read.
    pub fn left(&self) -> u64 {
        self.left.iter().map(|(_, offsets)| offsets.end - offsets.start).sum()
    }

    /// The offsets that are read next.
    pub fn ahead(&self) -> Option<(Partition, Range<Offset>)> {
        self.left.front().cloned()
    }

    /// When the oldest of the partitions' first records was stored.
    pub async fn first(mut self) -> Result<Option<Timestamp>, LogError> {
        let mut oldest = None;
        while let Some((partition, records)) = self.next().await? {
            if let Some(first) = records.first() {
                oldest = Some(first.stored_at.min(oldest.unwrap_or(Timestamp::MAX)));
                self.skip(partition);
            }
        }
        Ok(oldest)
    }

    pub async fn next(&mut self) -> Result<Option<(Partition, Vec<Record>)>, LogError> {
        let Some((partition, offsets)) = self.left.pop_front() else { return Ok(None) };
        let mut page =
            self.log.read(Position { partition, offset: offsets.start }, 4 * PAGE_RECORDS).await?;
        page.records.truncate(page.records.partition_point(|record| record.offset < offsets.end));
        if (offsets.start + 1..offsets.end).contains(&page.next) {
            self.left.push_front((partition, page.next..offsets.end));
        }
        yield_now().await;
        Ok(Some((partition, page.records)))
    }
}

/// Streams the records that are appended from now on. A slow consumer falls behind, and skips the
/// records that are trimmed meanwhile.
pub async fn follow(
    log: Arc<dyn Log>,
) -> Result<impl Stream<Item = Result<Vec<Record>, LogError>>, LogError> {
    let step = |(log, from): (Arc<dyn Log>, Position)| async move {
        log.wait_for(from).await;
        let page = log.read(from, PAGE_RECORDS).await?;
        Ok(Some((page.records, (log, Position { offset: page.next, ..from }))))
    };
    let ends = log.ends().await?;
    Ok(select_all(ends.into_iter().map(|end| Box::pin(try_unfold((log.clone(), end), step)))))
}
