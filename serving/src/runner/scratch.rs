//! An instance's own folder, for its volumes. It is created when needed, and removed with the
//! instance.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::program::Mount;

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

    /// Creates a mount's volume with its files, and returns the path to mount. This blocks.
    pub fn volume(&self, mount: &Mount) -> io::Result<PathBuf> {
        let name = format!("volumes/{}", mount.volume);
        let (folder, mode) =
            (self.0.join(&name), if mount.files.is_some() { 0o755 } else { 0o777 });
        make_folder(&folder, mode)?;
        for file in mount.files.iter().flatten() {
            self.write(&format!("{name}/{}", file.path), &file.content, file.mode)?;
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

impl Drop for Scratch {
    fn drop(&mut self) {
        let folder = std::mem::take(&mut self.0);
        tokio::task::spawn_blocking(|| fs::remove_dir_all(folder));
    }
}
