//! The layout of the data folder.

use std::path::{Path, PathBuf};

use leat_resources::Key;
use uuid::Uuid;
use walkdir::{DirEntry, WalkDir};

pub const FORMAT_VERSION: u32 = 1;
pub const RESOURCES: &str = "resources";
const CHANNELS: &str = "channels";
/// This folder holds an empty marker file for each channel that should have a folder. A marker has
/// the same relative path as the channel's folder.
const MARKERS: &str = "expected-channels";
const UNREADABLE: &str = "unreadable-";

pub(crate) fn redrives(root: &Path) -> PathBuf {
    root.join("redrives")
}

pub(crate) fn channel(root: &Path, Key { kind, namespace, name }: &Key) -> PathBuf {
    root.join(CHANNELS).join(kind.plural).join(namespace).join(name)
}

pub(crate) fn marker(root: &Path, Key { kind, namespace, name }: &Key) -> PathBuf {
    root.join(MARKERS).join(kind.plural).join(namespace).join(name)
}

/// Lists, sorted, the channel folders that have a marker but do not exist. Blocks.
pub fn missing_channels(root: &Path) -> walkdir::Result<Vec<PathBuf>> {
    let (top, mut missing) = (root.join(MARKERS), Vec::new());
    if top.exists() {
        for marker in WalkDir::new(&top).min_depth(3).max_depth(3).sort_by_file_name() {
            let marker = marker?;
            let folder =
                marker.path().strip_prefix(&top).map(|relative| root.join(CHANNELS).join(relative));
            missing.extend(folder.ok().filter(|folder| !folder.exists()));
        }
    }
    Ok(missing)
}

/// Returns a new path to move a channel's folder to when it can be neither opened nor deleted.
pub(crate) fn aside(root: &Path) -> PathBuf {
    root.join(CHANNELS).join(format!("{UNREADABLE}{}", Uuid::new_v4()))
}

/// The folders of all channels, in order. Blocks.
pub fn channels(root: &Path) -> impl Iterator<Item = walkdir::Result<PathBuf>> {
    // A hidden folder belongs to a channel that is partly deleted.
    let is_in_use = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.path().is_dir()
            && !name.starts_with('.')
            && (entry.depth() != 1 || !name.starts_with(UNREADABLE))
    };
    let top = Some(root.join(CHANNELS)).filter(|top| top.exists());
    let walk = move |top| {
        WalkDir::new(top).max_depth(3).sort_by_file_name().into_iter().filter_entry(is_in_use)
    };
    top.into_iter().flat_map(walk).filter_map(|entry| {
        entry.map(|entry| (entry.depth() == 3).then(|| entry.into_path())).transpose()
    })
}
