//! Decides whether events fit: in their channel's quota, in the data folder's, and on the disk.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use leat_platform::files::Files;
use parking_lot::Mutex;

use super::segment_writer::SegmentWriter;
use super::shared::{OpenChannels, Shared};
use crate::backends::local::Limits;
use crate::backends::local::limits::QUOTA_REACHED;
use crate::{AppendError, ChannelName, FolderUsage, LogError, Origin};

/// Producers are refused when the disk has less than this free.
const DISK_RESERVE: u64 = 256 * 1024 * 1024;
const MEASURE_INTERVAL: Duration = Duration::from_millis(100);

/// How the data folder as a whole stood when it was last measured.
#[derive(Debug, Default)]
pub(super) struct Pressure {
    is_short: AtomicBool,
    is_full: AtomicBool,
    /// How much of its quota is held, and the channel that holds the most.
    usage: Mutex<Option<(ChannelName, FolderUsage)>>,
}

impl Pressure {
    /// Whether every channel should give up what it can, though its own quota has room.
    pub fn is_short(&self) -> bool {
        self.is_short.load(Ordering::Relaxed)
    }

    pub fn usage_if_largest(&self, channel: &ChannelName) -> Option<FolderUsage> {
        self.usage
            .lock()
            .as_ref()
            .filter(|(largest, _)| largest == channel)
            .map(|(_, usage)| *usage)
    }

    /// Whether the folder's quota has no room even for retries.
    pub fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Relaxed)
    }
}

#[derive(Debug)]
pub(super) struct Space {
    pub pressure: Arc<Pressure>,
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
        let (pressure, measured_at, total, is_disk_low, is_exhausted) = Default::default();
        Self {
            pressure,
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
                "the data folder's quota (--total-disk-quota) is used up"
            } else if origin == Origin::Producer && self.is_disk_low {
                "the disk has under 256 MiB free"
            } else {
                self.total += size;
                return Ok(());
            };
            if !self.remove_oldest(Some((channel, segments))).map_err(failed)? {
                self.pressure.is_short.store(true, Ordering::Relaxed);
                return Err(refusal(limit, segments.end()));
            }
        }
    }

    /// Deletes settled segments while the folder is over the producers' part of its quota, and returns
    /// whether `size` more bytes, which are not events, fit in the whole quota.
    pub fn relieve(&mut self, size: u64) -> io::Result<bool> {
        self.measure()?;
        let Some(quota) = self.total_quota else { return Ok(true) };
        let ceiling = Limits { quota, ..self.limits }.producer_ceiling();
        while self.total + size > ceiling && self.remove_oldest(None)? {
            self.measure()?;
        }
        let fits = self.total + size <= quota;
        self.total += if fits { size } else { 0 };
        Ok(fits)
    }

    pub fn note_freed(&mut self) {
        self.measured_at = None;
    }

    fn measure(&mut self) -> io::Result<()> {
        if self.measured_at.is_none_or(|at| at.elapsed() >= MEASURE_INTERVAL) {
            self.is_disk_low = self.files.free_space(&self.root)? < DISK_RESERVE;
            let mut is_short = self.is_disk_low;
            if let Some(quota) = self.total_quota {
                let bytes = |channel: &Arc<Shared>| {
                    channel.event_bytes() + channel.dead_letter_bytes() + channel.state_bytes()
                };
                let (all, limits) = (self.open_channels(), Limits { quota, ..self.limits });
                self.total = all.iter().map(bytes).sum();
                let held = |channel: &Arc<Shared>| {
                    channel.held_bytes() + channel.dead_letter_bytes() + channel.state_bytes()
                };
                let shares =
                    Vec::from_iter(all.iter().map(|channel| (held(channel), &channel.name)));
                let usage = FolderUsage {
                    held: shares.iter().map(|(held, _)| held).sum(),
                    ceiling: limits.producer_ceiling(),
                };
                let largest = shares.into_iter().max_by_key(|(held, _)| *held);
                *self.pressure.usage.lock() = largest.map(|(_, name)| (name.clone(), usage));
                is_short |= limits.is_crowded(usage.held);
                self.pressure.is_full.store(self.total >= quota, Ordering::Relaxed);
            }
            self.pressure.is_short.store(is_short, Ordering::Relaxed);
            (self.measured_at, self.is_exhausted) = (Some(Instant::now()), false);
        }
        Ok(())
    }

    /// Deletes the settled segment that was written longest ago, of any channel that is not being
    /// written. `own` is the channel that the caller has locked, if any.
    fn remove_oldest(
        &mut self,
        mut own: Option<(&Shared, &mut SegmentWriter)>,
    ) -> io::Result<bool> {
        let mut candidates = if self.is_exhausted { Vec::new() } else { self.open_channels() };
        candidates.retain(|channel| oldest_settled(channel).is_some());
        candidates.sort_by_cached_key(|channel| oldest_settled(channel));
        for channel in candidates {
            let is_removed = if let Some((own, segments)) = &mut own
                && std::ptr::eq(&*channel, *own)
            {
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
