//! The ids that a replica keeps in its data folder, each as the text of a file, and its copy of where each channel's
//! events are, as JSON. This is a stored format.
//!
//! They only save time, or matter once the server has lost something, so a folder that cannot be written stops nothing.

use std::path::{Path, PathBuf};
use std::str::FromStr;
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

/// A file with one value.
#[derive(Debug, Clone)]
pub(super) struct Memo(PathBuf);

impl Identities {
    pub fn new(data_dir: &Path) -> Arc<Self> {
        Arc::new(Self { folder: data_dir.join("stream-ids"), replica: OnceCell::new() })
    }

    /// Names this folder to the other replicas, so that a process that restarts on it takes over from
    /// its own last run without waiting for a timeout.
    pub(super) async fn replica(&self) -> Result<Uuid, LogError> {
        let file = Memo(self.folder.join("replica"));
        let read = async || {
            let id = file.read().await?.unwrap_or_else(Uuid::new_v4);
            file.write(id).await.map(|()| id)
        };
        self.replica.get_or_try_init(read).await.copied()
    }

    /// The file with the origin of the state that the channel had when it was last opened.
    pub(super) fn origin_of(&self, channel: &ChannelName) -> Memo {
        Memo(
            self.folder.join(
                Uuid::new_v5(&Uuid::NAMESPACE_URL, channel.to_string().as_bytes()).to_string(),
            ),
        )
    }

    /// The file with the channel's rotations, which lead to its events if its state is lost.
    pub(super) fn rotations_of(&self, channel: &ChannelName) -> Memo {
        Memo(self.origin_of(channel).0.with_extension("rotations"))
    }
}

impl Memo {
    pub async fn read<T: FromStr + Send + 'static>(&self) -> Result<Option<T>, LogError> {
        let path = self.0.clone();
        Ok(unblock(move || std::fs::read_to_string(path).ok()?.trim().parse().ok()).await?)
    }

    pub async fn write(&self, value: impl ToString) -> Result<(), LogError> {
        let (path, text) = (self.0.clone(), value.to_string());
        let write = move || {
            path.parent()
                .map_or(Ok(()), create_private_dir)
                .and(replace_private(&path, text.as_bytes()))
        };
        Ok(unblock(write).await.map(drop)?)
    }

    pub async fn remove(self) -> Result<(), LogError> {
        Ok(unblock(move || remove_durably(&self.0)).await.map(drop)?)
    }
}
