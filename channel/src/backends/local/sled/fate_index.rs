//! What became of one subscriber's latest dead letters, in the state database.

use std::collections::BTreeSet;
use std::io;

use jiff::Timestamp;
use leat_platform::Transaction;
use serde::{Deserialize, Serialize};

use super::keys::{of_offset, of_subscriber, offset_in};
use crate::backends::local::fates::KEPT;
use crate::{Fate, FateLookup, Offset};

const FATE: &[u8] = b"t";

/// This is stored with the subscriber.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct FateIndex {
    count: usize,
    pub bytes: u64,
    /// Fates below this offset may have been dropped to make room.
    whole_from: Offset,
}

impl FateIndex {
    /// Records a fate, and drops those with the lowest offsets until the rest take at most `room`.
    pub fn insert(
        &mut self,
        txn: &mut Transaction<'_>,
        number: u32,
        fate: &Fate,
        room: u64,
    ) -> io::Result<()> {
        let (prefix, delivery) = (of_subscriber(number), &fate.failed_delivery);
        // A dead letter may outlive its channel, and a recreated channel reuses the offsets, so the
        // newer event wins.
        let known = Self::get(txn, number, delivery.position.offset)?;
        if known.is_some_and(|known| known.failed_delivery.stored_at > delivery.stored_at) {
            return Ok(());
        }
        let json = serde_json::to_vec(fate)?;
        let earlier = txn.insert(&[&prefix, FATE, &of_offset(delivery.position.offset)], &json)?;
        (self.count, self.bytes) = (self.count + 1, self.bytes + json.len() as u64);
        self.subtract(earlier);
        while (self.count > KEPT || self.bytes > room)
            && let Some([first, _]) = txn.bounds(&[&prefix, FATE])?
        {
            self.subtract(txn.remove(&[&prefix, FATE, &first])?);
            self.whole_from = self.whole_from.max(offset_in(&first)? + 1);
        }
        Ok(())
    }

    pub fn fate(
        &self,
        txn: &Transaction<'_>,
        number: u32,
        offset: Offset,
        stored_at: Timestamp,
    ) -> io::Result<FateLookup> {
        Ok(match Self::get(txn, number, offset)? {
            Some(fate) if fate.failed_delivery.stored_at == stored_at => FateLookup::Found(fate),
            _ if offset < self.whole_from => FateLookup::Forgotten,
            _ => FateLookup::NeverFailed,
        })
    }

    /// Adds the offsets that have a fate.
    pub fn list(
        txn: &Transaction<'_>,
        number: u32,
        offsets: &mut BTreeSet<Offset>,
    ) -> io::Result<()> {
        txn.scan(&[&of_subscriber(number), FATE], |key, _| {
            offset_in(key).map(|offset| _ = offsets.insert(offset))
        })
    }

    pub fn remove(
        &mut self,
        txn: &mut Transaction<'_>,
        number: u32,
        offsets: &BTreeSet<Offset>,
    ) -> io::Result<()> {
        let mut own = BTreeSet::new();
        Self::list(txn, number, &mut own)?;
        for offset in own.intersection(offsets) {
            self.subtract(txn.remove(&[&of_subscriber(number), FATE, &of_offset(*offset)])?);
        }
        Ok(())
    }

    /// Notes that fates below `offset` were dropped before this index was made.
    pub fn start_at(&mut self, offset: Offset) {
        self.whole_from = self.whole_from.max(offset);
    }

    fn get(txn: &Transaction<'_>, number: u32, offset: Offset) -> io::Result<Option<Fate>> {
        let json = txn.get(&[&of_subscriber(number), FATE, &of_offset(offset)])?;
        Ok(json.map(|json| serde_json::from_slice(&json)).transpose()?)
    }

    fn subtract(&mut self, removed: Option<Vec<u8>>) {
        if let Some(json) = removed {
            self.count = self.count.saturating_sub(1);
            self.bytes = self.bytes.saturating_sub(json.len() as u64);
        }
    }
}
