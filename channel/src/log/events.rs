use std::fmt::Debug;
use std::sync::Weak;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use leat_event::Event;

use crate::bisect::bisect;
use crate::{AppendError, LogError, Offset, Page, Partition, Position};

/// Who appends. Each is refused before the next, so that the replies which let a full log drain
/// still find room.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Producer,
    /// A source, or a subscriber of another channel.
    Internal,
    /// One of the channel's own subscribers.
    Subscriber,
}

/// The part of a [`Log`](crate::Log) that holds the events, in order within each partition.
#[async_trait]
pub trait EventStore: Debug + Send + Sync {
    /// Stores the events in order. On success they are durable, and only then can they be read.
    async fn append(&self, events: Vec<Event>, origin: Origin) -> Result<(), AppendError>;

    /// Works like [`append`](Self::append), but a server that keeps the channel's dedup window drops
    /// the events that it has seen. Returns how many it has dropped.
    async fn append_new(&self, events: Vec<Event>, origin: Origin) -> Result<usize, AppendError> {
        self.append(events, origin).await.map(|()| 0)
    }

    /// An offset beyond every event whose append has returned, and not beyond any later one.
    async fn end(&self, partition: Partition) -> Result<Offset, LogError>;

    /// The [`end`](Self::end) of every partition.
    async fn ends(&self) -> Result<Vec<Position>, LogError> {
        Ok(vec![Position {
            partition: Partition::FIRST,
            offset: self.end(Partition::FIRST).await?,
        }])
    }

    /// Works like [`ends`](Self::ends), but does not fail for a partition that is out of reach. That
    /// has the last end that this process has seen, or [`Offset::MAX`] if it has seen none.
    async fn known_ends(&self) -> Result<Vec<Position>, LogError> {
        self.ends().await
    }

    /// Whether the partition could be read when it was last tried. This makes no request.
    fn is_reachable(&self, _partition: Partition) -> bool {
        true
    }

    /// Works like [`positions_at`](Self::positions_at), for one partition.
    async fn offset_at(&self, partition: Partition, time: Timestamp) -> Result<Offset, LogError> {
        let mut all = self.positions_at(time).await?.into_iter();
        Ok(all.find(|at| at.partition == partition).map_or(Offset::ZERO, |at| at.offset))
    }

    /// In each partition, where the kept events that were stored from `time` on begin.
    async fn positions_at(&self, time: Timestamp) -> Result<Vec<Position>, LogError> {
        let at = |offset| Position { partition: Partition::FIRST, offset };
        let end = self.end(Partition::FIRST).await?;
        Ok(vec![at(bisect(end, time, |offset| self.read(at(offset), 1)).await?)])
    }

    /// Returns once a read from `position` would advance.
    async fn wait_for(&self, position: Position);

    /// Reads up to `max_records`, and fewer where they are large. It does not wait for new ones.
    async fn read(&self, from: Position, max_records: usize) -> Result<Page, LogError>;

    /// While `time` has a strong reference, settled events are kept for at least that long, room
    /// permitting. This affects only a log that Leat trims and that outlasts the process.
    fn extend_retention(&self, _time: Weak<Duration>) {}

    /// Drops settled events that are older than the retention, the data of the dead letters that
    /// have left the queue, and idle caches.
    async fn trim(&self) -> Result<(), LogError>;
}
