//! Makes, recovers, trims and deletes the files of one channel. Every call blocks.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_platform::Folder;
use leat_platform::files::{Files, create_private_dir};

use super::dead_letters::{Queue, QueueWriter};
use super::inventory::Inventory;
use super::keys;
use super::layout::{DEAD_LETTERS, EVENTS, FORMAT_VERSION};
use super::losses::Losses;
use super::segment_reader::SegmentReader;
use super::segment_writer::SegmentWriter;
use super::shared::{ChannelFiles, Shared};
use super::space::remove_settled;
use crate::backends::local::Limits;
use crate::{LogError, Loss, Offset};

/// A quiet log starts a new segment this many times in each retention period, so that it expires.
const ROLLS_PER_RETENTION: u32 = 24;

/// Records a loss if nothing is left of a folder that is known to have existed.
pub(super) fn note_if_lost(path: &Path) -> Result<(), LogError> {
    if Folder::is_marked(path) || path.join(EVENTS).exists() {
        return Ok(());
    }
    let cause = "its folder is missing, with all its events and dead letters";
    let noted = create_private_dir(path)
        .and_then(|()| Losses::load(path).write(&[Loss::new(cause.into(), 0)]));
    noted.map_err(|cause| LogError::io("make", path, &cause))
}

/// Opens or makes the folder, and returns the salt of its checksums.
pub(super) fn salt_of(path: &Path) -> Result<u32, LogError> {
    // With a new salt, every record would fail its checksum.
    if path.join(EVENTS).exists() && !Folder::is_marked(path) {
        return Err(LogError::new(format!(
            "{} has lost its format.json; restore that, or delete the resource",
            path.display()
        )));
    }
    Ok(Folder::open(path, FORMAT_VERSION)?.salt())
}

pub(super) fn has_events(files: &dyn Files, path: &Path) -> io::Result<bool> {
    Ok(path.join(EVENTS).try_exists()?
        && files.list(&path.join(EVENTS))?.iter().any(|file| file.len > 0))
}

/// Opens the channel's segments. No event gets an offset below `first_unused`.
pub(super) fn recover(
    channel: &Shared,
    files: &Arc<dyn Files>,
    limits: Limits,
    first_unused: Offset,
) -> Result<(ChannelFiles, QueueWriter), LogError> {
    let (path, salt) = (&channel.path, salt_of(&channel.path)?);
    let losses = Arc::new(Losses::load(path));
    losses.all().iter().for_each(|earlier| losses.log(earlier));
    let segments = |name: &str, quota: u64, first_unused: Offset| {
        let reader = SegmentReader::new(files.clone(), path.join(name), salt, Some(losses.clone()));
        SegmentWriter::recover(Arc::new(reader), quota, first_unused)
            .map_err(|cause| LogError::io("open", path, &cause))
    };
    let letters = segments(DEAD_LETTERS, limits.dead_letter_quota, Offset::ZERO)?;
    let letters = QueueWriter::new(letters, keys::of_channel(&channel.name), limits);
    let mut writer = segments(EVENTS, limits.quota, first_unused)?;
    writer.update_inventory();
    let (events, dead_letters): (_, Arc<Queue>) = (writer.reader(), letters.queue.clone());
    Ok((ChannelFiles { event_writer: writer.into(), events, dead_letters, losses }, letters))
}

/// Settled events that were stored up to this time have expired.
pub(super) fn expiry(channel: &Shared, limits: Limits) -> Timestamp {
    let least: Arc<Duration> = channel.least_retention.lock().upgrade().unwrap_or_default();
    Limits { retention: limits.retention.max(*least), ..limits }.expiry()
}

pub(super) fn trim(channel: &Shared, limits: Limits) -> io::Result<()> {
    let Some(files) = channel.files.get() else { return Ok(()) };
    // The lock is taken anew for each step, since the events of all channels may be waiting for it.
    let segments = || Some(files.event_writer.lock()).filter(|_| !channel.is_closed());
    let checked = segments().map_or(Ok(()), |mut segments| segments.check_files());
    segments().map_or(Ok(()), |mut segments| {
        segments.roll_after(limits.retention / ROLLS_PER_RETENTION)
    })?;
    let expiry = expiry(channel, limits);
    while segments()
        .map_or(Ok(false), |mut segments| remove_settled(channel, &mut segments, expiry))?
    {}
    // Settled events also make way for retries.
    let is_over = || channel.event_bytes() + channel.state_bytes() > limits.producer_ceiling();
    while is_over()
        && segments().map_or(Ok(false), |mut segments| {
            remove_settled(channel, &mut segments, Timestamp::MAX)
        })?
    {}
    checked
}

/// Deletes the channel's events, and its whole folder unless that has dead letters.
pub(super) fn delete(channel: &Shared) -> io::Result<()> {
    let Some(files) = channel.files.get() else { return Ok(()) };
    Inventory::remove(&files.events)?;
    remove(if channel.dead_letter_bytes() > 0 { &files.events.folder } else { &channel.path })
}

/// Deletes what an interrupted [`remove`] has left of the folder, and returns the path of that.
pub(super) fn empty_trash(folder: &Path) -> io::Result<PathBuf> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let trash = folder.with_file_name(format!(".{name}"));
    if trash.exists() {
        std::fs::remove_dir_all(&trash)?;
    }
    Ok(trash)
}

/// Renames first, so that a crash cannot leave half a folder under its old name.
pub(super) fn remove(folder: &Path) -> io::Result<()> {
    let trash = empty_trash(folder)?;
    std::fs::rename(folder, &trash)?;
    folder.parent().map_or(Ok(()), |parent| std::fs::File::open(parent)?.sync_all())?;
    std::fs::remove_dir_all(trash)
}
