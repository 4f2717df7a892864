//! The dead-letter queue: letters in segment files of their own, and two sets of keys in the state
//! database.
//!
//! ```text
//! dead/<subscriber><offset BE><time BE>   that delivery is in the queue; the letter's number, u64 BE
//! gone/<number BE>                        that letter has left the queue, and its bytes are still there
//! ```
//!
//! A letter's number is its offset in those segment files.
//!
//! The time tells apart equal offsets of a channel that was deleted and made again. A letter is listed
//! unless it is marked as gone, so losing the state loses none. A segment is deleted with its last
//! letter, and otherwise written anew without those that are gone at the next trim.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use leat_platform::Transaction;
use parking_lot::Mutex;

use super::keys::{DEAD, GONE, of_offset, offset_in};
use super::segment_reader::SegmentReader;
use super::segment_writer::SegmentWriter;
use crate::backends::local::Limits;
use crate::record_cache::{PAGE_BYTES, weight};
use crate::{AppendError, DeadLetter, FailedDelivery, LogError, Loss, Offset, SubscriberId};

const KEY_SUFFIX_LEN: usize = 16;
const REPAIR_PAGE: usize = 16;

/// The part of the dead-letter queue that readers share with the writer.
#[derive(Debug)]
pub(super) struct Queue {
    pub segments: Arc<SegmentReader>,
    gone: Mutex<BTreeSet<Offset>>,
    pub counts: Mutex<HashMap<SubscriberId, u64>>,
}

#[derive(Debug)]
pub(super) struct QueueWriter {
    pub queue: Arc<Queue>,
    segments: SegmentWriter,
    /// What the channel's keys start with.
    prefix: Vec<u8>,
    limits: Limits,
    /// The index entries of the letters that the next commit writes.
    staged: HashMap<Vec<u8>, Offset>,
    /// What the next commit changes in the counts, and the letters that it takes out.
    counted: Vec<(SubscriberId, i64)>,
    leaving: BTreeSet<Offset>,
    /// The numbers whose `gone/` marks the next commit removes, since those letters' bytes are
    /// erased.
    stale: Vec<Offset>,
}

impl Queue {
    pub fn list(
        &self,
        after: Option<Offset>,
        max: usize,
    ) -> Result<Vec<(Offset, DeadLetter)>, LogError> {
        let (mut letters, mut bytes) = (Vec::new(), 0);
        let mut from = after.map_or(Offset::ZERO, |after| after.saturating_add(1));
        while letters.len() < max && bytes < PAGE_BYTES {
            let (page, next) = self.segments.read(from, max - letters.len(), |frame| {
                let is_there = !self.gone.lock().contains(&frame.offset);
                Some((frame.offset, is_there.then(|| DeadLetter::from_stored(frame.payload))??))
            })?;
            bytes += page.iter().map(|(_, letter)| weight(&letter.event)).sum::<u64>();
            letters.extend(page);
            if std::mem::replace(&mut from, next) == next {
                break;
            }
        }
        Ok(letters)
    }

    /// Whether the files still hold letters that have left the queue.
    pub fn has_leftovers(&self) -> bool {
        !self.gone.lock().is_empty()
    }

    /// Whether every letter of a segment has left the queue. The `gone` marks alone cannot tell: a
    /// segment's numbers may include damaged letters and, after a restart, those of a deleted
    /// segment that followed it.
    fn is_emptied(&self, mut numbers: Range<Offset>) -> Result<bool, LogError> {
        if self.gone.lock().range(numbers.clone()).next().is_none() {
            return Ok(false);
        }
        // Letters mostly leave in order, so the last one spares a walk over all the others.
        let last = numbers.end.checked_sub(1).filter(|last| !self.gone.lock().contains(last));
        if let Some(last) = last
            && self.segments.read(last, 1, |frame| Some(frame.offset))?.0 == [last]
        {
            return Ok(false);
        }
        let is_gone = |number: &Offset| self.gone.lock().contains(number);
        while !numbers.is_empty() {
            if is_gone(&numbers.start) {
                numbers.start += 1;
                continue;
            }
            let (found, next) = self.segments.read(numbers.start, 1, |frame| Some(frame.offset))?;
            if !found.iter().all(is_gone) {
                return Ok(false);
            }
            numbers.start = next;
        }
        Ok(true)
    }
}

impl QueueWriter {
    /// The writer has to be [loaded](Self::load) before it is used.
    pub fn new(segments: SegmentWriter, prefix: Vec<u8>, limits: Limits) -> Self {
        let (gone, counts, staged, counted, leaving, stale) = Default::default();
        let queue = Arc::new(Queue { segments: segments.reader(), gone, counts });
        Self { queue, segments, prefix, limits, staged, counted, leaving, stale }
    }

    /// Reads the index, and repairs it if need be. This also follows a commit that has failed.
    pub fn load(&mut self, txn: &mut Transaction<'_>) -> io::Result<()> {
        (self.staged, self.counted, self.leaving) = Default::default();
        let (mut gone, mut counts) = (BTreeSet::new(), HashMap::new());
        let (reader, mut has_strays) = (self.segments.reader(), false);
        txn.scan(&[&self.prefix, GONE], |number, _| {
            gone.insert(offset_in(number)?);
            Ok(())
        })?;
        let mut last_indexed = None;
        txn.scan(&[&self.prefix, DEAD], |key, number| {
            let number = offset_in(number)?;
            has_strays |= !reader.holds(number);
            last_indexed = last_indexed.max(Some(number));
            *counts.entry(subscriber_in(key)).or_default() += 1;
            Ok(())
        })?;
        // Marks outside every segment are dropped, since they would hide future letters with those
        // numbers.
        self.stale = gone.extract_if(.., |number| !reader.holds(*number)).collect();
        // Without an inventory, a segment that is missing looks like one that was deleted.
        let may_have_lost = !self.segments.has_inventory()
            || reader.damage.losses.as_ref().is_some_and(|losses| !losses.all().is_empty());
        let is_suspect =
            has_strays || (may_have_lost && !counts.is_empty()) || reader.damage.has_set_aside();
        (*self.queue.gone.lock(), *self.queue.counts.lock()) = (gone, counts);
        // A crash can come between a letter and its index entry, and it would then be stored again.
        let has_unindexed = || self.queue.list(last_indexed, 1).is_ok_and(|page| !page.is_empty());
        if is_suspect || has_unindexed() {
            self.repair_index(txn)?;
        }
        self.segments.update_inventory();
        self.segments.close_file();
        Ok(())
    }

    /// Erases the bytes of letters that have left the queue, in the first segment from number
    /// `from` on that has any. Returns the number to continue from.
    pub fn erase(&mut self, from: Offset, txn: &mut Transaction<'_>) -> io::Result<Option<Offset>> {
        self.write(txn)?;
        if from == Offset::ZERO {
            self.segments.check_files().map_err(|cause| self.failed("check", &cause))?;
            if self.queue.segments.damage.has_new_loss.load(Ordering::Relaxed) {
                self.repair_index(txn)?;
            }
        }
        let queue = self.queue.clone();
        let Some(number) = queue.gone.lock().range(from..).next().copied() else { return Ok(None) };
        let Some(numbers) = queue.segments.segment_of(number) else {
            self.unmark(number..number + 1);
            return Ok(Some(number + 1));
        };
        let erased = match queue.is_emptied(numbers.clone()).map_err(io::Error::other)? {
            true => self.segments.remove_oldest(|segment| segment.offsets == numbers).map(drop),
            false => {
                self.segments.rewrite(numbers.start, |number| !queue.gone.lock().contains(&number))
            }
        };
        erased.map_err(|cause| self.failed("erase letters from", &cause))?;
        self.unmark(numbers.clone());
        Ok(Some(numbers.end))
    }

    /// Drops the `gone` marks of erased letters. It first waits for the readers that may still see
    /// those letters' bytes.
    fn unmark(&mut self, numbers: Range<Offset>) {
        let _layout = self.queue.segments.layout.write();
        self.stale.extend(self.queue.gone.lock().extract_if(numbers, |_| true));
    }

    /// Makes the index, and so the counts, agree with the letters that can be read.
    fn repair_index(&mut self, txn: &mut Transaction<'_>) -> io::Result<()> {
        let (mut indexed, mut counts) = (0_u64, HashMap::new());
        txn.scan(&[&self.prefix, DEAD], |_, _| {
            indexed += 1;
            Ok(())
        })?;
        self.each_letter(|_, key| {
            indexed =
                indexed.saturating_sub(txn.remove(&[&self.prefix, DEAD, key])?.is_some().into());
            Ok(())
        })?;
        txn.remove_all(&[&self.prefix, DEAD])?;
        self.each_letter(|number, key| {
            let is_new = txn.insert(&[&self.prefix, DEAD, key], &of_offset(number))?.is_none();
            *counts.entry(subscriber_in(key)).or_default() += u64::from(is_new);
            Ok(())
        })?;
        let damage = &self.queue.segments.damage;
        if indexed > 0 && !damage.has_new_loss.load(Ordering::Relaxed) {
            damage.note_loss(loss_of(indexed));
        }
        damage.has_new_loss.store(false, Ordering::Relaxed);
        (*self.queue.counts.lock(), self.counted) = (counts, Vec::new());
        Ok(())
    }

    /// Visits the number and the index key of each letter in the queue.
    fn each_letter(
        &self,
        mut visit: impl FnMut(Offset, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut after = None;
        while let page = self.queue.list(after, REPAIR_PAGE).map_err(io::Error::other)?
            && let Some((last, _)) = page.last()
        {
            after = Some(*last);
            for (number, letter) in page.iter().filter(|(number, _)| !self.leaving.contains(number))
            {
                visit(*number, &index_key(&letter.failed_delivery))?;
            }
        }
        Ok(())
    }

    /// Adds a letter to the next [`write`](Self::write), unless it is in the queue already.
    pub fn stage(
        &mut self,
        letter: &DeadLetter,
        txn: &Transaction<'_>,
    ) -> io::Result<Result<(), AppendError>> {
        let key = index_key(&letter.failed_delivery);
        if self.staged.contains_key(&key) || txn.get(&[&self.prefix, DEAD, &key])?.is_some() {
            return Ok(Ok(()));
        }
        let stored = letter.to_stored();
        Ok(self.limits.check_dead_letters(self.segments.bytes() + stored.len() as u64).map(|()| {
            let number = self
                .segments
                .stage(letter.failed_delivery.dead_lettered_at, |out| out.extend(stored));
            self.staged.insert(key, number);
        }))
    }

    pub fn remove(
        &mut self,
        number: Offset,
        delivery: &FailedDelivery,
        txn: &mut Transaction<'_>,
    ) -> io::Result<()> {
        if txn.remove(&[&self.prefix, DEAD, &index_key(delivery)])?.is_some() {
            self.counted.push((delivery.subscriber.clone(), -1));
        }
        self.leaving.insert(number);
        txn.insert(&[&self.prefix, GONE, &of_offset(number)], &[]).map(drop)
    }

    /// Writes the staged letters, or drops them on failure. This must come before each commit.
    pub fn write(&mut self, txn: &mut Transaction<'_>) -> io::Result<()> {
        let staged = std::mem::take(&mut self.staged);
        // The letters are written before the index. An entry without its letter would make a later
        // attempt to dead-letter that event look like a duplicate, and lose it.
        self.segments.commit().map_err(io::Error::other)?;
        for (key, number) in staged {
            txn.insert(&[&self.prefix, DEAD, &key], &of_offset(number))?;
            self.counted.push((subscriber_in(&key), 1));
        }
        let mut stale = std::mem::take(&mut self.stale).into_iter();
        stale.try_for_each(|number| txn.remove(&[&self.prefix, GONE, &of_offset(number)]).map(drop))
    }

    /// Shows readers what the last commit has changed.
    pub fn publish(&mut self) -> Result<(), LogError> {
        let mut counts = self.queue.counts.lock();
        for (id, change) in std::mem::take(&mut self.counted) {
            let count = counts.entry(id).or_default();
            *count = count.saturating_add_signed(change);
        }
        counts.retain(|_, count| *count > 0);
        drop(counts);
        if self.leaving.is_empty() {
            return Ok(());
        }
        self.queue.gone.lock().extend(std::mem::take(&mut self.leaving));
        self.delete_emptied()
    }

    fn delete_emptied(&mut self) -> Result<(), LogError> {
        let segments = self.queue.segments.segments.lock();
        let ranges: Vec<_> = segments.iter().map(|segment| segment.offsets.clone()).collect();
        drop(segments);
        for range in ranges {
            if self.queue.is_emptied(range.clone())?
                && self.segments.remove_oldest(|segment| segment.offsets == range).map_err(
                    |cause| LogError::io("delete from", &self.queue.segments.folder, &cause),
                )?
            {
                self.unmark(range);
            }
        }
        Ok(())
    }

    fn failed(&self, action: &str, cause: &io::Error) -> io::Error {
        io::Error::other(LogError::io(action, &self.queue.segments.folder, cause))
    }
}

pub(super) fn loss_of(letters: u64) -> Loss {
    Loss::new(format!("{letters} dead letter(s) are missing"), letters)
}

/// A lower bound on the indexed letters that are missing from the files, which hold `sound` intact
/// letters with numbers below `end`.
pub(super) fn missing_letters(
    txn: &Transaction<'_>,
    prefix: &[u8],
    sound: u64,
    end: Offset,
) -> io::Result<u64> {
    let (mut indexed, mut beyond) = (0_u64, 0);
    txn.scan(&[prefix, DEAD], |_, number| {
        (indexed, beyond) =
            (indexed + 1, beyond + u64::from(number >= &end.get().to_be_bytes()[..]));
        Ok(())
    })?;
    Ok(indexed.saturating_sub(sound).max(beyond))
}

fn index_key(delivery: &FailedDelivery) -> Vec<u8> {
    let (offset, time) = (delivery.position.offset, delivery.stored_at.as_microsecond());
    [delivery.subscriber.as_bytes(), &offset.get().to_be_bytes(), &time.to_be_bytes()].concat()
}

fn subscriber_in(key: &[u8]) -> SubscriberId {
    String::from_utf8_lossy(&key[..key.len().saturating_sub(KEY_SUFFIX_LEN)]).into()
}
