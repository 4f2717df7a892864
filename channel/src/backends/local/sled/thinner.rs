//! Writes a segment anew with only its undelivered events, once those are few.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use jiff::Timestamp;

use super::folder;
use super::segment_reader::Segment;
use super::segment_writer::SegmentCopy;
use super::shared::Shared;
use super::store::Store;
use crate::backends::local::Limits;
use crate::backends::local::thinning::{Examination, States, find_needed};
use crate::{Audience, Log, LogError, Offset};

/// One call reads at most this many segments.
const MOST_EXAMINED: usize = 8;

/// When each segment was last examined, by its first offset. The lock lets one call run at a time.
#[derive(Debug, Default)]
pub(super) struct Thinner(tokio::sync::Mutex<BTreeMap<Offset, Examination>>);

impl Thinner {
    /// The bytes of the segments that cannot be deleted whole.
    pub fn held_bytes(channel: &Shared) -> u64 {
        held(channel).iter().map(|(_, len, _)| len).sum()
    }

    pub fn is_wanted(channel: &Shared, limits: Limits) -> bool {
        let (held, expiry) = (held(channel), folder::expiry(channel, limits));
        let bytes: u64 = held.iter().map(|(_, len, _)| len).sum();
        limits.is_crowded(bytes + channel.state_bytes())
            || held.iter().any(|(.., written)| *written <= expiry)
    }

    /// Thins the oldest segment in which that frees a quarter, and returns whether there was one.
    pub async fn thin(
        &self,
        log: &dyn Log,
        store: &Store,
        channel: &Arc<Shared>,
        audience: &dyn Audience,
    ) -> Result<bool, LogError> {
        let before = channel.event_bytes();
        let mut examined = self.0.lock().await;
        if channel.event_bytes() < before {
            // Another caller has made room meanwhile.
            return Ok(true);
        }
        let states: States = channel.states.lock().clone().into_iter().collect();
        let mut candidates = held(channel);
        examined.retain(|base, _| {
            candidates.binary_search_by_key(base, |(offsets, ..)| offsets.start).is_ok()
        });
        let bytes: u64 = candidates.iter().map(|(_, len, _)| len).sum();
        let needs_room =
            audience.needs_room() || store.limits.is_crowded(bytes + channel.state_bytes());
        let expiry = folder::expiry(channel, store.limits);
        let last = channel
            .files
            .get()
            .and_then(|files| Some(files.events.segments.lock().back()?.offsets.start));
        // With its state lost, the log does not know whom its events are for.
        candidates.retain(|(offsets, _, written)| {
            (needs_room || *written <= expiry)
                && offsets.end <= audience.end()
                && Some(offsets.start) != last
                && !states.is_empty()
        });
        let mut budget = 0..MOST_EXAMINED;
        for (offsets, ..) in candidates {
            let examination = Examination::new(&states, &offsets);
            if !examination.supersedes(examined.get(&offsets.start).copied()) {
                continue;
            }
            if budget.next().is_none() {
                break;
            }
            examined.insert(offsets.start, examination);
            let needed = find_needed(log, &states, offsets.clone(), audience, true).await?;
            let Some(needed) = needed.filter(|needed| needed.bytes <= needed.of_bytes / 4 * 3)
            else {
                continue;
            };
            let (channel, journal) = (channel.clone(), store.journal.clone());
            let rewrite = move || {
                let Some(files) = channel.files.get() else { return Ok(()) };
                let segments = || Some(files.event_writer.lock()).filter(|_| !channel.is_closed());
                let rewrite = || {
                    if needed.offsets.is_empty() {
                        let is_it = |segment: &Segment| segment.offsets.start == offsets.start;
                        return segments().map_or(Ok(()), |mut segments| {
                            segments.remove_oldest(is_it).map(drop)
                        });
                    }
                    journal.settle(&channel.path)?;
                    // The copy is made without the lock, since the events of all channels may wait for that.
                    let copy = SegmentCopy::make(&files.events, offsets.start, |offset| {
                        needed.offsets.contains(&offset)
                    })?;
                    copy.zip(segments())
                        .map_or(Ok(()), |(copy, mut segments)| segments.replace(copy))
                };
                rewrite().map_err(|cause| LogError::io("make room in", &channel.path, &cause))
            };
            return store.chore(rewrite).await.map(|()| true);
        }
        Ok(false)
    }
}

/// The segments that cannot be deleted whole, oldest first, each with its length and last write.
fn held(channel: &Shared) -> Vec<(Range<Offset>, u64, Timestamp)> {
    let (Some(files), retained) = (channel.files.get(), channel.retained.lock().clone()) else {
        return Vec::new();
    };
    let segments = files.events.segments.lock();
    let held = segments
        .iter()
        .filter(|segment| segment.len > 0 && !retained.is_settled(segment.offsets.clone()));
    held.map(|segment| (segment.offsets.clone(), segment.len, segment.last_write)).collect()
}
