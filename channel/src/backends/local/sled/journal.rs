//! Lets all channels share one sync. A write goes to its segment file without a sync, and is repeated
//! in the journal, which is synced. The segment files are synced later, many writes at a time, and
//! after a crash the journal's writes are made again. Every call blocks.
//!
//! ```text
//! format.json   the format version, and the salt of the checksums
//! 0.log, 1.log  two generations, of which one takes writes while the other is retired
//! held.log      writes that their segment files have refused
//! ```
//!
//! A file is a row of frames, whose offset is the number of the generation. A payload is, in
//! little-endian: u64 position, u64 offset after its last record, u16 length of the path, the segment's
//! path within the data folder, and the bytes. The files are written over in place, so that a sync
//! changes no metadata; frames of earlier generations may therefore follow.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use jiff::Timestamp;
use leat_platform::files::{Files, WritableFile};
use parking_lot::{Mutex, MutexGuard};

use super::frame::{self, HEADER_LEN, Header};
use super::inventory::Inventory;
use super::layout::JOURNAL;
use crate::Offset;

const GENERATIONS: [&str; 2] = ["0.log", "1.log"];
const HELD: &str = "held.log";
/// A generation is retired in the background at the first size, and by the writer at the second.
const USUAL_BYTES: u64 = 8 * 1024 * 1024;
const MOST_BYTES: u64 = 64 * 1024 * 1024;
/// A file grows by this many zeros at a time.
const GROWTH_BYTES: u64 = 256 * 1024;

#[derive(Debug)]
pub(super) struct Journal {
    files: Arc<dyn Files>,
    root: PathBuf,
    salt: u32,
    active: Mutex<Generation>,
    /// Holding this lock is the right to retire. It is taken before `active`.
    spare: Mutex<Generation>,
    is_due: AtomicBool,
    /// The last generation in which a segment file has failed. The kernel may then have dropped
    /// pages that it has not written, so up to that generation a sync is not enough.
    redo_until: AtomicU64,
    /// Set when a write to the journal has failed. It may have reached the disk all the same, and
    /// must be gone before its place in a segment is used again.
    is_broken: AtomicBool,
    /// The segment files that have writes in `held.log`, each with its error.
    held: Mutex<BTreeMap<PathBuf, String>>,
}

#[derive(Debug)]
struct Generation {
    path: PathBuf,
    number: Offset,
    file: Option<Box<dyn WritableFile>>,
    /// The bytes that are synced.
    len: u64,
    allocated: u64,
    unsynced_segments: HashSet<Arc<Path>>,
}

/// The writes of one sync.
pub(super) struct Batch<'a> {
    journal: &'a Journal,
    generation: MutexGuard<'a, Generation>,
    frames: &'a mut Vec<u8>,
}

#[derive(Debug)]
struct Write<'a> {
    path: &'a Path,
    position: u64,
    end: Offset,
    bytes: &'a [u8],
    frame: &'a [u8],
}

impl Journal {
    /// Opens the journal of the data folder `root`, and makes its writes again.
    pub fn recover(files: Arc<dyn Files>, root: &Path, salt: u32) -> io::Result<Self> {
        let journal = Self::new(files, root, salt);
        let contents = journal.contents()?;
        journal.redo(&contents)?;
        for generation in [&journal.active, &journal.spare] {
            generation.lock().clear(&*journal.files, true)?;
        }
        Ok(journal)
    }

    /// Whether a segment file lacks some write of the journal, which only a power cut leaves.
    pub fn has_unapplied(files: Arc<dyn Files>, root: &Path, salt: u32) -> io::Result<bool> {
        let journal = Self::new(files, root, salt);
        let differs = |write: Write<'_>| {
            let found =
                journal.files.read(&root.join(write.path), write.position, write.bytes.len());
            found.is_ok_and(|found| found != write.bytes)
        };
        Ok(journal.contents()?.iter().any(|bytes| journal.writes_in(bytes, false).any(differs)))
    }

    fn new(files: Arc<dyn Files>, root: &Path, salt: u32) -> Self {
        let [active, spare] = GENERATIONS.map(|name| {
            let (file, len, allocated, unsynced_segments) = Default::default();
            let (path, number) = (root.join(JOURNAL).join(name), Offset::new(1));
            Mutex::new(Generation { path, number, file, len, allocated, unsynced_segments })
        });
        let (is_due, redo_until, is_broken, held) = Default::default();
        Self { files, root: root.into(), salt, active, spare, is_due, redo_until, is_broken, held }
    }

    /// Starts a batch, which is built in `frames`. No segment may be written while this fails.
    pub fn begin<'a>(&'a self, frames: &'a mut Vec<u8>) -> io::Result<Batch<'a>> {
        let is_overdue = self.is_due() && self.active.lock().len >= MOST_BYTES;
        if is_overdue || self.is_broken.load(Ordering::Relaxed) {
            self.retire(!is_overdue)?;
            self.is_broken.store(false, Ordering::Relaxed);
        }
        frames.clear();
        Ok(Batch { journal: self, generation: self.active.lock(), frames })
    }

    pub fn is_due(&self) -> bool {
        self.is_due.load(Ordering::Relaxed)
    }

    /// Fails if the journal holds writes that the channel in `folder` has refused.
    pub fn check(&self, folder: &Path) -> io::Result<()> {
        let held = self.held.lock();
        let refusal = held.iter().find(|(path, _)| path.starts_with(folder));
        refusal.map_or(Ok(()), |(_, why)| Err(io::Error::other(why.clone())))
    }

    /// Ends every write to the channel in `folder`, so that none is ever made again. This must
    /// succeed before one of its segments is replaced.
    pub fn settle(&self, folder: &Path) -> io::Result<()> {
        self.retire(false).and_then(|()| self.check(folder))
    }

    /// Syncs the segment files that have been written so far, and drops their writes. With `shrinks`,
    /// a generation that has been little used gives up its file's space, and with it every byte of
    /// an event.
    pub fn retire(&self, shrinks: bool) -> io::Result<()> {
        let mut spare = self.spare.lock();
        self.rotate(&mut spare)?;
        let shrinks = (shrinks && spare.len < USUAL_BYTES / 8) || spare.len > 2 * USUAL_BYTES;
        self.finish(&mut spare, shrinks)
    }

    /// Retires both generations, and leaves no byte of any earlier write in their files.
    pub fn wipe(&self) -> io::Result<()> {
        let mut spare = self.spare.lock();
        GENERATIONS
            .iter()
            .try_for_each(|_| self.rotate(&mut spare).and_then(|()| self.finish(&mut spare, true)))
    }

    /// Makes the spare generation the active one, and the other way round.
    fn rotate(&self, spare: &mut Generation) -> io::Result<()> {
        if spare.len > 0 || spare.file.is_none() {
            self.finish(spare, true)?;
        }
        let mut active = self.active.lock();
        spare.number = active.number + 1;
        std::mem::swap(&mut *active, spare);
        self.is_due.store(false, Ordering::Relaxed);
        Ok(())
    }

    fn finish(&self, generation: &mut Generation, shrinks: bool) -> io::Result<()> {
        let sync = |path: &Arc<Path>| match self.files.reopen(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            opened => opened?.sync(),
        };
        let number = generation.number.get();
        if generation.unsynced_segments.iter().try_for_each(sync).is_err() {
            self.redo_until.fetch_max(number + 1, Ordering::Relaxed);
        }
        if number <= self.redo_until.load(Ordering::Relaxed) || !self.held.lock().is_empty() {
            let own = self.read(&generation.path, generation.len as usize)?;
            self.redo(&[self.read(&self.held_path(), usize::MAX)?, own])?;
        }
        generation.clear(&*self.files, shrinks)
    }

    /// Makes writes again, and syncs them. `contents` starts with that of `held.log`, which is replaced
    /// by the writes that fail.
    fn redo(&self, contents: &[Vec<u8>]) -> io::Result<()> {
        let mut by_segment = BTreeMap::<_, Vec<_>>::new();
        for (index, bytes) in contents.iter().enumerate() {
            for write in self.writes_in(bytes, index == 0) {
                by_segment.entry(self.root.join(write.path)).or_default().push(write);
            }
        }
        let (mut held, mut frames) = (BTreeMap::new(), Vec::new());
        for (path, mut writes) in by_segment {
            writes.sort_by_key(|write| write.position);
            let apply = || {
                let mut file = self.files.reopen(&path)?;
                writes.iter().try_for_each(|write| file.write(write.position, write.bytes))?;
                file.sync()
            };
            match apply() {
                // A segment that is gone was either deleted, or is about to be reported as lost.
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    writes.iter().for_each(|write| frames.extend(write.frame));
                    held.insert(path, error.to_string());
                }
                _ => {
                    let end = writes.iter().map(|write| write.end).max().unwrap_or_default();
                    path.parent().inspect(|folder| Inventory::raise_end(&*self.files, folder, end));
                }
            }
        }
        if frames != contents[0] {
            let partial = self.held_path().with_added_extension("partial");
            let mut file = self.files.open(&partial)?;
            file.truncate(0).and_then(|()| file.write(0, &frames)).and_then(|()| file.sync())?;
            self.files.rename(&partial, &self.held_path())?;
            // Opening the file makes the rename durable.
            self.files.open(&self.held_path())?;
        }
        *self.held.lock() = held;
        Ok(())
    }

    fn contents(&self) -> io::Result<Vec<Vec<u8>>> {
        let folder = self.root.join(JOURNAL);
        [HELD]
            .iter()
            .chain(&GENERATIONS)
            .map(|name| self.read(&folder.join(name), usize::MAX))
            .collect()
    }

    fn read(&self, path: &Path, len: usize) -> io::Result<Vec<u8>> {
        match self.files.read(path, 0, len) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            other => other,
        }
    }

    fn held_path(&self) -> PathBuf {
        self.root.join(JOURNAL).join(HELD)
    }

    /// The writes of the file's first generation, or with `takes_all` of any.
    fn writes_in<'a>(
        &self,
        mut bytes: &'a [u8],
        takes_all: bool,
    ) -> impl Iterator<Item = Write<'a>> + use<'a> {
        let (salt, mut first) = (self.salt, None);
        let frames = std::iter::from_fn(move || {
            let header = Header::parse(bytes, salt)?;
            let (frame, rest) = bytes.split_at_checked(header.frame_len())?;
            bytes = rest;
            Some((header, frame))
        });
        frames
            .take_while(move |(header, _)| {
                takes_all || *first.get_or_insert(header.offset) == header.offset
            })
            .filter_map(move |(header, frame)| Write::parse(header, frame, salt))
    }
}

impl Generation {
    /// Durably empties the file. After a failure it has no file, and has to be cleared again.
    fn clear(&mut self, files: &dyn Files, shrinks: bool) -> io::Result<()> {
        let (is_known, had_writes) = (self.file.is_some(), self.len > 0);
        (self.len, self.unsynced_segments) = Default::default();
        let mut file = self.file.take().map_or_else(|| files.open(&self.path), Ok)?;
        if !is_known || (shrinks && self.allocated > 0) {
            file.truncate(0).and_then(|()| file.sync())?;
            self.allocated = 0;
        } else if had_writes {
            file.write(0, &[0; HEADER_LEN]).and_then(|()| file.sync())?;
        }
        self.file = Some(file);
        Ok(())
    }
}

impl Batch<'_> {
    /// Adds a write that was made to a segment file. `end` is the offset after its last record.
    pub fn add(&mut self, segment: &Arc<Path>, position: u64, end: Offset, bytes: &[u8]) {
        let Journal { root, salt, .. } = self.journal;
        // This is on the path of every event, where comparing paths by their parts costs too much.
        let path = &segment.as_os_str().as_encoded_bytes()[root.as_os_str().len()..];
        let path = path.strip_prefix(b"/").unwrap_or(path);
        frame::write(self.frames, *salt, self.generation.number, Timestamp::UNIX_EPOCH, |out| {
            out.extend([position, end.get()].map(u64::to_le_bytes).as_flattened());
            out.extend((path.len() as u16).to_le_bytes());
            out.extend(path);
            out.extend(bytes);
        });
        if !self.generation.unsynced_segments.contains(segment) {
            self.generation.unsynced_segments.insert(segment.clone());
        }
    }

    /// Notes that a segment file has failed.
    pub fn distrust_segments(&self) {
        self.journal.redo_until.fetch_max(self.generation.number.get(), Ordering::Relaxed);
    }

    /// Makes the writes durable.
    pub fn commit(mut self) -> io::Result<()> {
        if self.frames.is_empty() {
            return Ok(());
        }
        let Generation { file, len, allocated, .. } = &mut *self.generation;
        let end = *len + self.frames.len() as u64;
        if end > *allocated {
            *allocated = end.next_multiple_of(GROWTH_BYTES);
            self.frames.resize((*allocated - *len) as usize, 0);
        }
        let written = file.take().ok_or(io::ErrorKind::NotConnected.into()).and_then(|mut open| {
            open.write(*len, self.frames).and_then(|()| open.sync()).map(|()| open)
        });
        *file =
            Some(written.inspect_err(|_| self.journal.is_broken.store(true, Ordering::Relaxed))?);
        *len = end;
        self.journal.is_due.store(end >= USUAL_BYTES, Ordering::Relaxed);
        Ok(())
    }
}

impl<'a> Write<'a> {
    fn parse(header: Header, frame: &'a [u8], salt: u32) -> Option<Self> {
        let (position, rest) = header.frame(frame, salt)?.payload.split_first_chunk()?;
        let (end, rest) = rest.split_first_chunk()?;
        let (path_len, rest) = rest.split_first_chunk()?;
        let (path, bytes) = rest.split_at_checked(u16::from_le_bytes(*path_len).into())?;
        let path = Path::new(str::from_utf8(path).ok()?);
        path.components().all(|part| matches!(part, Component::Normal(_))).then_some(Self {
            path,
            position: u64::from_le_bytes(*position),
            end: Offset::new(u64::from_le_bytes(*end)),
            bytes,
            frame,
        })
    }
}
