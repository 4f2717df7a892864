//! Looks for an event in every channel.

use jiff::Timestamp;
use leat_broker::Channel;
use leat_broker::inspect::{DeliveryState, Scan, TracedArrival};
use leat_channel::{Fate, FateKind, LogError, Position, Stage};
use leat_resources::Key;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::names::{short_name, subscriber_name};
use crate::open_channels::OpenChannel;
use crate::views::{self, merged};
use crate::{Operations, Outcome, Reporter, controls};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Request {
    id: String,
    namespace: Option<String>,
    /// Limits the search to this channel, or to the channels of this flow.
    channel: Option<String>,
    since: Option<Timestamp>,
    /// Leaves out every other subscriber, and the channels that this one does not read.
    subscriber: Option<String>,
    #[serde(default)]
    with_text: bool,
}

impl Operations {
    pub(crate) async fn trace(&self, request: Request, reporter: &Reporter) -> Outcome {
        let namespace = request.namespace.as_deref();
        let (open_channels, deleted_channels, mut unknown) =
            self.channels_to_search(namespace, request.channel.as_deref()).await?;
        let mut scans = Vec::new();
        for open_channel in open_channels {
            match Scan::new(open_channel.channel.log().clone(), request.since, None).await {
                Ok(scan) => scans.push((open_channel, scan)),
                Err(why) => unknown.push(format!("{}: {why}", open_channel.key)),
            }
        }
        let total = scans.iter().map(|(_, scan)| scan.left()).sum();
        let (mut search, mut found) = (
            Search { id: &request.id, reporter, total, done: 0, is_cut: false, oldest: None },
            Vec::new(),
        );
        for (open_channel, scan) in scans {
            match search.through(&open_channel, scan).await {
                Ok(arrivals) => found.extend(
                    arrivals.into_iter().map(|arrival| (open_channel.key.clone(), arrival)),
                ),
                Err(why) => unknown.push(format!("{}: {why}", open_channel.key)),
            }
        }
        for key in deleted_channels {
            let (Some(queue), mut arrivals) = (self.queue(&key).await?, Vec::new()) else {
                continue;
            };
            TracedArrival::add_dead_letters(&mut arrivals, &request.id, &*queue.log).await?;
            found.extend(arrivals.into_iter().map(|arrival| (key.clone(), arrival)));
        }
        if let Some(wanted) = &request.subscriber {
            found.retain_mut(|(key, arrival)| {
                arrival.deliveries.retain(|id, _| subscriber_name(key, id) == *wanted);
                !arrival.deliveries.is_empty()
            });
            if found.is_empty() {
                self.subscriber(namespace.unwrap_or("default"), wanted)?;
            }
        }
        found.sort_by_key(|(_, arrival)| arrival.stored_at);
        let count = found.len();
        for (key, arrival) in found {
            let text = request.with_text.then(
                || json!({"readable": views::readable(&arrival.event, views::READABLE_BYTES)}),
            );
            let fields = describe(&key, self.runtime.channel(&key).as_deref(), arrival);
            reporter.item(merged(fields, text.unwrap_or_default())).await;
        }
        Ok(json!({
            "found": count,
            "more": search.is_cut,
            "searched": total,
            "oldest": search.oldest,
            "unknown": unknown,
        }))
    }
}

struct Search<'a> {
    id: &'a str,
    reporter: &'a Reporter,
    total: u64,
    done: u64,
    is_cut: bool,
    /// The time of the oldest event that the search has read.
    oldest: Option<Timestamp>,
}

impl Search<'_> {
    async fn through(
        &mut self,
        open_channel: &OpenChannel,
        mut scan: Scan,
    ) -> Result<Vec<TracedArrival>, LogError> {
        let mut found = Vec::new();
        self.done += scan.left();
        while let Some((partition, records)) = scan.next().await? {
            self.oldest =
                self.oldest.into_iter().chain(records.first().map(|record| record.stored_at)).min();
            let matching = records.into_iter().filter(|record| record.event.id() == self.id);
            found.extend(
                matching.map(|record| (Position { partition, offset: record.offset }, record)),
            );
            self.is_cut |= found.len() > TracedArrival::MOST;
            found.drain(..found.len().saturating_sub(TracedArrival::MOST));
            self.reporter.progress(self.done - scan.left(), self.total);
        }
        open_channel.channel.trace(self.id, found).await
    }
}

fn describe(channel: &Key, open: Option<&Channel>, arrival: TracedArrival) -> Value {
    let deliveries = arrival.deliveries.into_iter().map(|(id, delivery_state)| {
        // The controls are the current ones, so they are shown only for a delivery that is still
        // pending.
        let is_pending = matches!(
            delivery_state,
            DeliveryState::Waiting
                | DeliveryState::WaitingOnKey
                | DeliveryState::WaitingForSink(_)
                | DeliveryState::InFlight
                | DeliveryState::Parked(_)
        );
        let controls = open
            .filter(|_| is_pending)
            .map(|open| controls::in_force(open, &id))
            .unwrap_or_default();
        let (state, details) = state_of(delivery_state);
        merged(
            details,
            json!({
                "subscriber": subscriber_name(channel, &id),
                "state": state,
                "controls": controls,
            }),
        )
    });
    let fields = json!({
        "namespace": channel.namespace,
        "channel": short_name(channel),
        "partition": arrival.position.partition,
        "offset": arrival.position.offset,
        "arrivedAt": arrival.stored_at,
        "repeatsDropped": arrival.repeats,
        "retained": arrival.is_retained,
        "deliveries": deliveries.collect::<Value>(),
    });
    merged(views::identity(&arrival.event), fields)
}

fn state_of(delivery_state: DeliveryState) -> (&'static str, Value) {
    let note = |text: &str| json!({"note": text});
    match delivery_state {
        DeliveryState::NotMatched(mismatch, false) => ("not matched", views::mismatch(mismatch)),
        DeliveryState::NotMatched(mismatch, true) => {
            ("not matched", merged(views::mismatch(mismatch), note("the filter has changed since")))
        }
        DeliveryState::Closed => {
            ("not matched", note("it was being removed, and took no new events"))
        }
        DeliveryState::Waiting => ("waiting", json!({})),
        DeliveryState::WaitingOnKey => {
            ("waiting", note("it follows an earlier event with its key"))
        }
        DeliveryState::WaitingForSink(why) => ("waiting", note(&why)),
        DeliveryState::InFlight => ("in flight", json!({})),
        DeliveryState::Parked(parked) if parked.is_delayed() => {
            ("delayed", json!({"due": parked.due}))
        }
        DeliveryState::Parked(parked) => {
            let next = match parked.stage {
                Stage::Delayed | Stage::Subscriber => json!({}),
                Stage::DeadLetterSink { .. } => {
                    note("it was given up, and is bound for the dead-letter sink")
                }
                Stage::DeadLetterQueue => {
                    note("it was given up, and is bound for the built-in queue")
                }
            };
            let failure = merged(views::failure(&parked.failure, parked.attempts), next);
            ("retrying", merged(failure, json!({"due": parked.due})))
        }
        DeliveryState::Delivered => ("delivered", json!({})),
        DeliveryState::DeadLettered(failed) => (
            "dead-lettered",
            merged(views::failed_delivery(&failed), note("it is in the built-in queue")),
        ),
        DeliveryState::Recorded(Fate { kind, recorded_at, failed_delivery: failed }) => {
            let (state, text) = match kind {
                FateKind::Dropped => return ("dropped", note(&failed.failure.message)),
                FateKind::SentToSink => ("dead-lettered", "the dead-letter sink has it".to_owned()),
                FateKind::Redriven => {
                    ("redriven", format!("it was delivered from the queue at {recorded_at:.0}"))
                }
                FateKind::Purged => {
                    ("purged", format!("its dead letter was purged at {recorded_at:.0}"))
                }
            };
            (state, merged(views::failed_delivery(&failed), note(&text)))
        }
        DeliveryState::TooEarly => (
            "unknown",
            note("it came before this subscriber, or before Leat's record of it begins"),
        ),
        DeliveryState::FilterForgotten(matches) => {
            let today = if matches { "would" } else { "would not" };
            (
                "unknown",
                note(&format!(
                    "it is settled, but the filter has changed since; today's {today} match"
                )),
            )
        }
        DeliveryState::FateForgotten => (
            "unknown",
            note(
                "it was delivered, dropped or dead-lettered, and the record of which is no longer kept",
            ),
        ),
    }
}
