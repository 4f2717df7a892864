//! The edits that some subscriber may not have stored yet. This is a stored format.
//!
//! Each subscriber stores its own filters, so a crash can come between two of them. An edit is
//! therefore written here first, whole and with its position, and is finished at the next start.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use leat_channel::{Log, LogError, Position, SubscriberId};
use leat_filter::Filter;
use serde::{Deserialize, Serialize};

use super::filter_history::{FilterChange, MAX_EARLIER};

const KEY: &str = "edits";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Journal {
    /// The edits are ordered oldest first.
    edits: Vec<Entry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub at: Arc<[Position]>,
    /// The time of the edit. It is given only if some partition's position was not known.
    #[serde(default, rename = "madeAt", skip_serializing_if = "Option::is_none")]
    pub made_at: Option<Timestamp>,
    pub filters: BTreeMap<SubscriberId, Arc<Filter>>,
    /// The subscribers in `filters` that the edit added.
    pub added: BTreeSet<SubscriberId>,
    /// Whether the edit closed any subscriber.
    pub closes: bool,
}

impl Entry {
    pub fn change_of(&self, id: &SubscriberId) -> Option<FilterChange> {
        let (at, filter) = (self.at.clone(), self.filters.get(id)?.clone());
        Some(FilterChange { at, made_at: self.made_at, filter, replaces_another: self.closes })
    }
}

impl Journal {
    pub async fn load(log: &dyn Log) -> Result<Self, LogError> {
        let Some(json) = log.metadata(KEY).await? else { return Ok(Self::default()) };
        Ok(serde_json::from_str(&json).unwrap_or_else(|error| {
            tracing::error!(%error, "cannot read the record of the last edits; they are made anew");
            Self::default()
        }))
    }

    pub async fn save(&self, log: &dyn Log) -> Result<(), LogError> {
        let json = (!self.edits.is_empty()).then(|| serde_json::json!(self).to_string());
        log.save_metadata(KEY, json).await
    }

    pub fn push(&mut self, entry: Entry) {
        self.edits.drain(..self.edits.len().saturating_sub(MAX_EARLIER));
        self.edits.push(entry);
    }

    pub fn retain(&mut self, is_needed: impl Fn(&SubscriberId) -> bool) {
        self.edits.retain_mut(|entry| {
            entry.filters.retain(|id, _| is_needed(id));
            entry.added.retain(|id| entry.filters.contains_key(id));
            !entry.filters.is_empty()
        });
    }

    /// The subscriber's changes, oldest first.
    pub fn changes_of(&self, id: &SubscriberId) -> Vec<FilterChange> {
        self.edits.iter().filter_map(|entry| entry.change_of(id)).collect()
    }

    /// Where and with which filter the subscriber was added, if one of these edits did that.
    pub fn addition_of(&self, id: &SubscriberId) -> Option<FilterChange> {
        self.edits.iter().find(|entry| entry.added.contains(id))?.change_of(id)
    }
}
