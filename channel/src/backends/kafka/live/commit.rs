//! Encodes a subscriber's state in one partition as a Kafka commit. This is a stored format.
//!
//! The offset is the lowest that is unsettled, so any other consumer could take over from it and
//! lose nothing. The metadata is JSON that says what lies beyond that offset:
//!
//! ```text
//! leat      the version, 1
//! floor     the offset that it was committed with, from which the others here count
//! next      the read position
//! flying    what is in flight
//! since     the time from which the others here count, in milliseconds
//! parked    [offset, attempts, stage, parked at, delay, index in failures]; the stage is 0 for the
//!           subscriber, 1 for the built-in queue, 2 + its attempts for the dead-letter sink, and
//!           2^32 - 1 for a delay
//! failures  [destination, status, message, response]
//! rules     the filter history, which says which events are the subscriber's
//! packed    a long filter history, deflated and in base64
//! external  true if the filter history is in the state topic instead
//! spilled   true if the state topic has this metadata in full, without the filter history, packed
//! startsAt  for a new group whose partition was out of reach: the time at which it is to start, in
//!           milliseconds. The offset is then 0
//! topic     hashes of the ids of the cluster and of the topic to which the offsets belong
//! ```

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::{DeflateDecoder, DeflateEncoder};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::layout::TopicId;
use crate::subscriber_state::SubscriberState;
use crate::{Failure, Offset, Parked, Progress, Stage};

/// Kafka's default for `offset.metadata.max.bytes`.
pub(super) const USUAL_LIMIT: usize = 4096;
/// Leat needs at least this much.
pub(super) const LEAST_LIMIT: usize = 256;
/// About this many parked deliveries fit in `USUAL_LIMIT`, with room to spare for their failures and
/// the filter history.
const PARKED_IN_COMMIT: usize = 100;
/// This many fit in one record of the state topic, within Kafka's usual limit.
pub(super) const PARKED_LIMIT: usize = 20_000;
const SPILL_LIMIT: usize = 1024 * 1024;
/// A filter history of up to this size leaves room for `PARKED_IN_COMMIT` parked deliveries.
const SHORT_FILTER_HISTORY: usize = 1024;
const VERSION: u32 = 1;
const SHORT_TEXT: usize = 100;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Metadata {
    leat: u32,
    floor: Offset,
    next: u64,
    #[serde(rename = "flying", skip_serializing_if = "Vec::is_empty")]
    in_flight: Vec<u64>,
    since: i64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    parked: Vec<(u64, u32, u32, i64, i64, usize)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failures: Vec<(String, Option<u16>, String, String)>,
    #[serde(rename = "rules", skip_serializing_if = "Option::is_none")]
    filter_history: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    packed: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    external: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    spilled: bool,
    #[serde(rename = "startsAt", skip_serializing_if = "Option::is_none")]
    starts_at: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    topic: Option<TopicId>,
}

/// What is committed for one partition.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Commit {
    pub state: SubscriberState,
    pub location: FilterHistoryLocation,
    /// Whether the state topic has the parked deliveries, since the commit has no room for them all.
    pub is_spilled: bool,
    /// The subscriber starts at this time, whose offset is not known yet.
    pub starts_at: Option<Timestamp>,
    pub topic: Option<TopicId>,
}

impl Commit {
    pub fn starting_at(offset: Offset) -> Self {
        Self { state: SubscriberState::starting_at(offset), ..Self::default() }
    }
}

/// Whether a filter history leaves room for the parked deliveries in a commit of `limit` bytes.
pub(super) fn is_short(filter_history: &str, limit: usize) -> bool {
    room_for(filter_history) <= SHORT_FILTER_HISTORY * limit / USUAL_LIMIT
}

/// Whether that many parked deliveries are too many for a commit of `limit` bytes.
pub(super) fn spills(parked: usize, limit: usize) -> bool {
    parked > PARKED_IN_COMMIT * limit / USUAL_LIMIT
}

/// Whether a filter history fits in a commit with nothing parked or in flight.
pub(super) fn fits(filter_history: &str, limit: usize) -> bool {
    room_for(filter_history) + 160 <= limit
}

/// Where a partition's filter history is stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum FilterHistoryLocation {
    #[default]
    Commit,
    StateTopic,
}

/// How many bytes of commit metadata this filter history takes.
pub(super) fn room_for(filter_history: &str) -> usize {
    pack(filter_history)
        .map_or_else(|| serde_json::json!(filter_history).to_string().len(), |packed| packed.len())
}

/// Compresses a long filter history, and returns `None` for a short one. Filters are repetitive, so
/// they shrink a lot.
fn pack(filter_history: &str) -> Option<String> {
    (serde_json::json!(filter_history).to_string().len() > SHORT_FILTER_HISTORY).then_some(())?;
    deflate(filter_history, Compression::default())
}

fn deflate(text: &str, level: Compression) -> Option<String> {
    let mut deflated = Vec::new();
    DeflateEncoder::new(text.as_bytes(), level).read_to_end(&mut deflated).ok()?;
    Some(BASE64_STANDARD.encode(deflated))
}

/// Deflate expands about a thousandfold at most, so a record's size bounds the result.
fn unpack(packed: &str) -> Option<String> {
    std::io::read_to_string(DeflateDecoder::new(&BASE64_STANDARD.decode(packed).ok()?[..])).ok()
}

/// Returns the offset and the metadata to commit. If the metadata is too large, the least harmful
/// parts are dropped first: the details of failures, the times of retries, their counts, and at last the
/// newest entries, with which the settled events after them will be delivered again. The filter history is never dropped, since the wrong filter would then apply
/// to some events.
pub(super) fn encode(commit: &Commit, limit: usize) -> (Offset, String) {
    let mut metadata = Metadata::of(commit);
    // More could never fit, and dropping them one at a time would take long.
    metadata.keep_oldest(if commit.is_spilled { 0 } else { limit / 4 });
    (metadata.floor, metadata.into_json(limit))
}

/// Encodes the progress and the parked deliveries for the state topic.
pub(super) fn encode_spill(commit: &Commit) -> String {
    let mut metadata = Metadata { filter_history: None, packed: None, ..Metadata::of(commit) };
    if metadata.failures.len() > PARKED_IN_COMMIT {
        metadata.drop_responses();
        metadata.merge_failures();
    }
    deflate(&metadata.into_json(SPILL_LIMIT), Compression::fast()).unwrap_or_default()
}

/// Takes the state from the state topic. That is written before its commit, so it may be newer. One
/// that is older comes from a replica that had lost the partition, and is ignored.
pub(super) fn restore_spill(commit: &mut Commit, spill: &str) -> Option<()> {
    let metadata = serde_json::from_str::<Metadata>(&unpack(spill)?).ok()?;
    let floor = commit.state.exceptions().fold(commit.state.progress.next, Offset::min);
    let state = (metadata.floor >= floor).then(|| metadata.into_state())??;
    (commit.state.progress, commit.state.parked) = (state.progress, state.parked);
    Some(())
}

/// Whether a newer Leat wrote the metadata. Such a commit is neither read nor overwritten.
pub(super) fn is_too_new(metadata: &str) -> bool {
    let metadata = serde_json::from_str::<serde_json::Value>(metadata).unwrap_or_default();
    metadata["leat"].as_u64() > Some(VERSION.into())
}

/// Reads a commit. The metadata is ignored if another program wrote it, or if someone has moved the
/// offset since.
pub(super) fn decode(offset: Offset, metadata: &str) -> Commit {
    let metadata = serde_json::from_str::<Metadata>(metadata).ok();
    let metadata = metadata.filter(|metadata| metadata.leat == VERSION && metadata.floor == offset);
    let is_external = metadata.as_ref().is_some_and(|metadata| metadata.external);
    let starts_at = metadata
        .as_ref()
        .and_then(|metadata| Timestamp::from_millisecond(metadata.starts_at?).ok());
    let is_spilled = metadata.as_ref().is_some_and(|metadata| metadata.spilled);
    let topic = metadata.as_ref().and_then(|metadata| metadata.topic);
    let state = metadata
        .and_then(Metadata::into_state)
        .unwrap_or_else(|| SubscriberState::starting_at(offset));
    let location =
        if is_external { FilterHistoryLocation::StateTopic } else { FilterHistoryLocation::Commit };
    Commit { state, location, is_spilled, starts_at, topic }
}

impl Metadata {
    fn of(&Commit { ref state, location, is_spilled, starts_at, topic }: &Commit) -> Self {
        let SubscriberState { progress, parked, filter_history } = state;
        let floor = state.exceptions().fold(progress.next, Offset::min);
        let since =
            parked.values().map(|parked| parked.parked_at.as_millisecond()).min().unwrap_or(0);
        let mut failures: Vec<&Failure> = Vec::new();
        let (mut entries, mut indexes) = (Vec::new(), HashMap::new());
        for (offset, Parked { stage, attempts, failure, parked_at, due }) in parked.iter() {
            let index = *indexes.entry(failure).or_insert_with(|| {
                failures.push(failure);
                failures.len() - 1
            });
            let stage = stage.to_number();
            let (at, due) = (parked_at.as_millisecond(), due.as_millisecond());
            entries.push((*offset - floor, *attempts, stage, at - since, due - at, index));
        }
        let in_flight = progress.in_flight.iter().filter(|offset| !parked.contains_key(offset));
        let failures = failures.into_iter().cloned();
        let filter_history =
            filter_history.as_ref().filter(|_| location == FilterHistoryLocation::Commit);
        let packed = filter_history.and_then(|filter_history| pack(filter_history));
        Self {
            leat: VERSION,
            floor,
            next: progress.next - floor,
            in_flight: in_flight.map(|offset| *offset - floor).collect(),
            since,
            parked: entries,
            failures: failures.map(|f| (f.destination, f.status, f.message, f.response)).collect(),
            filter_history: filter_history.filter(|_| packed.is_none()).cloned(),
            packed,
            external: location == FilterHistoryLocation::StateTopic,
            spilled: is_spilled,
            starts_at: starts_at.map(Timestamp::as_millisecond),
            topic,
        }
    }

    fn into_state(self) -> Option<SubscriberState> {
        let offset = |beyond: u64| self.floor.checked_add(beyond);
        let failures: Vec<Arc<Failure>> = (self.failures.into_iter())
            .map(|(destination, status, message, response)| {
                Arc::new(Failure { destination, status, message, response })
            })
            .collect();
        let entry = |(beyond, attempts, stage, at, delay, index): (_, _, u32, _, _, usize)| {
            let stage = Stage::from_number(stage);
            let at = self.since.checked_add(at)?;
            let parked_at = Timestamp::from_millisecond(at).ok()?;
            let due = Timestamp::from_millisecond(at.checked_add(delay)?).ok()?;
            let failure = failures.get(index)?.clone();
            Some((offset(beyond)?, Parked { stage, attempts, failure, parked_at, due }))
        };
        let in_flight = self.in_flight.into_iter().map(offset).collect::<Option<_>>()?;
        Some(SubscriberState {
            progress: Progress { next: offset(self.next)?, in_flight },
            parked: self.parked.into_iter().map(entry).collect::<Option<_>>()?,
            filter_history: self.packed.as_deref().and_then(unpack).or(self.filter_history),
        })
    }

    fn into_json(mut self, limit: usize) -> String {
        let mut reductions =
            [Self::drop_responses, Self::drop_messages, Self::drop_times].into_iter();
        loop {
            let json = serde_json::to_string(&self).unwrap_or_default();
            if json.len() <= limit || (self.parked.is_empty() && self.in_flight.is_empty()) {
                return json;
            }
            let reduce = reductions.next();
            // A long list loses a twentieth at a time.
            let times = if reduce.is_some() {
                1
            } else {
                1 + self.parked.len().saturating_sub(PARKED_IN_COMMIT) / 20
            };
            (0..times).for_each(|_| reduce.unwrap_or(Self::drop_newest)(&mut self));
            self.merge_failures();
        }
    }

    /// Leaves out all but that many parked deliveries. What follows them will be read again.
    fn keep_oldest(&mut self, count: usize) {
        if let Some(&(first_left_out, ..)) = self.parked.get(count) {
            self.parked.truncate(count);
            self.next = self.next.min(first_left_out);
            self.in_flight.retain(|offset| *offset < first_left_out);
            self.merge_failures();
        }
    }

    fn drop_responses(&mut self) {
        self.failures.iter_mut().for_each(|(.., response)| response.clear());
    }

    /// Shortens the failures: each keeps its status, and all take the last one's address.
    fn drop_messages(&mut self) {
        let last = self.failures.last().map(|(destination, ..)| destination.as_str());
        let destination: String = last.unwrap_or_default().chars().take(SHORT_TEXT).collect();
        for (address, _, message, _) in &mut self.failures {
            (*address, *message) = (destination.clone(), "failed before a restart".into());
        }
    }

    /// Makes every retry due at once.
    fn drop_times(&mut self) {
        self.parked.iter_mut().for_each(|(_, _, _, at, delay, _)| (*at, *delay) = (0, 0));
    }

    /// Has the newest parked delivery count as in flight, which takes a fraction of the room. Once
    /// none is left, the newest in flight is left out.
    fn drop_newest(&mut self) {
        if let Some((offset, attempts, stage, ..)) = self.parked.pop() {
            if attempts == 0 && Stage::from_number(stage).is_given_up() {
                // It was given up without an attempt, so it has to pass the filter again.
                self.next = self.next.min(offset);
                self.in_flight.retain(|other| *other < offset);
            }
            // One that lies beyond the read position will be read again anyway.
            self.in_flight.extend((offset < self.next).then_some(offset));
            return;
        }
        // Thousands may be in flight, so a tenth of them goes at a time.
        self.in_flight.sort_unstable();
        let dropped = self.in_flight.split_off(self.in_flight.len() * 9 / 10);
        self.next = dropped.into_iter().fold(self.next, u64::min);
    }

    /// Removes duplicate failures, and those that no parked entry refers to.
    fn merge_failures(&mut self) {
        let (earlier, mut indexes) = (std::mem::take(&mut self.failures), HashMap::new());
        for (.., index) in &mut self.parked {
            let failure = &earlier[*index];
            *index = *indexes.entry(failure).or_insert_with(|| {
                self.failures.push(failure.clone());
                self.failures.len() - 1
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, btree_set};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::tests::{noise, parked};

    #[test]
    fn the_stored_form_reads_back() {
        let stored = r#"{"leat":1,"floor":40,"next":10,"flying":[7],"since":1800000000000,"parked":[[0,3,0,0,5000,0]],"failures":[["http://sink/",503,"503 Service Unavailable","YnVzeQ=="]],"rules":"r"}"#;
        let state = SubscriberState {
            progress: Progress { next: Offset::new(50), in_flight: vec![Offset::new(47)] },
            parked: [(Offset::new(40), parked(3))].into_iter().collect(),
            filter_history: Some("r".into()),
        };
        let commit = Commit { state, ..Commit::default() };
        assert_eq!(encode(&commit, USUAL_LIMIT), (Offset::new(40), stored.to_owned()));
        assert_eq!(decode(Offset::new(40), stored), commit);
        let (location, starts_at) =
            (FilterHistoryLocation::StateTopic, Some(Timestamp::UNIX_EPOCH));
        let mut external = Commit { location, starts_at, ..commit };
        let read = decode(Offset::new(40), &encode(&external, USUAL_LIMIT).1);
        external.state.filter_history = None;
        assert_eq!(read, external);
        assert_eq!([stored, "", r#"{"leat":2,"floor":[]}"#].map(is_too_new), [false, false, true]);
        for (offset, metadata) in [(12, stored), (12, ""), (12, "{\"other\":1}")] {
            assert_eq!(
                decode(Offset::new(offset), metadata).state.resume(1).progress,
                Progress { next: Offset::new(12), in_flight: vec![] }
            );
        }
    }

    #[test]
    fn a_full_parked_set_keeps_its_counts_whatever_the_sink_answered() {
        let entry = |index: u64| {
            let mut parked = parked(10);
            parked.parked_at += std::time::Duration::from_secs(index);
            parked.due += std::time::Duration::from_secs(3600);
            Arc::make_mut(&mut parked.failure).response = format!("{index:01024}");
            (Offset::new(index * 1000), parked)
        };
        let state = SubscriberState {
            progress: Progress { next: Offset::new(100_000), in_flight: Vec::new() },
            parked: (0..PARKED_IN_COMMIT as u64).map(entry).collect(),
            filter_history: Some("r".repeat(500)),
        };
        let commit = Commit { state: state.clone(), ..Commit::default() };
        let read = decode(Offset::ZERO, &encode(&commit, USUAL_LIMIT).1).state;
        assert!(
            read.parked.keys().eq(state.parked.keys())
                && read.filter_history == state.filter_history
        );
        assert!(read.parked.values().all(|parked| parked.attempts == 10));

        // Under a lower limit the counts go, and still no settled event would be delivered again.
        let state = SubscriberState { filter_history: None, ..state };
        let read = decode(Offset::ZERO, &encode(&Commit { state, ..commit }, 1024).1).state;
        assert_eq!(
            (read.progress.next.get(), read.exceptions().count()),
            (100_000, PARKED_IN_COMMIT)
        );
    }

    #[test]
    fn the_most_parked_deliveries_fit_in_one_record_and_their_commit_passes_none() {
        let entry = |index: u64| {
            let mut parked = parked(10);
            parked.parked_at += std::time::Duration::from_millis(index * 4321);
            parked.due = parked.parked_at + std::time::Duration::from_millis(index * 177);
            (Offset::new(7 + index * 1000), parked)
        };
        let state = SubscriberState {
            progress: Progress { next: Offset::new(1 << 30), in_flight: vec![Offset::new(9)] },
            parked: (0..PARKED_LIMIT as u64).map(entry).collect(),
            filter_history: Some("r".into()),
        };
        let commit = Commit { state, is_spilled: true, ..Commit::default() };
        let (spill, (floor, metadata)) = (encode_spill(&commit), encode(&commit, USUAL_LIMIT));
        let mut read = decode(floor, &metadata);
        assert_eq!((read.state.progress.next.get(), spill.len() < 900_000), (7, true));
        restore_spill(&mut read, &spill);
        assert!(read == commit);
        assert_eq!(restore_spill(&mut Commit::starting_at(Offset::new(8)), &spill), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whatever_is_cut_nothing_unsettled_is_passed(
            entries in btree_map(0..1_u64 << 40, (any::<u32>(), 0..600_usize), 0..130),
            in_flight in btree_set(0..1_u64 << 40, 0..64),
            filter_history in 0..3500_usize,
        ) {
            let entry = |(offset, (attempts, length)): (u64, (u32, usize))| {
                let mut parked = parked(attempts);
                Arc::make_mut(&mut parked.failure).message = "é".repeat(length);
                (Offset::new(offset), parked)
            };
            let state = SubscriberState {
                progress: Progress {
                    next: Offset::new(1 << 40),
                    in_flight: in_flight.into_iter().map(Offset::new).collect(),
                },
                parked: entries.into_iter().map(entry).collect(),
                filter_history: Some(noise(filter_history)),
            };
            let (floor, metadata) = encode(&Commit { state: state.clone(), ..Commit::default() }, USUAL_LIMIT);
            let read = decode(floor, &metadata).state;
            prop_assert_eq!(&read.filter_history, &state.filter_history);
            prop_assert!(metadata.len() <= USUAL_LIMIT && read.progress.next <= state.progress.next);
            for offset in state.exceptions() {
                prop_assert!(offset >= floor);
                prop_assert!(offset >= read.progress.next || read.exceptions().any(|kept| kept == offset));
            }
        }
    }
}
