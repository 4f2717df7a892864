//! sled, with commits that survive a power cut.
//!
//! On Linux sled 0.34's `flush` only calls `sync_file_range`, which leaves file metadata and the
//! drive's cache unsynced, and it never syncs the blob files that hold large pages.
//!
//! It also takes damage for the end of its log, and opens as it was before then. So each commit has a
//! number, kept under the key `commits` and, once durable, in a file of that name: as u64 BE, then inverted.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use sled::Batch;

const COMMITS: &str = "commits";
const CACHE_BYTES: u64 = 2 * 1024 * 1024;
/// sled's background threads keep its lock for a moment after the last handle is dropped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// A sled database. One thread owns it, inside a locked [`Folder`](crate::Folder), and every call
/// blocks.
#[derive(Debug)]
pub struct Database {
    path: PathBuf,
    /// `None` after a failed commit, since sled repeats an error until it is opened again.
    sled: Option<sled::Db>,
    synced_blobs: HashSet<PathBuf>,
}

impl Database {
    pub fn new(path: PathBuf) -> Self {
        Self { path, sled: None, synced_blobs: HashSet::new() }
    }

    /// Runs `look` on a copy of the database, since opening it recovers and rewrites its files.
    pub fn peek<T>(path: &Path, look: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        let scratch = tempfile::tempdir()?;
        let copy = scratch.path().join("sled");
        for part in ["", "blobs"] {
            crate::files::create_private_dir(&copy.join(part))?;
            for file in
                fs::read_dir(path.join(part))?.flatten().filter(|entry| entry.path().is_file())
            {
                fs::copy(file.path(), copy.join(part).join(file.file_name()))?;
            }
        }
        look(&mut Self::new(copy))
    }

    pub fn get(&mut self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.sled()?.get(key)?.map(|value| value.to_vec()))
    }

    /// Visits the entries under `prefix` in key order, with the prefix taken off their keys.
    pub fn scan(
        &mut self,
        prefix: &[u8],
        mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.sled()?.scan_prefix(prefix).try_for_each(|entry| {
            let (key, value) = entry?;
            visit(&key[prefix.len()..], &value)
        })
    }

    /// Whether commits that were durable are missing.
    pub fn is_rolled_back(&mut self) -> io::Result<bool> {
        let noted = fs::read(self.path.join(COMMITS)).unwrap_or_default();
        let ([number, inverted], []) = noted.as_chunks() else { return Ok(false) };
        let number = u64::from_be_bytes(*number);
        Ok(number == !u64::from_be_bytes(*inverted) && number > self.commits()?)
    }

    /// Applies the batch whole and makes it durable. After an error it may or may not be there.
    pub fn commit(&mut self, batch: Batch) -> io::Result<()> {
        let result = self.write(batch);
        if result.is_err() {
            self.sled = None;
        }
        result
    }

    fn commits(&mut self) -> io::Result<u64> {
        let stored = self.get(COMMITS.as_bytes())?.unwrap_or_default();
        Ok(stored.first_chunk().copied().map_or(0, u64::from_be_bytes))
    }

    fn write(&mut self, mut batch: Batch) -> io::Result<()> {
        let number = self.commits()? + 1;
        batch.insert(COMMITS, &number.to_be_bytes());
        let sled = self.sled()?;
        sled.apply_batch(batch)?;
        sled.flush()?;
        self.sync_blobs()?;
        File::open(self.path.join("db"))?.sync_data()?;
        // The number in the file may lag, so this write needs no sync and may fail.
        let note =
            File::options().write(true).create(true).truncate(false).open(self.path.join(COMMITS));
        let _ = note.and_then(|mut file| {
            file.write_all([number, !number].map(u64::to_be_bytes).as_flattened())
        });
        Ok(())
    }

    fn sync_blobs(&mut self) -> io::Result<()> {
        let folder = self.path.join("blobs");
        let blobs = fs::read_dir(&folder)?.map(|entry| Ok(entry?.path()));
        let blobs = blobs.collect::<io::Result<HashSet<_>>>()?;
        let mut new = blobs.difference(&self.synced_blobs).peekable();
        if new.peek().is_some() {
            for path in new.chain([&folder]) {
                match sync(path) {
                    // sled has already replaced that page.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    other => other?,
                }
            }
        }
        self.synced_blobs = blobs;
        Ok(())
    }

    fn sled(&mut self) -> io::Result<&sled::Db> {
        let sled = match self.sled.take() {
            Some(sled) => sled,
            None => open(&self.path)?,
        };
        Ok(self.sled.insert(sled))
    }
}

fn open(path: &Path) -> io::Result<sled::Db> {
    crate::files::create_private_dir(path)?;
    // sled writes a snapshot under this suffix each time it opens. After a crash at that moment it
    // takes the unfinished file for its newest snapshot, and refuses to open ever again.
    for entry in fs::read_dir(path)? {
        let file = entry?.path();
        if file.extension().is_some_and(|suffix| suffix == "generating") {
            fs::remove_file(file)?;
        }
    }
    let config = sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None);
    let started = Instant::now();
    let sled = loop {
        match config.open() {
            Err(error)
                if error.to_string().contains("could not acquire lock")
                    && started.elapsed() < LOCK_TIMEOUT =>
            {
                std::thread::sleep(Duration::from_millis(10));
            }
            other => break other?,
        }
    };
    for created in [&path.join("conf"), path].into_iter().chain(path.parent()) {
        sync(created)?;
    }
    Ok(sled)
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_byte_never_costs_a_commit_unnoticed() {
        let dir = tempfile::tempdir().unwrap();
        let (mut database, file) = (Database::new(dir.path().into()), dir.path().join("db"));
        for key in 0..8 {
            let mut batch = Batch::default();
            batch.insert(&[key], &[key; 20]);
            database.commit(batch).unwrap();
        }
        drop(database);
        let (sound, mut noticed) = (fs::read(&file).unwrap(), 0);
        assert!(!Database::peek(dir.path(), Database::is_rolled_back).unwrap());
        for place in (0..sound.iter().rposition(|byte| *byte != 0).unwrap()).step_by(23) {
            let mut bytes = sound.clone();
            bytes[place] ^= 0xff;
            fs::write(&file, bytes).unwrap();
            let _ = Database::peek(dir.path(), |copy| {
                if copy.is_rolled_back()? {
                    noticed += 1;
                } else {
                    assert_eq!(
                        (copy.get(&[0])?, copy.get(&[7])?),
                        (Some(vec![0; 20]), Some(vec![7; 20]))
                    );
                }
                Ok(())
            });
        }
        assert!(noticed > 0);
    }

    #[test]
    fn a_snapshot_that_a_crash_left_unfinished_is_ignored() {
        let dir = tempfile::tempdir().unwrap();
        let mut batch = Batch::default();
        batch.insert("key", "value");
        Database::new(dir.path().into()).commit(batch).unwrap();
        fs::write(dir.path().join("snap.0000000000001000.generating"), "").unwrap();
        assert_eq!(Database::new(dir.path().into()).get(b"key").unwrap().unwrap(), b"value");
    }

    #[test]
    fn a_large_value_has_its_blob_synced_and_survives_reopening() {
        let dir = tempfile::tempdir().unwrap();
        let mut database = Database::new(dir.path().join("sled"));
        let mut batch = Batch::default();
        batch.insert("key", vec![7; 500_000]);
        database.commit(batch).unwrap();
        assert!(!database.synced_blobs.is_empty());
        drop(database);
        let value = Database::new(dir.path().join("sled")).get(b"key").unwrap();
        assert_eq!(value, Some(vec![7; 500_000]));
    }
}
