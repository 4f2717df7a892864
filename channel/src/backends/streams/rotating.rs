//! Presents the streams of a partition that [rotates](super::rotation) as one.
//!
//! Nothing stops a replica from writing to a sealed stream, or from reading beyond its end. So each
//! append and each read is followed by a look at the state, and counts if the stream was not sealed
//! by then. That look is free most of the time: a seal comes long after its announcement, so a recent
//! state without an announcement proves that there is no seal yet.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::operation::Operation;
use super::replica::{Replica, in_turn};
use super::rotation::{Generation, Phase, Rotation, Step};
use super::{Cursor, Info, Message, Outgoing, Purpose, Refusal, Stream, Streams};
use crate::{LogError, Offset, Partition};

/// The time between seeing an announcement and sealing. Replicas of every version must agree on it.
const NOTICE: Duration = Duration::from_secs(5);
/// A state is recent for this long. The rest of the notice allows for clocks that run apart.
const RECENT: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Rotating {
    streams: Arc<dyn Streams>,
    replica: Arc<Replica>,
    partition: Partition,
    /// The name of the first stream, with which those of the later ones begin.
    name: String,
    /// The handle that appends have used last, with its generation.
    current: Mutex<(u64, Arc<dyn Stream>)>,
    /// The handle of the previous stream, which remembers its connection.
    previous: Mutex<Option<(u64, Arc<dyn Stream>)>>,
    /// Its holder looks for the end of the sealed stream, on behalf of all who wait for that.
    switching: tokio::sync::Mutex<()>,
    strays: tokio::sync::Mutex<Option<Strays>>,
    /// The generation is known to reach this offset in the partition. Reading below it needs no look at the
    /// state, so a backlog is delivered while the server takes no writes.
    reached: Mutex<(Generation, Offset)>,
}

/// The messages beyond the end of the previous stream. They are those that were under way when it was
/// sealed, which bounds them.
#[derive(Debug)]
struct Strays {
    generation: u64,
    /// They are complete up to this time.
    as_of: Instant,
    hasher: RandomState,
    hashes: HashSet<u64>,
}

impl Rotating {
    pub fn new(
        streams: Arc<dyn Streams>,
        replica: Arc<Replica>,
        partition: Partition,
    ) -> Arc<Self> {
        let first = streams.stream(Purpose::Events(partition, 0));
        let (name, current) = (first.name().to_owned(), Mutex::new((0, first)));
        let (previous, switching, strays, reached) = Default::default();
        Arc::new(Self {
            streams,
            replica,
            partition,
            name,
            current,
            previous,
            switching,
            strays,
            reached,
        })
    }

    pub fn rotation(&self) -> Rotation {
        self.replica.view().state.rotation(self.partition)
    }

    /// Begins a rotation. The next stream is created first, so that appends go on if the server refuses it.
    pub async fn announce(&self, current: Generation) -> Result<(), LogError> {
        // A replica that has slept must not create a stream that has come and gone meanwhile.
        self.replica.refresh().await?;
        if self.rotation().current != current {
            return Ok(());
        }
        let next =
            self.streams.stream(Purpose::Events(self.partition, current.number.saturating_add(1)));
        match next.inspect().await? {
            None => next.create().await?,
            Some(info) if info.offsets.end == Offset::ZERO => {}
            Some(_) => {
                return Err(LogError::new(format!(
                    "the stream {} has events from before the channel's state was lost; delete it, so that Leat can use its name",
                    next.name()
                )));
            }
        }
        self.take(current, Step::Announce).await
    }

    /// Completes the rotations that any replica announces.
    pub async fn keep_rotating(&self) {
        loop {
            let Rotation { current, phase, .. } = self.until(|now| now.phase != Phase::Open).await;
            let taken = match phase {
                Phase::Sealed => self.switch(current).await,
                _ => {
                    sleep(NOTICE).await;
                    self.take(current, Step::Seal).await
                }
            };
            if self.replica.monitor.observe(taken).is_err() {
                sleep(RETRY_INTERVAL).await;
            }
        }
    }

    /// Deletes the previous stream if it lies below `floor` and ended before `time`.
    pub async fn drop_previous(&self, floor: Offset, time: Timestamp) -> Result<(), LogError> {
        let Rotation { current, previous, .. } = self.rotation();
        if let Some((previous, ended)) = previous
            && current.base <= floor
            && ended < time
        {
            self.stream(previous).delete().await?;
            self.take(current, Step::ForgetPrevious).await?;
        }
        if self.rotation().previous.is_none() {
            self.previous.lock().take();
            self.strays.lock().await.take();
        }
        Ok(())
    }

    async fn take(&self, current: Generation, step: Step) -> Result<(), LogError> {
        let (partition, generation) = (self.partition, current.number);
        self.replica.submit(&[Operation::Rotate { partition, generation, step }]).await.map(drop)
    }

    async fn until(&self, is_reached: impl Fn(Rotation) -> bool) -> Rotation {
        let mut epochs = self.replica.epoch.subscribe();
        loop {
            match self.rotation() {
                rotation if is_reached(rotation) => return rotation,
                _ => _ = epochs.changed().await,
            }
        }
    }

    fn stream(&self, Generation { number, .. }: Generation) -> Arc<dyn Stream> {
        let new = || (number, self.streams.stream(Purpose::Events(self.partition, number)));
        let mut current = self.current.lock();
        if current.0 < number {
            *current = new();
        }
        if current.0 == number {
            return current.1.clone();
        }
        let mut previous = self.previous.lock();
        previous.take_if(|(other, _)| *other != number);
        previous.get_or_insert_with(new).1.clone()
    }

    /// Returns the rotation once its current stream is not sealed.
    async fn unsealed(&self) -> Result<Rotation, LogError> {
        loop {
            match self.rotation() {
                Rotation { phase: Phase::Sealed, current, .. } => {
                    Box::pin(self.switch(current)).await?
                }
                rotation => return Ok(rotation),
            }
        }
    }

    async fn switch(&self, sealed: Generation) -> Result<(), LogError> {
        let _for_all = in_turn(&self.switching).await?;
        if self.rotation().current != sealed {
            return Ok(());
        }
        let end = self.stream(sealed).offsets().await?.end;
        self.take(sealed, Step::Switch(sealed.in_partition(end))).await
    }

    /// Whether all that was in the generation's stream before this call counts. If not, that stream
    /// is no longer the current one when this returns.
    async fn is_all_before_seal(&self, generation: Generation) -> Result<bool, LogError> {
        // The age is read first, so that the state is at least as recent.
        let (age, Rotation { current, phase, .. }) = (self.replica.age(), self.rotation());
        if current == generation && (phase != Phase::Open || age > RECENT) {
            Box::pin(self.replica.refresh()).await?;
        }
        Ok(self.unsealed().await?.current == generation)
    }

    /// Whether all that has been read below `end` counts.
    async fn reaches(&self, generation: Generation, end: Offset) -> Result<bool, LogError> {
        let (known, reached) = *self.reached.lock();
        Ok((known == generation && end <= reached) || self.confirm(generation, end).await?)
    }

    /// Works like [`is_all_before_seal`](Self::is_all_before_seal), and remembers that the stream had come to `end`.
    async fn confirm(&self, generation: Generation, end: Offset) -> Result<bool, LogError> {
        let is_confirmed = self.is_all_before_seal(generation).await?;
        if is_confirmed {
            let mut reached = self.reached.lock();
            *reached = (*reached).max((generation, end));
        }
        Ok(is_confirmed)
    }

    /// Returns those of the messages that the generation's stream took after its end.
    async fn strays_among(
        &self,
        mut messages: Vec<Outgoing>,
        generation: Generation,
    ) -> Result<Vec<Outgoing>, LogError> {
        let (confirmed, Rotation { current, previous, .. }) = (Instant::now(), self.rotation());
        if previous.is_none_or(|(previous, _)| previous != generation) {
            // Its end is no longer known, and a repeat is better than a loss.
            return Ok(messages);
        }
        let mut known = in_turn(&self.strays).await?;
        let is_complete =
            |known: &Strays| known.generation == generation.number && known.as_of > confirmed;
        let strays = match known.take().filter(is_complete) {
            Some(strays) => strays,
            None => {
                let (as_of, stream) = (Instant::now(), self.stream(generation));
                let (hasher, mut hashes) = (RandomState::new(), HashSet::new());
                let beyond = generation.in_stream(current.base)..stream.offsets().await?.end;
                let note = |message: Message| {
                    hashes.insert(hasher.hash_one(&message.payload));
                    ControlFlow::Continue(())
                };
                stream.scan(beyond, note).await?;
                Strays { generation: generation.number, as_of, hasher, hashes }
            }
        };
        let Strays { hasher, hashes, .. } = known.insert(strays);
        messages.retain(|message| hashes.contains(&hasher.hash_one(&message.payload)));
        Ok(messages)
    }

    /// The previous stream with its offsets in the partition, unless it has no message left.
    async fn previous_of(
        &self,
        rotation: Rotation,
    ) -> Result<Option<(Generation, Range<Offset>)>, LogError> {
        let Some((previous, _)) = rotation.previous else { return Ok(None) };
        let Some(Info { offsets, .. }) = self.stream(previous).inspect().await? else {
            return Ok(None);
        };
        let end = previous.in_partition(offsets.end).min(rotation.current.base);
        let offsets = previous.in_partition(offsets.start)..end;
        Ok((!offsets.is_empty()).then_some((previous, offsets)))
    }

    async fn reader(self: &Arc<Self>, from: Offset) -> Result<Reader, LogError> {
        let rotation = self.unsealed().await?;
        let previous = match from < rotation.current.base {
            true => self.previous_of(rotation).await?.filter(|(_, offsets)| from < offsets.end),
            false => None,
        };
        let (generation, end) = match previous {
            Some((previous, offsets)) => (previous, Some(offsets.end)),
            None => (rotation.current, None),
        };
        let cursor = self.stream(generation).open(generation.in_stream(from)).await?;
        Ok(Reader { partition: self.clone(), generation, end, cursor, next: from })
    }
}

#[async_trait]
impl Stream for Arc<Rotating> {
    fn name(&self) -> &str {
        &self.name
    }

    async fn inspect(&self) -> Result<Option<Info>, LogError> {
        loop {
            let rotation @ Rotation { current, .. } = self.rotation();
            let Some(mut info) = self.stream(current).inspect().await? else {
                // A replica that lags may not know yet that the stream was rotated out and deleted.
                self.replica.refresh().await?;
                if self.rotation().current == current {
                    return Ok(None);
                }
                continue;
            };
            let end = current.in_partition(info.offsets.end);
            if self.confirm(current, end).await? {
                let start = match (self.previous_of(rotation).await, rotation.previous) {
                    (Ok(Some((_, offsets))), _) => offsets.start,
                    // Only its readers need the previous stream. A server that is killed while it deletes one
                    // leaves it without a leader, until the deletion is repeated.
                    (Err(_), Some((previous, _))) => previous.base,
                    _ => current.in_partition(info.offsets.start),
                };
                info.offsets = start..end;
                return Ok(Some(info));
            }
        }
    }

    async fn create(&self) -> Result<(), LogError> {
        self.stream(self.rotation().current).create().await
    }

    async fn delete(&self) -> Result<(), LogError> {
        let Rotation { current, previous, .. } = self.rotation();
        for generation in previous.map(|(previous, _)| previous).into_iter().chain([current]) {
            self.stream(generation).delete().await?;
        }
        Ok(())
    }

    async fn append(&self, mut messages: Vec<Outgoing>) -> Result<usize, Refusal> {
        let mut dropped = 0;
        while !messages.is_empty() {
            let generation = self.unsealed().await?.current;
            dropped += self.stream(generation).append(messages.clone()).await?;
            if self.is_all_before_seal(generation).await? {
                break;
            }
            messages = Box::pin(self.strays_among(messages, generation)).await?;
        }
        Ok(dropped)
    }

    async fn open(&self, from: Offset) -> Result<Box<dyn Cursor>, LogError> {
        Ok(Box::new(self.reader(from).await?))
    }
}

struct Reader {
    partition: Arc<Rotating>,
    generation: Generation,
    /// Where the generation ends, if that was known when the cursor was opened.
    end: Option<Offset>,
    cursor: Box<dyn Cursor>,
    next: Offset,
}

impl Reader {
    /// Returns `None` if the generation has ended, or if it is not known how much of what was read counts.
    async fn next_in_generation(&mut self) -> Result<Option<Vec<Message>>, LogError> {
        let (generation, end) = (self.generation, self.end);
        if end.is_some_and(|end| self.next >= end) {
            return Ok(None);
        }
        let mut messages = tokio::select! {
            biased;
            messages = self.cursor.next() => messages?,
            _ = self.partition.until(|now| now.current != generation), if end.is_none() => return Ok(None),
        };
        let Some(last) = messages.last() else { return Ok(Some(messages)) };
        let next = generation.in_partition(last.offset) + 1;
        if end.is_none() && !self.partition.reaches(generation, next).await? {
            return Ok(None);
        }
        self.next = next.min(end.unwrap_or(Offset::MAX));
        messages.retain_mut(|message| {
            message.offset = generation.in_partition(message.offset);
            message.offset < self.next
        });
        Ok((!messages.is_empty()).then_some(messages))
    }
}

#[async_trait]
impl Cursor for Reader {
    async fn next(&mut self) -> Result<Vec<Message>, LogError> {
        loop {
            match self.next_in_generation().await? {
                Some(messages) => return Ok(messages),
                None => *self = Box::pin(self.partition.reader(self.next)).await?,
            }
        }
    }
}
