//! The code of local programs: the folder that a Revision keeps a copy of, and digests of files. Every
//! function blocks.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};
use leat_platform::is_data_folder;
use walkdir::{DirEntry, WalkDir};

const MAX_FILES: usize = 50_000;
const MAX_BYTES: u64 = 1 << 30;
const SKIPPED: [&str; 2] = [".git", "__pycache__"];
/// Editors and loggers write such files all the time, and none of them is code.
const SKIPPED_ENDINGS: [&str; 3] = [".log", ".swp", "~"];

/// Lists all that belongs to the code in `root`, each folder before what it holds.
fn entries(root: &Path) -> io::Result<Vec<DirEntry>> {
    let is_code = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_skipped = SKIPPED.contains(&&*name)
            || name.starts_with(".#")
            || SKIPPED_ENDINGS.iter().any(|ending| name.ends_with(ending));
        !(is_skipped || entry.file_type().is_dir() && is_data_folder(entry.path()))
    };
    if !root.metadata()?.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    let (mut all, mut bytes) = (Vec::new(), 0);
    for entry in
        WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter().filter_entry(is_code)
    {
        bytes += all.push_mut(entry?).metadata()?.len();
        if all.len() > MAX_FILES || bytes > MAX_BYTES {
            let message = format!(
                "it has over {MAX_FILES} files or {} MiB; name a smaller folder",
                MAX_BYTES >> 20
            );
            return Err(io::Error::other(message));
        }
    }
    Ok(all)
}

pub fn files(root: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(entries(root)?
        .into_iter()
        .filter(|entry| entry.file_type().is_file())
        .map(DirEntry::into_path)
        .collect())
}

/// Returns a digest of the files' contents, and of their names below `root`.
pub fn digest(root: &Path, files: &[PathBuf]) -> io::Result<String> {
    let (mut context, mut buffer) = (Context::new(&SHA256), vec![0; 64 * 1024]);
    for path in files {
        let mut file = File::open(path)?;
        context.update(path.strip_prefix(root).unwrap_or(path).as_os_str().as_encoded_bytes());
        context.update(&file.metadata()?.len().to_be_bytes());
        while let count @ 1.. = file.read(&mut buffer)? {
            context.update(&buffer[..count]);
        }
    }
    Ok(hex::encode(&context.finish().as_ref()[..16]))
}

/// Copies the code, unless the copy exists. A copy gets its name only once it is whole and on disk.
pub(crate) fn copy_once(root: &Path, copy: &Path) -> io::Result<()> {
    if copy.try_exists()? {
        return Ok(());
    }
    let partial = copy.with_extension("partial");
    let _ = fs::remove_dir_all(&partial);
    fs::create_dir_all(&partial)?;
    for entry in entries(root)? {
        let (from, kind) = (entry.path(), entry.file_type());
        let to = partial.join(from.strip_prefix(root).map_err(io::Error::other)?);
        if kind.is_dir() {
            fs::create_dir(to)?;
        } else if kind.is_file() {
            fs::copy(from, to)?;
        } else if kind.is_symlink() {
            // A link that leaves the folder must still lead to the same place.
            let outside = from.canonicalize().ok().filter(|target| !target.starts_with(root));
            symlink(outside.map_or_else(|| from.read_link(), Ok)?, to)?;
        }
    }
    rustix::fs::syncfs(File::open(&partial)?)?;
    fs::rename(partial, copy)?;
    File::open(copy.parent().unwrap_or(copy))?.sync_all()
}
