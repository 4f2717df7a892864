use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use leat_channel::{DeadLetter, FailedDelivery, Log, LogError, Partition, Position, SubscriberId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Text;
use crate::Channel;
use crate::routing::FilterHistory;

/// A backend also bounds a page in bytes.
const PAGE_DEAD_LETTERS: usize = 4096;

/// Selects dead letters. An empty list allows any value.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Selection {
    /// See [`name_of_letter`].
    pub letters: Vec<String>,
    pub ids: Vec<String>,
    /// A part of an attribute or of the data.
    pub text: Option<String>,
    pub types: Vec<String>,
    /// The HTTP statuses of the failures. Zero stands for no response at all.
    pub statuses: Vec<u16>,
    /// `since` and `until` bound the time at which the event was dead-lettered.
    #[serde(default, deserialize_with = "leat_platform::time::optional_moment")]
    pub since: Option<Timestamp>,
    #[serde(default, deserialize_with = "leat_platform::time::optional_moment")]
    pub until: Option<Timestamp>,
}

/// Returns a name that only this dead letter has, on every replica. An event's id would not do, since
/// it can come from several sources, and more than once.
pub fn name_of_letter(DeadLetter { event, failed_delivery }: &DeadLetter) -> String {
    let FailedDelivery { subscriber, position, stored_at, .. } = failed_delivery;
    let parts = serde_json::json!([
        subscriber,
        position.partition,
        position.offset,
        stored_at,
        event.text("source"),
        event.id()
    ]);
    format!(
        "{:016x}",
        Uuid::new_v5(&Uuid::NAMESPACE_URL, parts.to_string().as_bytes()).as_u64_pair().0
    )
}

impl Selection {
    fn includes(&self, letter @ DeadLetter { event, failed_delivery }: &DeadLetter) -> bool {
        let allows = |wanted: &[String], name: &str| {
            wanted.is_empty()
                || event.text(name).is_some_and(|actual| wanted.iter().any(|one| *one == actual))
        };
        allows(&self.ids, "id")
            && allows(&self.types, "type")
            && (self.statuses.is_empty()
                || self.statuses.contains(&failed_delivery.failure.status.unwrap_or(0)))
            && self.since.is_none_or(|since| failed_delivery.dead_lettered_at >= since)
            && self.until.is_none_or(|until| failed_delivery.dead_lettered_at < until)
            && (self.letters.is_empty() || self.letters.contains(&name_of_letter(letter)))
    }
}

/// Walks through a log's dead letters, oldest first.
#[derive(Debug)]
pub struct DeadLetterScan {
    subscriber: Option<SubscriberId>,
    selection: Selection,
    /// If this is set, the scan selects only the dead letters of earlier subscribers of the same
    /// name (`true`), or only those of the present one (`false`).
    incarnation: Option<(Arc<Incarnation>, bool)>,
    after: Option<u64>,
    /// How many of the subscriber's dead letters the scan has read, selected or not.
    pub seen: u64,
}

impl DeadLetterScan {
    pub fn new(subscriber: Option<SubscriberId>, selection: Selection) -> Self {
        Self { subscriber, selection, incarnation: None, after: None, seen: 0 }
    }

    /// Restricts the scan to the dead letters of earlier subscribers of the same name if
    /// `wants_earlier` is set, and otherwise to those of the present subscriber.
    #[must_use]
    pub fn of(self, incarnation: Arc<Incarnation>, wants_earlier: bool) -> Self {
        Self { incarnation: Some((incarnation, wants_earlier)), ..self }
    }

    /// Returns the next page of dead letters, each with its number, or `None` at the end. A page
    /// may be empty.
    pub async fn next(
        &mut self,
        log: &dyn Log,
    ) -> Result<Option<Vec<(u64, DeadLetter)>>, LogError> {
        let mut page = log.dead_letters(self.after, PAGE_DEAD_LETTERS).await?;
        let Some((last, _)) = page.last() else { return Ok(None) };
        self.after = Some(*last);
        page.retain(|(_, letter)| {
            self.subscriber.as_ref().is_none_or(|id| *id == letter.failed_delivery.subscriber)
        });
        self.seen += page.len() as u64;
        page.retain(|(_, letter)| self.selection.includes(letter));
        if let Some(text) = &self.selection.text {
            let text = Text::new(text).map_err(LogError::new)?;
            page.retain(|(_, letter)| text.is_in(&letter.event));
        }
        if let Some((incarnation, wants_earlier)) = &self.incarnation {
            page.retain(|(_, letter)| {
                incarnation.follows(&letter.failed_delivery) == *wants_earlier
            });
        }
        tokio::task::yield_now().await;
        Ok(Some(page))
    }
}

/// Tells a subscriber's own dead letters from those of an earlier subscriber of its name.
#[derive(Debug)]
pub struct Incarnation {
    created: Timestamp,
    /// The subscriber's filter history in each partition. It is empty for a channel that the
    /// subscriber is not on.
    history: HashMap<Partition, FilterHistory>,
}

impl Incarnation {
    /// Makes an incarnation for checking the dead letters of a channel that the subscriber is not
    /// on.
    pub fn elsewhere(created: Timestamp) -> Self {
        Self { created, history: HashMap::new() }
    }

    /// Whether the dead letter belongs to an earlier subscriber of the same name. Both the
    /// resource's creation time and the filter history must say so, because neither is enough
    /// alone: a new replica creates its resources anew, and a channel can be replaced while its
    /// subscriber stays.
    pub fn follows(&self, failed_delivery: &FailedDelivery) -> bool {
        self.began_after(failed_delivery.position, failed_delivery.dead_lettered_at)
    }

    /// Works like [`follows`](Self::follows), for anything that was done at `time` with the record at `position`.
    pub fn began_after(&self, position: Position, time: Timestamp) -> bool {
        time.as_second() <= self.created.as_second()
            && self
                .history
                .get(&position.partition)
                .is_none_or(|history| history.postdate(position.offset, time))
    }
}

impl Channel {
    /// `created` is when the subscriber's resource was made, to the second.
    pub async fn incarnation(
        &self,
        id: &SubscriberId,
        created: Timestamp,
    ) -> Result<Incarnation, LogError> {
        let snapshots = self.snapshots(id).await?.into_iter();
        Ok(Incarnation {
            created,
            history: snapshots.map(|snapshot| (snapshot.partition, snapshot.history)).collect(),
        })
    }
}
