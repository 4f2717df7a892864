//! Listing and purging the built-in queues.

use std::collections::VecDeque;
use std::sync::Arc;

use jiff::Timestamp;
use leat_broker::inspect::{Letters, Selection};
use leat_channel::{Closure, DeadLetter, Fate, Log, SubscriberId};
use leat_resources::Key;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::places::{Queue, short_name, subscriber_name};
use super::views::{self, merged};
use super::{Operations, Outcome, Reporter};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Request {
    pub namespace: Option<String>,
    /// Or a channel, for all of its subscribers.
    pub subscriber: Option<String>,
    pub select: Selection,
    /// For a list.
    pub limit: Option<u64>,
    pub with_events: bool,
    /// For a purge or a redrive.
    pub dry_run: bool,
    /// For a redrive, as in `100/s`.
    pub rate: Option<String>,
}

impl Operations {
    pub(super) async fn list_dead_letters(&self, request: Request, reporter: &Reporter) -> Outcome {
        let (mut walk, mut left) =
            (Walk::new(self, &request).await, request.limit.unwrap_or(u64::MAX));
        let unknown = self.closed_channels(request.namespace.as_deref());
        while let Some(Page { channel, letters, .. }) = walk.next(reporter).await? {
            for (_, DeadLetter { event, burial }) in letters {
                let Some(fewer) = left.checked_sub(1) else {
                    return Ok(json!({"more": true, "unknown": unknown}));
                };
                left = fewer;
                let fields = json!({
                    "namespace": channel.namespace,
                    "subscriber": subscriber_name(&channel, &burial.subscriber),
                    "channel": short_name(&channel),
                    "arrivedAt": burial.stored_at,
                    "lacksData": burial.lacks_data,
                });
                let fields =
                    merged(merged(views::identity(&event), views::burial(&burial)), fields);
                reporter
                    .item(views::with_event(fields, request.with_events.then_some(&event)))
                    .await;
            }
        }
        Ok(json!({"more": false, "unknown": unknown}))
    }

    /// The result's `until` lets a purge take just what a dry run has counted.
    pub(super) async fn purge(&self, mut request: Request, reporter: &Reporter) -> Outcome {
        let (until, mut selected) = (*request.select.until.get_or_insert_with(Timestamp::now), 0);
        let mut walk = Walk::new(self, &request).await;
        while let Some(Page { log, letters, .. }) = walk.next(reporter).await? {
            if reporter.gone.is_cancelled() {
                return Err("the server is stopping; purge again for the rest".into());
            }
            selected += letters.len();
            if !request.dry_run && !letters.is_empty() {
                let close = |(number, letter): (u64, DeadLetter)| {
                    (Some(number), Closure::new(Fate::Purged, letter.burial))
                };
                log.conclude(letters.into_iter().map(close).collect()).await?;
            }
        }
        Ok(
            json!({"selected": selected, "purged": if request.dry_run { 0 } else { selected }, "until": until}),
        )
    }
}

/// Goes through the letters that a request selects, one channel after another.
struct Walk<'a> {
    operations: &'a Operations,
    selection: &'a Selection,
    name: Option<String>,
    channels: VecDeque<Key>,
    /// The first channel's, with how many letters there are to pass.
    open: Option<(Queue, Letters, u64)>,
}

struct Page {
    channel: Key,
    log: Arc<dyn Log>,
    letters: Vec<(u64, DeadLetter)>,
}

impl<'a> Walk<'a> {
    async fn new(operations: &'a Operations, request: &'a Request) -> Self {
        let namespace = request.namespace.as_deref();
        let exact = |name: String| {
            operations
                .place(namespace.unwrap_or("default"), &name)
                .map_or(name, |own| short_name(&own.key))
        };
        let (name, channels) =
            (request.subscriber.clone().map(exact), operations.queues(namespace).await.into());
        Self { operations, selection: &request.select, name, channels, open: None }
    }

    async fn next(&mut self, reporter: &Reporter) -> Outcome<Option<Page>> {
        while let Some(channel) = self.channels.front().cloned() {
            if self.open.is_none()
                && let Some(queue) = self.operations.queue(&channel).await?
            {
                let id = self
                    .name
                    .as_deref()
                    .filter(|name| *name != short_name(&channel))
                    .map(SubscriberId::from);
                let total = count(&*queue.log, id.as_ref())
                    .await
                    .map_err(|why| format!("{channel}: {why}"))?;
                let letters = Letters::new(queue.log.clone(), id, self.selection.clone());
                self.open = Some((queue, letters, total));
            }
            if let Some((queue, letters, total)) = &mut self.open
                && let Some(page) = letters.next().await?
            {
                reporter.progress(letters.seen, *total);
                return Ok(Some(Page { channel, log: queue.log.clone(), letters: page }));
            }
            (self.open, _) = (None, self.channels.pop_front());
        }
        Ok(None)
    }
}

pub(super) async fn count(log: &dyn Log, subscriber: Option<&SubscriberId>) -> Outcome<u64> {
    let counts = log.dead_letter_counts().await?.into_iter();
    Ok(counts
        .filter(|(id, _)| subscriber.is_none_or(|own| own == id))
        .map(|(_, count)| count)
        .sum())
}
