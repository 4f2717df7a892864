//! Opens the channels in the data folder, and tells one that has lost its folder from one that is
//! new. A folder outlasts its channel for as long as it holds dead letters.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use leat_platform::files::{Disk, Files};
use leat_platform::unblock;
use tokio::sync::OnceCell;

use super::Limits;
use super::layout::{ChannelFolders, name_of};
use super::sled::{SledLog, Store};
use crate::{ChannelName, Log, LogError, Loss, Provider};

#[derive(Debug)]
pub struct SledProvider {
    folders: ChannelFolders,
    limits: Limits,
    total_quota: Option<u64>,
    files: Arc<dyn Files>,
    /// The store is opened with the first channel.
    store: OnceCell<Arc<Store>>,
}

#[async_trait]
impl Provider for SledProvider {
    type Spec = ();

    /// Once the channel has a folder, that should exist from then on. If it is missing all the same,
    /// it is created again with a record of the loss.
    async fn open(&self, name: &ChannelName, (): &()) -> Result<Arc<dyn Log>, LogError> {
        self.open_with(name, Some(self.folders.marker(name))).await
    }

    async fn destroy(&self, name: &ChannelName) -> Result<(), LogError> {
        if !self.knows(name).await {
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
        tokio::fs::rename(self.folders.folder(name), aside).await.map_err(|_| error)?;
        SledLog::forget(self.store().await?, name).await
    }
}

impl SledProvider {
    /// `total_quota` is the most bytes of all channels together.
    pub fn new(
        data_dir: &Path,
        limits: Limits,
        total_quota: Option<u64>,
        files: impl Files,
    ) -> Self {
        let (folders, files) = (ChannelFolders::new(data_dir), Arc::new(files));
        Self { folders, limits, total_quota, files, store: OnceCell::new() }
    }

    /// Lets go of the data folder. The logs must be closed first.
    pub async fn close(&self) {
        if let Some(store) = self.store.get() {
            store.close().await;
        }
    }

    /// Opens a channel's folder, without recording that it should exist.
    pub async fn open_folder(&self, name: &ChannelName) -> Result<Arc<dyn Log>, LogError> {
        self.open_with(name, None).await
    }

    /// Whether the channel has stored anything here, or should have a folder.
    pub async fn knows(&self, name: &ChannelName) -> bool {
        let exists = async |path| tokio::fs::try_exists(path).await.unwrap_or(true);
        let has_state = async || SledLog::has_state(self.store().await?, name).await;
        exists(self.folders.folder(name)).await
            || exists(self.folders.marker(name)).await
            || (exists(self.folders.root().join(Store::STATE)).await
                && has_state().await.unwrap_or(true))
    }

    async fn open_with(
        &self,
        name: &ChannelName,
        marker: Option<PathBuf>,
    ) -> Result<Arc<dyn Log>, LogError> {
        let store = self.store().await?.clone();
        Ok(Arc::new(SledLog::open(store, name.clone(), self.folders.folder(name), marker).await?))
    }

    async fn store(&self) -> Result<&Arc<Store>, LogError> {
        let open = async || {
            let root = self.folders.root().into();
            Store::open(root, self.limits, self.total_quota, self.files.clone()).await.map(Arc::new)
        };
        self.store.get_or_try_init(open).await
    }

    /// Returns `None` if the data folder has never had a channel.
    async fn store_if_used(&self) -> io::Result<Option<&Arc<Store>>> {
        let is_used = tokio::fs::try_exists(self.folders.root().join(Store::STATE)).await?;
        if is_used { self.store().await.map(Some).map_err(io::Error::other) } else { Ok(None) }
    }

    /// Drops what the files that all channels share still hold of erased events. Returns the folders of damaged data,
    /// which cannot be searched.
    pub async fn scrub(&self, namespace: Option<&str>) -> Result<Vec<PathBuf>, LogError> {
        let failed = |cause| LogError::io("erase from", self.folders.root(), &cause);
        if let Some(store) = self.store_if_used().await.map_err(failed)? {
            store.scrub().await.map_err(failed)?;
        }
        let (folders, namespace) = (self.folders.clone(), namespace.map(str::to_owned));
        Ok(unblock(move || folders.damaged(namespace.as_deref())).await?)
    }

    /// Gives the folder `to` a consistent copy of every channel, laid out as in a data folder. Its segments are hard
    /// links that may grow, so the result has the length up to which each belongs to the copy.
    pub async fn snapshot(&self, to: PathBuf) -> io::Result<HashMap<PathBuf, u64>> {
        let Some(store) = self.store_if_used().await? else { return Ok(HashMap::new()) };
        let folders = self.folders.clone();
        let list = move || Ok(folders.all().collect::<Result<_, _>>()?);
        store.snapshot(self.folders.root().into(), list, to).await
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
