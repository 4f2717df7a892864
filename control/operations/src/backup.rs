//! Writes a running server's data folder as a tar archive, as it was at one moment.
//!
//! The moment is short: the two databases are copied into a scratch folder, and the other files get hard links there.
//! Events are accepted and delivered meanwhile, while changes to resources and the storing of progress wait.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use leat_platform::files::create_private_dir;
use leat_platform::{Database, unblock};
use tokio::sync::{mpsc, oneshot};
use walkdir::WalkDir;

use crate::erasure::notes;
use crate::operations::Operations;

/// Every path in an archive begins so.
pub const ARCHIVE_ROOT: &str = "leat-data";
const SCRATCH: &str = "backup.partial";
/// What the data folder has beside its databases and channels, less what a start makes anew.
const OTHER_PARTS: [&str; 6] =
    ["format.json", "credentials.json", notes::FILE, "stream-ids", "redrives", "snapshots"];
const CHUNK_BYTES: usize = 256 * 1024;

type Chunks = mpsc::Receiver<io::Result<Vec<u8>>>;

struct ChunkWriter(mpsc::Sender<io::Result<Vec<u8>>>);

impl Operations {
    /// Returns about how many bytes the archive has, and its chunks. `resources` names the folder of their database.
    pub async fn backup(self: Arc<Self>, resources: &'static str) -> io::Result<(u64, Chunks)> {
        let alone = self.erasing.clone().try_lock_owned();
        let alone = alone.map_err(|_| {
            io::Error::other("a backup or an erasure is under way; try again after it")
        })?;
        let (started, start) = oneshot::channel();
        // A task does it, so that the scratch folder is removed even if the client goes.
        tokio::spawn(async move {
            match self.snapshot(resources).await {
                Err(cause) => drop(started.send(Err(cause))),
                Ok(lengths) => {
                    let ((chunks, receiver), scratch) = (mpsc::channel(4), self.scratch());
                    let _ = started.send(Ok((lengths.values().sum(), receiver)));
                    let write = move || {
                        if let Err(cause) = archive(&scratch, &lengths, ChunkWriter(chunks.clone()))
                        {
                            let _ = chunks.blocking_send(Err(cause));
                        }
                        chunks
                    };
                    // The client sees the end only once another backup or an erasure can start.
                    let _chunks = unblock(write).await;
                    self.remove_scratch().await;
                    return drop(alone);
                }
            }
            self.remove_scratch().await;
        });
        start.await.map_err(io::Error::other)?
    }

    /// How many channels keep their events elsewhere than in the data folder.
    pub fn channels_not_backed_up(&self) -> usize {
        let open_channels = self.open_channels(None);
        open_channels
            .iter()
            .filter(|open| open.channel.is_volatile() || open.channel.log().is_shared())
            .count()
    }

    pub(crate) async fn remove_unfinished_backup(self: Arc<Self>) {
        let _alone = self.erasing.lock().await;
        self.remove_scratch().await;
    }

    /// Returns the length up to which each file of the channels belongs to the copy.
    async fn snapshot(&self, resources: &'static str) -> io::Result<HashMap<PathBuf, u64>> {
        let (root, scratch) = (self.runtime.settings.storage.data_dir.clone(), self.scratch());
        let ((copied, copy), (release, released)) = (oneshot::channel(), oneshot::channel::<()>());
        // The resources stand still until the channels are copied, so that the two agree on the subscribers.
        let hold = move |database: &mut Database| {
            let all = create_private_dir(&scratch)
                .and_then(|()| database.copy_to(&scratch.join(resources)));
            let _ = copied.send(all.and_then(|()| link_other_parts(&root, &scratch)));
            let _ = released.blocking_recv();
        };
        let channels = async {
            let _release = release;
            copy.await.map_err(io::Error::other)??;
            self.runtime.providers.disk.snapshot(self.scratch()).await
        };
        tokio::join!(self.runtime.local.with_database(Box::new(hold)), channels).1
    }

    async fn remove_scratch(&self) {
        if let Err(error) = tokio::fs::remove_dir_all(self.scratch()).await
            && error.kind() != ErrorKind::NotFound
        {
            tracing::warn!(%error, "cannot remove {SCRATCH} from the data folder");
        }
    }

    fn scratch(&self) -> PathBuf {
        self.runtime.settings.storage.data_dir.join(SCRATCH)
    }
}

fn link_other_parts(root: &Path, scratch: &Path) -> io::Result<()> {
    for entry in OTHER_PARTS.iter().flat_map(|part| WalkDir::new(root.join(part))) {
        let link = || {
            let entry = entry?;
            let to = scratch.join(entry.path().strip_prefix(root).map_err(io::Error::other)?);
            if entry.file_type().is_dir() {
                fs::create_dir(to)
            } else {
                fs::hard_link(entry.path(), to)
            }
        };
        match link() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            other => other?,
        }
    }
    Ok(())
}

fn archive(scratch: &Path, lengths: &HashMap<PathBuf, u64>, out: ChunkWriter) -> io::Result<()> {
    let mut archive = tar::Builder::new(BufWriter::with_capacity(CHUNK_BYTES, out));
    archive.follow_symlinks(false);
    for entry in WalkDir::new(scratch).sort_by_file_name() {
        let entry = entry?;
        let name = Path::new(ARCHIVE_ROOT)
            .join(entry.path().strip_prefix(scratch).map_err(io::Error::other)?);
        let Some(&length) = lengths.get(entry.path()) else {
            archive.append_path_with_name(entry.path(), name)?;
            continue;
        };
        let mut header = tar::Header::new_gnu();
        header.set_metadata(&entry.metadata()?);
        header.set_size(length);
        // A write that has failed is cut off later, and the archive still needs its length.
        archive.append_data(
            &mut header,
            name,
            File::open(entry.path())?.chain(io::repeat(0)).take(length),
        )?;
    }
    archive.into_inner()?.flush()
}

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Ok(bytes.to_vec())).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
