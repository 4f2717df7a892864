//! Saves the ids of a window in its channel's metadata, so that a start need not read all its events
//! again. This is a stored format.
//!
//! ```text
//! dedup      JSON: see `Head`
//! dedup <n>  base64 of: the lineage and the first number, then each id's time and digest, all as
//!            little-endian words of 64 bits
//! ```
//!
//! Ids are numbered in the order in which they were stored. A chunk holds those whose number divided
//! by `CHUNK_IDS` is `n`, modulo `CHUNKS`. Whatever does not add up is ignored, and the log is read.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::try_join_all;
use leat_channel::{Log, LogError};
use serde::{Deserialize, Serialize};

pub(super) const CHUNK_IDS: u64 = 4096;
/// There are more than the largest window needs.
const CHUNKS: u64 = 256;
const HEAD: &str = "dedup";

/// A hash of an event's `source` and `id`. It is wide enough that two never collide.
pub(super) type Digest = [u64; 2];
/// When an id was stored, in milliseconds, and its digest.
pub(super) type Entry = (i64, Digest);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Head {
    /// This is drawn anew whenever the numbers start again.
    pub lineage: u64,
    pub numbers: Range<u64>,
    /// Every id that was stored within these milliseconds is saved.
    pub covers: Range<i64>,
}

impl Head {
    pub fn empty() -> Self {
        Self { lineage: fastrand::u64(..), numbers: 0..0, covers: 0..0 }
    }
}

/// Returns the saved ids, if they are whole and reach back to `since`.
pub(super) async fn load(
    log: &dyn Log,
    since: i64,
) -> Result<Option<(Head, Vec<Entry>)>, LogError> {
    let head = log.metadata(HEAD).await?.and_then(|json| serde_json::from_str::<Head>(&json).ok());
    let Some(head) = head.filter(|head| head.covers.start <= since) else { return Ok(None) };
    let mut entries = Vec::new();
    for chunk in chunks_of(&head.numbers).take(CHUNKS as usize) {
        let text = log.metadata(&key(chunk)).await?.unwrap_or_default();
        let bytes = BASE64_STANDARD.decode(text).unwrap_or_default();
        let words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        if let [lineage, first, ref rest @ ..] = words[..]
            && lineage == head.lineage
        {
            let numbered = (first..).zip(rest.as_chunks().0);
            let wanted = numbered.filter(|(number, _)| head.numbers.contains(number));
            entries.extend(wanted.map(|(_, &[at, high, low])| (at as i64, [high, low])));
        }
    }
    let is_whole = head.numbers.start + entries.len() as u64 == head.numbers.end;
    Ok(is_whole.then_some((head, entries)))
}

/// Replaces the saved ids of `earlier` by those of `head`. `newest` holds the last of these, from the
/// start of the first chunk that has changed.
pub(super) async fn save(
    log: &dyn Log,
    earlier: &Head,
    head: &Head,
    mut newest: &[Entry],
) -> Result<(), LogError> {
    while !newest.is_empty() {
        let first = head.numbers.end - newest.len() as u64;
        let len = newest.len().min((CHUNK_IDS - first % CHUNK_IDS) as usize);
        let ids = newest[..len].iter().flat_map(|&(at, [high, low])| [at as u64, high, low]);
        let words = [head.lineage, first].into_iter().chain(ids);
        let text = BASE64_STANDARD.encode(Vec::from_iter(words.flat_map(u64::to_le_bytes)));
        log.save_metadata(&key(first / CHUNK_IDS), Some(text)).await?;
        newest = &newest[len..];
    }
    log.save_metadata(HEAD, Some(serde_json::json!(head).to_string())).await?;
    let kept = Vec::from_iter(chunks_of(&head.numbers).map(|chunk| chunk % CHUNKS));
    remove(log, chunks_of(&earlier.numbers).filter(|chunk| !kept.contains(&(chunk % CHUNKS)))).await
}

pub(super) async fn clear(log: &dyn Log) -> Result<(), LogError> {
    log.save_metadata(HEAD, None).await?;
    remove(log, 0..CHUNKS).await
}

async fn remove(log: &dyn Log, chunks: impl Iterator<Item = u64>) -> Result<(), LogError> {
    let keys = Vec::from_iter(chunks.map(key));
    try_join_all(keys.iter().map(|key| log.save_metadata(key, None))).await.map(drop)
}

fn chunks_of(numbers: &Range<u64>) -> Range<u64> {
    numbers.start / CHUNK_IDS..numbers.end.div_ceil(CHUNK_IDS)
}

fn key(chunk: u64) -> String {
    format!("{HEAD} {}", chunk % CHUNKS)
}
