//! The ids that a replica keeps in its data folder, each as the text of a file. This is a stored format.
//!
//! They only save time or reveal a loss, so a folder that cannot be written stops nothing.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use leat_platform::files::{create_private_dir, remove_durably, replace_private};
use leat_platform::unblock;
use tokio::sync::OnceCell;
use uuid::Uuid;

use crate::{ChannelName, LogError};

#[derive(Debug)]
pub(crate) struct Identities {
    folder: PathBuf,
    replica: OnceCell<Uuid>,
}

/// The file with one id.
#[derive(Debug, Clone)]
pub(super) struct IdFile(PathBuf);

impl Identities {
    pub fn new(data_dir: &Path) -> Arc<Self> {
        Arc::new(Self { folder: data_dir.join("stream-ids"), replica: OnceCell::new() })
    }

    /// Names this folder to the other replicas, so that a process that restarts on it takes over from
    /// its own last run without waiting for a timeout.
    pub(super) async fn replica(&self) -> Result<Uuid, LogError> {
        let file = IdFile(self.folder.join("replica"));
        let read = async || {
            let id = file.read().await?.unwrap_or_else(Uuid::new_v4);
            file.write(id).await.map(|()| id)
        };
        self.replica.get_or_try_init(read).await.copied()
    }

    /// The file with the origin of the state that the channel had when it was last opened.
    pub(super) fn origin_of(&self, channel: &ChannelName) -> IdFile {
        IdFile(
            self.folder.join(
                Uuid::new_v5(&Uuid::NAMESPACE_URL, channel.to_string().as_bytes()).to_string(),
            ),
        )
    }
}

impl IdFile {
    pub async fn read(&self) -> Result<Option<Uuid>, LogError> {
        let path = self.0.clone();
        Ok(unblock(move || std::fs::read_to_string(path).ok()?.trim().parse().ok()).await?)
    }

    pub async fn write(&self, id: Uuid) -> Result<(), LogError> {
        let path = self.0.clone();
        let write = move || {
            path.parent()
                .map_or(Ok(()), create_private_dir)
                .and(replace_private(&path, id.to_string().as_bytes()))
        };
        Ok(unblock(write).await.map(drop)?)
    }

    pub async fn remove(self) -> Result<(), LogError> {
        Ok(unblock(move || remove_durably(&self.0)).await.map(drop)?)
    }
}
