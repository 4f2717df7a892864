//! The dead-letter queue: letters in segment files of their own, and two sets of keys in sled.
//!
//! ```text
//! dead/<subscriber><offset BE><time BE>   that delivery is in the queue; the letter's number, u64 BE
//! gone/<number BE>                        that letter has left the queue, and its bytes are still there
//! ```
//!
//! A letter's number is its offset in those segment files.
//!
//! The time tells apart equal offsets of a channel that was deleted and made again. A letter is listed
//! unless it is marked as gone, so losing sled's state loses none. A segment is deleted with its last
//! letter, and otherwise written anew without those that are gone at the next trim.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use leat_platform::{Batch, Database};
use parking_lot::Mutex;

use super::layout::STATE;
use super::segment_reader::SegmentReader;
use super::segment_writer::SegmentWriter;
use crate::backends::local::Limits;
use crate::{AppendError, DeadLetter, FailedDelivery, LogError, Loss, Offset, SubscriberId};

const DEAD: &[u8] = b"dead/";
const GONE: &[u8] = b"gone/";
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
    limits: Limits,
    /// The index entries that the next commit sets or removes.
    staged: HashMap<Vec<u8>, Option<Offset>>,
    leaving: Vec<Offset>,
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
        let mut letters = Vec::new();
        let mut from = after.map_or(Offset::ZERO, |after| after.saturating_add(1));
        while letters.len() < max {
            let (page, next) = self.segments.read(from, max - letters.len(), |frame| {
                let is_there = !self.gone.lock().contains(&frame.offset);
                Some((frame.offset, is_there.then(|| DeadLetter::from_stored(frame.payload))??))
            })?;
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
    pub fn load(
        database: &mut Database,
        segments: SegmentWriter,
        limits: Limits,
    ) -> io::Result<Self> {
        let (mut gone, mut counts) = (BTreeSet::new(), HashMap::new());
        let (reader, mut has_strays) = (segments.reader(), false);
        database.scan(GONE, |number, _| {
            gone.insert(number_in(number)?);
            Ok(())
        })?;
        let mut last_indexed = None;
        database.scan(DEAD, |key, number| {
            let number = number_in(number)?;
            has_strays |= !reader.holds(number);
            last_indexed = last_indexed.max(Some(number));
            *counts.entry(subscriber_in(key)).or_default() += 1;
            Ok(())
        })?;
        // Marks outside every segment are dropped, since they would hide future letters with those
        // numbers.
        let stale = gone.extract_if(.., |number| !reader.holds(*number)).collect();
        // Without an inventory, a segment that is missing looks like one that was deleted.
        let may_have_lost = !segments.has_inventory()
            || reader.damage.losses.as_ref().is_some_and(|losses| !losses.all().is_empty());
        let is_suspect =
            has_strays || (may_have_lost && !counts.is_empty()) || reader.damage.has_set_aside();
        let queue = Arc::new(Queue { segments: reader, gone: gone.into(), counts: counts.into() });
        let mut writer =
            Self { queue, segments, limits, staged: HashMap::new(), leaving: Vec::new(), stale };
        // A crash can come between a letter and its index entry, and it would then be stored again.
        let has_unindexed =
            || writer.queue.list(last_indexed, 1).is_ok_and(|page| !page.is_empty());
        if is_suspect || has_unindexed() {
            writer.repair_index(database).map_err(io::Error::other)?;
        }
        writer.segments.update_inventory();
        Ok(writer)
    }

    /// Erases the bytes of letters that have left the queue, in the first segment from number
    /// `from` on that has any. Returns the number to continue from. Nothing may be staged when this
    /// is called.
    pub fn erase(
        &mut self,
        from: Offset,
        database: &mut Database,
    ) -> Result<Option<Offset>, LogError> {
        if from == Offset::ZERO {
            self.segments.check_files().map_err(|cause| self.failed("check", &cause))?;
            if self.queue.segments.damage.has_new_loss.load(Ordering::Relaxed) {
                self.repair_index(database)?;
            }
        }
        let queue = self.queue.clone();
        let Some(number) = queue.gone.lock().range(from..).next().copied() else { return Ok(None) };
        let Some(numbers) = queue.segments.segment_of(number) else {
            self.unmark(number..number + 1);
            return Ok(Some(number + 1));
        };
        let erased = match queue.is_emptied(numbers.clone())? {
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
    fn repair_index(&mut self, database: &mut Database) -> Result<(), LogError> {
        let mut entries = HashMap::new();
        let indexed = database.scan(DEAD, |key, _| {
            entries.insert([DEAD, key].concat(), None);
            Ok(())
        });
        indexed.map_err(|cause| self.failed("read the index of", &cause))?;
        let mut after = None;
        while let page = self.queue.list(after, REPAIR_PAGE)?
            && let Some((last, _)) = page.last()
        {
            after = Some(*last);
            for (number, letter) in page {
                entries.insert(index_key(&letter.failed_delivery), Some(number));
            }
        }
        self.staged = entries;
        let reader = self.queue.segments.clone();
        let missing = self.staged.values().filter(|number| number.is_none()).count();
        if missing > 0 && !reader.damage.has_new_loss.load(Ordering::Relaxed) {
            reader.damage.note_loss(loss_of(missing as u64));
        }
        self.commit(database, Database::commit)?;
        reader.damage.has_new_loss.store(false, Ordering::Relaxed);
        Ok(())
    }

    pub fn stage(
        &mut self,
        letter: &DeadLetter,
        database: &mut Database,
    ) -> Result<(), AppendError> {
        let key = index_key(&letter.failed_delivery);
        if !self.is_indexed(&key, database)? {
            let stored = letter.to_stored();
            self.limits.check_dead_letters(self.segments.bytes() + stored.len() as u64)?;
            let number = self
                .segments
                .stage(letter.failed_delivery.dead_lettered_at, |out| out.extend(stored));
            self.staged.insert(key, Some(number));
        }
        Ok(())
    }

    pub fn remove(&mut self, number: Offset, delivery: &FailedDelivery) {
        self.staged.insert(index_key(delivery), None);
        self.leaving.push(number);
    }

    pub fn is_saved(&self) -> bool {
        self.staged.is_empty() && self.stale.is_empty()
    }

    /// Writes what is staged, or drops it on failure. `save` commits a batch to the database.
    pub fn commit(
        &mut self,
        database: &mut Database,
        save: impl FnOnce(&mut Database, Batch) -> io::Result<()>,
    ) -> Result<(), LogError> {
        let (staged, leaving) =
            (std::mem::take(&mut self.staged), std::mem::take(&mut self.leaving));
        // The letters are written before the index. An entry without its letter would make a later
        // attempt to dead-letter that event look like a duplicate, and lose it.
        self.segments.commit()?;
        let (mut batch, mut counted) = (Batch::default(), Vec::new());
        for (key, number) in staged.clone() {
            let change = i64::from(number.is_some()) - i64::from(self.is_indexed(&key, database)?);
            counted.push((subscriber_in(&key[DEAD.len()..]), change));
            match number {
                Some(number) => batch.insert(key, &number.get().to_be_bytes()),
                None => batch.remove(key),
            }
        }
        let mark = |number: &Offset| [GONE, &number.get().to_be_bytes()].concat();
        self.stale.iter().for_each(|number| batch.remove(mark(number)));
        leaving.iter().for_each(|number| batch.insert(mark(number), &[]));
        save(database, batch).map_err(|cause| {
            // These letters are written, so the next commit has to index them.
            self.staged.extend(staged.into_iter().filter(|(_, number)| number.is_some()));
            LogError::io("write", &self.queue.segments.folder.with_file_name(STATE), &cause)
        })?;
        self.stale.clear();

        let mut counts = self.queue.counts.lock();
        for (id, change) in counted {
            let count = counts.entry(id).or_default();
            *count = count.saturating_add_signed(change);
        }
        counts.retain(|_, count| *count > 0);
        drop(counts);
        if leaving.is_empty() {
            return Ok(());
        }
        self.queue.gone.lock().extend(leaving);
        self.delete_emptied()
    }

    fn delete_emptied(&mut self) -> Result<(), LogError> {
        let segments = self.queue.segments.segments.lock();
        let ranges: Vec<_> = segments.iter().map(|segment| segment.offsets.clone()).collect();
        drop(segments);
        for range in ranges {
            if self.queue.is_emptied(range.clone())?
                && self
                    .segments
                    .remove_oldest(|segment| segment.offsets == range)
                    .map_err(|cause| self.failed("delete from", &cause))?
            {
                self.unmark(range);
            }
        }
        Ok(())
    }

    fn is_indexed(&self, key: &[u8], database: &mut Database) -> Result<bool, LogError> {
        match self.staged.get(key) {
            Some(number) => Ok(number.is_some()),
            None => {
                Ok(database.get(key).map_err(|e| self.failed("read the index of", &e))?.is_some())
            }
        }
    }

    fn failed(&self, action: &str, cause: &io::Error) -> LogError {
        LogError::io(action, &self.queue.segments.folder, cause)
    }
}

pub(super) fn loss_of(letters: u64) -> Loss {
    Loss::new(format!("{letters} dead letter(s) are missing"), letters)
}

/// A lower bound on the indexed letters that are missing from the files, which hold `sound` intact
/// letters with numbers below `end`.
pub(super) fn missing_letters(database: &mut Database, sound: u64, end: Offset) -> io::Result<u64> {
    let (mut indexed, mut beyond) = (0_u64, 0);
    database.scan(DEAD, |_, number| {
        (indexed, beyond) =
            (indexed + 1, beyond + u64::from(number >= &end.get().to_be_bytes()[..]));
        Ok(())
    })?;
    Ok(indexed.saturating_sub(sound).max(beyond))
}

fn index_key(delivery: &FailedDelivery) -> Vec<u8> {
    let (offset, time) = (delivery.position.offset, delivery.stored_at.as_microsecond());
    [DEAD, delivery.subscriber.as_bytes(), &offset.get().to_be_bytes(), &time.to_be_bytes()]
        .concat()
}

fn number_in(bytes: &[u8]) -> io::Result<Offset> {
    Ok(Offset::new(u64::from_be_bytes(*bytes.first_chunk().ok_or(io::ErrorKind::InvalidData)?)))
}

fn subscriber_in(key: &[u8]) -> SubscriberId {
    String::from_utf8_lossy(&key[..key.len().saturating_sub(KEY_SUFFIX_LEN)]).into()
}
