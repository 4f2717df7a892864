//! sled, with commits that survive a power cut.
//!
//! On Linux sled 0.34's `flush` only calls `sync_file_range`, which leaves file metadata and the
//! drive's cache unsynced, and it never syncs the blob files that hold large pages.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use sled::Batch;

const CACHE_BYTES: u64 = 2 * 1024 * 1024;
/// sled's background threads keep its lock for a moment after the last handle is dropped.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// Every call blocks. One thread owns the database, inside a locked [`Folder`](crate::Folder).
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

    /// Runs `look` on a copy, since opening recovers and rewrites the files.
    pub fn peek<T>(path: &Path, look: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        let scratch = tempfile::tempdir()?;
        let copy = scratch.path().join("sled");
        for part in ["", "blobs"] {
            crate::files::create_private_dir(&copy.join(part))?;
            for file in fs::read_dir(path.join(part))?.flatten().filter(|own| own.path().is_file())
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

    /// Applies the batch whole and makes it durable. After an error it may or may not be there.
    pub fn commit(&mut self, batch: Batch) -> io::Result<()> {
        let result = self.write(batch);
        if result.is_err() {
            self.sled = None;
        }
        result
    }

    fn write(&mut self, batch: Batch) -> io::Result<()> {
        let sled = self.sled()?;
        sled.apply_batch(batch)?;
        sled.flush()?;
        self.sync_blobs()?;
        File::open(self.path.join("db"))?.sync_data()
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
    let config = sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None);
    let started = Instant::now();
    let sled = loop {
        match config.open() {
            Err(error)
                if error.to_string().contains("could not acquire lock")
                    && started.elapsed() < LOCK_PATIENCE =>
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
