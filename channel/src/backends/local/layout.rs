//! Where the channels lie in the data folder.

use std::path::{Path, PathBuf};

use uuid::Uuid;
use walkdir::{DirEntry, WalkDir};

use super::sled::{DAMAGED, Inspection, verify};
use crate::{ChannelName, LogError};

const CHANNELS: &str = "channels";
/// This folder holds an empty marker file for each channel that should have a folder. A marker has
/// the same relative path as the channel's folder.
const MARKERS: &str = "expected-channels";
const UNREADABLE: &str = "unreadable-";

/// A channel's folder, and what a check has found there.
type Verified = (PathBuf, Result<Inspection, LogError>);

/// The channels' part of a data folder.
#[derive(Debug, Clone)]
pub struct ChannelFolders {
    root: PathBuf,
}

impl ChannelFolders {
    pub fn new(data_dir: &Path) -> Self {
        Self { root: data_dir.to_owned() }
    }

    pub(super) fn folder(&self, name: &ChannelName) -> PathBuf {
        self.root.join(CHANNELS).join(name.to_string())
    }

    pub(super) fn marker(&self, name: &ChannelName) -> PathBuf {
        self.root.join(MARKERS).join(name.to_string())
    }

    /// Returns a new path to move a channel's folder to when it can be neither opened nor deleted.
    pub(super) fn aside(&self) -> PathBuf {
        self.root.join(CHANNELS).join(format!("{UNREADABLE}{}", Uuid::new_v4()))
    }

    /// Lists, sorted, the channel folders that have a marker but do not exist. This blocks.
    pub fn missing(&self) -> walkdir::Result<Vec<PathBuf>> {
        let (top, mut missing) = (self.root.join(MARKERS), Vec::new());
        if top.exists() {
            for marker in WalkDir::new(&top).min_depth(3).max_depth(3).sort_by_file_name() {
                let marker = marker?;
                let relative = marker.path().strip_prefix(&top);
                let folder = relative.map(|relative| self.root.join(CHANNELS).join(relative));
                missing.extend(folder.ok().filter(|folder| !folder.exists()));
            }
        }
        Ok(missing)
    }

    /// Checks every channel that has a folder, and changes nothing. This blocks.
    pub fn verify(&self) -> Result<Vec<Verified>, LogError> {
        let folders = self.all().collect::<Result<Vec<_>, _>>();
        let folders = folders
            .map_err(|cause| LogError::io("list the channels in", &self.root, &cause.into()))?;
        let channels: Vec<_> =
            folders.into_iter().filter_map(|folder| Some((name_of(&folder)?, folder))).collect();
        let inspections = verify(&self.root, &channels)?;
        Ok(channels.into_iter().map(|(_, folder)| folder).zip(inspections).collect())
    }

    /// Lists the folders in which damaged data that may be of the namespace has been set aside. This blocks.
    pub(super) fn damaged(&self, namespace: Option<&str>) -> Vec<PathBuf> {
        let entries = [self.root.clone(), self.root.join(CHANNELS)]
            .into_iter()
            .flat_map(std::fs::read_dir)
            .flatten()
            .flatten();
        let whole = entries.filter(|entry| {
            [DAMAGED, UNREADABLE]
                .iter()
                .any(|start| entry.file_name().to_string_lossy().starts_with(start))
        });
        let pieces = self
            .all()
            .flatten()
            .filter(|folder| {
                name_of(folder).zip(namespace).is_none_or(|(name, wanted)| name.namespace == wanted)
            })
            .map(|folder| folder.join(DAMAGED))
            .filter(|folder| folder.exists());
        whole.map(|entry| entry.path()).chain(pieces).collect()
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    /// Lists the folders of all channels, sorted. This blocks.
    pub fn all(&self) -> impl Iterator<Item = walkdir::Result<PathBuf>> + use<> {
        // A hidden folder belongs to a channel that is partly deleted.
        let is_in_use = |entry: &DirEntry| {
            let name = entry.file_name().to_string_lossy();
            entry.path().is_dir()
                && !name.starts_with('.')
                && (entry.depth() != 1 || !name.starts_with(UNREADABLE))
        };
        let top = Some(self.root.join(CHANNELS)).filter(|top| top.exists());
        let walk = move |top| {
            WalkDir::new(top).max_depth(3).sort_by_file_name().into_iter().filter_entry(is_in_use)
        };
        top.into_iter().flat_map(walk).filter_map(|entry| {
            entry.map(|entry| (entry.depth() == 3).then(|| entry.into_path())).transpose()
        })
    }
}

pub(super) fn name_of(folder: &Path) -> Option<ChannelName> {
    let mut parts = folder.iter().rev().map(|part| part.to_str().map(str::to_owned));
    let (name, namespace, plural) = (parts.next()??, parts.next()??, parts.next()??);
    Some(ChannelName { plural, namespace, name })
}
