//! The code of local programs: the folder that a Revision keeps a copy of, and digests of files. Whatever reads
//! a file here blocks.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};
use leat_platform::is_data_folder;
use walkdir::{DirEntry, WalkDir};

use crate::program::Source;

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

/// Lists the files and the links.
pub fn files(root: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(entries(root)?
        .into_iter()
        .filter(|entry| entry.file_type().is_file() || entry.path_is_symlink())
        .map(DirEntry::into_path)
        .collect())
}

/// Returns a digest of the files' contents, of their names below `root`, of whether they can be run, and of where
/// links lead.
pub fn digest(root: &Path, files: &[PathBuf]) -> io::Result<String> {
    let (mut context, mut buffer) = (Context::new(&SHA256), vec![0; 64 * 1024]);
    for path in files {
        context.update(path.strip_prefix(root).unwrap_or(path).as_os_str().as_encoded_bytes());
        context.update(path.read_link().unwrap_or_default().as_os_str().as_encoded_bytes());
        if !path.is_file() {
            continue;
        }
        let (mut file, metadata) = (File::open(path)?, path.metadata()?);
        context.update(
            &[metadata.len(), u64::from(metadata.mode() & 0o100)].map(u64::to_be_bytes).concat(),
        );
        while let count @ 1.. = file.read(&mut buffer)? {
            context.update(&buffer[..count]);
        }
    }
    Ok(hex::encode(&context.finish().as_ref()[..16]))
}

/// The copy of a program's code.
pub(crate) struct Snapshot {
    pub copy: PathBuf,
    /// The folder of the code, as it was named and as it really is.
    roots: [PathBuf; 2],
}

impl Snapshot {
    /// Copies the code, unless the copy exists.
    pub fn take(source: &Source, copy: PathBuf) -> io::Result<Self> {
        let real = source.folder.canonicalize().unwrap_or(source.folder.clone());
        match (copy.try_exists()?, source.is_copied) {
            (true, _) => {}
            (false, true) => {
                return Err(io::Error::other(
                    "the Revision's own copy is gone; restore it, or make a new Revision",
                ));
            }
            (false, false) => copy_folder(&real, &copy)?,
        }
        Ok(Self { copy, roots: [without_parent_steps(&source.folder), real] })
    }

    /// Returns the place in the copy of a path within the code.
    pub fn relocate(&self, path: &Path) -> Option<PathBuf> {
        let path = without_parent_steps(path);
        self.roots.iter().find_map(|root| Some(self.copy.join(path.strip_prefix(root).ok()?)))
    }
}

fn without_parent_steps(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for step in path.components() {
        if step == Component::ParentDir {
            plain.pop();
        } else {
            plain.push(step);
        }
    }
    plain
}

/// A copy gets its name only once it is whole and on disk.
fn copy_folder(root: &Path, copy: &Path) -> io::Result<()> {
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
            // A link within the folder stays within the copy, and one that leaves it leads to the same place.
            let written = from.read_link()?;
            let target = without_parent_steps(&from.with_file_name(&written));
            symlink(
                match target.strip_prefix(root) {
                    Ok(_) if written.is_relative() => written,
                    Ok(inner) => copy.join(inner),
                    Err(_) => target,
                },
                to,
            )?;
        }
    }
    rustix::fs::syncfs(File::open(&partial)?)?;
    fs::rename(partial, copy)?;
    File::open(copy.parent().unwrap_or(copy))?.sync_all()
}
