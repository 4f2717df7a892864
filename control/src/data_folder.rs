//! Where things lie in the data folder.

use std::path::{Path, PathBuf};

use leat_resources::Key;
use uuid::Uuid;
use walkdir::{DirEntry, WalkDir};

pub const FORMAT_VERSION: u32 = 1;
pub const RESOURCES: &str = "resources";
const CHANNELS: &str = "channels";
/// An empty file for each channel that should have a folder, under the same path as that.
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

/// The folders that channels should have and do not, in order. Blocks.
pub fn missing_channels(root: &Path) -> walkdir::Result<Vec<PathBuf>> {
    let (top, mut missing) = (root.join(MARKERS), Vec::new());
    if top.exists() {
        for marker in WalkDir::new(&top).min_depth(3).max_depth(3).sort_by_file_name() {
            let marker = marker?;
            let folder = marker.path().strip_prefix(&top).map(|own| root.join(CHANNELS).join(own));
            missing.extend(folder.ok().filter(|own| !own.exists()));
        }
    }
    Ok(missing)
}

/// A new place for a channel that can be neither opened nor deleted.
pub(crate) fn aside(root: &Path) -> PathBuf {
    root.join(CHANNELS).join(format!("{UNREADABLE}{}", Uuid::new_v4()))
}

/// The folders of all channels, in order. Blocks.
pub fn channels(root: &Path) -> impl Iterator<Item = walkdir::Result<PathBuf>> {
    // A hidden one is half deleted.
    let is_in_use = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.path().is_dir()
            && !name.starts_with('.')
            && (entry.depth() != 1 || !name.starts_with(UNREADABLE))
    };
    let top = Some(root.join(CHANNELS)).filter(|own| own.exists());
    let walk = move |top| {
        WalkDir::new(top).max_depth(3).sort_by_file_name().into_iter().filter_entry(is_in_use)
    };
    top.into_iter().flat_map(walk).filter_map(|entry| {
        entry.map(|own| (own.depth() == 3).then(|| own.into_path())).transpose()
    })
}
