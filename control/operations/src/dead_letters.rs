//! Lists and purges the built-in dead-letter queues.

use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_broker::inspect::{DeadLetterScan, Incarnation, Selection, name_of_letter};
use leat_channel::{DeadLetter, FailedDelivery, Fate, FateKind, Log, SubscriberId};
use leat_dispatcher::{Attempt, AttemptKind, AttemptOutcome};
use leat_resources::Key;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;

use crate::attempts::Attempts;
use crate::dead_letter_summary::Summary;
use crate::jobs::Job;
use crate::names::{short_name, subscriber_name};
use crate::open_channels::DeadLetterQueue;
use crate::views::{self, merged};
use crate::{Operations, Outcome, Reporter};

/// A failed redrive is looked for among this many of the latest entries of a history.
const RECENT_ATTEMPTS: u64 = 50_000;
const STALLED_READER: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Request {
    pub namespace: Option<String>,
    /// The name of a subscriber, or of a channel or a flow to select all of its subscribers.
    pub subscriber: Option<String>,
    pub select: Selection,
    /// Selects only the dead letters of an earlier subscriber with the same name, which a redrive
    /// otherwise skips.
    pub earlier: bool,
    /// The most dead letters that a list returns.
    pub limit: Option<u64>,
    /// How many to pass over before the first that is listed.
    pub skip: u64,
    /// Makes a list read on past its limit, to count the dead letters by cause and by type.
    pub summary: bool,
    pub with_events: bool,
    pub with_text: bool,
    /// Makes a purge or a redrive only count the dead letters.
    pub dry_run: bool,
    /// The highest rate of a redrive, such as `100/s`.
    pub rate: Option<String>,
    pub cancel: bool,
    /// Whether a redrive goes on when its client has gone.
    pub detach: bool,
    /// Events in JSON that a redrive sends in place of the dead letters with their source and id. Each is in a
    /// string, so that its numbers are stored as they were written.
    pub mended: Vec<String>,
}

impl Operations {
    pub(crate) async fn list_dead_letters(
        &self,
        mut request: Request,
        reporter: &Reporter,
    ) -> Outcome {
        // A redrive or a purge with this bound acts on what was counted, and on nothing that fails later.
        let until =
            request.summary.then(|| *request.select.until.get_or_insert_with(Timestamp::now));
        let (mut summary, mut skip, mut is_cut) = (Summary::default(), request.skip, false);
        let (mut traversal, mut left) =
            (Traversal::new(self, &request).await, request.limit.unwrap_or(u64::MAX));
        let unknown = self.closed_channels(request.namespace.as_deref());
        let mut redrives = (None, Attempts::default());
        while let Some((channel, letters)) = traversal.next(reporter).await? {
            if !letters.is_empty() && redrives.0.as_ref() != Some(&channel) {
                redrives = (Some(channel.clone()), self.failed_redrives(&channel).await);
            }
            for (_, letter) in letters {
                if request.summary {
                    summary.add(&channel, &letter);
                }
                if skip > 0 {
                    skip -= 1;
                    continue;
                }
                is_cut = left == 0;
                if is_cut && request.summary {
                    continue;
                } else if is_cut {
                    return Ok(json!({"more": true, "unknown": unknown}));
                }
                left -= 1;
                let (name, DeadLetter { event, failed_delivery: failed }) =
                    (name_of_letter(&letter), letter);
                let text = request
                    .with_text
                    .then(|| json!({"readable": views::readable(&event, views::READABLE_BYTES)}));
                let fields = json!({
                    "letter": name,
                    "namespace": channel.namespace,
                    "subscriber": subscriber_name(&channel, &failed.subscriber),
                    "channel": short_name(&channel),
                    "arrivedAt": failed.stored_at,
                    "earlier": traversal.is_earlier(&channel, &failed).await?,
                    "lacksData": failed.lacks_data,
                    "lastRedrive": redrives.1.of(&failed.subscriber, failed.position, failed.stored_at).first().map(views::attempt),
                });
                let fields = merged(
                    merged(views::identity(&event), views::failed_delivery(&failed)),
                    merged(fields, text.unwrap_or_default()),
                );
                let mut sent = pin!(
                    reporter.item(views::with_event(fields, request.with_events.then_some(&event)))
                );
                if timeout(STALLED_READER, &mut sent).await.is_err() {
                    // The client has stalled. The queue is released, so that a deleted channel's
                    // folder does not stay locked meanwhile.
                    traversal.queue = None;
                    sent.await;
                }
            }
        }
        let result = json!({"more": is_cut, "unknown": unknown});
        Ok(match until {
            Some(until) => merged(merged(result, summary.into_json()), json!({"until": until})),
            None => result,
        })
    }

    /// The dead letters can be listed without these, so a failure to read them is passed over.
    async fn failed_redrives(&self, key: &Key) -> Attempts {
        let Some(channel) = self.runtime.channel(key) else { return Attempts::default() };
        let is_one = |attempt: &Attempt| {
            attempt.kind == AttemptKind::Redrive && attempt.outcome == AttemptOutcome::Failed
        };
        Attempts::read(&channel, (None, RECENT_ATTEMPTS), |_| true, is_one)
            .await
            .unwrap_or_default()
    }

    /// The result includes `until`, so that a later purge can remove exactly what a dry run
    /// counted.
    pub(crate) async fn purge(&self, mut request: Request, reporter: &Reporter) -> Outcome {
        let (until, mut selected) = (*request.select.until.get_or_insert_with(Timestamp::now), 0);
        let mut traversal = Traversal::new(self, &request).await;
        while let Some((channel, letters)) = traversal.next(reporter).await? {
            if reporter.cancellation.is_cancelled() {
                return Err("the server is stopping; purge again for the rest".into());
            }
            selected += letters.len();
            if let Some(DeadLetterQueue { log, .. }) =
                traversal.queue.as_ref().filter(|_| !request.dry_run && !letters.is_empty())
            {
                // A running redrive is stopped, since it has read ahead and would deliver purged
                // dead letters.
                for (_, letter) in &letters {
                    self.repairs.stop(
                        Job::Redrive,
                        &channel.namespace,
                        &subscriber_name(&channel, &letter.failed_delivery.subscriber),
                    );
                }
                let purged = |(number, letter): (u64, DeadLetter)| {
                    (Some(number), Fate::new(FateKind::Purged, letter.failed_delivery))
                };
                log.record_fates(letters.into_iter().map(purged).collect()).await?;
            }
        }
        Ok(json!({
            "selected": selected,
            "purged": if request.dry_run { 0 } else { selected },
            "until": until,
        }))
    }
}

/// Goes through the dead letters that a request selects, one channel after another.
struct Traversal<'a> {
    operations: &'a Operations,
    selection: &'a Selection,
    wants_earlier: bool,
    /// A cache for the subscribers seen so far on the current channel, which is the first of
    /// `channels`.
    incarnations: HashMap<SubscriberId, Option<Arc<Incarnation>>>,
    name: Option<String>,
    channels: VecDeque<Key>,
    /// The scan of the current channel, with the number of dead letters that it has to read.
    /// `queue` also belongs to the current channel.
    cursor: Option<(DeadLetterScan, u64)>,
    queue: Option<DeadLetterQueue>,
    /// Whether `name` is known to refer to something. If it never does, the request fails.
    is_known: bool,
}

impl<'a> Traversal<'a> {
    async fn new(operations: &'a Operations, request: &'a Request) -> Self {
        let (namespace, name) = (request.namespace.as_deref(), request.subscriber.as_deref());
        let lookup_namespace = namespace.unwrap_or("default");
        let exact = |name: &str| {
            operations
                .find_channel(lookup_namespace, name)
                .map_or(name.to_owned(), |found| short_name(&found.key))
        };
        let flow = name.and_then(|name| operations.flow_channels(lookup_namespace, name));
        let name = name.filter(|_| flow.is_none());
        let is_known = name
            .is_none_or(|name| operations.subscriber(lookup_namespace, name).is_ok())
            || !operations.closed_channels(namespace).is_empty();
        let channels = match flow {
            Some(open_channels) => {
                open_channels.into_iter().map(|open_channel| open_channel.key).collect()
            }
            None => operations.queues(namespace).await.into(),
        };
        Self {
            operations,
            selection: &request.select,
            wants_earlier: request.earlier,
            incarnations: HashMap::new(),
            name: name.map(exact),
            channels,
            cursor: None,
            queue: None,
            is_known,
        }
    }

    /// Whether the dead letter's subscriber has since been replaced by another with the same name.
    async fn is_earlier(&mut self, channel: &Key, failed: &FailedDelivery) -> Outcome<bool> {
        let id = &failed.subscriber;
        if !self.incarnations.contains_key(id) {
            self.incarnations.insert(id.clone(), self.operations.incarnation(channel, id).await?);
        }
        Ok(self.incarnations[id].as_ref().is_some_and(|present| present.follows(failed)))
    }

    async fn next(
        &mut self,
        reporter: &Reporter,
    ) -> Outcome<Option<(Key, Vec<(u64, DeadLetter)>)>> {
        while let Some(channel) = self.channels.front().cloned() {
            if self.queue.is_none() {
                self.queue = self.operations.queue(&channel).await?;
            }
            if let (Some(DeadLetterQueue { log, .. }), None) = (&self.queue, &self.cursor) {
                let id = self
                    .name
                    .as_deref()
                    .filter(|name| *name != short_name(&channel))
                    .map(SubscriberId::from);
                let total =
                    count(&**log, id.as_ref()).await.map_err(|why| format!("{channel}: {why}"))?;
                self.is_known |= id.is_none() || total > 0;
                self.cursor = Some((DeadLetterScan::new(id, self.selection.clone()), total));
            }
            if let (Some(DeadLetterQueue { log, .. }), Some((letters, total))) =
                (&self.queue, &mut self.cursor)
                && let Some(page) = letters.next(&**log).await?
            {
                reporter.progress(letters.seen, *total);
                let mut selected = Vec::new();
                for (number, letter) in page {
                    if !self.wants_earlier
                        || self.is_earlier(&channel, &letter.failed_delivery).await?
                    {
                        selected.push((number, letter));
                    }
                }
                return Ok(Some((channel, selected)));
            }
            self.incarnations.clear();
            (self.cursor, self.queue, _) = (None, None, self.channels.pop_front());
        }
        match self.name.as_ref().filter(|_| !self.is_known) {
            Some(name) => Err(format!(
                "{name} does not exist, and has left no dead letter; see `leat status`"
            )
            .into()),
            None => Ok(None),
        }
    }
}

pub(crate) async fn count(log: &dyn Log, subscriber: Option<&SubscriberId>) -> Outcome<u64> {
    let counts = log.dead_letter_counts().await?.into_iter();
    Ok(counts
        .filter(|(id, _)| subscriber.is_none_or(|wanted| wanted == id))
        .map(|(_, count)| count)
        .sum())
}
