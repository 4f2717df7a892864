//! Opens the channels in the data folder, and tells one that has lost its folder from one that is
//! new. A folder outlasts its channel for as long as it holds dead letters.

use std::io;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use leat_platform::files::{Disk, Files, create_private_dir};
use leat_platform::unblock;

use super::layout::{ChannelFolders, name_of};
use super::{Limits, SledLog};
use crate::{ChannelName, Log, LogError, Loss, Provider};

#[derive(Debug)]
pub struct SledProvider {
    folders: ChannelFolders,
    limits: Limits,
}

#[async_trait]
impl Provider for SledProvider {
    type Spec = ();

    /// Also records that the folder should exist from now on. If it should exist already but is
    /// missing, it is created again with a record of the loss.
    async fn open(&self, name: &ChannelName, (): &()) -> Result<Arc<dyn Log>, LogError> {
        let (folder, marker) = (self.folders.folder(name), self.folders.marker(name));
        let known = marker.clone();
        let check = move || match known.exists() {
            true => SledLog::note_if_lost(&folder).map(|()| true),
            false => Ok(false),
        };
        let is_marked = unblock(check).await??;
        let log = self.open_folder(name).await?;
        let mark = move || {
            marker.parent().map_or(Ok(()), create_private_dir)?;
            Disk.open(&marker).map(drop)
        };
        // The marker is written after the folder, so that a crash in between is not reported as a
        // loss. Events still flow if it cannot be written.
        if !is_marked && let Err(error) = unblock(mark).await? {
            tracing::warn!(channel = %name, %error, "cannot note that it has a folder; check the disk");
        }
        Ok(log)
    }

    async fn destroy(&self, name: &ChannelName) -> Result<(), LogError> {
        if !self.has_folder(name).await {
            return Ok(());
        }
        let error = match self.open_folder(name).await {
            Ok(log) => return log.destroy().await,
            Err(error) => error,
        };
        // The unreadable folder is moved and not deleted: it may hold dead letters, but must not
        // block a new channel of that name.
        let aside = self.folders.aside();
        tracing::warn!(channel = %name, %error, to = %aside.display(), "moving its folder aside");
        tokio::fs::rename(self.folders.folder(name), aside).await.map_err(|_| error)
    }
}

impl SledProvider {
    pub fn new(data_dir: &Path, limits: Limits) -> Self {
        Self { folders: ChannelFolders::new(data_dir), limits }
    }

    /// Opens a channel's folder, without recording that it should exist.
    pub async fn open_folder(&self, name: &ChannelName) -> Result<Arc<dyn Log>, LogError> {
        Ok(Arc::new(SledLog::open(self.folders.folder(name), self.limits, Disk).await?))
    }

    /// Whether the channel has a folder, or should have one.
    pub async fn has_folder(&self, name: &ChannelName) -> bool {
        tokio::fs::try_exists(self.folders.folder(name)).await.unwrap_or(true)
            || tokio::fs::try_exists(self.folders.marker(name)).await.unwrap_or(true)
    }

    /// Lists the channels that have a folder.
    pub async fn list(&self) -> Vec<ChannelName> {
        let folders = self.folders.clone();
        let list = move || folders.all().flatten().filter_map(|folder| name_of(&folder)).collect();
        unblock(list).await.unwrap_or_default()
    }

    /// Reads the losses of a channel that is not open.
    pub async fn losses(&self, name: &ChannelName) -> Vec<Loss> {
        let folder = self.folders.folder(name);
        unblock(move || SledLog::losses_in(&folder)).await.unwrap_or_default()
    }

    /// Records that the channel's folder need not exist. This must succeed before its log is
    /// destroyed, or the deletion would look like a loss.
    pub async fn stop_expecting(&self, name: &ChannelName) -> Result<(), LogError> {
        let marker = self.folders.marker(name);
        let remove = move || match Disk.remove(&marker) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(LogError::io("delete", &marker, &cause))
            }
            _ => Ok(()),
        };
        unblock(remove).await?
    }
}
