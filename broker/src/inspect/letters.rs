use std::collections::HashMap;

use jiff::Timestamp;
use leat_channel::{Burial, DeadLetter, Log, LogError, Partition, SubscriberId};
use serde::{Deserialize, Serialize};

use crate::Channel;
use crate::routing::Rules;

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
            && self.since.is_none_or(|since| burial.buried_at >= since)
            && self.until.is_none_or(|until| burial.buried_at < until)
    }
}

/// Walks through a log's dead letters, oldest first.
#[derive(Debug)]
pub struct Letters {
    subscriber: Option<SubscriberId>,
    selection: Selection,
    after: Option<u64>,
    /// How many of the subscriber's it has passed, selected or not.
    pub seen: u64,
}

impl Letters {
    pub fn new(subscriber: Option<SubscriberId>, selection: Selection) -> Self {
        Self { subscriber, selection, after: None, seen: 0 }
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
        tokio::task::yield_now().await;
        Ok(Some(page))
    }
}

/// Tells a subscriber's own dead letters from those of an earlier subscriber of its name.
#[derive(Debug, Default)]
pub struct Incarnation {
    rules: HashMap<Partition, Rules>,
}

impl Incarnation {
    /// False for every letter of a channel that the subscriber is not on.
    pub fn may_own(&self, burial: &Burial) -> bool {
        self.rules.get(&burial.position.partition).is_some_and(|rules| !rules.postdate(burial))
    }
}

impl Channel {
    pub async fn incarnation(&self, id: &SubscriberId) -> Result<Incarnation, LogError> {
        let standings = self.standings(id).await?.into_iter();
        Ok(Incarnation { rules: standings.map(|it| (it.partition, it.rules)).collect() })
    }
}
