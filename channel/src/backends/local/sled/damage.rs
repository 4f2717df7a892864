//! Reports damaged or missing records, and copies damaged bytes out for inspection.

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use leat_platform::files::{Entry, Files};

use super::layout::{DAMAGED, EVENTS, segment_name};
use super::losses::Losses;
use crate::{Loss, Offset};

/// Handles the damage in one folder of segment files.
#[derive(Debug)]
pub(super) struct Damage {
    files: Arc<dyn Files>,
    folder: PathBuf,
    /// Where losses are recorded. With `None`, damage is neither copied out nor reported.
    pub losses: Option<Arc<Losses>>,
    /// Set at each loss, so that the dead-letter queue knows to recount its letters.
    pub has_new_loss: AtomicBool,
    /// Damage beyond this offset may be a write that was never acknowledged, and so is no loss.
    pub promised_end: AtomicU64,
}

impl Damage {
    pub fn new(files: Arc<dyn Files>, folder: PathBuf, losses: Option<Arc<Losses>>) -> Self {
        let (has_new_loss, promised_end) = Default::default();
        Self { files, folder, losses, has_new_loss, promised_end }
    }

    /// Describes the loss of those `offsets` from the segment that starts at `base`.
    pub fn loss(&self, base: Offset, what: &str, offsets: Range<Offset>) -> Loss {
        let (kind, count) = (self.kind(), offsets.end.saturating_distance_from(offsets.start));
        // The count of dead letters is an upper bound, since some may have left the queue already.
        let cost = match kind == EVENTS {
            true => format!("{count} event(s) from offset {}", offsets.start),
            false => format!("up to {count} dead letter(s) from number {}", offsets.start),
        };
        Loss::new(format!("{kind}/{} {what}, which has cost {cost}", segment_name(base)), count)
    }

    pub fn note_loss(&self, loss: Loss) {
        self.has_new_loss.store(true, Ordering::Relaxed);
        self.losses.as_ref().inspect(|losses| losses.note(loss));
    }

    pub fn has_set_aside(&self) -> bool {
        let (folder, kind) = (self.folder.with_file_name(DAMAGED), self.kind());
        let copies =
            if folder.exists() { self.files.list(&folder).unwrap_or_default() } else { Vec::new() };
        copies.iter().any(|copy| copy.name.starts_with(&*kind))
    }

    /// Copies the damaged `bytes` to `damaged/` and reports the loss of the `offsets` that they
    /// should hold, once only. Reading goes on even if that fails.
    pub fn set_aside(&self, base: Offset, bytes: Range<u64>, offsets: Range<Offset>) {
        if bytes.is_empty() || self.losses.is_none() {
            return;
        }
        let (segment, len) = (self.folder.join(segment_name(base)), bytes.end - bytes.start);
        let folder = self.folder.with_file_name(DAMAGED);
        let prefix = format!("{}-{base}-at-", self.kind());
        let name = format!("{prefix}{}-for-{len}", bytes.start);
        // A read that starts within the damage sees only the rest of it.
        let covers = |copy: &Entry| {
            let (start, len) = copy.name.strip_prefix(&prefix)?.split_once("-for-")?;
            let (start, len): (u64, u64) = (start.parse().ok()?, len.parse().ok()?);
            Some(start <= bytes.start && bytes.end <= start.saturating_add(len))
        };
        if self
            .files
            .list(&folder)
            .is_ok_and(|all| all.iter().any(|copy| covers(copy) == Some(true)))
        {
            return;
        }
        // The loss is recorded first, since the copy is what marks this damage as handled.
        if !offsets.is_empty()
            && offsets.end <= Offset::new(self.promised_end.load(Ordering::Relaxed))
        {
            self.note_loss(self.loss(base, "fails its checksum", offsets));
        }
        let copy = || -> io::Result<()> {
            let damaged = self.files.read(&segment, bytes.start, len as usize)?;
            let mut file = self.files.open(&folder.join(&name))?;
            file.write(0, &damaged).and_then(|()| file.sync())
        };
        let segment = segment.display();
        match copy() {
            Ok(()) => tracing::warn!(
                %segment, bytes = len, copy = %folder.join(&name).display(),
                "skipped bytes that fail their checksum; at the end of the log after a crash they \
                 are an unacknowledged write, otherwise check the disk"
            ),
            Err(error) => {
                tracing::error!(%segment, bytes = len, %error, "cannot set damaged bytes aside");
            }
        }
    }

    fn kind(&self) -> Cow<'_, str> {
        self.folder.file_name().unwrap_or_default().to_string_lossy()
    }
}
