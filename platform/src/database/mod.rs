//! An ordered key-value store in a folder, with commits that survive a power cut.
//!
//! ```text
//! data.redb  the entries, in one redb table
//! commits    the number of the last durable commit: u64 BE, then the same inverted
//! ```
//!
//! redb checks every page when it opens, but takes damage in its last commit for a write that a crash
//! cut short. So each commit has a number, which is also stored under the key `commits`.

mod backend;
mod format_1;
mod transaction;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::backend::Backend;
pub use self::transaction::Transaction;
use self::transaction::{TABLE, to_io};
use crate::files::{Disk, Files};
use redb::ReadableTable;

const DATA: &str = "data.redb";
const COMMITS: &str = "commits";
const CACHE_BYTES: usize = 1024 * 1024;
/// Opening reads the whole file, so a disk that keeps failing is not tried more often than this.
const REOPEN_DELAY: Duration = Duration::from_millis(200);

/// One thread owns a database, inside a locked [`Folder`](crate::Folder), and every call blocks.
#[derive(Debug)]
pub struct Database {
    path: PathBuf,
    files: Arc<dyn Files>,
    /// `None` after a failed commit, since redb repeats an error until it is opened again.
    open: Option<redb::Database>,
    failure: Option<(Instant, String)>,
}

/// Changes that are committed together.
#[derive(Debug, Default)]
pub struct Batch(Vec<(Vec<u8>, Option<Vec<u8>>)>);

impl Batch {
    pub fn insert(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        self.0.push((key.into(), Some(value.into())));
    }

    pub fn remove(&mut self, key: impl Into<Vec<u8>>) {
        self.0.push((key.into(), None));
    }
}

impl Database {
    pub fn new(path: PathBuf) -> Self {
        Self::on(Arc::new(Disk), path)
    }

    pub fn on(files: Arc<dyn Files>, path: PathBuf) -> Self {
        Self { path, files, open: None, failure: None }
    }

    /// Runs `look` on a copy of the database, since opening it recovers and rewrites its files.
    pub fn peek<T>(path: &Path, look: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        let scratch = tempfile::tempdir()?;
        let copy = scratch.path().join("copy");
        for entry in walkdir::WalkDir::new(path).into_iter().filter(|_| path.exists()) {
            let entry = entry?;
            let to = copy.join(entry.path().strip_prefix(path).map_err(io::Error::other)?);
            match entry.file_type().is_dir() {
                true => crate::files::create_private_dir(&to)?,
                false => drop(fs::copy(entry.path(), to)?),
            }
        }
        look(&mut Self::new(copy))
    }

    /// Copies the last commit into another folder, where it opens as after a crash.
    pub fn copy_to(&mut self, folder: &Path) -> io::Result<()> {
        self.transact(|_| ())?;
        crate::files::create_private_dir(folder)?;
        fs::copy(self.path.join(DATA), folder.join(DATA)).map(drop)
    }

    /// Writes the file anew, since its free pages still hold what has been removed.
    pub fn rewrite(&mut self) -> io::Result<()> {
        let old = self.open.take().map_or_else(|| self.reopen(), Ok)?;
        let fill = |new: &redb::Database| -> Result<(), redb::Error> {
            let (reading, writing) = (old.begin_write()?, new.begin_write()?);
            let mut table = writing.open_table(TABLE)?;
            for entry in reading.open_table(TABLE)?.iter()? {
                let (key, value) = entry?;
                table.insert(key.value(), value.value())?;
            }
            drop(table);
            Ok(writing.commit()?)
        };
        let partial = self.make_partial(|new| fill(new).map_err(to_io))?;
        drop(old);
        self.files.rename(&partial, &self.path.join(DATA))?;
        self.transact(|_| ())
    }

    pub fn get(&mut self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.transact(|transaction| transaction.get(&[key]))?
    }

    /// See [`Transaction::scan`].
    pub fn scan(
        &mut self,
        prefix: &[u8],
        visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.transact(|transaction| transaction.scan(&[prefix], visit))?
    }

    /// Whether commits that were durable are missing.
    pub fn is_rolled_back(&mut self) -> io::Result<bool> {
        let stored = self.transact(|transaction| commits(transaction))??;
        let noted = fs::read(self.path.join(COMMITS)).unwrap_or_default();
        let ([number, inverted], []) = noted.as_chunks() else { return Ok(false) };
        let number = u64::from_be_bytes(*number);
        Ok(number == !u64::from_be_bytes(*inverted) && number > stored)
    }

    /// See [`transact`](Self::transact).
    pub fn commit(&mut self, batch: Batch) -> io::Result<()> {
        self.transact(|transaction| {
            let applied = batch.0.iter().try_for_each(|(key, value)| match value {
                Some(value) => transaction.insert(&[key], value).map(drop),
                None => transaction.remove(&[key]).map(drop),
            });
            drop(applied);
        })
    }

    /// Applies the changes that `work` makes whole, and makes them durable. It fails if any of the
    /// changes did. After an error they may or may not be there. An error of the kind `InvalidData`
    /// means that the file is damaged.
    pub fn transact<T>(&mut self, work: impl FnOnce(&mut Transaction<'_>) -> T) -> io::Result<T> {
        if let Some((at, why)) = &self.failure
            && at.elapsed() < REOPEN_DELAY
        {
            return Err(io::Error::other(why.clone()));
        }
        let result = self.try_transact(work);
        self.failure = result.as_ref().err().map(|error| (Instant::now(), error.to_string()));
        result
    }

    fn try_transact<T>(&mut self, work: impl FnOnce(&mut Transaction<'_>) -> T) -> io::Result<T> {
        let database = self.open.take().map_or_else(|| self.reopen(), Ok)?;
        let writing = database.begin_write().map_err(to_io)?;
        let mut transaction = Transaction::new(writing.open_table(TABLE).map_err(to_io)?);
        let result = work(&mut transaction);
        if transaction.has_changes()? {
            let number = commits(&transaction)? + 1;
            transaction.insert(&[COMMITS.as_bytes()], &number.to_be_bytes())?;
            drop(transaction);
            writing.commit().map_err(to_io)?;
            self.note_commit(number);
        } else {
            drop(transaction);
            writing.abort().map_err(to_io)?;
        }
        self.open = Some(database);
        Ok(result)
    }

    /// The number in the file may lag, so this write needs no sync and may fail.
    fn note_commit(&self, number: u64) {
        let note =
            File::options().write(true).create(true).truncate(false).open(self.path.join(COMMITS));
        let _ = note.and_then(|mut file| {
            file.write_all([number, !number].map(u64::to_be_bytes).as_flattened())
        });
    }

    fn reopen(&self) -> io::Result<redb::Database> {
        let (data, exists) = (self.path.join(DATA), |name| self.path.join(name).try_exists());
        crate::files::create_private_dir(&self.path)?;
        if !exists(DATA)? {
            let partial = self.make_partial(|new| format_1::copy(&self.path, new))?;
            self.files.rename(&partial, &data)?;
        }
        let database = self.open_file(&data)?;
        format_1::remove(&self.path)?;
        Ok(database)
    }

    /// Makes and syncs a database under a name of its own, since redb refuses a file whose creation was cut short.
    fn make_partial(
        &self,
        fill: impl FnOnce(&redb::Database) -> io::Result<()>,
    ) -> io::Result<PathBuf> {
        let partial = self.path.join(DATA).with_added_extension("partial");
        self.files.open(&partial)?.truncate(0)?;
        let (new, mut file) = (self.open_file(&partial)?, self.files.open(&partial)?);
        fill(&new)?;
        drop(new);
        file.sync().map(|()| partial)
    }

    fn open_file(&self, path: &Path) -> io::Result<redb::Database> {
        let backend = Backend::new(self.files.open(path)?);
        let mut builder = redb::Builder::new();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
        builder.create_with_backend(backend).map_err(to_io)
    }
}

fn commits(transaction: &Transaction<'_>) -> io::Result<u64> {
    let stored = transaction.get(&[COMMITS.as_bytes()])?.unwrap_or_default();
    Ok(stored.first_chunk().copied().map_or(0, u64::from_be_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_byte_never_costs_a_commit_unnoticed() {
        let dir = tempfile::tempdir().unwrap();
        let (mut database, file) = (Database::new(dir.path().into()), dir.path().join(DATA));
        for key in 0..8 {
            let mut batch = Batch::default();
            batch.insert([key], [key; 20]);
            database.commit(batch).unwrap();
        }
        // The file is read while it is open, as a kill would leave it.
        let (sound, mut noticed) = (fs::read(&file).unwrap(), 0);
        drop(database);
        let used: Vec<_> = (0..sound.len()).filter(|place| sound[*place] != 0).collect();
        for &place in used.iter().step_by(used.len() / 40) {
            let mut bytes = sound.clone();
            bytes[place] ^= 0xff;
            fs::write(&file, bytes).unwrap();
            let is_sound = Database::peek(dir.path(), |copy| {
                let is_sound = !copy.is_rolled_back()?;
                for key in (0..8).filter(|_| is_sound) {
                    assert_eq!(copy.get(&[key])?, Some(vec![key; 20]));
                }
                Ok(is_sound)
            });
            noticed += usize::from(!is_sound.unwrap_or(false));
        }
        assert!(noticed > 0);
    }

    #[test]
    fn what_sled_stored_is_taken_over_after_a_kill_at_any_step() {
        let dir = tempfile::tempdir().unwrap();
        let sled = sled::open(dir.path()).unwrap();
        sled.insert("key", vec![7; 500_000]).unwrap();
        sled.flush().unwrap();
        drop(sled);
        fs::write(dir.path().join("snap.0000000000001000.generating"), "").unwrap();
        fs::write(dir.path().join("data.redb.partial"), "cut short").unwrap();
        for _ in 0..2 {
            let value = Database::new(dir.path().into()).get(b"key").unwrap();
            assert_eq!(value, Some(vec![7; 500_000]));
            assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
            fs::write(dir.path().join("db"), "left over").unwrap();
        }
    }
}
