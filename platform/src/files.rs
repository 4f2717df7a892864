//! The file operations that durability rests on, behind a trait so that tests can make them fail.
//! Every call blocks.

use std::fmt::Debug;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::SystemTime;

pub trait Files: Debug + Send + Sync + 'static {
    /// Creates the folder if need be, and lists it.
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>>;

    /// Opens a file for writing. If that creates it, its name is durable on return.
    fn open(&self, path: &Path) -> io::Result<Box<dyn WritableFile>>;

    /// Opens a file that exists, which costs no sync.
    fn reopen(&self, path: &Path) -> io::Result<Box<dyn WritableFile>>;

    /// Reads `len` bytes, or fewer where the file ends.
    fn read(&self, path: &Path, position: u64, len: usize) -> io::Result<Vec<u8>>;

    /// The removal is durable on return.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Replaces `to` in one step, which [`open`](Self::open) makes durable.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Hints that the file will hardly be read, so that the kernel can use its cached pages again.
    fn uncache(&self, _path: &Path) {}

    /// The bytes that this user may still write on the disk that holds `folder`.
    fn free_space(&self, folder: &Path) -> io::Result<u64>;
}

pub trait WritableFile: Debug + Send {
    /// Fills `out`, and fails if the file ends first.
    fn read(&mut self, position: u64, out: &mut [u8]) -> io::Result<()>;

    fn size(&mut self) -> io::Result<u64>;

    fn write(&mut self, position: u64, bytes: &[u8]) -> io::Result<()>;

    fn truncate(&mut self, len: u64) -> io::Result<()>;

    /// Only what precedes a successful sync survives a power cut.
    fn sync(&mut self) -> io::Result<()>;
}

#[derive(Debug)]
pub struct Entry {
    pub name: String,
    pub len: u64,
    pub modified: SystemTime,
}

/// The real file system.
#[derive(Debug, Clone, Copy)]
pub struct Disk;

impl Files for Disk {
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>> {
        create_private_dir(folder)?;
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            let (name, metadata) = (entry.file_name().to_string_lossy().into(), entry.metadata()?);
            Ok(Entry { name, len: metadata.len(), modified: metadata.modified()? })
        };
        fs::read_dir(folder)?.map(describe).collect()
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn WritableFile>> {
        let file = private_file().truncate(false).open(path)?;
        sync_parent(path)?;
        Ok(Box::new(file))
    }

    fn reopen(&self, path: &Path) -> io::Result<Box<dyn WritableFile>> {
        Ok(Box::new(private_file().create(false).open(path)?))
    }

    fn read(&self, path: &Path, position: u64, len: usize) -> io::Result<Vec<u8>> {
        let file = File::open(path)?;
        let available = file.metadata()?.len().saturating_sub(position);
        let mut bytes = vec![0; available.min(len as u64) as usize];
        file.read_exact_at(&mut bytes, position)?;
        Ok(bytes)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path).and_then(|()| sync_parent(path))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    #[cfg(target_os = "linux")]
    fn uncache(&self, path: &Path) {
        if let Ok(file) = File::open(path) {
            let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
        }
    }

    fn free_space(&self, folder: &Path) -> io::Result<u64> {
        let stats = rustix::fs::statvfs(folder)?;
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }
}

impl WritableFile for File {
    fn read(&mut self, position: u64, out: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(out, position)
    }

    fn size(&mut self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn write(&mut self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, position)
    }

    fn truncate(&mut self, len: u64) -> io::Result<()> {
        self.set_len(len)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.sync_data()
    }
}

/// Creates a folder and its missing parents, durably and for this user alone.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    if path.as_os_str().is_empty() || path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), create_private_dir)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    sync_parent(path)
}

/// Replaces a file whole or not at all, readable by this user alone.
pub fn replace_private(path: &Path, content: &[u8]) -> io::Result<()> {
    let partial = path.with_added_extension("partial");
    let mut file = private_file().truncate(true).open(&partial)?;
    file.write_all(content)?;
    file.sync_all()?;
    rename_durably(&partial, path)
}

pub fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to).and_then(|()| sync_parent(to))
}

/// Removes a file for good, and says whether it was there.
pub fn remove_durably(path: &Path) -> io::Result<bool> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        removed => removed.and_then(|()| sync_parent(path)).map(|()| true),
    }
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(0o600);
    options
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}
