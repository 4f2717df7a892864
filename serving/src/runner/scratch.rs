//! An instance's own folder, for its volumes. It is created when needed.

use std::borrow::Cow;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use uuid::Uuid;

use crate::program::{Content, Mount, Variable};

/// The folder, beside the instances' own, for what Leat's user may not delete.
pub(super) const TRASH: &str = ".trash";

pub(crate) struct Scratch(pub PathBuf);

impl Scratch {
    /// Writes a file in the folder, and returns its path. This blocks.
    pub fn write(&self, name: &str, content: &[u8], mode: u32) -> io::Result<PathBuf> {
        let path = self.0.join(name);
        let parents = path.ancestors().skip(1).take_while(|folder| folder.starts_with(&self.0));
        parents
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
            .try_for_each(|folder| make_folder(folder, 0o755))?;
        let _ = fs::remove_file(&path);
        fs::write(&path, content)?;
        fs::set_permissions(&path, Permissions::from_mode(mode))?;
        Ok(path)
    }

    pub fn folder_of(&self, volume: &str) -> PathBuf {
        self.0.join("volumes").join(volume)
    }

    /// Creates a mount's volume with its files, and returns the path to mount. This blocks.
    pub fn volume(
        &self,
        mount: &Mount,
        value_of: impl Fn(&Variable) -> String,
    ) -> io::Result<PathBuf> {
        let (folder, mode) =
            (self.folder_of(&mount.volume), if mount.files.is_some() { 0o755 } else { 0o777 });
        make_folder(&folder, mode)?;
        // A file that is there may be in use by another of the instance's containers.
        for file in mount.files.iter().flatten() {
            let content = match &file.content {
                Content::Bytes(bytes) => Cow::Borrowed(&bytes[..]),
                Content::Of(variable) => Cow::Owned(value_of(variable).into_bytes()),
            };
            if !fs::read(folder.join(&file.path)).is_ok_and(|present| present == *content) {
                self.write(
                    &format!("volumes/{}/{}", mount.volume, file.path),
                    &content,
                    file.mode,
                )?;
            }
        }
        let part = folder.join(&mount.sub_path);
        if !part.exists() {
            make_folder(&part, mode)?;
        }
        // The path is resolved and checked, since an earlier run may have left a symbolic link in a
        // writable folder.
        let part = part.canonicalize()?;
        if !part.starts_with(folder.canonicalize()?) {
            return Err(io::Error::other(format!(
                "the subPath {:?} leads out of its volume",
                mount.sub_path
            )));
        }
        Ok(part)
    }
}

pub(super) fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Deletes an instance's folder. If a container has left another user's files in it, it is moved to the
/// trash, which a container empties later. This blocks.
pub(crate) fn discard(folder: &Path) {
    let trash = folder.with_file_name(TRASH);
    if fs::remove_dir_all(folder).is_err() && folder.is_dir() && folder != trash {
        let _ = make_folder(&trash, 0o700)
            .and_then(|()| fs::rename(folder, trash.join(Uuid::new_v4().to_string())));
    }
}
