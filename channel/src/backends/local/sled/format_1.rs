//! Migrates a channel of format 1, which had a database of its own in `state/`. Its segment files
//! are the same. Values are JSON, and every call blocks.
//!
//! ```text
//! shared                       the offset of subscribers that have nothing pending
//! progress/<subscriber>        its progress, or null for "at the shared offset"
//! rules/<subscriber>           its filter history, as given
//! parked/<subscriber><u64 BE>  a parked delivery
//! closed/<subscriber><u64 BE>  what became of a dead letter
//! metadata/<key>               a text about the channel, as given
//! dead/…, gone/…               as they are now
//! ```
//!
//! The old database is deleted only once its copy is durable, and the channel opens only after that.
//! So a migration that is cut short starts again from the beginning.

use std::io;

use leat_platform::{Database, Transaction};

use super::keys::{self, DEAD, GONE};
use super::stored_states::StoredStates;
use crate::{Fate, Offset, Progress, SubscriberId};

/// Replaces what `txn` has of the channel by what `old` has.
pub(super) fn import(
    old: &mut Database,
    txn: &mut Transaction<'_>,
    prefix: &[u8],
) -> io::Result<()> {
    StoredStates::load(txn, prefix, false)?.clear(txn)?;
    txn.remove_all(&[prefix])?;
    // A state that was rolled back counts as lost, since it may lack a subscriber or a filter.
    if old.is_rolled_back()? {
        return Ok(());
    }
    let shared: Option<Offset> =
        old.get(b"shared")?.map(|json| serde_json::from_slice(&json)).transpose()?;
    let mut states = StoredStates::load(txn, prefix, shared.is_none())?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let id = |bytes: &[u8]| SubscriberId::from(text(bytes));
    states.save_head(txn)?;
    old.scan(b"progress/", |name, json| {
        let at_shared = Progress { next: shared.unwrap_or_default(), in_flight: Vec::new() };
        let progress: Option<Progress> = serde_json::from_slice(json)?;
        states.subscribe(txn, &id(name), progress.unwrap_or(at_shared), None).map(drop)
    })?;
    old.scan(b"rules/", |name, history| states.set_filter_history(txn, &id(name), text(history)))?;
    old.scan(b"parked/", |key, json| {
        let name = &key[..key.len().saturating_sub(8)];
        states.park(txn, &id(name), keys::offset_in(key)?, &serde_json::from_slice(json)?)
    })?;
    let mut fates: Vec<Fate> = Vec::new();
    old.scan(b"closed/", |_, json| {
        let fate: Fate = serde_json::from_slice(json)?;
        let is_of_another =
            |last: &Fate| last.failed_delivery.subscriber != fate.failed_delivery.subscriber;
        if fates.last().is_some_and(is_of_another) {
            states.import_fates(txn, &std::mem::take(&mut fates))?;
        }
        fates.push(fate);
        Ok(())
    })?;
    states.import_fates(txn, &fates)?;
    old.scan(b"metadata/", |key, value| states.set_metadata(txn, &text(key), Some(&text(value))))?;
    for kind in [DEAD, GONE] {
        old.scan(kind, |key, value| txn.insert(&[prefix, kind, key], value).map(drop))?;
    }
    states.save(txn)
}
