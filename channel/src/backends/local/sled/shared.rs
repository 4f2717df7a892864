//! What one channel's log shares with the writers that serve all channels.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::dead_letters::{Queue, QueueWriter};
use super::losses::Losses;
use super::segment_reader::SegmentReader;
use super::segment_writer::SegmentWriter;
use super::stored_states::StoredStates;
use crate::backends::local::retained::RetainedOffsets;
use crate::record_cache::RecordCache;
use crate::{ChannelName, LogError, Offset, ResumeState, SubscriberId};

/// The channels that are open, by their folders.
pub(super) type OpenChannels = Mutex<HashMap<PathBuf, Weak<Shared>>>;

#[derive(Debug)]
pub(super) struct Shared {
    pub name: ChannelName,
    pub path: PathBuf,
    pub is_closed: AtomicBool,
    pub end: watch::Sender<Offset>,
    /// The newest records, so that a reader that keeps up need not read the disk.
    pub recent: Mutex<RecordCache>,
    /// These two say what is durable of the subscribers' state.
    pub retained: Mutex<Arc<RetainedOffsets>>,
    pub states: Mutex<HashMap<SubscriberId, ResumeState>>,
    /// What that state takes of the quota.
    pub state_bytes: AtomicU64,
    pub least_retention: Mutex<Weak<Duration>>,
    /// A channel gets its folder with its first event or dead letter.
    pub files: OnceLock<ChannelFiles>,
    /// Only the state writer takes this lock.
    pub working: Mutex<Working>,
}

#[derive(Debug)]
pub(super) struct ChannelFiles {
    /// Whoever holds this lock must not wait for the journal.
    pub event_writer: Mutex<SegmentWriter>,
    pub events: Arc<SegmentReader>,
    pub dead_letters: Arc<Queue>,
    pub losses: Arc<Losses>,
}

/// A channel's state, with the changes of the transaction under way.
#[derive(Debug, Default)]
pub(super) struct Working {
    pub states: StoredStates,
    pub letters: Option<QueueWriter>,
    /// Whether the two above agree with the database. A failure clears this.
    pub is_loaded: bool,
    /// Why the channel's part of the transaction has failed.
    pub failure: Option<LogError>,
}

impl Shared {
    pub fn new(name: ChannelName, path: PathBuf) -> Self {
        let (
            is_closed,
            end,
            recent,
            retained,
            states,
            state_bytes,
            least_retention,
            files,
            working,
        ) = Default::default();
        Self {
            name,
            path,
            is_closed,
            end,
            recent,
            retained,
            states,
            state_bytes,
            least_retention,
            files,
            working,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Acquire)
    }

    pub fn state_bytes(&self) -> u64 {
        self.state_bytes.load(Ordering::Relaxed)
    }

    pub fn event_bytes(&self) -> u64 {
        self.files.get().map_or(0, |files| files.events.bytes())
    }

    /// The segments that cannot be deleted whole, oldest first, each with its length and last write.
    pub fn held(&self) -> Vec<(Range<Offset>, u64, Timestamp)> {
        let (Some(files), retained) = (self.files.get(), self.retained.lock().clone()) else {
            return Vec::new();
        };
        let segments = files.events.segments.lock();
        let held = segments
            .iter()
            .filter(|segment| segment.len > 0 && !retained.is_settled(segment.offsets.clone()));
        held.map(|segment| (segment.offsets.clone(), segment.len, segment.last_write)).collect()
    }

    pub fn held_bytes(&self) -> u64 {
        self.held().iter().map(|(_, len, _)| len).sum()
    }

    pub fn dead_letter_bytes(&self) -> u64 {
        self.files.get().map_or(0, |files| files.dead_letters.segments.bytes())
    }
}
