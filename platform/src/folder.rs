//! A folder of stored data: private, locked to one process, and marked with its format version.

use std::fs::{File, Permissions, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::files;

const MARKER: &str = "format.json";

/// This blocks.
pub fn is_data_folder(path: &Path) -> bool {
    std::fs::read(path.join(MARKER)).is_ok_and(|json| {
        serde_json::from_slice::<Format>(&json).is_ok_and(|format| format.salt != 0)
    })
}

#[derive(Debug, thiserror::Error)]
pub enum FolderError {
    #[error("{} is in use by another Leat; stop that one, or choose another --data-dir", .0.display())]
    Locked(PathBuf),
    #[error(
        "{} has format version {found}, and this Leat reads up to {supported}; run a newer Leat",
        .path.display()
    )]
    TooNew { path: PathBuf, found: u32, supported: u32 },
    #[error("cannot use {}: {cause}; check its permissions and the disk", .path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is damaged: {cause}; restore that file from any backup of this folder", .path.display())]
    Damaged { path: PathBuf, cause: io::Error },
}

#[derive(Debug, Serialize, Deserialize)]
struct Format {
    version: u32,
    #[serde(default)]
    salt: u32,
}

/// An open folder, which stays locked until this is dropped.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    version: u32,
    salt: u32,
    _lock: File,
}

impl Folder {
    /// Opens or creates the folder. A folder of a newer version is refused untouched. This blocks.
    pub fn open(path: &Path, version: u32) -> Result<Self, FolderError> {
        let failed = |cause| FolderError::Io { path: path.to_owned(), cause };
        files::create_private_dir(path).map_err(failed)?;
        let lock = File::open(path).map_err(failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => FolderError::Locked(path.to_owned()),
            TryLockError::Error(cause) => failed(cause),
        })?;
        // Only an empty folder is made private, since one with content may have other users.
        if path.read_dir().map_err(failed)?.next().is_none() {
            let _ = lock.set_permissions(Permissions::from_mode(0o700));
        }
        let marker = path.join(MARKER);
        let format = read_or_create(&marker, version).map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
                FolderError::Damaged { path: marker, cause }
            }
            _ => FolderError::Io { path: marker, cause },
        })?;
        if format.version > version {
            let (path, found) = (path.to_owned(), format.version);
            return Err(FolderError::TooNew { path, found, supported: version });
        }
        Ok(Self { path: path.to_owned(), version: format.version, salt: format.salt, _lock: lock })
    }

    /// Marks the folder with a newer version, so that an older Leat refuses it. This must come before
    /// anything in it is migrated, and blocks.
    pub fn upgrade(&self, version: u32) -> Result<(), FolderError> {
        let (path, format) = (self.path.join(MARKER), Format { version, salt: self.salt });
        let write = || files::replace_private(&path, &serde_json::to_vec(&format)?);
        if version <= self.version {
            return Ok(());
        }
        tracing::info!(
            from = self.version,
            to = version,
            "migrating the data folder to a newer format"
        );
        write().map_err(|cause| FolderError::Io { path, cause })
    }

    /// Whether the folder has been opened before. This blocks.
    pub fn is_marked(path: &Path) -> bool {
        path.join(MARKER).exists()
    }

    /// Whether other users have any access. This blocks.
    pub fn is_exposed(&self) -> bool {
        self.path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o077 != 0)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A random number that lasts as long as the folder. Checksums start from it, so that no
    /// sender can forge one.
    pub fn salt(&self) -> u32 {
        self.salt
    }
}

fn read_or_create(marker: &Path, version: u32) -> io::Result<Format> {
    if !marker.try_exists()? {
        let format = Format { version, salt: RandomState::new().hash_one(marker) as u32 };
        files::replace_private(marker, &serde_json::to_vec(&format)?)?;
    }
    Ok(serde_json::from_slice(&std::fs::read(marker)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_has_one_holder_and_refuses_older_readers() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a/b");
        let first = Folder::open(&path, 2).unwrap();
        assert!(matches!(Folder::open(&path, 2), Err(FolderError::Locked(_))));
        let salt = first.salt();
        drop(first);
        assert!(matches!(Folder::open(&path, 1), Err(FolderError::TooNew { found: 2, .. })));
        assert_eq!(Folder::open(&path, 2).unwrap().salt(), salt);
    }
}
