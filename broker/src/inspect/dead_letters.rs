use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use leat_channel::{DeadLetter, FailedDelivery, Log, LogError, Partition, SubscriberId};
use serde::{Deserialize, Serialize};

use crate::Channel;
use crate::routing::FilterHistory;

/// Letters may be large, and a page is held whole.
const PAGE_LETTERS: usize = 64;

/// Which dead letters are meant. A list that is empty allows any.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Selection {
    pub ids: Vec<String>,
    pub types: Vec<String>,
    /// Zero stands for no answer at all.
    pub statuses: Vec<u16>,
    /// Of their burial.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl Selection {
    fn includes(&self, DeadLetter { event, burial }: &DeadLetter) -> bool {
        let allows = |wanted: &[String], name: &str| {
            wanted.is_empty()
                || event.text(name).is_some_and(|own| wanted.iter().any(|one| *one == own))
        };
        allows(&self.ids, "id")
            && allows(&self.types, "type")
            && (self.statuses.is_empty()
                || self.statuses.contains(&burial.failure.status.unwrap_or(0)))
            && self.since.is_none_or(|since| burial.dead_lettered_at >= since)
            && self.until.is_none_or(|until| burial.dead_lettered_at < until)
    }
}

/// Walks through a log's dead letters, oldest first.
#[derive(Debug)]
pub struct DeadLetterScan {
    subscriber: Option<SubscriberId>,
    selection: Selection,
    /// If it is set, only the letters of that one are selected, or else only those of earlier ones.
    incarnation: Option<(Arc<Incarnation>, bool)>,
    after: Option<u64>,
    /// How many of the subscriber's it has passed, selected or not.
    pub seen: u64,
}

impl DeadLetterScan {
    pub fn new(subscriber: Option<SubscriberId>, selection: Selection) -> Self {
        Self { subscriber, selection, incarnation: None, after: None, seen: 0 }
    }

    /// Leaves out either the letters of earlier subscribers of the name, or all but those.
    #[must_use]
    pub fn of(self, incarnation: Arc<Incarnation>, wants_earlier: bool) -> Self {
        Self { incarnation: Some((incarnation, wants_earlier)), ..self }
    }

    /// Each with its number. A page may be empty.
    pub async fn next(
        &mut self,
        log: &dyn Log,
    ) -> Result<Option<Vec<(u64, DeadLetter)>>, LogError> {
        let mut page = log.dead_letters(self.after, PAGE_LETTERS).await?;
        let Some((last, _)) = page.last() else { return Ok(None) };
        self.after = Some(*last);
        page.retain(|(_, letter)| {
            self.subscriber.as_ref().is_none_or(|id| *id == letter.burial.subscriber)
        });
        self.seen += page.len() as u64;
        page.retain(|(_, letter)| self.selection.includes(letter));
        if let Some((incarnation, wants_earlier)) = &self.incarnation {
            page.retain(|(_, letter)| incarnation.follows(&letter.burial) == *wants_earlier);
        }
        tokio::task::yield_now().await;
        Ok(Some(page))
    }
}

/// Tells a subscriber's own dead letters from those of an earlier subscriber of its name.
#[derive(Debug)]
pub struct Incarnation {
    created: Timestamp,
    /// Empty for a channel that the subscriber is not on.
    rules: HashMap<Partition, FilterHistory>,
}

impl Incarnation {
    /// For the letters of any channel but the subscriber's own.
    pub fn elsewhere(created: Timestamp) -> Self {
        Self { created, rules: HashMap::new() }
    }

    /// Whether the letter is an earlier subscriber's. Neither sign is enough alone: a new replica
    /// creates its resources anew, and a channel can be replaced beneath a subscriber that stays.
    pub fn follows(&self, burial: &FailedDelivery) -> bool {
        burial.dead_lettered_at.as_second() <= self.created.as_second()
            && self.rules.get(&burial.position.partition).is_none_or(|it| it.postdate(burial))
    }
}

impl Channel {
    /// `created` is when the subscriber's resource was made, to the second.
    pub async fn incarnation(
        &self,
        id: &SubscriberId,
        created: Timestamp,
    ) -> Result<Incarnation, LogError> {
        let standings = self.standings(id).await?.into_iter();
        Ok(Incarnation { created, rules: standings.map(|it| (it.partition, it.rules)).collect() })
    }
}
