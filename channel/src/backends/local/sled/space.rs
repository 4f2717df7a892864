//! Decides whether events fit: in their channel's quota, in the data folder's, and on the disk.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use leat_platform::files::Files;

use super::segment_writer::SegmentWriter;
use super::shared::{OpenChannels, Shared};
use crate::backends::local::Limits;
use crate::backends::local::limits::QUOTA_REACHED;
use crate::{AppendError, LogError, Origin};

/// Producers are refused when the disk has less than this free.
const DISK_RESERVE: u64 = 256 * 1024 * 1024;
const MEASURE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Space {
    files: Arc<dyn Files>,
    root: PathBuf,
    limits: Limits,
    /// The most bytes of all channels together.
    total_quota: Option<u64>,
    channels: Arc<OpenChannels>,
    /// When the next three fields were last measured.
    measured_at: Option<Instant>,
    total: u64,
    is_disk_low: bool,
    /// Whether no channel has had a settled segment to give up since.
    is_exhausted: bool,
}

impl Space {
    pub fn new(
        files: Arc<dyn Files>,
        root: PathBuf,
        limits: Limits,
        total_quota: Option<u64>,
        channels: Arc<OpenChannels>,
    ) -> Self {
        let (measured_at, total, is_disk_low, is_exhausted) = Default::default();
        Self {
            files,
            root,
            limits,
            total_quota,
            channels,
            measured_at,
            total,
            is_disk_low,
            is_exhausted,
        }
    }

    /// Deletes settled segments, oldest first, until `size` bytes fit in the channel.
    pub fn make_room(
        &mut self,
        channel: &Shared,
        segments: &mut SegmentWriter,
        size: u64,
        origin: Origin,
    ) -> Result<(), AppendError> {
        let failed = |cause| LogError::io("make room in", &channel.path, &cause);
        let refusal = |limit, end| channel.retained.lock().refusal(limit, end);
        let room = self.limits.ceiling(origin, size)? - size;
        while segments.bytes() + channel.state_bytes() > room {
            if !remove_settled(channel, segments, Timestamp::MAX).map_err(failed)? {
                return Err(refusal(QUOTA_REACHED, segments.end()));
            }
        }
        let total_limits = self.total_quota.map(|quota| Limits { quota, ..self.limits });
        let total_room = total_limits.map(|limits| limits.ceiling(origin, size)).transpose()?;
        loop {
            self.measure().map_err(failed)?;
            let limit = if total_room.is_some_and(|room| self.total + size > room) {
                "the data folder's quota is used up"
            } else if origin == Origin::Producer && self.is_disk_low {
                "the disk has under 256 MiB free"
            } else {
                self.total += size;
                return Ok(());
            };
            if !self.remove_oldest(channel, segments).map_err(failed)? {
                return Err(refusal(limit, segments.end()));
            }
        }
    }

    fn measure(&mut self) -> io::Result<()> {
        if self.measured_at.is_none_or(|at| at.elapsed() >= MEASURE_INTERVAL) {
            self.is_disk_low = self.files.free_space(&self.root)? < DISK_RESERVE;
            if self.total_quota.is_some() {
                let bytes = |channel: &Arc<Shared>| {
                    channel.event_bytes() + channel.dead_letter_bytes() + channel.state_bytes()
                };
                self.total = self.open_channels().iter().map(bytes).sum();
            }
            (self.measured_at, self.is_exhausted) = (Some(Instant::now()), false);
        }
        Ok(())
    }

    /// Deletes the settled segment that was written longest ago, of any channel that is not being
    /// written. `segments` belongs to `own`.
    fn remove_oldest(&mut self, own: &Shared, segments: &mut SegmentWriter) -> io::Result<bool> {
        let mut candidates = if self.is_exhausted { Vec::new() } else { self.open_channels() };
        candidates.retain(|channel| oldest_settled(channel).is_some());
        candidates.sort_by_cached_key(|channel| oldest_settled(channel));
        for channel in candidates {
            let is_removed = if std::ptr::eq(&*channel, own) {
                remove_settled(own, segments, Timestamp::MAX)?
            } else {
                // Another channel's trouble is for its own trimming to report.
                let other = channel.files.get().and_then(|files| files.event_writer.try_lock());
                other.filter(|other| other.is_idle() && !channel.is_closed()).is_some_and(
                    |mut other| {
                        remove_settled(&channel, &mut other, Timestamp::MAX).unwrap_or(false)
                    },
                )
            };
            if is_removed {
                self.measured_at = None;
                return Ok(true);
            }
        }
        self.is_exhausted = true;
        Ok(false)
    }

    fn open_channels(&self) -> Vec<Arc<Shared>> {
        self.channels.lock().values().filter_map(Weak::upgrade).collect()
    }
}

/// Deletes the channel's oldest settled segment if that was last written by `written_until`, and says
/// whether there was one.
pub(super) fn remove_settled(
    channel: &Shared,
    segments: &mut SegmentWriter,
    written_until: Timestamp,
) -> io::Result<bool> {
    let retained = channel.retained.lock().clone();
    segments.remove_oldest(|segment| {
        segment.last_write <= written_until && retained.is_settled(segment.offsets.clone())
    })
}

fn oldest_settled(channel: &Shared) -> Option<Timestamp> {
    let retained = channel.retained.lock().clone();
    let segments = channel.files.get()?.events.segments.lock();
    let mut settled =
        segments.iter().filter(|segment| retained.is_settled(segment.offsets.clone()));
    settled.find(|segment| segment.len > 0).map(|segment| segment.last_write)
}
