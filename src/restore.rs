//! `leat restore`.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use flate2::bufread::GzDecoder;
use indicatif::{ProgressBar, ProgressStyle};
use leat_event::Printable;
use leat_operations::ARCHIVE_ROOT;
use leat_platform::Folder;
use leat_platform::files::{create_private_dir, rename_durably};
use serde_json::json;
use walkdir::WalkDir;

use crate::serve::DEFAULT_DATA_DIR;
use crate::verify;

/// The backup is unpacked and checked here, within the data folder, which may be a file system of its own.
const SCRATCH: &str = "restore.partial";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// What `leat backup` has written
    file: PathBuf,
    /// The data folder to make; it may exist if it is empty
    #[arg(long, env = "LEAT_DATA_DIR", value_name = "PATH", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
    /// The form of the output [default: text]
    #[arg(short, long, value_parser = ["json"])]
    output: Option<String>,
}

pub fn run(Options { file, data_dir, output }: Options) -> anyhow::Result<()> {
    let archive = File::open(&file).with_context(|| format!("cannot read {}", file.display()))?;
    let lock = lock_if_empty(&data_dir)
        .with_context(|| format!("cannot restore into {}", data_dir.display()))?;
    let scratch = data_dir.join(SCRATCH);
    let restored = restore(archive, &scratch, &data_dir);
    let _ = fs::remove_dir_all(&scratch);
    let parts = restored.with_context(|| format!("cannot restore {}", file.display()))?;
    let _ = lock.set_permissions(Permissions::from_mode(0o700));
    if output.is_some() {
        return Ok(writeln!(io::stdout(), "{}", json!({"items": parts}))?);
    }
    verify::print(&parts)?;
    Ok(writeln!(io::stdout(), "restored into {}", Printable(&data_dir.to_string_lossy()))?)
}

/// Takes the lock that a server would.
fn lock_if_empty(folder: &Path) -> anyhow::Result<File> {
    create_private_dir(folder)?;
    let lock = File::open(folder)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("a Leat is using it; stop that, or choose another --data-dir")
        }
        other => other?,
    }
    for entry in folder.read_dir()? {
        ensure!(
            [SCRATCH, "lost+found"]
                .iter()
                .any(|name| entry.as_ref().is_ok_and(|entry| entry.file_name() == *name)),
            "it is not empty; move it aside, or choose another --data-dir"
        );
    }
    Ok(lock)
}

/// Nothing takes its place in the data folder until all has been read and checked.
fn restore(archive: File, scratch: &Path, data_dir: &Path) -> anyhow::Result<Vec<verify::Part>> {
    let _ = fs::remove_dir_all(scratch);
    create_private_dir(scratch)?;
    let bar = ProgressBar::new(archive.metadata()?.len())
        .with_style(ProgressStyle::with_template("{wide_bar} {bytes}, {eta} left")?);
    let mut unpacker = tar::Archive::new(GzDecoder::new(BufReader::new(bar.wrap_read(archive))));
    // The checksum of the whole comes after the last file.
    let unpacked = unpacker
        .unpack(scratch)
        .and_then(|()| io::copy(&mut unpacker.into_inner(), &mut io::sink()));
    bar.finish_and_clear();
    unpacked.context("it is damaged, cut short or no backup of Leat, or else the disk is full")?;
    let root = scratch.join(ARCHIVE_ROOT);
    ensure!(
        root.symlink_metadata().is_ok_and(|found| found.is_dir()) && Folder::is_marked(&root),
        "it has no {ARCHIVE_ROOT}/format.json, so it is no backup of Leat"
    );
    let parts = verify::check(&root)?;
    if let Some(part) = parts.iter().find(|part| !part.is_readable) {
        bail!("its {} is unreadable: {}", part.name, part.problems.join("; "));
    }
    for entry in WalkDir::new(&root) {
        if let entry = entry?
            && !entry.path_is_symlink()
        {
            File::open(entry.path())?.sync_all()?;
        }
    }
    for entry in root.read_dir()? {
        let entry = entry?;
        rename_durably(&entry.path(), &data_dir.join(entry.file_name()))?;
    }
    Ok(parts)
}
