//! The dead-letter queue. Each letter lies in [parts](super::parts) in a stream of its own, and the
//! state lists those that are in the queue.

use std::collections::{BTreeMap, HashMap};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::operation::{GENERATION_SHIFT, LetterKey, Operation};
use super::parts::{self, Assembler, Part};
use super::replica::{Replica, all_applied};
use super::{Message, Purpose, Stream, Streams};
use crate::{AppendError, DeadLetter, LogError, Offset};

/// A page stops growing once it holds this much.
const PAGE_BYTES: usize = 1024 * 1024;
/// A letter that lies further beyond the one before it is left for the next page, which goes straight there.
const LONGEST_SKIP: u64 = 1000;

type Waiting = (DeadLetter, oneshot::Sender<Result<(), LogError>>);

#[derive(Debug)]
pub(super) struct DeadLetters {
    streams: Arc<dyn Streams>,
    replica: Arc<Replica>,
    /// The stream that was used last, with its generation.
    current: Mutex<Option<(u64, Arc<dyn Stream>)>>,
    /// Each of these has a delivery that waits for it, which bounds the queue.
    waiting: Mutex<Vec<Waiting>>,
    /// Its holder writes all the letters that wait.
    writing: tokio::sync::Mutex<()>,
    /// The generation whose predecessor this process has deleted.
    cleaned: Mutex<u64>,
}

impl DeadLetters {
    pub fn new(streams: Arc<dyn Streams>, replica: Arc<Replica>) -> Self {
        let (current, waiting, writing, cleaned) = Default::default();
        Self { streams, replica, current, waiting, writing, cleaned }
    }

    pub async fn add(&self, letter: DeadLetter) -> Result<(), AppendError> {
        if self.replica.view().state.letters.contains(&(&letter.failed_delivery).into()) {
            return Ok(());
        }
        if self.replica.is_full() {
            return Err(LogError::new(
                "the channel holds as many dead letters and retries as it can; use `leat dlq`",
            )
            .into());
        }
        let (reply, mut answer) = oneshot::channel();
        self.waiting.lock().push((letter, reply));
        let interrupted = |_| LogError::new("the write of a dead letter was interrupted");
        let _writing = tokio::select! {
            biased;
            written = &mut answer => return Ok(written.map_err(interrupted)??),
            writing = self.writing.lock() => writing,
        };
        let (letters, replies): (Vec<_>, Vec<_>) =
            std::mem::take(&mut *self.waiting.lock()).into_iter().unzip();
        if !letters.is_empty() {
            let written = self.replica.monitor.observe(self.write(&letters).await);
            replies.into_iter().for_each(|reply| _ = reply.send(written.clone()));
        }
        Ok(answer.await.map_err(interrupted)??)
    }

    async fn write(&self, letters: &[DeadLetter]) -> Result<(), LogError> {
        let (first_number, stream) = self.stream();
        let before = match stream.inspect().await? {
            Some(info) => info.offsets.end,
            None => {
                // A new stream must not give its letters the numbers of those that were lost.
                self.replica.catch_up().await?;
                if self
                    .replica
                    .view()
                    .state
                    .letters
                    .keys
                    .range(generation_of(first_number))
                    .next()
                    .is_some()
                    && stream.inspect().await?.is_none()
                {
                    return Err(self.give_up_stream(first_number).await?);
                }
                stream.create().await.map(|()| Offset::ZERO)?
            }
        };
        let mut unplaced: HashMap<_, _> =
            letters.iter().map(|letter| (Uuid::new_v4(), letter)).collect();
        let mut ordered = Vec::from_iter(&unplaced);
        ordered.sort_by_key(|(_, letter)| {
            (letter.failed_delivery.dead_lettered_at, letter.failed_delivery.position.offset)
        });
        let messages =
            ordered.iter().flat_map(|(tag, letter)| parts::split(**tag, &letter.to_stored()));
        stream.append(messages.collect()).await?;
        // RabbitMQ does not say where it has put a message, so the letters are looked for.
        let mut listed = Vec::new();
        let list = |message: Message| {
            if let Some(letter) = Part::of(&message).and_then(|part| unplaced.remove(&part.tag)) {
                let (number, key) =
                    (first_number + message.offset.get(), LetterKey::from(&letter.failed_delivery));
                listed.push(self.replica.submit(&[Operation::AddLetter { number, key }]));
            }
            if unplaced.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        stream.scan(before..stream.offsets().await?.end, list).await?;
        let counted: Vec<bool> = join_all(listed).await.into_iter().collect::<Result<_, _>>()?;
        if unplaced.is_empty() && !counted.contains(&false) {
            return Ok(());
        }
        if first_number == self.stream().0 {
            // The stream was replaced after its start had been dropped, so its numbers are too low.
            let below = generation_of(first_number).end;
            self.replica.submit(&[Operation::DropLetters { below }]).await?;
        }
        Err(LogError::new("the stream of dead letters was replaced just then"))
    }

    pub async fn list(
        &self,
        after: Option<u64>,
        max: usize,
    ) -> Result<Vec<(u64, DeadLetter)>, LogError> {
        loop {
            let (mut wanted, from) =
                (BTreeMap::new(), after.map_or(0, |after| after.saturating_add(1)));
            for (number, key) in self.replica.view().state.letters.keys.range(from..).take(max) {
                if wanted.last_key_value().is_some_and(|(last, _)| number - last > LONGEST_SKIP) {
                    break;
                }
                wanted.insert(*number, key.clone());
            }
            let Some(first) = wanted.keys().next().copied() else { return Ok(Vec::new()) };
            let page = self.read(first, &wanted).await?;
            if !page.is_empty() {
                return Ok(page);
            }
        }
    }

    /// Reads the first of the `wanted` letters. If it finds none, they have been struck off as lost.
    async fn read(
        &self,
        first: u64,
        wanted: &BTreeMap<u64, LetterKey>,
    ) -> Result<Vec<(u64, DeadLetter)>, LogError> {
        let numbers = generation_of(first);
        let stream = self.stream_of(numbers.start);
        let Some(info) = stream.inspect().await? else {
            return self.give_up_stream(numbers.start).await.map(|_| Vec::new());
        };
        let offset_of = |number: u64| Offset::new(number - numbers.start);
        let (mut assembler, mut found, mut bytes) = (Assembler::default(), BTreeMap::new(), 0);
        // These are the letters that are neither read nor known to be missing, in order.
        let mut unread = wanted.keys().copied().peekable();
        let take = |message: Message| {
            if let Some((offset, stored)) = assembler.add(&message)
                && let Some(key) = wanted.get(&(numbers.start + offset.get()))
                && let Some(letter) = DeadLetter::from_stored(&stored)
                && LetterKey::from(&letter.failed_delivery) == *key
            {
                bytes += stored.len();
                found.insert(numbers.start + offset.get(), letter);
            }
            let is_past = |number: &u64| {
                offset_of(*number) <= message.offset && !assembler.has_begun(offset_of(*number))
            };
            while unread.next_if(is_past).is_some() {}
            match unread.peek() {
                Some(next) if bytes < PAGE_BYTES || offset_of(*next) <= message.offset => {
                    ControlFlow::Continue(())
                }
                _ => ControlFlow::Break(()),
            }
        };
        stream.scan(offset_of(first).max(info.offsets.start)..info.offsets.end, take).await?;
        let last = found.keys().next_back().or(wanted.keys().next_back()).copied().unwrap_or(first);
        let missing = wanted.range(..=last).filter(|(number, _)| !found.contains_key(number));
        let lose = missing.map(|(number, _)| {
            self.replica.submit(&[Operation::LoseLetters { numbers: *number..number + 1 }])
        });
        all_applied(lose.collect()).await?;
        Ok(found.into_iter().collect())
    }

    /// Deletes the data of the letters that have left the queue, as far as the server lets it.
    pub async fn trim(&self) -> Result<(), LogError> {
        let (first_number, stream) = self.stream();
        let (floor, oldest, has_had_letters) = {
            let state = &self.replica.view().state;
            (
                state.letters.floor,
                state.letters.keys.keys().next().copied(),
                state.letters.is_stream_used(),
            )
        };
        let below = match oldest {
            Some(oldest) if self.streams.can_drop() && oldest > floor => oldest,
            None if has_had_letters => generation_of(first_number).end,
            _ => return self.delete_previous().await,
        };
        let _no_write_here = self.writing.lock().await;
        if self.replica.submit(&[Operation::DropLetters { below }]).await? && oldest.is_some() {
            stream.drop_below(Offset::new(below - first_number)).await?;
        }
        self.delete_previous().await
    }

    async fn delete_previous(&self) -> Result<(), LogError> {
        let generation = self.replica.view().state.letters.floor >> GENERATION_SHIFT;
        if *self.cleaned.lock() < generation {
            self.streams.stream(Purpose::DeadLetters(generation - 1)).delete().await?;
            *self.cleaned.lock() = generation;
        }
        Ok(())
    }

    /// Strikes off the letters of a stream that was deleted, and returns an error that says so.
    async fn give_up_stream(&self, first_number: u64) -> Result<LogError, LogError> {
        let numbers = generation_of(first_number);
        let below = numbers.end;
        self.replica
            .submit(&[Operation::LoseLetters { numbers }, Operation::DropLetters { below }])
            .await?;
        Ok(LogError::new("the stream of dead letters was deleted"))
    }

    /// The stream for new letters, with the number of a letter at its first offset.
    fn stream(&self) -> (u64, Arc<dyn Stream>) {
        let first_number = generation_of(self.replica.view().state.letters.floor).start;
        (first_number, self.stream_of(first_number))
    }

    fn stream_of(&self, first_number: u64) -> Arc<dyn Stream> {
        let (generation, mut current) = (first_number >> GENERATION_SHIFT, self.current.lock());
        current.take_if(|(other, _)| *other != generation);
        let new = || (generation, self.streams.stream(Purpose::DeadLetters(generation)));
        current.get_or_insert_with(new).1.clone()
    }
}

/// The numbers of the letters that are in the same stream as this one.
fn generation_of(number: u64) -> Range<u64> {
    let first = number >> GENERATION_SHIFT << GENERATION_SHIFT;
    first..first.saturating_add(1 << GENERATION_SHIFT)
}
