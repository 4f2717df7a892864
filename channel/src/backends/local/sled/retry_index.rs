//! One subscriber's parked deliveries in the state database, by offset and by due time. This is a
//! stored format. Numbers are big-endian, and times are microseconds since 1970.
//!
//! ```text
//! o<offset>       stage, attempts, parked at, due, failure's hash: a u64 each. The stage is 0 for the
//!                 subscriber, 1 for the built-in queue, 2 + its attempts for the dead-letter sink,
//!                 and 2^32 - 1 for a delay
//! d<due><offset>  nothing
//! f<hash>         JSON: a failure, which is stored once however many deliveries have it
//! u<hash>         u64: how many do
//! ```

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use jiff::Timestamp;
use leat_platform::Transaction;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::keys::{of_offset, of_subscriber, offset_in};
use crate::backends::local::retained::PARKED_BYTES;
use crate::{Failure, Offset, Parked, ParkedFrom, ParkedSummary, Stage};

const BY_OFFSET: &[u8] = b"o";
const BY_DUE: &[u8] = b"d";
const FAILURE: &[u8] = b"f";
const USES: &[u8] = b"u";

/// This is stored with the subscriber, so that opening a channel does not read the index.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RetryIndex {
    pub count: u64,
    given_up: u64,
    #[serde(default)]
    delayed: u64,
    pub bytes: u64,
}

type Row = [[u8; 8]; 5];

impl RetryIndex {
    pub fn has(txn: &Transaction<'_>, number: u32, offset: Offset) -> io::Result<bool> {
        Ok(txn.get(&[&of_subscriber(number), BY_OFFSET, &of_offset(offset)])?.is_some())
    }

    pub fn insert(
        &mut self,
        txn: &mut Transaction<'_>,
        number: u32,
        offset: Offset,
        parked: &Parked,
    ) -> io::Result<()> {
        let (prefix, json) = (of_subscriber(number), serde_json::to_vec(&parked.failure)?);
        let hash = Uuid::new_v5(&Uuid::nil(), &json).as_u64_pair().0.to_be_bytes();
        // The failure gains its use first, so that an update with the same one does not rewrite it.
        let uses = number_in(txn.get(&[&prefix, USES, &hash])?.as_deref());
        txn.insert(&[&prefix, USES, &hash], &(uses + 1).to_be_bytes())?;
        if uses == 0 {
            txn.insert(&[&prefix, FAILURE, &hash], &json)?;
            self.bytes += json.len() as u64 + PARKED_BYTES;
        }
        self.remove(txn, number, offset)?;
        let due = of_time(parked.due);
        let row: Row = [
            u64::from(parked.stage.to_number()).to_be_bytes(),
            u64::from(parked.attempts).to_be_bytes(),
            of_time(parked.parked_at),
            due,
            hash,
        ];
        txn.insert(&[&prefix, BY_OFFSET, &of_offset(offset)], row.as_flattened())?;
        txn.insert(&[&prefix, BY_DUE, &due, &of_offset(offset)], &[])?;
        self.count += 1;
        self.given_up += u64::from(parked.is_given_up());
        self.delayed += u64::from(parked.is_delayed());
        self.bytes += PARKED_BYTES;
        Ok(())
    }

    pub fn remove(
        &mut self,
        txn: &mut Transaction<'_>,
        number: u32,
        offset: Offset,
    ) -> io::Result<()> {
        let prefix = of_subscriber(number);
        let Some(row) = txn.remove(&[&prefix, BY_OFFSET, &of_offset(offset)])? else {
            return Ok(());
        };
        let [stage, _, _, due, hash] = row_in(&row)?;
        txn.remove(&[&prefix, BY_DUE, &due, &of_offset(offset)])?;
        let mut freed = PARKED_BYTES;
        match number_in(txn.get(&[&prefix, USES, &hash])?.as_deref()) {
            uses @ 2.. => drop(txn.insert(&[&prefix, USES, &hash], &(uses - 1).to_be_bytes())?),
            _ => {
                txn.remove(&[&prefix, USES, &hash])?;
                let json = txn.remove(&[&prefix, FAILURE, &hash])?.unwrap_or_default();
                freed += json.len() as u64 + PARKED_BYTES;
            }
        }
        self.count = self.count.saturating_sub(1);
        let stage = stage_in(stage);
        self.given_up = self.given_up.saturating_sub(stage.is_given_up().into());
        self.delayed = self.delayed.saturating_sub((stage == Stage::Delayed).into());
        self.bytes = self.bytes.saturating_sub(freed);
        Ok(())
    }

    pub fn summary(&self, txn: &Transaction<'_>, number: u32) -> io::Result<ParkedSummary> {
        let prefix = of_subscriber(number);
        let bounds = |kind| if self.count > 0 { txn.bounds(&[&prefix, kind]) } else { Ok(None) };
        let (Some([first, last]), Some([due, _])) = (bounds(BY_OFFSET)?, bounds(BY_DUE)?) else {
            return Ok(ParkedSummary::default());
        };
        Ok(ParkedSummary {
            count: self.count,
            given_up: self.given_up,
            delayed: self.delayed,
            offsets: offset_in(&first)?..offset_in(&last)? + 1,
            next_due: Some(time_in(&due)),
        })
    }

    pub fn page(
        txn: &Transaction<'_>,
        number: u32,
        from: ParkedFrom,
        max: usize,
    ) -> io::Result<Vec<(Offset, Parked)>> {
        let (prefix, mut page) = (of_subscriber(number), Vec::new());
        let mut failures: HashMap<_, Arc<Failure>> = HashMap::new();
        let (kind, start) = match from {
            ParkedFrom::Offset(offset) => (BY_OFFSET, of_offset(offset).to_vec()),
            ParkedFrom::Due(due, offset) => (BY_DUE, [of_time(due), of_offset(offset)].concat()),
        };
        txn.scan_from(&[&prefix, kind], &start, |key, value| {
            if page.len() == max {
                return Ok(ControlFlow::Break(()));
            }
            let offset = offset_in(key)?;
            let [stage, attempts, parked_at, due, hash] = match kind {
                BY_OFFSET => row_in(value)?,
                _ => row_in(
                    &txn.get(&[&prefix, BY_OFFSET, &of_offset(offset)])?.unwrap_or_default(),
                )?,
            };
            let failure = match failures.entry(hash) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(new) => {
                    let json = txn.get(&[&prefix, FAILURE, &hash])?.unwrap_or_default();
                    new.insert(serde_json::from_slice(&json)?).clone()
                }
            };
            let parked = Parked {
                stage: stage_in(stage),
                attempts: u64::from_be_bytes(attempts) as u32,
                failure,
                parked_at: time_in(&parked_at),
                due: time_in(&due),
            };
            page.push((offset, parked));
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(page)
    }
}

fn row_in(bytes: &[u8]) -> io::Result<Row> {
    Ok(*bytes.as_chunks().0.first_chunk().ok_or(io::ErrorKind::InvalidData)?)
}

fn stage_in(bytes: [u8; 8]) -> Stage {
    Stage::from_number(u64::from_be_bytes(bytes) as u32)
}

fn number_in(bytes: Option<&[u8]>) -> u64 {
    bytes.and_then(<[u8]>::first_chunk).copied().map_or(0, u64::from_be_bytes)
}

fn of_time(time: Timestamp) -> [u8; 8] {
    time.as_microsecond().max(0).to_be_bytes()
}

fn time_in(bytes: &[u8]) -> Timestamp {
    Timestamp::from_microsecond(number_in(Some(bytes)) as i64).unwrap_or(Timestamp::MAX)
}
