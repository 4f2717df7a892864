//! Finds retained events and dead letters by their content, newest first.

use std::collections::BTreeMap;

use jiff::Timestamp;
use leat_broker::inspect::{DeadLetterScan, Query, Scan, Selection};
use leat_channel::{DeadLetter, Log, LogError, Offset, Partition, Position, Record};
use leat_resources::Key;
use serde::Deserialize;
use serde_json::json;

use crate::names::{short_name, subscriber_name};
use crate::terms::Terms;
use crate::views::{self, WithEvent, merged};
use crate::{Operations, Outcome, Reporter};

const USUAL_LIMIT: usize = 100;
const MAX_LIMIT: usize = 10_000;
/// The results are held until the search ends, since any partition may have a newer one.
const MAX_HELD_BYTES: usize = 32 * 1024 * 1024;
const PREVIEW_BYTES: usize = 200;
/// A partition is read from its end in stretches that double up to this many offsets.
const LONGEST_STRETCH: u64 = 64 * 1024;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Request {
    namespace: Option<String>,
    /// Limits the search to this channel, or to the channels of this flow.
    channel: Option<String>,
    select: Terms,
    #[serde(default, deserialize_with = "leat_platform::time::optional_moment")]
    since: Option<Timestamp>,
    #[serde(default, deserialize_with = "leat_platform::time::optional_moment")]
    until: Option<Timestamp>,
    limit: Option<usize>,
    with_events: bool,
    /// Passes over the dead letters, all of which would have to be read.
    only_retained: bool,
}

/// Orders arrivals by time. The number stands for the channel.
type Arrival = (Timestamp, usize, Partition, Offset);

struct Found {
    view: WithEvent,
    bytes: usize,
    /// The subscribers that have it as a dead letter.
    dead_for: Vec<String>,
}

struct Search<'a> {
    request: &'a Request,
    query: Query,
    limit: usize,
    newest: BTreeMap<Arrival, Found>,
    bytes: usize,
    /// The newest match for which there was no room. No older one is wanted.
    cut_at: Option<Arrival>,
    searched: u64,
}

impl Operations {
    pub(crate) async fn search(&self, mut request: Request, reporter: &Reporter) -> Outcome {
        let limit = request.limit.unwrap_or(USUAL_LIMIT);
        if !(1..=MAX_LIMIT).contains(&limit) {
            return Err(format!("the limit must be from 1 to {MAX_LIMIT}").into());
        }
        let query = std::mem::take(&mut request.select).query()?;
        let (open_channels, deleted, mut unknown) = self
            .channels_to_search(request.namespace.as_deref(), request.channel.as_deref())
            .await?;
        let mut scans = Vec::new();
        for (number, open_channel) in open_channels.iter().enumerate() {
            match Scan::new(open_channel.channel.log().clone(), request.since, request.until).await
            {
                Ok(scan) => scans.push((number, scan)),
                Err(why) => unknown.push(format!("{}: {why}", open_channel.key)),
            }
        }
        let keys = Vec::from_iter(
            open_channels.into_iter().map(|open_channel| open_channel.key).chain(deleted),
        );
        let mut search = Search {
            request: &request,
            query,
            limit,
            newest: BTreeMap::new(),
            bytes: 0,
            cut_at: None,
            searched: 0,
        };
        let (total, mut done) = (scans.iter().map(|(_, scan)| scan.left()).sum(), 0);
        for (number, scan) in scans {
            done += scan.left();
            let progress = |left: u64| reporter.progress(done - left, total);
            if let Err(why) = search.events((number, &keys[number]), scan, progress).await {
                unknown.push(format!("{}: {why}", keys[number]));
            }
        }
        for channel @ (_, key) in keys.iter().enumerate().filter(|_| !request.only_retained) {
            let searched = match self.queue(key).await {
                Ok(Some(queue)) => {
                    search.dead_letters(channel, &*queue.log).await.map_err(Into::into)
                }
                other => other.map(drop),
            };
            if let Err(why) = searched {
                unknown.push(format!("the dead letters of {key}: {why}"));
            }
        }
        let count = search.newest.len();
        for Found { mut view, dead_for, .. } in search.newest.into_values().rev() {
            view.fields["deadLetterOf"] = json!(dead_for);
            reporter.item(view).await;
        }
        Ok(json!({
            "found": count,
            "more": search.cut_at.is_some(),
            "searched": search.searched,
            "unjudged": search.query.unjudged.get(),
            "unknown": unknown,
        }))
    }
}

impl Search<'_> {
    async fn events(
        &mut self,
        channel: (usize, &Key),
        mut scan: Scan,
        progress: impl Fn(u64),
    ) -> Result<(), LogError> {
        let mut length = self.limit as u64 + 1;
        while let Some((partition, mut stretch)) = scan.split_newest(length) {
            let mut oldest = None;
            while let Some((_, records)) = stretch.next().await? {
                let first = records.first();
                oldest =
                    oldest
                        .or(first
                            .map(|record| (record.stored_at, channel.0, partition, record.offset)));
                self.searched += records.len() as u64;
                for record in self.query.select(records).await.iter().rev() {
                    self.keep(channel, partition, record, true);
                }
                progress(scan.left() + stretch.left());
            }
            if oldest.is_some() && oldest <= self.cut_at {
                scan.skip(partition);
            }
            length = LONGEST_STRETCH.min(2 * length);
        }
        Ok(())
    }

    async fn dead_letters(
        &mut self,
        channel: (usize, &Key),
        log: &dyn Log,
    ) -> Result<(), LogError> {
        let arrivals = self.request.since.unwrap_or(Timestamp::MIN)
            ..self.request.until.unwrap_or(Timestamp::MAX);
        let mut letters = DeadLetterScan::new(None, Selection::default());
        while let Some(mut page) = letters.next(log).await? {
            page.retain(|(_, letter)| arrivals.contains(&letter.failed_delivery.stored_at));
            for (_, DeadLetter { event, failed_delivery: failed }) in
                self.query.select_letters(page).await
            {
                let Position { partition, offset } = failed.position;
                let record = Record { offset, stored_at: failed.stored_at, event, defect: None };
                if let Some(found) = self.keep(channel, partition, &record, false) {
                    found.dead_for.push(subscriber_name(channel.1, &failed.subscriber));
                }
            }
        }
        Ok(())
    }

    /// Adds a match, and returns its entry if it is among the newest.
    fn keep(
        &mut self,
        (number, channel): (usize, &Key),
        partition: Partition,
        record: &Record,
        is_retained: bool,
    ) -> Option<&mut Found> {
        let arrival = (record.stored_at, number, partition, record.offset);
        if self.cut_at >= Some(arrival) {
            return None;
        }
        if !self.newest.contains_key(&arrival) {
            let fields = json!({
                "namespace": channel.namespace,
                "channel": short_name(channel),
                "arrivedAt": record.stored_at,
                "partition": partition,
                "offset": record.offset,
                "retained": is_retained,
                "preview": views::readable(&record.event, PREVIEW_BYTES),
            });
            let event = self.request.with_events.then_some(&record.event);
            let bytes = record.event.clone().without_data().memory_len()
                + event.map_or(0, |event| 2 * event.memory_len());
            let view = views::with_event(merged(views::identity(&record.event), fields), event);
            self.newest.insert(arrival, Found { view, bytes, dead_for: Vec::new() });
            self.bytes += bytes;
        }
        while (self.newest.len() > self.limit
            || (self.bytes > MAX_HELD_BYTES && self.newest.len() > 1))
            && let Some((dropped, found)) = self.newest.pop_first()
        {
            (self.cut_at, self.bytes) = (Some(dropped), self.bytes - found.bytes);
        }
        self.newest.get_mut(&arrival)
    }
}
