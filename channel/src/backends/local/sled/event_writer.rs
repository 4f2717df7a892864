//! The thread that admits, writes and trims events.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, vec};

use jiff::Timestamp;
use leat_event::Event;
use leat_platform::LogThrottle;
use tokio::sync::oneshot;

use super::segment_writer::SegmentWriter;
use super::shared::Shared;
use crate::backends::local::Limits;
use crate::backends::local::limits::QUOTA_REACHED;
use crate::record_cache::{RecordCache, weight};
use crate::{AppendError, LogError, Origin, Record};

const RECENT_BYTES: u64 = 2 * 1024 * 1024;
/// Producers are refused when the disk has less than this free.
const DISK_RESERVE: u64 = 256 * 1024 * 1024;
const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A quiet log starts a new segment this many times in each retention period, so that it expires.
const ROLLS_PER_RETENTION: u32 = 24;

#[derive(Debug)]
pub(super) struct Append {
    pub events: Vec<Event>,
    pub origin: Origin,
}

#[derive(Debug)]
pub(super) enum EventJob {
    /// A batch of appends, which is answered with a result for each.
    Append(Vec<Append>, oneshot::Sender<Vec<Result<(), AppendError>>>),
    Trim(oneshot::Sender<Result<(), LogError>>),
}

#[derive(Debug)]
pub(super) struct EventWriter {
    segments: SegmentWriter,
    limits: Limits,
    shared: Arc<Shared>,
    /// When the disk was last seen to have room.
    disk_checked: Option<Instant>,
    rolled: Instant,
    failures: LogThrottle,
}

impl EventWriter {
    pub fn new(mut segments: SegmentWriter, limits: Limits, shared: Arc<Shared>) -> Self {
        segments.update_inventory();
        *shared.recent.lock() = RecordCache::starting_at(segments.end());
        shared.end.send_replace(segments.end());
        let (rolled, failures) = (Instant::now(), LogThrottle::default());
        Self { segments, limits, shared, disk_checked: None, rolled, failures }
    }

    pub fn run(&mut self, jobs: Vec<EventJob>) {
        for job in jobs {
            match job {
                EventJob::Trim(done) => drop(done.send(self.trim().map_err(|e| self.failed(&e)))),
                EventJob::Append(group, done) => drop(done.send(self.append(group))),
            }
        }
    }

    fn append(&mut self, group: Vec<Append>) -> Vec<Result<(), AppendError>> {
        let (mut results, mut rest) = (Vec::with_capacity(group.len()), group.into_iter());
        while rest.len() > 0 {
            results.extend(self.commit_some(&mut rest));
        }
        results
    }

    /// Takes appends from `rest` until the buffer is full, and commits them with one sync.
    fn commit_some(&mut self, rest: &mut vec::IntoIter<Append>) -> Vec<Result<(), AppendError>> {
        let stored_at =
            Timestamp::from_microsecond(Timestamp::now().as_microsecond()).unwrap_or_default();
        let (mut records, mut results) =
            (Vec::with_capacity(rest.len()), Vec::with_capacity(rest.len()));
        while !self.segments.is_buffer_full()
            && let Some(Append { events, origin }) = rest.next()
        {
            let room = self.make_room(events.iter().map(weight).sum(), origin);
            for event in events.into_iter().filter(|_| room.is_ok()) {
                let offset = self.segments.stage(stored_at, |out| event.write_stored(out));
                records.push(Record { offset, stored_at, event, defect: None });
            }
            results.push(room);
        }
        match self.segments.commit() {
            Ok(()) => self.publish(records),
            Err(error) => {
                results
                    .iter_mut()
                    .filter(|result| result.is_ok())
                    .for_each(|result| *result = Err(error.clone().into()));
                self.failures.log(move |times| {
                    tracing::error!(
                        %error,
                        times,
                        "refusing events; delivery goes on"
                    )
                });
            }
        }
        results
    }

    fn publish(&self, records: Vec<Record>) {
        if records.is_empty() {
            return;
        }
        let mut recent = self.shared.recent.lock();
        records.into_iter().for_each(|record| recent.push(record));
        recent.shrink_to(RECENT_BYTES);
        drop(recent);
        self.shared.end.send_replace(self.segments.end());
    }

    /// Deletes settled segments, oldest first, until `size` bytes fit.
    fn make_room(&mut self, size: u64, origin: Origin) -> Result<(), AppendError> {
        let room = self.limits.ceiling(origin, size)? - size;
        loop {
            let limit = if self.segments.bytes() > room {
                QUOTA_REACHED
            } else if origin == Origin::Producer
                && self.disk_is_low().map_err(|e| self.failed(&e))?
            {
                "the disk has under 256 MiB free"
            } else {
                return Ok(());
            };
            if !self.remove_settled(Timestamp::MAX).map_err(|e| self.failed(&e))? {
                return Err(self.shared.retained.lock().refusal(limit, self.segments.end()));
            }
        }
    }

    fn disk_is_low(&mut self) -> io::Result<bool> {
        if self.disk_checked.is_none_or(|at| at.elapsed() >= DISK_CHECK_INTERVAL) {
            let reader = self.segments.reader();
            if reader.files.free_space(&reader.folder)? < DISK_RESERVE {
                return Ok(true);
            }
            self.disk_checked = Some(Instant::now());
        }
        Ok(false)
    }

    fn trim(&mut self) -> io::Result<()> {
        self.shared.recent.lock().shrink_to(0);
        let checked = self.segments.check_files();
        if self.rolled.elapsed() >= self.limits.retention / ROLLS_PER_RETENTION {
            self.segments.roll()?;
            self.rolled = Instant::now();
        }
        let least = self.shared.least_retention.lock().upgrade().unwrap_or_default();
        let limits = Limits { retention: self.limits.retention.max(*least), ..self.limits };
        while self.remove_settled(limits.expiry())? {}
        checked
    }

    fn remove_settled(&mut self, written_until: Timestamp) -> io::Result<bool> {
        let retained = self.shared.retained.lock().clone();
        self.segments.remove_oldest(|segment| {
            segment.last_write <= written_until && retained.is_settled(segment.offsets.clone())
        })
    }

    fn failed(&self, cause: &io::Error) -> LogError {
        LogError::io("make room in", &self.segments.reader().folder, cause)
    }
}
