//! Looks for an event in every channel.

use jiff::Timestamp;
use leat_broker::Channel;
use leat_broker::inspect::{DeliveryState, Scan, TracedArrival};
use leat_channel::{Fate, FateKind, LogError, Position, Stage};
use leat_resources::Key;
use serde::Deserialize;
use serde_json::{Value, json};

use super::open_channels::{OpenChannel, short_name, subscriber_name};
use super::views::{self, merged};
use super::{Operations, Outcome, Reporter, controls};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Request {
    id: String,
    namespace: Option<String>,
    /// Only in this one.
    channel: Option<String>,
    since: Option<Timestamp>,
}

impl Operations {
    pub(super) async fn trace(&self, request: Request, reporter: &Reporter) -> Outcome {
        let namespace = request.namespace.as_deref();
        let (places, remains, mut unknown) = match &request.channel {
            Some(name) => {
                (vec![self.place(namespace.unwrap_or("default"), name)?], Vec::new(), Vec::new())
            }
            None => (
                self.places(namespace),
                self.remains(namespace).await,
                self.closed_channels(namespace),
            ),
        };
        let mut scans = Vec::new();
        for place in places {
            match Scan::new(place.channel.log().clone(), request.since, None).await {
                Ok(scan) => scans.push((place, scan)),
                Err(why) => unknown.push(format!("{}: {why}", place.key)),
            }
        }
        let total = scans.iter().map(|(_, scan)| scan.left()).sum();
        let (mut search, mut found) = (
            Search { id: &request.id, reporter, total, done: 0, is_cut: false, oldest: None },
            Vec::new(),
        );
        for (place, scan) in scans {
            match search.through(&place, scan).await {
                Ok(sightings) => {
                    found.extend(sightings.into_iter().map(|own| (place.key.clone(), own)))
                }
                Err(why) => unknown.push(format!("{}: {why}", place.key)),
            }
        }
        for key in remains {
            let (Some(queue), mut sightings) = (self.queue(&key).await?, Vec::new()) else {
                continue;
            };
            TracedArrival::add_dead_letters(&mut sightings, &request.id, &*queue.log).await?;
            found.extend(sightings.into_iter().map(|own| (key.clone(), own)));
        }
        found.sort_by_key(|(_, sighting)| sighting.stored_at);
        let count = found.len();
        for (key, sighting) in found {
            reporter.item(describe(&key, self.runtime.channel(&key).as_deref(), sighting)).await;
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
    /// Of all the events that it has passed.
    oldest: Option<Timestamp>,
}

impl Search<'_> {
    async fn through(
        &mut self,
        place: &OpenChannel,
        mut scan: Scan,
    ) -> Result<Vec<TracedArrival>, LogError> {
        let mut found = Vec::new();
        self.done += scan.left();
        while let Some((partition, records)) = scan.next().await? {
            self.oldest =
                self.oldest.into_iter().chain(records.first().map(|own| own.stored_at)).min();
            let own = records.into_iter().filter(|record| record.event.id() == self.id);
            found.extend(own.map(|record| (Position { partition, offset: record.offset }, record)));
            self.is_cut |= found.len() > TracedArrival::MOST;
            found.drain(..found.len().saturating_sub(TracedArrival::MOST));
            self.reporter.progress(self.done - scan.left(), self.total);
        }
        place.channel.trace(self.id, found).await
    }
}

fn describe(channel: &Key, open: Option<&Channel>, sighting: TracedArrival) -> Value {
    let deliveries = sighting.deliveries.into_iter().map(|(id, whereabouts)| {
        // They are today's, and say nothing of a delivery that is over.
        let is_pending = matches!(
            whereabouts,
            DeliveryState::Waiting
                | DeliveryState::Following
                | DeliveryState::Stranded(_)
                | DeliveryState::InFlight
                | DeliveryState::Parked(_)
        );
        let controls =
            open.filter(|_| is_pending).map(|own| controls::in_force(own, &id)).unwrap_or_default();
        let (state, details) = state_of(whereabouts);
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
        "partition": sighting.position.partition,
        "offset": sighting.position.offset,
        "arrivedAt": sighting.stored_at,
        "repeatsDropped": sighting.repeats,
        "retained": sighting.is_retained,
        "deliveries": deliveries.collect::<Value>(),
    });
    merged(views::identity(&sighting.event), fields)
}

fn state_of(whereabouts: DeliveryState) -> (&'static str, Value) {
    let note = |text: &str| json!({"note": text});
    match whereabouts {
        DeliveryState::NotMatched(mismatch, false) => ("not matched", views::mismatch(mismatch)),
        DeliveryState::NotMatched(mismatch, true) => {
            ("not matched", merged(views::mismatch(mismatch), note("the filter has changed since")))
        }
        DeliveryState::Closed => {
            ("not matched", note("it was being removed, and took no new events"))
        }
        DeliveryState::Waiting => ("waiting", json!({})),
        DeliveryState::Following => ("waiting", note("it follows an earlier event with its key")),
        DeliveryState::Stranded(why) => ("waiting", note(&why)),
        DeliveryState::InFlight => ("in flight", json!({})),
        DeliveryState::Parked(parked) => {
            let next = match parked.stage {
                Stage::Subscriber => json!({}),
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
        DeliveryState::DeadLettered(burial) => {
            ("dead-lettered", merged(views::burial(&burial), note("it is in the built-in queue")))
        }
        DeliveryState::Recorded(Fate { fate, closed_at, burial }) => {
            let (state, text) = match fate {
                FateKind::SentToSink => ("dead-lettered", "the dead-letter sink has it".to_owned()),
                FateKind::Redriven => {
                    ("redriven", format!("it was delivered from the queue at {closed_at:.0}"))
                }
                FateKind::Purged => {
                    ("purged", format!("its dead letter was purged at {closed_at:.0}"))
                }
            };
            (state, merged(views::burial(&burial), note(&text)))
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
            note("it was delivered or dead-lettered, and the record of which is no longer kept"),
        ),
    }
}
