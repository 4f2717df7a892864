//! Tells a channel that has lost its folder from one that is new.

use std::io;
use std::sync::Arc;

use leat_channel::{Log, LogError, SledLog};
use leat_platform::files::{Disk, Files, create_private_dir};
use leat_platform::unblock;
use leat_resources::Key;

use super::Runtime;
use crate::data_folder;

impl Runtime {
    /// Opens a resource's log, and records that its folder should exist from now on. If the folder
    /// should exist already but is missing, it is created again with a record of the loss.
    pub(super) async fn expected_sled_log(&self, key: &Key) -> Result<Arc<dyn Log>, LogError> {
        let root = &self.settings.data_dir;
        let (folder, marker) = (data_folder::channel(root, key), data_folder::marker(root, key));
        let known = marker.clone();
        let check = move || match known.exists() {
            true => SledLog::note_if_lost(&folder).map(|()| true),
            false => Ok(false),
        };
        let is_marked = unblock(check).await??;
        let log = self.sled_log(key).await?;
        let mark = move || {
            marker.parent().map_or(Ok(()), create_private_dir)?;
            Disk.open(&marker).map(drop)
        };
        // The marker is written after the folder, so that a crash in between is not reported as a
        // loss. Events still flow if it cannot be written.
        if !is_marked && let Err(error) = unblock(mark).await? {
            tracing::warn!(
                resource = %key,
                %error,
                "cannot note that it has a folder; check the disk"
            );
        }
        Ok(log)
    }

    pub(super) async fn expects_folder(&self, key: &Key) -> bool {
        let marker = data_folder::marker(&self.settings.data_dir, key);
        tokio::fs::try_exists(marker).await.unwrap_or(true)
    }

    /// Removes the channel's marker. This must succeed before the folder is deleted, or the
    /// deletion would look like a loss.
    pub(crate) async fn stop_expecting_folder(&self, key: &Key) -> Result<(), LogError> {
        let marker = data_folder::marker(&self.settings.data_dir, key);
        let remove = move || match Disk.remove(&marker) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(LogError::new(format!(
                "cannot delete {}: {cause}; check the disk",
                marker.display()
            ))),
            _ => Ok(()),
        };
        unblock(remove).await?
    }
}
