//! Deliveries that an operator asks for. Each goes straight to one subscriber and is not appended
//! to the log, so no other subscriber sees it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, Stream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use leat_channel::{
    DeadLetter, FailedDelivery, Failure, Fate, FateKind, LogError, Offset, Partition, Record,
    UNDECODABLE, UNDECODABLE_MESSAGE,
};
use leat_dispatcher::{Pacer, Subscriber};
use leat_event::Event;
use leat_filter::Filter;
use leat_platform::metrics::Counter;
use leat_platform::unblock;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::Channel;
use crate::inspect::{DeadLetterScan, DeliveryState, Query, Scan, SubscriberSnapshot, by_progress};
use crate::routing::{FilterHistory, Filters, room_to_parse};

/// Dead letters that were delivered are removed from the queue in groups of at most this many.
const GROUP: usize = 256;

/// One redrive or replay, with counters through which other tasks can watch its progress.
#[derive(Debug, Default)]
pub struct Repair {
    /// The least time between two events.
    pub interval: Duration,
    pub is_dry_run: bool,
    /// If this is not empty, a redrive takes only the dead letters whose source and id are here, and sends these
    /// events in their place.
    pub mended: HashMap<(String, String), Event>,
    /// A replay sends only the events that match this.
    pub query: Query,
    /// Whether a replay sends only the events for which the subscriber has never been tried.
    pub wants_missed: bool,
    /// How many events such a replay has left out because their filter is no longer known.
    pub unknown: Counter,
    /// How many offsets the log has dropped before a replay came to them.
    pub expired: Counter,
    /// Once this is cancelled, no new delivery starts, and those under way are finished.
    pub stopping: CancellationToken,
    /// Once this is cancelled, the deliveries under way are given up too. Their dead letters stay
    /// in the queue.
    pub abandoned: CancellationToken,
    /// How many dead letters or offsets have been looked at.
    pub passed: Counter,
    pub selected: Counter,
    pub delivered: Counter,
    pub failed: Counter,
    /// The most recent failure, with the id of its event.
    pub last_failure: Mutex<Option<(String, Arc<Failure>)>>,
}

impl Repair {
    /// Tries each dead letter once. A dead letter leaves the queue only when it has been delivered.
    pub async fn redrive(
        &self,
        channel: &Channel,
        to: &Arc<Subscriber>,
        letters: DeadLetterScan,
    ) -> Result<(), LogError> {
        let pages = stream::try_unfold(letters, |mut letters| async move {
            let (seen, log) = (letters.seen, channel.log.clone());
            // The read runs in its own task, since this stream is not polled while dead letters are
            // being removed. A read that was suspended meanwhile could hold a lock that the removal
            // needs.
            let read = async move { (letters.next(&*log).await, letters) };
            let read = AbortOnDropHandle::new(tokio::spawn(read)).await;
            let (page, letters) = read.map_err(|error| LogError::new(error.to_string()))?;
            let mut page = page?;
            if let Some(page) = page.as_mut().filter(|_| !self.mended.is_empty()) {
                page.retain_mut(|(_, letter)| self.mend(letter));
            }
            self.passed.add(letters.seen - seen);
            Ok(page.map(|page| (page, letters)))
        });
        let send = |(number, DeadLetter { event, failed_delivery }): (u64, DeadLetter)| async move {
            let outcome = match (
                failed_delivery.lacks_data && (self.mended.is_empty() || event.data().is_none()),
                failed_delivery.attempts,
            ) {
                (true, _) => Err(Failure::plain(
                    "",
                    "its data was too large to keep, and is only in its topic",
                )),
                (_, 0)
                    if matches!(
                        event.text("type").as_deref(),
                        Some(UNDECODABLE | UNDECODABLE_MESSAGE)
                    ) =>
                {
                    Err(Failure::plain(
                        "",
                        "it is a record that holds no event; export or purge it",
                    ))
                }
                // The filter could not judge the event, so it must do that first.
                (_, 0) if !matches(channel.filter(to.id()), &event).await => Err(Failure::plain(
                    "",
                    "the filter does not match it within its budget; change the filter, or purge it",
                )),
                _ => {
                    let FailedDelivery { position, stored_at, .. } = failed_delivery;
                    let record = Record {
                        offset: position.offset,
                        stored_at,
                        event: event.clone(),
                        defect: None,
                    };
                    to.try_once(position.partition, &record, &self.stopping).await?
                }
            };
            let is_delivered = self.count(&event, outcome.map_err(Arc::new));
            is_delivered.then(|| (Some(number), Fate::new(FateKind::Redriven, failed_delivery)))
        };
        let mut groups = self.send_all(pages, to, send).ready_chunks(GROUP);
        while let Some(group) = groups.next().await {
            let fates: Vec<_> = group.iter().flatten().flatten().cloned().collect();
            if !fates.is_empty() {
                channel.log.record_fates(fates).await?;
            }
            group.into_iter().try_for_each(|sent| sent.map(drop))?;
        }
        Ok(())
    }

    /// Returns whether there is a mended event for the dead letter.
    fn mend(&self, DeadLetter { event, .. }: &mut DeadLetter) -> bool {
        let Some(mended) = self.mended.get(&source_and_id(event)) else { return false };
        *event = mended.clone().caused_by(event);
        true
    }

    /// Delivers again the scanned events that the subscriber's current filter matches, except those
    /// that it has yet to get anyway.
    pub async fn replay(
        &self,
        channel: &Channel,
        to: &Arc<Subscriber>,
        scan: Scan,
    ) -> Result<(), LogError> {
        let (snapshots, filter) = (channel.snapshots(to.id()).await?, channel.filter(to.id()));
        let snapshots = &snapshots;
        let history = &FilterHistory::of(filter.unwrap_or(Filter::NOTHING.into()));
        let pages = stream::try_unfold(scan, |mut scan| async move {
            let (left, ahead) = (scan.left(), scan.ahead());
            let Some((partition, mut records)) = scan.next().await? else { return Ok(None) };
            let passed = left - scan.left();
            if let Some((_, ahead)) = ahead
                && records.first().is_none_or(|first| first.offset > ahead.start)
            {
                // A gap is usual, unless the log now begins beyond it.
                let start = channel.log.offset_at(partition, Timestamp::default()).await?;
                let gap = records.first().map_or(passed, |first| first.offset - ahead.start);
                self.expired.add(start.saturating_distance_from(ahead.start).min(gap));
            }
            self.passed.add(passed);
            let mut snapshot =
                snapshots.iter().find(|snapshot| snapshot.partition == partition).cloned();
            if let (Some(snapshot), Some(first), Some(last)) =
                (&mut snapshot, records.first(), records.last())
            {
                snapshot.read_parked(&*channel.log, first.offset..last.offset + 1).await?;
            }
            let is_past =
                |offset| snapshot.as_ref().is_some_and(|snapshot| snapshot.is_past(offset));
            records.retain(|record| is_past(record.offset) && record.defect.is_none());
            let mut records = self.query.select(records).await;
            let mut wanted = Vec::new();
            while !records.is_empty() && !self.stopping.is_cancelled() {
                let filters = Filters::Histories(vec![(history.clone(), Offset::ZERO)]);
                let matches = filters.apply(records).await;
                wanted.extend(matches.iter().map(|(_, record)| (partition, record.into_owned())));
                records = matches.rest;
            }
            if let Some(snapshot) = snapshot.filter(|_| self.wants_missed) {
                wanted = self.missed(snapshot, wanted).await?;
            }
            Ok(Some((wanted, scan)))
        });
        let send =
            |(partition, record): (Partition, Record)| async move {
                Some(self.count(
                    &record.event,
                    to.deliver_again(partition, &record, &self.stopping).await?,
                ))
            };
        self.send_all(pages, to, send).try_for_each(|_| std::future::ready(Ok(()))).await
    }

    /// Keeps the records that came before the subscriber, or that its filter of the time did not match.
    async fn missed(
        &self,
        snapshot: SubscriberSnapshot,
        mut records: Vec<(Partition, Record)>,
    ) -> Result<Vec<(Partition, Record)>, LogError> {
        let judge = move || {
            let mut unknown = 0;
            records.retain(|(_, record)| {
                let state = by_progress(&snapshot, record);
                unknown += u64::from(matches!(state, DeliveryState::FilterForgotten(_)));
                matches!(
                    state,
                    DeliveryState::TooEarly | DeliveryState::NotMatched(..) | DeliveryState::Closed
                )
            });
            (records, unknown)
        };
        let (missed, unknown) = unblock(judge).await?;
        self.unknown.add(unknown);
        Ok(missed)
    }

    fn send_all<'a, T: Send + 'a, R: Send + 'a, F: Future<Output = Option<R>> + Send + 'a>(
        &'a self,
        pages: impl Stream<Item = Result<Vec<T>, LogError>> + Send + 'a,
        to: &Subscriber,
        send: impl Fn(T) -> F + Send + 'a,
    ) -> BoxStream<'a, Result<Option<R>, LogError>> {
        let pacer = Arc::new(Pacer::default());
        let items = pages
            .inspect_ok(|page| self.selected.add(page.len() as u64))
            .map_ok(|page| stream::iter(page).map(Ok))
            .try_flatten();
        let start = move |item: T| {
            let (sent, pacer) = (send(item), pacer.clone());

            async move {
                let turn = self.stopping.run_until_cancelled(pacer.wait(self.interval));
                if self.is_dry_run || turn.await.is_none() {
                    return Ok(None);
                }
                Ok(self.abandoned.run_until_cancelled(sent).await.flatten())
            }
        };
        items
            .take_until(self.stopping.cancelled())
            .map_ok(start)
            .try_buffer_unordered(to.window())
            .boxed()
    }

    fn count(&self, event: &Event, outcome: Result<(), Arc<Failure>>) -> bool {
        let Err(failure) = outcome else {
            self.delivered.add(1);
            return true;
        };
        self.failed.add(1);
        *self.last_failure.lock() = Some((event.id().into_owned(), failure));
        false
    }
}

async fn matches(filter: Option<Arc<Filter>>, event: &Event) -> bool {
    let (event, _memory) = (event.clone(), room_to_parse(event.stored_len()).await);
    unblock(move || filter.is_some_and(|filter| filter.matches(&event))).await.unwrap_or(false)
}

/// These two attributes identify an event.
pub fn source_and_id(event: &Event) -> (String, String) {
    (event.text("source").unwrap_or_default().into_owned(), event.id().into_owned())
}
