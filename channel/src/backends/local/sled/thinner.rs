//! Writes a segment anew with only its undelivered events, once those are few.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::folder;
use super::segment_reader::Segment;
use super::segment_writer::SegmentCopy;
use super::shared::Shared;
use super::store::Store;
use crate::backends::local::thinning::{Examination, States, find_needed};
use crate::{Audience, Log, LogError, Offset};

/// One call reads at most this many segments.
const MOST_EXAMINED: usize = 8;
const LEAST_ROLLED_BYTES: u64 = 16 * 1024;

/// When each segment was last examined, by its first offset. The lock lets one call run at a time.
#[derive(Debug, Default)]
pub(super) struct Thinner(tokio::sync::Mutex<BTreeMap<Offset, Examination>>);

impl Thinner {
    pub fn is_wanted(channel: &Shared, store: &Store) -> bool {
        let limits = store.limits;
        let (held, expiry) = (channel.held(), folder::expiry(channel, limits));
        let bytes: u64 = held.iter().map(|(_, len, _)| len).sum();
        limits.is_crowded(bytes + channel.state_bytes())
            || (bytes > 0 && store.pressure.is_short())
            || held.iter().any(|(.., written)| *written <= expiry)
    }

    /// No segment is thinned until the result is dropped.
    pub async fn pause(&self) -> impl Send + '_ {
        self.0.lock().await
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
        let is_short = store.pressure.is_short();
        if is_short {
            // The last segment cannot be thinned, and those of many channels may fill the folder.
            let channel = channel.clone();
            let roll = move || {
                let segments = channel.files.get().map(|files| files.event_writer.lock());
                let rolled = segments
                    .filter(|_| !channel.is_closed())
                    .map(|mut segments| segments.roll_beyond(LEAST_ROLLED_BYTES));
                rolled
                    .unwrap_or(Ok(()))
                    .map_err(|cause| LogError::io("make room in", &channel.path, &cause))
            };
            store.chore(roll).await?;
        }
        let states: States = channel.states.lock().clone().into_iter().collect();
        let mut candidates = channel.held();
        examined.retain(|base, _| {
            candidates.binary_search_by_key(base, |(offsets, ..)| offsets.start).is_ok()
        });
        let bytes: u64 = candidates.iter().map(|(_, len, _)| len).sum();
        let needs_room = is_short
            || audience.needs_room()
            || store.limits.is_crowded(bytes + channel.state_bytes());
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
            let space = store.space.clone();
            return store
                .chore(move || rewrite().inspect(|()| space.lock().note_freed()))
                .await
                .map(|()| true);
        }
        Ok(false)
    }
}
