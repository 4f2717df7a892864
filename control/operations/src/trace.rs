//! Looks for an event in every channel, and for what has followed from it.

use jiff::Timestamp;
use leat_broker::inspect::{DeliveryState, Scan, TracedArrival};
use leat_broker::{Channel, lineage};
use leat_channel::{Fate, FateKind, LogError, Position, Stage, SubscriberId};
use leat_dispatcher::{Attempt, AttemptKind, AttemptOutcome};
use leat_event::Event;
use leat_resources::Key;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::{HashMap, HashSet};
use std::num::NonZeroU64;

use crate::attempts::Attempts;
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
    #[serde(default, deserialize_with = "leat_platform::time::optional_moment")]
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
        let root = lineage::root(&request.id);
        let mut search = Search {
            id: &request.id,
            roots: [root].into(),
            reporter,
            total: 0,
            is_cut: false,
            oldest: None,
        };
        let (mut found, mut unread) = search.all(&open_channels, request.since).await;
        // What follows from a reply has the root of the event that began the chain.
        let known = search.roots.len();
        search.roots.extend(found.iter().map(|(_, arrival)| lineage::root_of(&arrival.event)));
        if search.roots.len() > known {
            (found, unread) = search.all(&open_channels, request.since).await;
        }
        unknown.extend(unread);
        for key in deleted_channels {
            let (Some(queue), mut arrivals) = (self.queue(&key).await?, Vec::new()) else {
                continue;
            };
            TracedArrival::add_dead_letters(&mut arrivals, &request.id, &*queue.log).await?;
            found.extend(arrivals.into_iter().map(|arrival| (key.clone(), arrival)));
        }
        found.sort_by_key(|(_, arrival)| arrival.stored_at);
        let causes = causes_of(&found);
        let mut is_shown = followers(&found, &causes, |event| {
            event.id() == request.id || lineage::root_of(event) == root
        });
        if let Some(wanted) = &request.subscriber {
            for ((key, arrival), is_shown) in found.iter_mut().zip(&mut is_shown) {
                arrival.deliveries.retain(|id, _| subscriber_name(key, id) == *wanted);
                *is_shown &= !arrival.deliveries.is_empty();
            }
            if !is_shown.contains(&true) {
                self.subscriber(namespace.unwrap_or("default"), wanted)?;
            }
        }
        let mut attempts = HashMap::new();
        for OpenChannel { key, channel } in &open_channels {
            let own = Vec::from_iter(
                found.iter().filter(|(other, _)| other == key).map(|(_, arrival)| arrival),
            );
            let Some(since) = own.iter().map(|arrival| arrival.stored_at).min() else { continue };
            let ids = HashSet::<_>::from_iter(own.iter().map(|arrival| arrival.event.id()));
            match Attempts::read(
                channel,
                (Some(since), u64::MAX),
                |entry| ids.contains(&entry.event.id()),
                |_| true,
            )
            .await
            {
                Ok(read) => _ = attempts.insert(key, read),
                Err(why) => unknown.push(format!("the attempts in {key}: {why}")),
            }
        }
        let cause = |cause: &Option<(usize, SubscriberId)>| {
            let (place, id) = cause.as_ref()?;
            let (key, arrival) = &found[*place];
            Some(
                json!({"arrival": is_shown[*place].then_some(place), "id": arrival.event.id(), "channel": short_name(key), "subscriber": subscriber_name(key, id)}),
            )
        };
        let (causes, count) = (
            Vec::from_iter(causes.iter().map(cause)),
            is_shown.iter().filter(|is_shown| **is_shown).count(),
        );
        for (place, (key, arrival)) in
            found.into_iter().enumerate().filter(|(place, _)| is_shown[*place])
        {
            let text = request.with_text.then(
                || json!({"readable": views::readable(&arrival.event, views::READABLE_BYTES)}),
            );
            let fields =
                describe(&key, self.runtime.channel(&key).as_deref(), arrival, attempts.get(&key));
            let links = json!({"arrival": place, "causedBy": causes[place]});
            reporter.item(merged(merged(fields, links), text.unwrap_or_default())).await;
        }
        Ok(json!({
            "found": count,
            "more": search.is_cut,
            "searched": search.total,
            "oldest": search.oldest,
            "unknown": unknown,
        }))
    }
}

/// Returns for each arrival the one that it follows from, if that is among them, and the subscriber between the two.
fn causes_of(found: &[(Key, TracedArrival)]) -> Vec<Option<(usize, SubscriberId)>> {
    let wanted = HashSet::<_>::from_iter(
        found.iter().filter_map(|(_, arrival)| Some(arrival.event.lineage()?.delivery)),
    );
    let mut deliveries = HashMap::new();
    for (place, (_, arrival)) in found.iter().enumerate().filter(|_| !wanted.is_empty()) {
        for id in arrival.deliveries.keys() {
            let digest = lineage::delivery(
                id,
                &arrival.event.id(),
                arrival.position.offset,
                arrival.stored_at,
            );
            deliveries.extend(wanted.contains(&digest).then(|| (digest, (place, id.clone()))));
        }
    }
    Vec::from_iter(
        found
            .iter()
            .map(|(_, arrival)| deliveries.get(&arrival.event.lineage()?.delivery).cloned()),
    )
}

/// Says for each arrival whether it is a start, or follows from one.
fn followers(
    found: &[(Key, TracedArrival)],
    causes: &[Option<(usize, SubscriberId)>],
    is_start: impl Fn(&Event) -> bool,
) -> Vec<bool> {
    let chain = |place| {
        std::iter::successors(Some(place), |place: &usize| Some(causes[*place].as_ref()?.0))
            .take(found.len())
    };
    Vec::from_iter(
        (0..found.len()).map(|place| chain(place).any(|place| is_start(&found[place].1.event))),
    )
}

struct Search<'a> {
    id: &'a str,
    roots: HashSet<NonZeroU64>,
    reporter: &'a Reporter,
    total: u64,
    is_cut: bool,
    /// The time of the oldest event that the search has read.
    oldest: Option<Timestamp>,
}

impl Search<'_> {
    /// Returns also why some channels cannot be read.
    async fn all(
        &mut self,
        open_channels: &[OpenChannel],
        since: Option<Timestamp>,
    ) -> (Vec<(Key, TracedArrival)>, Vec<String>) {
        let (mut scans, mut found, mut unknown) = (Vec::new(), Vec::new(), Vec::new());
        for open_channel in open_channels {
            match Scan::new(open_channel.channel.log().clone(), since, None).await {
                Ok(scan) => scans.push((open_channel, scan)),
                Err(why) => unknown.push(format!("{}: {why}", open_channel.key)),
            }
        }
        self.total = scans.iter().map(|(_, scan)| scan.left()).sum();
        let mut done = 0;
        for (OpenChannel { key, channel }, scan) in scans {
            done += scan.left();
            match self.through(channel, scan, done).await {
                Ok(arrivals) => {
                    found.extend(arrivals.into_iter().map(|arrival| (key.clone(), arrival)))
                }
                Err(why) => unknown.push(format!("{key}: {why}")),
            }
        }
        (found, unknown)
    }

    /// `done` is how far the whole search has come when this scan ends.
    async fn through(
        &mut self,
        channel: &Channel,
        mut scan: Scan,
        done: u64,
    ) -> Result<Vec<TracedArrival>, LogError> {
        let (mut found, mut related) = (Vec::new(), Vec::new());
        while let Some((partition, records)) = scan.next().await? {
            self.oldest =
                self.oldest.into_iter().chain(records.first().map(|record| record.stored_at)).min();
            for record in records {
                let position = Position { partition, offset: record.offset };
                if record.event.id() == self.id {
                    found.push((position, record));
                } else if (record.event.lineage().is_some() || self.roots.len() > 1)
                    && self.roots.contains(&lineage::root_of(&record.event))
                {
                    related.push((position, record));
                }
            }
            self.is_cut |= found.len().max(related.len()) > TracedArrival::MOST;
            found.drain(..found.len().saturating_sub(TracedArrival::MOST));
            related.truncate(TracedArrival::MOST);
            self.reporter.progress(done - scan.left(), self.total);
        }
        found.append(&mut related);
        channel.trace(self.id, found).await
    }
}

fn describe(
    channel: &Key,
    open: Option<&Channel>,
    arrival: TracedArrival,
    attempts: Option<&Attempts>,
) -> Value {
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
        let attempts =
            attempts.map_or(&[][..], |all| all.of(&id, arrival.position, arrival.stored_at));
        let recorded = recorded(attempts, delivery_state == DeliveryState::Delivered);
        let (state, details) = state_of(delivery_state);
        let details = merged(details, recorded);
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

/// What the channel's history adds to a delivery. The attempts come newest first.
fn recorded(attempts: &[Attempt], is_delivered: bool) -> Value {
    let mut fields = json!({});
    let is_success = |attempt: &&Attempt| {
        attempt.kind == AttemptKind::Delivery && attempt.outcome == AttemptOutcome::Delivered
    };
    if let Some(success) = attempts.iter().rfind(is_success).filter(|_| is_delivered) {
        let earlier = success.failure.as_ref().map(|failure| &failure.message);
        fields =
            json!({"attempts": success.number, "deliveredAt": success.at, "earlierError": earlier});
    }
    let listed = attempts
        .iter()
        .rev()
        .filter(|attempt| attempt.is_in_history || attempt.kind == AttemptKind::Redrive);
    if let listed @ [_, ..] = &Vec::from_iter(listed.map(views::attempt))[..] {
        fields["history"] = listed.into();
    }
    fields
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
