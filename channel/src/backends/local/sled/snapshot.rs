//! Copies the channels of a data folder while they are in use. Every call blocks.
//!
//! It runs on the state writer's thread, so no progress is stored meanwhile, and no segment that the copied progress
//! needs can be deleted. The events are taken after the state, so they are never behind it. A segment only grows or is
//! replaced under its name, so a hard link and a length are as good as a copy.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use leat_platform::Database;
use walkdir::WalkDir;

use super::journal::Journal;
use super::layout::{DAMAGED, STATE};
use super::shared::OpenChannels;

/// Makes the folder `to` like the data folder `root`, for those channel folders. Returns the length up to which each
/// linked file belongs to the copy.
pub(super) fn take(
    database: &mut Database,
    (journal, channels): (&Journal, &OpenChannels),
    (root, folders): (&Path, &[PathBuf]),
    to: &Path,
) -> io::Result<HashMap<PathBuf, u64>> {
    database.copy_to(&to.join(STATE))?;
    let mut lengths = HashMap::new();
    for folder in folders {
        journal.check(folder)?;
        let channel = channels.lock().get(folder).and_then(std::sync::Weak::upgrade);
        let _no_write = channel
            .as_ref()
            .and_then(|channel| channel.files.get())
            .map(|files| files.event_writer.lock());
        // A folder without an inventory is taken as it is.
        let is_needed = |entry: &walkdir::DirEntry| {
            entry.file_name() != DAMAGED
                && entry.path().extension().is_none_or(|end| end != "inventory" && end != "partial")
        };
        for entry in WalkDir::new(folder).min_depth(1).into_iter().filter_entry(is_needed) {
            let link = || {
                let entry = entry?;
                let copy = to.join(entry.path().strip_prefix(root).map_err(io::Error::other)?);
                if entry.file_type().is_file() {
                    copy.parent().map_or(Ok(()), std::fs::create_dir_all)?;
                    std::fs::hard_link(entry.path(), &copy)?;
                    lengths.insert(copy.clone(), copy.metadata()?.len());
                }
                io::Result::Ok(())
            };
            match link() {
                // Only a channel that is being deleted loses files now.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                other => other?,
            }
        }
    }
    Ok(lengths)
}
