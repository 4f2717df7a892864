//! Migrates a folder of format 1, which holds the same entries in sled 0.34. Every call blocks.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use super::transaction::{TABLE, to_io};

const CACHE_BYTES: u64 = 2 * 1024 * 1024;
/// sled's background threads keep its lock for a moment after the last handle is dropped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// Copies what sled has in the folder, if anything.
pub(super) fn copy(folder: &Path, to: &redb::Database) -> io::Result<()> {
    let writing = to.begin_write().map_err(to_io)?;
    let mut table = writing.open_table(TABLE).map_err(to_io)?;
    if folder.join("db").try_exists()? {
        for entry in open(folder)?.iter() {
            let (key, value) = entry?;
            table.insert(&*key, &*value).map_err(to_io)?;
        }
    }
    drop(table);
    writing.commit().map_err(to_io)
}

/// Deletes sled's files. The copy must be durable under its final name.
pub(super) fn remove(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        match &*entry.file_name().to_string_lossy() {
            "blobs" => fs::remove_dir_all(entry.path())?,
            name if matches!(name, "db" | "conf") || name.starts_with("snap.") => {
                fs::remove_file(entry.path())?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn open(folder: &Path) -> io::Result<sled::Db> {
    // sled writes a snapshot under this suffix each time it opens. After a crash at that moment it
    // takes the unfinished file for its newest snapshot, and refuses to open ever again.
    for entry in fs::read_dir(folder)? {
        let file = entry?.path();
        if file.extension().is_some_and(|suffix| suffix == "generating") {
            fs::remove_file(file)?;
        }
    }
    let config = sled::Config::new().path(folder).cache_capacity(CACHE_BYTES).flush_every_ms(None);
    let started = Instant::now();
    loop {
        match config.open() {
            Err(error)
                if error.to_string().contains("could not acquire lock")
                    && started.elapsed() < LOCK_TIMEOUT =>
            {
                std::thread::sleep(Duration::from_millis(10));
            }
            other => return Ok(other?),
        }
    }
}
