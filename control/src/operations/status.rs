//! What each subscriber has left to do.

use std::sync::Arc;
use std::time::Duration;

use leat_broker::inspect::{Backlog, Effort};
use leat_channel::LogError;
use leat_dispatcher::{Reachability, Subscriber};
use serde::Deserialize;
use serde_json::{Value, json};

use super::open_channels::{OpenChannel, short_name, subscriber_name};
use super::views::merged;
use super::{Operations, Outcome, Reporter, controls};

const FRESH: Duration = Duration::from_secs(300);

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Request {
    namespace: Option<String>,
    /// A subscriber, a channel or a flow.
    resource: Option<String>,
}

pub(super) struct Row {
    pub name: String,
    /// `None` for one that is gone and has left dead letters.
    pub subscriber: Option<Arc<Subscriber>>,
    pub backlog: Backlog,
    pub dead: u64,
    pub controls: Vec<String>,
}

impl OpenChannel {
    pub async fn rows(&self, effort: Effort) -> Result<Vec<Row>, LogError> {
        let mut backlogs = self.channel.backlogs(effort).await?;
        // Afterwards, since an event leaves the backlog only once it is in the queue.
        let dead = self.channel.log().dead_letter_counts().await?;
        let gone = dead.keys().filter(|id| !self.channel.has_subscriber(id));
        backlogs.extend(gone.map(|id| (id.clone(), Backlog::default())));
        let repeats = self.channel.intake.repeats.get();
        let window = self
            .channel
            .dedup_window()
            .await
            .and_then(|own| jiff::SignedDuration::try_from(own).ok());
        let dedup = window
            .map(|own| format!("its channel drops repeats within {own:#} ({repeats} so far)"));
        let rows = backlogs.into_iter().map(|(id, backlog)| Row {
            name: subscriber_name(&self.key, &id),
            controls: controls::in_force(&self.channel, &id)
                .into_iter()
                .chain(dedup.clone())
                .collect(),
            subscriber: self.channel.subscriber(&id),
            dead: dead.get(&id).copied().unwrap_or(0),
            backlog,
        });
        Ok(rows.collect())
    }
}

impl Row {
    /// Why the last delivery failed or waits, if it did.
    pub fn trouble(&self) -> Option<String> {
        match self.subscriber.as_ref()?.reachability() {
            Reachability::Failing(why) => Some(why),
            Reachability::Untried | Reachability::Reachable => None,
        }
    }

    /// An old failure that has left nothing behind is no trouble of today's.
    pub fn has_fresh_trouble(&self) -> bool {
        let is_recent = self
            .subscriber
            .as_ref()
            .and_then(|own| own.last_failure())
            .is_some_and(|at| at.elapsed() < FRESH);
        is_recent || self.backlog.events + self.dead > 0
    }

    pub fn is_paused(&self) -> bool {
        self.subscriber.as_ref().is_some_and(|own| own.route().controls.is_paused)
    }

    pub fn to_json(&self, place: &OpenChannel) -> Value {
        let (Backlog { events, is_estimate, in_flight, retrying, oldest, .. }, own) =
            (self.backlog, self.subscriber.as_ref());
        json!({
            "namespace": place.key.namespace,
            "subscriber": self.name,
            "channel": short_name(&place.key),
            "exists": own.is_some(),
            "backlog": events,
            "estimated": is_estimate,
            "oldest": oldest,
            "inFlight": in_flight,
            "retrying": retrying,
            "dead": self.dead,
            "delivered": own.map_or(0, |own| own.meters.delivered.get()),
            "failedAttempts": own.map_or(0, |own| own.meters.failed.get()),
            "paused": self.is_paused(),
            "controls": self.controls,
            "error": self.trouble(),
        })
    }
}

impl Operations {
    pub(super) async fn status(&self, request: Request, reporter: &Reporter) -> Outcome {
        let (namespace, mut unknown) = (request.namespace.as_deref(), Vec::new());
        let (own, name) = (namespace.unwrap_or("default"), request.resource.as_ref());
        let mut joining = self.joining(namespace);
        let channels = |name| {
            self.flow_places(own, name).map_or_else(|| self.place(own, name).map(|it| vec![it]), Ok)
        };
        let (only, places) = match name.map(|name| (name, channels(name))) {
            None => {
                unknown = self.closed_channels(namespace);
                (None, self.places(namespace))
            }
            Some((_, Ok(places))) => (None, places),
            Some((name, _)) => match joining.iter().find(|(key, _)| short_name(key) == *name) {
                Some((_, place)) => (Some(name), vec![place.clone()]),
                None => (Some(name), vec![self.subscriber(own, name)?.0]),
            },
        };
        joining.retain(|(key, place)| {
            places.iter().any(|own| own.key == place.key)
                && only.is_none_or(|name| *name == short_name(key))
        });
        unknown.extend(joining.iter().map(|(key, _)| format!("{key}: it has yet to subscribe")));
        let moved =
            || -> u64 { places.iter().map(|place| place.channel.intake.from_within.get()).sum() };
        let (moved_before, mut is_drained) = (moved(), true);
        for place in &places {
            // This comes first, since an event leaves a source's spool only once it is in the outbox.
            let spooled = self.runtime.outbox(&place.key).map_or(0, |own| own.state().waiting());
            let mut rows = place.rows(Effort::Thorough).await;
            rows.iter_mut().flatten().for_each(|row| row.backlog.events += spooled);
            unknown.extend(rows.as_ref().err().map(|why| format!("{}: {why}", place.key)));
            for row in rows.iter().flatten().filter(|row| only.is_none_or(|name| *name == row.name))
            {
                let repairs = self.repairs.describe(&place.key.namespace, &row.name);
                is_drained &=
                    row.backlog.events == 0 && !row.backlog.is_estimate && repairs.is_empty();
                reporter.item(merged(row.to_json(place), json!({"repairs": repairs}))).await;
            }
        }

        // An event may have gone from a channel that came later to one that came earlier.
        is_drained &= unknown.is_empty() && moved() == moved_before;
        Ok(json!({"drained": is_drained, "unknown": unknown}))
    }
}
