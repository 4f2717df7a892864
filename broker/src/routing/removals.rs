//! The subscribers that were lately removed from a shared log. This is a stored format.
//!
//! A replica that was away meanwhile finds such a subscriber in its own data folder, and not in the
//! log. Without this record it would take that for a loss of the log's state, and send every
//! retained event again. So the record only saves repeats, and a failure to read or write it is ignored.

use std::collections::VecDeque;

use jiff::Timestamp;
use leat_channel::{Log, SubscriberId};
use serde::{Deserialize, Serialize};

const KEY: &str = "removals";
const MOST: usize = 200;

/// They are ordered oldest first.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Removals(VecDeque<(SubscriberId, Timestamp)>);

impl Removals {
    pub async fn load(log: &dyn Log) -> Self {
        let json = log.metadata(KEY).await.ok().flatten();
        json.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default()
    }

    pub async fn add(log: &dyn Log, id: &SubscriberId) {
        let Self(mut all) = Self::load(log).await;
        all.retain(|(other, _)| other != id);
        all.drain(..all.len().saturating_sub(MOST - 1));
        all.push_back((id.clone(), Timestamp::now()));
        let _ = log.save_metadata(KEY, Some(serde_json::json!(Self(all)).to_string())).await;
    }

    /// Whether the subscriber that was created at that time has been removed.
    pub fn include(&self, id: &SubscriberId, created: Timestamp) -> bool {
        self.0.iter().any(|(other, removed)| other == id && created < *removed)
    }
}
