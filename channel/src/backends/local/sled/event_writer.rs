//! The thread that admits and writes the events of all channels.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::{io, vec};

use jiff::Timestamp;
use leat_event::Event;
use leat_platform::memory::CACHES;
use leat_platform::{LogThrottle, Stopped, descriptors};
use parking_lot::{Mutex, MutexGuard};

use super::journal::{Batch, Journal};
use super::segment_writer::SegmentWriter;
use super::shared::Shared;
use super::space::Space;
use crate::record_cache::weight;
use crate::{AppendError, LogError, Offset, Origin, Record};

/// The size at which a batch is written. Beyond it, a sync costs little compared with the write,
/// while allocating more memory costs a lot.
const BATCH_BYTES: u64 = 1024 * 1024;
/// A write of this size syncs its own file, since that costs less than writing it twice.
const DIRECT_BYTES: usize = 128 * 1024;
/// The most that the caches of the newest records hold: of one channel, and of all together.
const RECENT_BYTES: u64 = 2 * 1024 * 1024;
const ALL_RECENT_BYTES: u64 = 8 * 1024 * 1024;
const MOST_OPEN_FILES: u64 = 1024;

#[derive(Debug)]
pub(super) struct Append {
    pub channel: Arc<Shared>,
    pub events: Vec<Event>,
    pub origin: Origin,
}

type Results = Vec<Result<(), AppendError>>;

#[derive(Debug)]
pub(super) struct EventWriter {
    journal: Arc<Journal>,
    space: Arc<Mutex<Space>>,
    /// These two are lent to each channel's writer and to the journal in turn.
    records_buffer: Vec<u8>,
    journal_buffer: Vec<u8>,
    /// The channels whose last segment is open, oldest first.
    open_files: VecDeque<Weak<Shared>>,
    /// What was added to the caches, oldest first: the channel, its end, and the bytes.
    cached: VecDeque<(Weak<Shared>, Offset, u64)>,
    cached_bytes: u64,
    failures: LogThrottle,
}

/// One channel's part of a batch.
struct Part<'a> {
    channel: &'a Arc<Shared>,
    segments: MutexGuard<'a, SegmentWriter>,
    records: Vec<Record>,
    /// The places of the appends that were admitted.
    places: Vec<usize>,
    /// Whether the records are durable already, or else have to wait for the journal.
    is_synced: io::Result<bool>,
}

impl EventWriter {
    pub fn new(journal: Arc<Journal>, space: Arc<Mutex<Space>>) -> Self {
        let (records_buffer, journal_buffer, open_files, cached, cached_bytes, failures) =
            Default::default();
        Self {
            journal,
            space,
            records_buffer,
            journal_buffer,
            open_files,
            cached,
            cached_bytes,
            failures,
        }
    }

    /// Returns a result for each append.
    pub fn append(&mut self, group: Vec<Append>) -> Results {
        let (mut results, mut rest) = (Vec::with_capacity(group.len()), group.into_iter());
        while rest.len() > 0 {
            results.extend(self.commit_some(&mut rest));
        }
        self.records_buffer.shrink_to(2 * BATCH_BYTES as usize);
        self.journal_buffer.shrink_to(2 * BATCH_BYTES as usize);
        results
    }

    /// Takes appends from `rest` until the batch is full, and commits them.
    fn commit_some(&mut self, rest: &mut vec::IntoIter<Append>) -> Results {
        let (mut channels, mut appends, mut bytes) =
            (Vec::new(), Vec::with_capacity(rest.len()), 0);
        while bytes < BATCH_BYTES
            && let Some(Append { channel, events, origin }) = rest.next()
        {
            let size = events.iter().map(weight).sum();
            bytes += size;
            appends.push((appends.len(), events, origin, size));
            channels.push(channel);
        }
        let (journal, mut frames) =
            (self.journal.clone(), std::mem::take(&mut self.journal_buffer));
        let mut batch = match journal.begin(&mut frames) {
            Ok(batch) => batch,
            Err(cause) => return vec![Err(self.failed(&channels[0], &cause)); channels.len()],
        };
        let stored_at =
            Timestamp::from_microsecond(Timestamp::now().as_microsecond()).unwrap_or_default();
        let (mut results, mut parts) = (vec![Ok(()); channels.len()], Vec::new());
        // The sort is stable, so each channel's appends keep their order.
        appends.sort_by_key(|(place, ..)| Arc::as_ptr(&channels[*place]));
        for own in
            appends.chunk_by_mut(|one, other| Arc::ptr_eq(&channels[one.0], &channels[other.0]))
        {
            let channel = &channels[own[0].0];
            let mut segments = match self.lock(channel) {
                Ok(segments) => segments,
                Err(error) => {
                    own.iter().for_each(|(place, ..)| results[*place] = Err(error.clone()));
                    continue;
                }
            };
            let (mut records, mut places) =
                (Vec::with_capacity(own.len()), Vec::with_capacity(own.len()));
            segments.swap_buffer(&mut self.records_buffer);
            for (place, events, origin, size) in own {
                results[*place] =
                    self.space.lock().make_room(channel, &mut segments, *size, *origin);
                if results[*place].is_ok() {
                    places.push(*place);
                    records.extend(events.drain(..).map(|event| {
                        let offset = segments.stage(stored_at, |out| event.write_stored(out));
                        Record { offset, stored_at, event, defect: None }
                    }));
                }
            }
            let is_synced = self.write(channel, &mut segments, &mut batch);
            segments.swap_buffer(&mut self.records_buffer);
            self.records_buffer.clear();
            parts.push(Part { channel, segments, records, places, is_synced });
        }
        let committed = batch.commit();
        for Part { channel, mut segments, records, places, is_synced } in parts {
            let failure = match &is_synced {
                Ok(true) => None,
                Ok(false) => committed.as_ref().err(),
                Err(cause) => Some(cause),
            };
            segments.conclude(failure.is_none());
            match failure {
                None => self.publish(channel, records),
                Some(cause) => {
                    let error = self.failed(channel, cause);
                    places.into_iter().for_each(|place| results[place] = Err(error.clone()));
                }
            }
        }
        self.journal_buffer = frames;
        self.close_oldest_files();
        results
    }

    fn lock<'a>(&self, channel: &'a Shared) -> Result<MutexGuard<'a, SegmentWriter>, AppendError> {
        self.journal.check(&channel.path).map_err(|cause| self.failed(channel, &cause))?;
        let segments = channel.files.get().map(|files| files.event_writer.lock());
        Ok(segments.filter(|_| !channel.is_closed()).ok_or(LogError::from(Stopped))?)
    }

    /// Writes what is staged, and returns whether that is durable without the journal.
    fn write(
        &mut self,
        channel: &Arc<Shared>,
        segments: &mut SegmentWriter,
        batch: &mut Batch<'_>,
    ) -> io::Result<bool> {
        if segments.is_idle() {
            return Ok(true);
        }
        if !segments.has_open_file() {
            self.open_files.push_back(Arc::downgrade(channel));
        }
        let mut write = || {
            let written = segments.write()?;
            if written.bytes.len() >= DIRECT_BYTES {
                // At this size, most of a write's cost is in getting fresh pages for the kernel's cache.
                let retained = channel.retained.lock().clone();
                segments.uncache_one(|offsets| retained.is_settled(offsets));
                return segments.sync().map(|()| true);
            }
            batch.add(written.path, written.position, written.end, written.bytes);
            Ok(false)
        };
        write().inspect_err(|_| batch.distrust_segments())
    }

    fn publish(&mut self, channel: &Arc<Shared>, records: Vec<Record>) {
        let Some(end) = records.last().map(|last| last.offset + 1) else { return };
        let mut recent = channel.recent.lock();
        let before = recent.bytes();
        records.into_iter().for_each(|record| recent.push(record));
        let added = recent.bytes() - before;
        recent.shrink_to(RECENT_BYTES);
        drop(recent);
        channel.end.send_replace(end);
        self.cached.push_back((Arc::downgrade(channel), end, added));
        self.cached_bytes += added;
        while self.cached_bytes > ALL_RECENT_BYTES.min(CACHES.limit() as u64 / 4)
            && let Some((oldest, end, bytes)) = self.cached.pop_front()
        {
            self.cached_bytes -= bytes;
            oldest.upgrade().inspect(|oldest| oldest.recent.lock().drop_below(end));
        }
    }

    fn close_oldest_files(&mut self) {
        while self.open_files.len() > 4
            && self.open_files.len() as u64 > (descriptors::limit() / 32).min(MOST_OPEN_FILES)
            && let Some(oldest) = self.open_files.pop_front()
        {
            if let Some(files) = oldest.upgrade().as_ref().and_then(|oldest| oldest.files.get()) {
                files.event_writer.lock().close_file();
            }
        }
    }

    fn failed(&self, channel: &Shared, cause: &io::Error) -> AppendError {
        let error = LogError::io("write to", &channel.path, cause);
        let logged = error.clone();
        self.failures.log(move |times| tracing::error!(error = %logged, times, "refusing events; delivery goes on"));
        error.into()
    }
}
